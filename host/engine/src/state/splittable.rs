//! Describes the cards that are split on demand, for a cluster manager that chooses parts itself.

use std::collections::BTreeSet;

use hostler_core::DeviceId;
use hostler_core::partitions::{Card, Site};

use super::NodeState;
use crate::devices::partitions::Progress;

/// A split card is withheld, and that availability hides the last three fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Splittable {
    pub id: DeviceId,
    /// Whether its plugin has been asked about it since the daemon started.
    pub is_described: bool,
    /// Its plugin's last description. `None` if it cannot be split.
    pub card: Option<Card>,
    /// The parts that Hostler has made, and so may remove.
    pub made: BTreeSet<Site>,
    /// While it is, the inventory and the description may disagree.
    pub is_changing: bool,
    pub is_drained: bool,
    pub is_resetting: bool,
    /// Whether `[devices]` keeps Hostler from it.
    pub is_left_out: bool,
}

impl NodeState {
    /// The cards under `partitioning.on-demand` that have no layout.
    pub fn splittable(&self) -> Vec<Splittable> {
        let partitions = &self.devices.partitions;
        let describe = |id: DeviceId| {
            let description = partitions.descriptions.get(&id);
            let is_changing = partitions.progress.get(&id) == Some(&Progress::Changing);
            Splittable {
                is_described: description.is_some(),
                card: description.and_then(|it| it.card.clone()),
                made: partitions.made(&id),
                is_changing,
                is_drained: self.devices.drain_of(&id).is_some(),
                is_resetting: !is_changing && self.outage_of(&id).is_some(),
                is_left_out: self.is_left_out(&id),
                id,
            }
        };
        self.on_demand_ids().into_iter().map(describe).collect()
    }
}
