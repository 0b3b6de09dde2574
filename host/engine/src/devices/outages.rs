//! The cards that get no new leases, because a step needs them unused.

use std::collections::BTreeMap;

use hostler_core::{Device, Reach};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OutageId(u64);

pub(crate) struct OutageEntry {
    pub reach: Reach,
    /// It completes "being", like `reset`.
    pub purpose: &'static str,
    /// Whether the cards are free, and the step or the checks after it are under way.
    pub has_begun: bool,
    /// It completes "it waits for".
    pub waits_for: Option<String>,
}

impl OutageEntry {
    /// The text is worded to follow "it is".
    pub fn describe(&self) -> String {
        format!("{} {}", if self.has_begun { "being" } else { "about to be" }, self.purpose)
    }
}

#[derive(Default)]
pub(crate) struct Outages {
    pub entries: BTreeMap<OutageId, OutageEntry>,
    last_id: u64,
}

impl Outages {
    pub fn add(&mut self, reach: Reach, purpose: &'static str) -> OutageId {
        self.last_id += 1;
        let entry = OutageEntry { reach, purpose, has_begun: false, waits_for: None };
        self.entries.insert(OutageId(self.last_id), entry);
        OutageId(self.last_id)
    }

    /// The outage of a device that has come furthest.
    pub fn of(&self, device: &Device) -> Option<&OutageEntry> {
        self.entries.values().filter(|it| it.reach.covers(device)).max_by_key(|it| it.has_begun)
    }

    pub fn has_begun(&self, device: &Device) -> bool {
        self.of(device).is_some_and(|outage| outage.has_begun)
    }
}
