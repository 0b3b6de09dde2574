//! The facts that a policy may want and that no trace has. They come from this machine.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostler_core::{Device, Facts, FactsWanted, Inventory, Readings};
use hostler_daemon::Workbench;
use hostler_engine::accounts;
use hostler_linux::boot;

use super::workload::Workload;
use crate::health_check;

#[derive(Default)]
pub struct Surroundings {
    /// By the user's name.
    groups: BTreeMap<String, Arc<[String]>>,
    /// From one health check, so they never change during a run.
    readings: Readings,
}

impl Surroundings {
    pub fn new(
        wanted: FactsWanted,
        bench: &Workbench,
        workload: &Workload,
    ) -> anyhow::Result<Self> {
        let mut this = Self::default();
        if wanted.requesters {
            for user in workload.users.iter().map(|user| &user.name) {
                let groups = accounts::uid_of(user).map(|uid| accounts::group_names(uid, None));
                this.groups.insert(user.clone(), groups.unwrap_or_default().into());
            }
        }
        if wanted.readings {
            this.readings = readings(bench, &workload.inventory)?;
        }
        Ok(this)
    }

    pub fn add_to(&self, mut facts: Facts) -> Facts {
        for requester in &mut facts.requesters {
            requester.groups = self.groups.get(&requester.user.name).cloned().unwrap_or_default();
        }
        Facts { readings: self.readings.clone(), ..facts }
    }
}

/// A device whose check fails has no readings, as in the daemon.
fn readings(bench: &Workbench, inventory: &Inventory) -> anyhow::Result<Readings> {
    let (boot, vendors) = (boot::id()?, bench.bundled_vendors()?);
    let mut checkers = BTreeMap::from_iter(vendors.iter().filter_map(|vendor| {
        Some((vendor.manifest().name.as_str(), vendor.health_checker(bench.hardware.clone())?))
    }));
    let of = |(at, device): (usize, &Device)| {
        let checker = checkers.get_mut(inventory.plugin(at));
        let report = checker.and_then(|it| health_check::check(it, device, &boot).ok());
        let all = report.into_iter().flat_map(|report| report.readings);
        all.filter(|it| it.process.is_none()).map(|it| (it.name, it.value)).collect()
    };
    Ok(inventory.devices().iter().enumerate().map(of).collect())
}
