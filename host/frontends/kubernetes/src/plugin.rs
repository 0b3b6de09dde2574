//! What the device plugin's tasks share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use hostler_api::Problem;
use hostler_cdi::{Finder, SpecWriter};
use hostler_core::{LeaseId, and_list};
use hostler_engine::runtime::lock;
use hostler_engine::{Engine, Error, NodeState};
use tokio::sync::watch;

use crate::catalog::Catalog;
use crate::config::{Api, Config, MANAGER, Pass};
use crate::kubelet::Endpoint;
use crate::specs::Specs;

pub struct DevicePlugin {
    pub(crate) engine: Arc<Engine>,
    pub(crate) specs: Arc<SpecWriter<Specs>>,
    pub(crate) finder: Finder,
    /// The catalog that was last made.
    catalog: Mutex<Option<Arc<Catalog>>>,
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
            finder: Finder::default(),
            catalog: Mutex::default(),
            endpoints: Mutex::default(),
            listed: Mutex::default(),
            differences: Mutex::default(),
            labels_error: Mutex::default(),
            has_slices: watch::Sender::new(false),
        }))
    }

    /// `None` turns the front end off.
    pub fn configure(&self, config: Option<Config>) {
        let mut catalog = lock(&self.catalog);
        *lock(&self.specs.source.config) = config.map(Arc::new);
        *catalog = None;
    }

    pub(crate) fn config(&self) -> Option<Arc<Config>> {
        lock(&self.specs.source.config).clone()
    }

    pub(crate) fn pass(&self) -> Pass {
        self.config().map_or(Pass::DeviceSpecs, |config| config.pass)
    }

    /// Whether the devices are DRA's to offer, so that kubelet must not hand them out.
    pub(crate) fn gives_way(&self) -> bool {
        *self.has_slices.borrow() || self.config().is_some_and(|it| it.api == Api::Dra)
    }

    pub(crate) fn catalog(&self, state: &NodeState) -> Arc<Catalog> {
        let (inventory, mut catalog) = (state.ledger().inventory(), lock(&self.catalog));
        catalog.take_if(|it| !Arc::ptr_eq(&it.inventory, inventory));
        let make = || Arc::new(Catalog::new(inventory.clone(), self.config().as_deref()));
        catalog.get_or_insert_with(make).clone()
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
