//! The node's slices as the API server has them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::resource::v1::{ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::{names, quantity};

/// By name.
#[derive(Default)]
pub struct Stored(BTreeMap<String, Entry>);

struct Entry {
    slice: ResourceSlice,
    /// What was sent for this version. If a webhook has altered it, sending it again is no use.
    sent: Option<ResourceSliceSpec>,
}

impl Stored {
    pub fn insert(&mut self, slice: ResourceSlice, sent: Option<ResourceSliceSpec>) {
        if !self.has_seen(&slice) {
            self.0.insert(name_of(&slice).into(), Entry { slice, sent });
        }
    }

    /// `slice` has the version of its deletion.
    pub fn deleted(&mut self, slice: &ResourceSlice) {
        if !self.has_seen(slice) {
            self.remove(name_of(slice));
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// The watch repeats our own writes, and may do so after we have made later ones.
    fn has_seen(&self, slice: &ResourceSlice) -> bool {
        let number =
            |it: &ResourceSlice| it.metadata.resource_version.as_ref()?.parse::<u128>().ok();
        let known = self.get(name_of(slice)).and_then(number);
        known.zip(number(slice)).is_some_and(|(known, new)| known >= new)
    }

    pub fn get(&self, name: &str) -> Option<&ResourceSlice> {
        self.0.get(name).map(|entry| &entry.slice)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn pools(&self) -> BTreeSet<String> {
        self.0.values().map(|entry| entry.slice.spec.pool.name.clone()).collect()
    }

    fn in_pool(&self, pool: &str) -> impl Iterator<Item = (&String, &Entry)> {
        self.0.iter().filter(move |(_, entry)| entry.slice.spec.pool.name == pool)
    }

    pub fn names_in(&self, pool: &str) -> BTreeSet<String> {
        self.in_pool(pool).map(|(name, _)| name.clone()).collect()
    }

    pub fn generation(&self, pool: &str) -> i64 {
        self.in_pool(pool).map(|(_, entry)| entry.slice.spec.pool.generation).max().unwrap_or(0)
    }

    /// Whether a pool has these slices and no others, all in one generation.
    pub fn shows(&self, pool: &str, wanted: &[ResourceSliceSpec]) -> bool {
        let generation = self.generation(pool);
        let is_there = |(index, wanted): (usize, &ResourceSliceSpec)| {
            self.0.get(&names::slice(pool, index)).is_some_and(|Entry { slice, sent }| {
                slice.spec.pool.generation == generation
                    && (sent.as_ref() == Some(wanted) || as_sent(slice.spec.clone()) == *wanted)
            })
        };
        self.in_pool(pool).count() == wanted.len() && wanted.iter().enumerate().all(is_there)
    }
}

fn name_of(slice: &ResourceSlice) -> &str {
    slice.metadata.name.as_deref().unwrap_or_default()
}

/// Undoes what the API server does to a slice: it dates taints, and respells quantities.
fn as_sent(mut spec: ResourceSliceSpec) -> ResourceSliceSpec {
    let respell = |amount: &mut Quantity| {
        if let Some(number) = quantity::to_number(amount) {
            *amount = quantity::from_number(number);
        }
    };
    spec.pool.generation = 0;
    for device in spec.devices.iter_mut().flatten() {
        device.taints.iter_mut().flatten().for_each(|taint| taint.time_added = None);
        for capacity in device.capacity.iter_mut().flat_map(BTreeMap::values_mut) {
            respell(&mut capacity.value);
            let Some(policy) = &mut capacity.request_policy else { continue };
            let range = policy.valid_range.iter_mut();
            let range = range.flat_map(|range| range.step.iter_mut().chain([&mut range.min]));
            range.chain(&mut policy.default).for_each(respell);
        }
    }
    spec
}
