//! Which of a lease's devices are idle at one moment, and which of those it could do without.

use std::collections::BTreeSet;

use crate::{Allocation, DeviceId, Lease, Meter};

#[derive(Debug, Default)]
pub struct IdleFinding {
    /// In the order of the lease's devices.
    pub(super) idle: Vec<DeviceId>,
    /// Whether every device that is judged is idle.
    pub(super) whole: bool,
    /// Whether the latest reading of another device shows work, or is unknown.
    pub(super) works_elsewhere: bool,
    pub(super) is_reservation: bool,
    pub(super) has_jobs: bool,
    /// The lease's devices, in sets that no command spans.
    sets: Vec<Vec<DeviceId>>,
}

impl IdleFinding {
    /// `meter` gives a device's meter unless that is stale. `has_jobs` says whether any lease is
    /// within this one.
    pub fn of<'a>(
        lease: &Lease,
        has_jobs: bool,
        threshold: f64,
        meter: impl Fn(&Allocation) -> Option<&'a Meter>,
    ) -> Self {
        // What an inner lease leaves idle is still the outer lease's to use.
        if lease.within.is_some() {
            return Self::default();
        }
        // A NIC beside idle GPUs has nothing to carry, and no utilisation to show that.
        let any_gpu = lease.devices().iter().any(|held| held.class == "gpu");
        let judged = lease.devices().iter().filter(|held| !any_gpu || held.class == "gpu");
        let (idle, others): (Vec<_>, Vec<_>) =
            judged.partition(|held| meter(held).is_some_and(|it| it.window.is_idle()));
        let load = |held| meter(held)?.latest.load;
        let commands = |held| meter(held).map(|it| it.commands.clone()).unwrap_or_default();
        Self {
            idle: idle.iter().map(|held| held.id.clone()).collect(),
            whole: others.is_empty() && !idle.is_empty(),
            works_elsewhere: others.iter().any(|&it| load(it).is_none_or(|it| it >= threshold)),
            is_reservation: lease.is_reservation(),
            has_jobs,
            sets: joined(lease.devices().iter().map(|held| (held.id.clone(), commands(held)))),
        }
    }

    /// The sets of devices that could each be freed, if `flagged` are those that count as idle.
    ///
    /// A job cannot lose a device while it runs, since its programs have numbered their devices.
    /// That goes for a job on a reservation too.
    pub(super) fn spare(&self, flagged: &[DeviceId]) -> Vec<Vec<DeviceId>> {
        if self.whole {
            return vec![self.sets.concat()];
        }
        if !self.is_reservation || self.has_jobs {
            return Vec::new();
        }
        let is_idle = |set: &&Vec<DeviceId>| set.iter().all(|id| flagged.contains(id));
        self.sets.iter().filter(is_idle).cloned().collect()
    }
}

/// Puts devices that have a command in common into one set, even if only by way of other devices.
fn joined(devices: impl Iterator<Item = (DeviceId, BTreeSet<u32>)>) -> Vec<Vec<DeviceId>> {
    let mut sets: Vec<(Vec<DeviceId>, BTreeSet<u32>)> = Vec::new();
    for (id, own) in devices {
        let (mut ids, mut commands) = (Vec::new(), own.clone());
        for (others, theirs) in sets.extract_if(.., |(_, theirs)| !theirs.is_disjoint(&own)) {
            ids.extend(others);
            commands.extend(theirs);
        }
        ids.push(id);
        sets.push((ids, commands));
    }
    sets.into_iter().map(|(ids, _)| ids).collect()
}
