//! Finds the processes, except desktops, that hold a device whose plugin cannot list processes.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use hostler_core::{Device, DeviceId, Scope};
use hostler_linux::{boot, desktop, holders};

use crate::Engine;
use crate::runtime::{lock, off_thread};

/// A search of all `/proc` is followed by a pause of this many times its processor time.
const PAUSE_FACTOR: u32 = 1000;
const MAX_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct HolderSearch {
    found: HashMap<DeviceId, BTreeSet<u32>>,
    next_full_search: Option<Instant>,
}

impl HolderSearch {
    /// Between full searches it only rechecks the known holders, unless the call is `urgent`.
    pub async fn holders(
        &mut self,
        engine: &Engine,
        devices: &[&Device],
        urgent: bool,
    ) -> HashMap<DeviceId, BTreeSet<u32>> {
        let (mut ids, mut nodes, mut desktops) = (Vec::new(), Vec::new(), Vec::new());
        for device in devices {
            let exclusive = device.nodes.iter().filter(|node| node.scope == Scope::Exclusive);
            let exclusive = Vec::from_iter(exclusive.cloned());
            if !exclusive.is_empty() {
                ids.push(device.id.clone());
                nodes.push(exclusive);
                desktops.push(desktop::can_use(&device.class, &device.nodes));
            }
        }
        self.found.retain(|id, _| ids.contains(id));
        let is_due = self.next_full_search.is_none_or(|until| until <= Instant::now());
        let full = urgent || is_due || self.found.len() < ids.len();
        let known = BTreeSet::from_iter(self.found.values().flatten().map(|pid| pid.cast_signed()));
        if ids.is_empty() || (!full && known.is_empty()) {
            return self.found.clone();
        }
        let cache = engine.holder_search.cache();
        let (found, cost) = off_thread(move || {
            let began = boot::thread_time();
            let mut found =
                if full { lock(&cache).find(&nodes) } else { holders::find_among(&nodes, known) };
            for (pids, has_desktop) in found.iter_mut().flatten().zip(desktops) {
                pids.retain(|&pid| !(has_desktop && desktop::includes(pid)));
            }
            (found, boot::thread_time().saturating_sub(began))
        })
        .await;
        if full {
            self.next_full_search = Some(Instant::now() + MAX_PAUSE.min(cost * PAUSE_FACTOR));
        }
        match found {
            Ok(found) => {
                let unsigned =
                    |pids: BTreeSet<i32>| pids.into_iter().map(i32::cast_unsigned).collect();
                self.found = ids.into_iter().zip(found.into_iter().map(unsigned)).collect();
            }
            Err(error) => tracing::warn!("{error}"),
        }
        self.found.clone()
    }
}
