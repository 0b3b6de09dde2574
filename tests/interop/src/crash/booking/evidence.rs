//! What a booking's user leaves for the checker.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::crash::evidence::{Observation, Time};
use crate::crash::units::Gpus;

/// A booking that `hostler reserve --at` has acknowledged.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Booking {
    pub id: u64,
    /// How many GPUs it asked for.
    pub count: usize,
    pub acknowledged: Time,
    pub start: Time,
    /// The leases that the acknowledgement named as being in its way.
    pub in_the_way: BTreeSet<u64>,
    /// The notes of its user's process in which that could open any GPU.
    pub opened: Vec<Observation<Gpus>>,
    /// When its user first tried to release it.
    pub released: Time,
}

impl Booking {
    /// The first note in which its user could open as many GPUs as were booked.
    pub fn beginning(&self) -> Option<&Observation<Gpus>> {
        self.opened.iter().find(|note| note.what.len() == self.count)
    }
}
