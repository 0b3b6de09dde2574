//! A lease that belongs to a user's processes at large, and not to one job.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Inventory, Lease, Scope, Steps, Uptime};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reservation {
    /// Until it is active: the pid and start time of the process whose end withdraws it.
    pub asker: Option<(i32, u64)>,
    /// The numbers of the pseudo-terminals that have asked for its variables, latest first.
    pub terminals: Vec<u32>,
    /// Where it has given variables that count on a fence that shows its devices and no others:
    /// each a process's cgroup with those above it, by id.
    pub numbered: BTreeSet<Vec<u64>>,
}

impl Reservation {
    /// Its length, if neither the request nor the queue gives one.
    pub const USUAL_TIME: Duration = Duration::from_secs(4 * 60 * 60);
}

impl Lease {
    pub fn is_reservation(&self) -> bool {
        self.terms.reservation.is_some()
    }

    /// A reservation as a new boot finds it, with this much time left. Device numbers mean nothing
    /// from one boot to the next, so it has its devices by id alone until it is [`rebound`].
    ///
    /// [`rebound`]: Self::rebound
    pub fn rebooted(mut self, now: Uptime, left: Duration) -> Self {
        self.terms.reservation = Some(Reservation::default());
        self.gives_up = None;
        if let Some(grant) = &mut self.grant {
            // The clock may have been set back.
            grant.ends = self.terms.time.map(|time| now.after(left.min(time)));
            grant.preparing = false;
            for held in &mut grant.devices {
                (held.nodes, held.steps) = (Vec::new(), Steps::default());
            }
        }
        self
    }

    /// With the nodes and steps that its devices have now, if those have changed.
    pub fn rebound(&self, inventory: &Inventory) -> Option<Self> {
        let mut lease = self.clone();
        let grant = lease.grant.as_mut()?;
        for held in &mut grant.devices {
            let Some(device) = inventory.get(&held.id) else { continue };
            let nodes = device.nodes.iter().filter(|node| node.scope != Scope::Control);
            grant.preparing |= device.steps.prepare && !held.steps.prepare;
            (held.nodes, held.steps) = (nodes.cloned().collect(), device.steps);
        }
        (lease != *self).then_some(lease)
    }
}
