//! Treats devices with consecutive indexes as neighbours, for drivers that need such sets.

use super::{Fabric, Set};
use crate::Device;

/// For each device, those of its resource whose index is one less or one more.
pub(super) fn successions(devices: &[Device]) -> Vec<Set> {
    let beside = |device: &Device| {
        let is_beside =
            |it: &Device| it.index.abs_diff(device.index) == 1 && it.resource == device.resource;
        let mut set = Set::with_capacity(devices.len());
        set.extend((0..devices.len()).filter(|&at| is_beside(&devices[at])));
        set
    };
    devices.iter().map(beside).collect()
}

impl Fabric {
    /// In a torus, the last device of a row and the first of the next are consecutive, but not linked.
    pub(super) fn vendors_links_connect(&self, set: &[usize]) -> bool {
        let Some(links) = &self.vendors_links else { return true };
        let mut unreached = set.to_vec();
        let mut reached = Vec::from_iter(unreached.pop());
        while let Some(at) = reached.pop() {
            reached.extend(unreached.extract_if(.., |other| links[at][*other]));
        }
        unreached.is_empty()
    }
}
