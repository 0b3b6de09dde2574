//! Takes the kernel's own figures for the use of leased DRM devices, whichever plugin found them.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_core::{DeviceId, DeviceNode};
use hostler_linux::{Job, boot, drm, processes_of};
use tokio::time::timeout;

use super::attribution::DeviceProcesses;
use crate::runtime::off_thread;

/// A driver that has hung can hold up a read of its counters.
const SCAN_TIMEOUT: Duration = Duration::from_secs(2);

/// A leased device, and where its processes are to be found.
struct Subject {
    id: DeviceId,
    nodes: Vec<DeviceNode>,
    jobs: Vec<Arc<Job>>,
    /// The users who have reserved it.
    users: Vec<u32>,
    /// The processes that are known to be on it, with or without a lease.
    known: BTreeSet<u32>,
}

impl Subject {
    /// `None` for a device that has no lease or no counters, or whose plugin measures each process.
    fn of(device: &DeviceProcesses) -> Option<Self> {
        let DeviceProcesses { id, nodes, claimants, candidates, .. } = device;
        let is_wanted = !claimants.is_empty()
            && nodes.iter().any(drm::has_counters)
            && !device.sample().measures_processes();
        is_wanted.then(|| Self {
            id: id.clone(),
            nodes: nodes.clone(),
            jobs: claimants.iter().filter_map(|it| it.job.clone()).collect(),
            users: claimants.iter().filter_map(|it| it.reserved_by).collect(),
            known: candidates.clone(),
        })
    }
}

#[derive(Default)]
pub struct DrmMeters(Arc<Mutex<HashMap<DeviceId, drm::Meter>>>);

impl DrmMeters {
    /// The use of each leased device since the last call. It forgets every other device.
    pub async fn measure(&self, devices: &[DeviceProcesses]) -> HashMap<DeviceId, drm::Interval> {
        let subjects = Vec::from_iter(devices.iter().filter_map(Subject::of));
        if subjects.is_empty() {
            self.0.try_lock().iter_mut().for_each(|meters| meters.clear());
            return HashMap::new();
        }
        let meters = self.0.clone();
        // The last scan may still be stuck, and threads must not pile up behind it.
        let scan = off_thread(move || Some(scan(&mut *meters.try_lock().ok()?, subjects)));
        timeout(SCAN_TIMEOUT, scan).await.ok().flatten().unwrap_or_default()
    }
}

fn scan(
    meters: &mut HashMap<DeviceId, drm::Meter>,
    subjects: Vec<Subject>,
) -> HashMap<DeviceId, drm::Interval> {
    let mut of_users = HashMap::new();
    let target = |subject: Subject| {
        let mut pids = subject.known;
        // If a job cannot be listed, nothing is known of its use.
        for job in subject.jobs {
            pids.extend(job.pids().ok()?.into_iter().map(i32::cast_unsigned));
        }
        for uid in subject.users {
            let own = of_users.entry(uid).or_insert_with(|| processes_of(uid));
            pids.extend(own.as_ref().ok()?);
        }
        Some((subject.id, drm::Target { nodes: subject.nodes, pids }))
    };
    let (ids, targets): (Vec<_>, Vec<_>) = subjects.into_iter().filter_map(target).unzip();
    meters.retain(|id, _| ids.contains(id));
    let (found, now) = (drm::scan(&targets), boot::uptime().0);
    let advance = |(id, found): (DeviceId, _)| {
        let interval = meters.entry(id.clone()).or_default().advance(now, found);
        (id, interval)
    };
    ids.into_iter().zip(found).map(advance).collect()
}
