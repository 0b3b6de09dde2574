//! The CDI specs of claims: one for each claim, with a name for each of its requests.
//!
//! A container may take several of its pod's requests, and of two values for a variable the runtime
//! keeps the last. So a name sets only the variables that are right for every container that takes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use hostler_api::Problem;
use hostler_cdi::{Draft, Entry, Needs, POD_DEVICE, SpecSource, qualified};
use hostler_core::{DeviceId, LeaseId, LeaseState, WHOLE};
use hostler_engine::NodeState;
use hostler_engine::runtime::lock;
use hostler_kubernetes::{MANAGER, pods_only};
use serde_json::Value;

use super::record::{self, Given, Record};
use crate::driver::Driver;

pub struct Specs {
    driver: Arc<Driver>,
    /// The last folder that was configured, for the claims that outlast the configuration.
    folder: Mutex<Option<PathBuf>>,
    drafted_with: Mutex<BTreeMap<LeaseId, Company>>,
}

/// What a claim's spec depends on, apart from its own lease.
#[derive(Clone, PartialEq)]
struct Company {
    /// The leases of all claims that this claim's pods have, its own included.
    leases: BTreeSet<LeaseId>,
    knows_containers: bool,
}

type Devices<'a> = BTreeSet<&'a DeviceId>;

/// The name does not depend on the lease, because kubelet keeps it across a reboot.
pub fn cdi_name(uid: &str, request: &str) -> String {
    qualified(POD_DEVICE, &entry_name(uid, request))
}

fn entry_name(uid: &str, request: &str) -> String {
    format!("{uid}-{request}")
}

impl Specs {
    pub fn new(driver: &Arc<Driver>) -> Self {
        Self { driver: driver.clone(), folder: Mutex::default(), drafted_with: Mutex::default() }
    }
}

impl SpecSource for Specs {
    const NAME: &'static str = "dra";
    const TABLE: &'static str = MANAGER.name;
    /// These names take no lease, so a user's own engine must not find them.
    const MODE: u32 = 0o600;

    fn folder(&self) -> Option<PathBuf> {
        let mut folder = lock(&self.folder);
        if let Some(config) = self.driver.config() {
            *folder = Some(config.spec_dir.clone());
        }
        let is_needed = self.driver.is_on() || !lock(&self.drafted_with).is_empty();
        let default = || hostler_kubernetes::Config::default().spec_dir;
        is_needed.then(|| folder.clone().unwrap_or_else(default))
    }

    async fn device_specs(&self) -> Vec<Draft> {
        Vec::new()
    }

    fn follow_leases(&self, specs: &mut BTreeMap<LeaseId, Draft>) -> bool {
        let mut state = self.driver.engine.state();
        let claims = record::live(&state);
        let is_active = |id: LeaseId| state.ledger().state(id) == Some(LeaseState::Active);
        let company = |(&id, own): (&LeaseId, &Record)| {
            let beside = claims.iter().filter(|(_, it)| it.shares_pod_with(own)).map(|it| *it.0);
            let leases = BTreeSet::from_iter(beside.chain([id]));
            (id, Company { leases, knows_containers: own.known_containers().is_some() })
        };
        let wanted = BTreeMap::from_iter(claims.iter().filter(|it| is_active(*it.0)).map(company));
        let before = std::mem::replace(&mut *lock(&self.drafted_with), wanted.clone());
        specs.retain(|id, _| wanted.get(id) == before.get(id));
        for (&id, company) in &wanted {
            specs.entry(id).or_insert_with(|| draft(&mut state, id, &company.leases, &claims));
        }
        wanted != before
    }

    fn check_hooks(&self) -> (Vec<Value>, Option<Problem>) {
        (Vec::from_iter(pods_only()), None)
    }
}

/// `company` has the leases of all claims that this claim's pods have, its own included.
fn draft(
    state: &mut NodeState,
    id: LeaseId,
    company: &BTreeSet<LeaseId>,
    claims: &BTreeMap<LeaseId, Record>,
) -> Draft {
    let (own, ledger) = (&claims[&id], state.ledger());
    let options = ledger.get(id).map(|lease| lease.request.options.clone()).unwrap_or_default();
    // The variable tells apart the processes on a shared device, so the claim with a share has it.
    let has_share = |id: &&LeaseId| {
        ledger.get(**id).is_some_and(|it| it.devices().iter().any(|held| held.share < WHOLE))
    };
    let names_lease = company.len() == 1 || company.iter().filter(has_share).eq([&id]);
    let records = Vec::from_iter(company.iter().map(|id| &claims[id]));
    let all = Devices::from_iter(records.iter().flat_map(|it| it.devices()));
    let inventory = ledger.inventory().clone();
    let in_order = |devices: &Devices<'_>| {
        let ids = inventory.devices().iter().map(|it| &it.id);
        Vec::from_iter(ids.filter(|id| devices.contains(id)).cloned())
    };

    let mut requests: BTreeMap<&str, Vec<&Given>> = BTreeMap::new();
    own.given.iter().for_each(|given| requests.entry(&given.request).or_default().push(given));
    let entry = |(request, given): (&str, Vec<&Given>)| {
        let devices = Vec::from_iter(given.iter().flat_map(|it| &it.devices).cloned());
        let Views { given: held, open } = Views::of(own, request, &records).unwrap_or_else(|| {
            // Whatever agrees at both extremes is right for any container.
            let extremes = BTreeSet::from([devices.iter().collect(), all.clone()]);
            Views { given: extremes.clone(), open: extremes }
        });
        let needs = Needs::of(state, &devices, &options).and_then(|mut needs| {
            let mut answers = Vec::new();
            for view in &open {
                answers.push(Needs::of(state, &in_order(view), &options)?.variables);
            }
            let agreed = |name: &String| {
                let value = answers.first()?.get(name)?;
                let is_agreed = answers.iter().all(|it| it.get(name) == Some(value));
                is_agreed.then(|| (name.clone(), value.clone()))
            };
            needs.variables = needs.variables.keys().filter_map(agreed).collect();
            let variables = &mut needs.variables;
            variables.extend(given.iter().map(|it| (variable_of(&it.name), list(&it.devices))));
            variables.extend(names_lease.then(|| ("HOSTLER_LEASE".into(), id.to_string())));
            if let [only] = Vec::from_iter(&held)[..] {
                variables.insert("HOSTLER_DEVICES".into(), list(&in_order(only)));
            }
            Ok(needs)
        });
        let label = format!("request {request} of claim {}/{}", own.namespace, own.name);
        Entry { label, names: vec![entry_name(&own.uid, request)], needs, hooks: Vec::new() }
    };
    Draft::new(&own.uid, POD_DEVICE, requests.into_iter().map(entry).collect())
}

/// The different sets of devices that the containers which take one request have.
struct Views<'a> {
    given: BTreeSet<Devices<'a>>,
    /// Those, and all of the pod's devices if a container is privileged.
    open: BTreeSet<Devices<'a>>,
}

impl<'a> Views<'a> {
    /// `records` has all of the pod's claims. `None` if no container is known to take the request.
    fn of(own: &Record, request: &str, records: &[&'a Record]) -> Option<Self> {
        let mut views = Self { given: BTreeSet::new(), open: BTreeSet::new() };
        let containers = own.known_containers()?.kinds.iter();
        for container in containers.filter(|it| it.takes(&own.name, request)) {
            let taken = |record: &&'a Record| {
                let name = &record.name;
                record.given.iter().filter(move |it| container.takes(name, &it.request))
            };
            let devices =
                Devices::from_iter(records.iter().flat_map(taken).flat_map(|it| &it.devices));
            views.given.insert(devices.clone());
            views.open.insert(devices);
            if container.is_privileged {
                views.open.insert(records.iter().flat_map(|it| it.devices()).collect());
            }
        }
        (!views.given.is_empty()).then_some(views)
    }
}

/// Each device has a variable of its own, so that no request's value replaces another's.
fn variable_of(device: &str) -> String {
    format!("HOSTLER_DEVICE_{}", device.to_ascii_uppercase().replace('-', "_"))
}

fn list(devices: &[DeviceId]) -> String {
    Vec::from_iter(devices.iter().map(DeviceId::as_str)).join(",")
}
