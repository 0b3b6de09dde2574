//! The devices that an admission plugin has left to a request.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::DeviceId;

/// The devices to which an admission plugin keeps a request. A card's id covers its partitions.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Restriction {
    pub plugin: String,
    /// Null if any device will do that is not in `except`.
    pub only: Option<BTreeSet<DeviceId>>,
    pub except: BTreeSet<DeviceId>,
}

impl Restriction {
    pub(crate) fn allows(&self, id: &DeviceId, card: Option<&DeviceId>) -> bool {
        let covers =
            |ids: &BTreeSet<DeviceId>| ids.contains(id) || card.is_some_and(|it| ids.contains(it));
        self.only.as_ref().is_none_or(covers) && !covers(&self.except)
    }

    /// Follows devices to the ids that they have now.
    pub fn rename(&mut self, now: impl Fn(&DeviceId) -> Vec<DeviceId>) {
        for ids in self.only.iter_mut().chain([&mut self.except]) {
            *ids = ids.iter().flat_map(&now).collect();
        }
    }
}
