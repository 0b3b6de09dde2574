//! Devices that are promised to a lease before it has them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use crate::{Choice, Device, DeviceId, Grant, Inventory, Lease, LeaseId, LeaseKind};

/// The thousandths of each of some devices.
pub type Shares = BTreeMap<DeviceId, u32>;

/// A reservation's claim on devices for a later period. Its times are by the wall clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Booking {
    pub start: SystemTime,
    pub end: SystemTime,
    pub devices: Shares,
    /// The resource and the model of each of them, by which an equal one is found if it vanishes.
    pub kinds: Vec<(String, String)>,
    /// Why these devices.
    pub reason: String,
    /// Whether its user has used it since it began. If not, it lapses.
    pub used: bool,
}

impl Booking {
    /// A booking whose devices have yet to be chosen.
    pub fn new(start: SystemTime, end: SystemTime) -> Self {
        let (devices, kinds, reason) = (Shares::new(), Vec::new(), String::new());
        Self { start, end, devices, kinds, reason, used: false }
    }

    /// Whether a device could stand in for one of the booked ones.
    pub(crate) fn accepts(&self, device: &Device) -> bool {
        let mut kinds = self.kinds.iter();
        kinds.any(|(resource, model)| *resource == device.resource && *model == device.model)
    }
}

/// The devices that a waiter will get, once the jobs that it has preempted are gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nomination {
    pub devices: Shares,
    /// Why these devices.
    pub reason: String,
    pub victims: BTreeSet<LeaseId>,
    pub time: SystemTime,
    /// When the last of the victims will have been killed.
    pub due: SystemTime,
}

impl Nomination {
    /// After a restart. Nobody has killed its victims while the daemon was down.
    pub(crate) fn renewed(self, now: SystemTime) -> Self {
        Self { due: self.due.max(now), ..self }
    }
}

impl Lease {
    /// A reservation keeps its booking after it has begun.
    pub fn booking(&self) -> Option<&Booking> {
        self.reservation()?.booking.as_ref()
    }

    /// Gives its booking these devices.
    pub(crate) fn book(&mut self, inventory: &Inventory, choice: Choice) {
        let devices = choice.devices().iter().map(|&at| &inventory.devices()[at]);
        let kinds = devices.map(|it| (it.resource.clone(), it.model.clone())).collect();
        let grant = Grant::new(inventory, &self.request, choice, self.created);
        if let Some(booking) = self.booking_mut() {
            (booking.devices, booking.kinds, booking.reason) =
                (grant.shares(), kinds, grant.reason);
        }
    }

    pub fn booking_mut(&mut self) -> Option<&mut Booking> {
        if let LeaseKind::Reservation(it) = &mut self.kind { it.booking.as_mut() } else { None }
    }
}
