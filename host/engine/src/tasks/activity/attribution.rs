//! Attributes the use of a device to its leases.

use std::collections::{BTreeSet, HashMap};

use hostler_core::{CountedUse, DeviceId, DeviceNode, DeviceSample, Reading};
use hostler_linux::{Process, drm, holders, process_group};

use crate::processes::owners::{self, Claimant};
use crate::state::ProcessSample;

/// The processes on one device, and the leases that they may belong to.
pub struct DeviceProcesses {
    pub id: DeviceId,
    pub nodes: Vec<DeviceNode>,
    pub readings: Vec<Reading>,
    pub listed: Option<BTreeSet<u32>>,
    /// The processes that occupy the device unless they have a lease.
    pub candidates: BTreeSet<u32>,
    pub claimants: Vec<Claimant>,
}

impl DeviceProcesses {
    pub fn sample(&self) -> DeviceSample<'_> {
        DeviceSample { readings: &self.readings, listed: self.listed.as_ref(), unseen: false }
    }

    /// Also returns the processes without a lease, and one of them to wait for. It may block.
    pub fn attribute(
        self,
        counters: Option<&drm::Interval>,
        hidden: &BTreeSet<u32>,
        known: &HashMap<DeviceId, BTreeSet<u32>>,
        services: &[String],
    ) -> (ProcessSample, BTreeSet<u32>, Option<Process>) {
        let sample = self.sample();
        let pids = &sample.processes() | &self.candidates;
        let owned = owners::classify(&pids, &self.claimants);
        // An exiting process has left its cgroup, and most likely belonged to a job.
        let was_known = |pid: &&u32| known.get(&self.id).is_some_and(|it| it.contains(pid));
        let mut unleased = owned.unleased;
        // A desktop occupies nothing, but what it draws is not a lease's use.
        let drawn_on = unleased.iter().any(|&pid| sample.is_working(pid));
        unleased.extend(owned.ending.iter().filter(was_known));
        let is_trusted = |pid: u32| holders::is_trusted(pid.cast_signed(), services);
        unleased.retain(|&pid| self.candidates.contains(&pid) && !is_trusted(pid));

        let unseen =
            [&owned.missing, &owned.ending, &owned.ambiguous].iter().any(|it| !it.is_empty());
        let drm_nodes = self.nodes.iter().filter(|node| node.claim.starts_with("/dev/dri"));
        let drm_nodes = Vec::from_iter(drm_nodes.cloned());
        let counted = counters.map(|it| self.counted(it, &owned.own)).unwrap_or_default();
        let part = |(at, claimant): (usize, &Claimant)| {
            let (own, counted) = (&owned.own[at], counted.get(at).copied().unwrap_or_default());
            let alone = unleased.is_empty() && !claimant.has_neighbours && !drawn_on;
            // A driver may list only those that compute, so a job that draws may be missing.
            let unseen = unseen || (!alone && own.is_empty() && claimant.holds(&drm_nodes));
            let computing = own.intersection(&self.candidates).map(|pid| pid.cast_signed());
            let commands = match claimant.reserved_by {
                Some(_) => computing.filter_map(process_group).collect(),
                None => BTreeSet::new(),
            };
            (claimant.lease, DeviceSample { unseen, ..sample }.part(own, alone, counted), commands)
        };
        let parts = self.claimants.iter().enumerate().map(part).collect();
        let first = unleased.iter().find_map(|pid| Process::open(pid.cast_signed()).ok()?);
        unleased.extend(owned.missing.intersection(hidden));
        let occupants = owners::name(&unleased);
        let total = counters.map(|it| it.use_by(&it.processes())).unwrap_or_default();
        (ProcessSample { device: self.id, occupants, parts, total }, unleased, first)
    }

    /// What the kernel has counted for each claimant, whose `computing` processes are known already.
    fn counted(&self, counters: &drm::Interval, computing: &[BTreeSet<u32>]) -> Vec<CountedUse> {
        let holders = owners::classify(&counters.processes(), &self.claimants).own;
        let counted = |(at, claimant): (usize, &Claimant)| {
            let (holders, computing) = (&holders[at], &computing[at]);
            let tells_all = match self.listed {
                // A driver's list may have processes that compute by another way than these nodes.
                Some(_) => !holders.is_empty() && computing.is_subset(holders),
                // Only a job's or a user's processes can all be looked at.
                None => {
                    !holders.is_empty() || claimant.job.is_some() || claimant.reserved_by.is_some()
                }
            };
            if tells_all { counters.use_by(holders) } else { CountedUse::default() }
        };
        self.claimants.iter().enumerate().map(counted).collect()
    }
}
