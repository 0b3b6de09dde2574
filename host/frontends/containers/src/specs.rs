//! The CDI specs for podman and Docker: one for each class of devices, and one for each lease.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use hostler_api::Problem;
use hostler_cdi::{
    Draft, Entry, Hooks, LEASE, Needs, POD_DEVICE, SpecSource, by_plugin, device_entries,
};
use hostler_core::{Device, DeviceId, Inventory, Lease, LeaseId, LeaseState, Options};
use hostler_engine::Engine;
use serde_json::Value;
use tokio::sync::watch;

use crate::config::{Config, NAME};

pub struct Specs {
    engine: Arc<Engine>,
    pub(crate) config: watch::Sender<Option<Config>>,
    hooks: Hooks,
}

impl SpecSource for Specs {
    const NAME: &'static str = NAME;
    const MODE: u32 = 0o644;

    fn folder(&self) -> Option<PathBuf> {
        self.config.borrow().as_ref().map(|config| config.spec_dir.clone())
    }

    async fn device_specs(&self) -> Vec<Draft> {
        let Some(selection) = self.config.borrow().as_ref().map(Config::selection) else {
            return Vec::new();
        };
        let inventory = self.engine.state().ledger().inventory().clone();
        let mut offered = selection.positions(&inventory);
        offered.retain(|&at| inventory.owner(at).is_none());
        self.by_class(&inventory, offered).await
    }

    fn follow_leases(&self, specs: &mut BTreeMap<LeaseId, Draft>) -> bool {
        let ids = self.lease_ids();
        let changed = !ids.iter().eq(specs.keys());
        specs.retain(|id, _| ids.contains(id));
        for id in ids {
            specs.entry(id).or_insert_with(|| self.of_lease(id));
        }
        changed
    }

    fn check_hooks(&self) -> (Vec<Value>, Option<Problem>) {
        (Vec::new(), if self.folder().is_some() { self.hooks.problem() } else { None })
    }
}

impl Specs {
    pub(crate) fn new(engine: &Arc<Engine>) -> Self {
        Self { engine: engine.clone(), config: watch::Sender::new(None), hooks: Hooks::new(engine) }
    }

    /// The active jobs and reservations that have devices. The cost does not grow with the queue.
    pub(crate) fn lease_ids(&self) -> BTreeSet<LeaseId> {
        if self.config.borrow().is_none() {
            return BTreeSet::new();
        }
        let state = self.engine.state();
        let is_listed = |id: &DeviceId| state.ledger().inventory().position(id).is_some();
        let gets_spec = |lease: &&Lease| {
            lease.state() == LeaseState::Active
                && lease.terms.workload.is_none()
                && (lease.is_reservation() || lease.has_job())
                && lease.devices().iter().any(|it| is_listed(&it.id))
        };
        state.ledger().holding().filter(gets_spec).map(|lease| lease.id).collect()
    }

    fn of_lease(&self, id: LeaseId) -> Draft {
        // The lease may have ended since it was listed. Its entry is then empty, and soon dropped.
        let needs = {
            let mut state = self.engine.state();
            let is_gone = state.ledger().get(id).is_none();
            if is_gone { Ok(Needs::default()) } else { Needs::of_lease(&mut state, id) }
        };
        let hooks = self.hooks.for_devices(&["--lease", &id.to_string()]);
        let entry =
            Entry { label: format!("lease {id}"), names: vec![id.to_string()], needs, hooks };
        Draft::new(&format!("{LEASE}.{id}"), LEASE, vec![entry])
    }

    async fn by_class(&self, inventory: &Inventory, offered: BTreeSet<usize>) -> Vec<Draft> {
        let Self { engine, hooks, .. } = self;
        let mut classes: BTreeMap<&str, Vec<Entry>> = BTreeMap::new();
        for devices in by_plugin(inventory, offered.iter().copied()).into_values() {
            let mut entries = device_entries(engine, &devices).await;
            let ids = Vec::from_iter(devices.iter().map(|device| device.id.clone()));
            let together = Needs::of(&mut engine.state(), &ids, &Options::new());
            // A container may name any set of them, so only a value that all sets have is safe.
            let mut common = together.map(|needs| needs.variables).unwrap_or_default();
            for alone in entries.iter().flat_map(|entry| &entry.needs) {
                common.retain(|name, value| alone.variables.get(name) == Some(value));
            }
            for needs in entries.iter_mut().flat_map(|it| &mut it.needs) {
                needs.variables = common.clone();
            }
            for (device, mut entry) in devices.into_iter().zip(entries) {
                let index = device.index.to_string();
                let is_an_id = index.parse().is_ok_and(|id| inventory.position(&id).is_some());
                entry.names.extend((!device.ambiguous && !is_an_id).then_some(index));
                entry.hooks = hooks.for_devices(&["--device", device.id.as_str()]);
                if !is_usable_class(&device.class) {
                    entry.needs = Err(format!("a CDI name cannot have the class {}", device.class));
                }
                classes.entry(&device.class).or_default().push(entry);
            }
        }
        for (class, entries) in classes.iter_mut().filter(|(class, _)| is_usable_class(class)) {
            let devices = offered.iter().map(|&at| &inventory.devices()[at]);
            entries.extend(self.all(devices.filter(|device| device.class == *class)));
        }
        let draft = |(class, entries)| Draft::new(class, class, entries);
        classes.into_iter().map(draft).collect()
    }

    /// The entry for all devices that can be leased. Their own entries report any problems.
    fn all<'a>(&self, devices: impl Iterator<Item = &'a Device>) -> Option<Entry> {
        let ids =
            Vec::from_iter(devices.filter(|it| it.withheld.is_none()).map(|it| it.id.clone()));
        let needs = Needs::of(&mut self.engine.state(), &ids, &Options::new()).ok()?;
        let arguments = ids.iter().flat_map(|id| ["--device", id.as_str()]);
        (!ids.is_empty()).then(|| Entry {
            label: "all at once".into(),
            names: vec!["all".into()],
            needs: Ok(needs),
            hooks: self.hooks.for_devices(&Vec::from_iter(arguments)),
        })
    }
}

/// CDI 0.5.0 allows no dot in a class, and its library fails on a single letter.
fn is_usable_class(class: &str) -> bool {
    class.len() > 1
        && class.ends_with(|c: char| c.is_ascii_alphanumeric())
        && !class.contains('.')
        && ![LEASE, POD_DEVICE].contains(&class)
}
