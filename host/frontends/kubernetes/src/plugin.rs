//! What the device plugin's tasks share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use hostler_api::Problem;
use hostler_cdi::SpecWriter;
use hostler_core::{LeaseId, and_list};
use hostler_engine::runtime::lock;
use hostler_engine::{Engine, Error, NodeState};
use tokio::sync::watch;

use crate::catalog::Catalog;
use crate::config::{Api, Config, MANAGER};
use crate::kubelet::Endpoint;
use crate::specs::Specs;

pub struct DevicePlugin {
    pub(crate) engine: Arc<Engine>,
    pub(crate) specs: Arc<SpecWriter<Specs>>,
    /// By resource.
    pub(crate) endpoints: Mutex<BTreeMap<String, Endpoint>>,
    /// The leases that kubelet's last list of pods had.
    pub(crate) listed: Mutex<BTreeSet<LeaseId>>,
    /// Why the pods could not be listed, or where the ledger differs from the list.
    pub(crate) differences: Mutex<Vec<String>>,
    /// Why the node's labels could not be written.
    pub(crate) labels_error: Mutex<Option<String>>,
    /// Whether the cluster may still have the devices in ResourceSlices. The DRA driver sets it.
    pub has_slices: watch::Sender<bool>,
}

impl DevicePlugin {
    pub fn new(engine: &Arc<Engine>) -> Result<Arc<Self>, Error> {
        let specs = Specs { engine: engine.clone(), config: Mutex::default() };
        Ok(Arc::new(Self {
            engine: engine.clone(),
            specs: SpecWriter::new(engine, specs)?,
            endpoints: Mutex::default(),
            listed: Mutex::default(),
            differences: Mutex::default(),
            labels_error: Mutex::default(),
            has_slices: watch::Sender::new(false),
        }))
    }

    /// `None` turns the front end off.
    pub fn configure(&self, config: Option<Config>) {
        *lock(&self.specs.source.config) = config.map(Arc::new);
    }

    pub(crate) fn config(&self) -> Option<Arc<Config>> {
        lock(&self.specs.source.config).clone()
    }

    /// Whether the devices are DRA's to offer, so that kubelet must not hand them out.
    pub(crate) fn gives_way(&self) -> bool {
        *self.has_slices.borrow() || self.config().is_some_and(|it| it.api == Api::Dra)
    }

    pub(crate) fn catalog(&self, state: &NodeState) -> Catalog {
        Catalog::new(state.ledger().inventory().clone(), self.config().as_deref())
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut unoffered: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (resource, endpoint) in lock(&self.endpoints).iter() {
            if let Some(why) = endpoint.error() {
                unoffered.entry(why).or_default().push(resource.clone());
            }
        }
        let mut texts = Vec::from_iter(unoffered.into_iter().map(|(why, resources)| {
            format!("kubelet is not offered {}: {why}", and_list(resources))
        }));
        texts.extend(lock(&self.differences).clone());
        texts.extend(lock(&self.labels_error).clone());
        let own = texts.into_iter().map(|text| Problem::new(MANAGER.name, text));
        self.specs.problems().into_iter().chain(own).collect()
    }

    /// Whether kubelet lists a lease's pod, so that the lease will end when the pod does.
    pub fn is_listed(&self, id: LeaseId) -> bool {
        lock(&self.listed).contains(&id)
    }
}
