//! Treats devices with consecutive indexes as neighbours, for drivers that need such sets.

use std::collections::HashMap;

use super::Set;
use crate::Device;

/// For each device, those of its resource whose index is one less or one more.
pub(super) fn successions(devices: &[Device]) -> Vec<Set> {
    let mut positions = HashMap::<_, Vec<usize>>::new();
    for (at, device) in devices.iter().enumerate() {
        positions.entry((&device.resource, device.index)).or_default().push(at);
    }
    let beside = |device: &Device| {
        let indexes = [device.index.checked_sub(1), device.index.checked_add(1)];
        let found = indexes.into_iter().filter_map(|it| positions.get(&(&device.resource, it?)));
        let mut set = Set::with_capacity(devices.len());
        set.extend(found.flatten().copied());
        set
    };
    devices.iter().map(beside).collect()
}

/// The vendor's links of each device, which must connect a consecutive set too. In a torus, the
/// last device of a row and the first of the next are consecutive, but not linked.
#[derive(Debug)]
pub(super) struct Wiring(Vec<Set>);

impl Wiring {
    /// `None` if none of the devices has a link, so that their indexes say it all.
    pub fn among(devices: &Set, links: Vec<Set>) -> Option<Self> {
        devices.ones().any(|at| !links[at].is_clear()).then_some(Self(links))
    }

    pub fn connects(&self, set: &[usize]) -> bool {
        let mut unreached = set.to_vec();
        let mut reached = Vec::from_iter(unreached.pop());
        while let Some(at) = reached.pop() {
            reached.extend(unreached.extract_if(.., |other| self.0[at][*other]));
        }
        unreached.is_empty()
    }
}
