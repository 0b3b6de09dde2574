//! A lease for all of a user's processes, and not for one job.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{Booking, DeviceId, Inventory, Lease, LeaseId, LeaseKind, Scope, Steps, Uptime};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservation {
    /// Until it is active: the pid and start time of the process whose end withdraws it.
    pub requester: Option<(i32, u64)>,
    /// The numbers of the pseudo-terminals that have asked for its variables, latest first.
    pub terminals: Vec<u32>,
    /// The cgroups that were given device indexes which are right only while the fence shows
    /// exactly the reserved devices. Each entry has the ids of a cgroup and of its ancestors.
    pub numbered: BTreeSet<Vec<u64>>,
    /// Set if it was booked ahead.
    pub booking: Option<Booking>,
    /// The idle devices that it has given back, which the variables in its user's shells still name.
    pub given_back: Vec<DeviceId>,
    /// Set if it only releases the devices that this other reservation has given back.
    pub split_from: Option<LeaseId>,
}

impl Reservation {
    /// A reservation's length, if neither the request nor the queue gives one.
    pub const USUAL_TIME: Duration = Duration::from_hours(4);
}

impl Lease {
    pub fn is_reservation(&self) -> bool {
        self.reservation().is_some()
    }

    pub fn reservation(&self) -> Option<&Reservation> {
        if let LeaseKind::Reservation(reservation) = &self.kind { Some(reservation) } else { None }
    }

    /// The reservation whose idle devices this lease releases.
    pub fn split_from(&self) -> Option<LeaseId> {
        self.reservation()?.split_from
    }

    /// A reservation as a new boot finds it, with this much time left. Device numbers mean nothing
    /// from one boot to the next, so it has its devices by id alone until it is [`rebound`].
    ///
    /// [`rebound`]: Self::rebound
    pub fn rebooted(mut self, now: Uptime, left: Duration) -> Self {
        let booking = self.booking().cloned();
        self.kind = LeaseKind::Reservation(Reservation { booking, ..Reservation::default() });
        self.wait_deadline = None;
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

    /// A copy with the nodes and steps that its devices have now. `None` if nothing has changed.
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
