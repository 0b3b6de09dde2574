//! Offers a card that is split on demand as the whole card and each partition that it could have.
//!
//! The card has a counter for each slot, so the scheduler never allocates two that overlap.

use std::collections::BTreeMap;

use hostler_core::partitions::{Card, Part, Profile, Site};
use hostler_core::{Availability, Device, Value};
use hostler_engine::Splittable;
use k8s_openapi::api::resource::v1::{Counter, CounterSet, DeviceCounterConsumption};

use super::attributes::Describer;
use super::offer::{Offer, Pool, Standing};
use super::snapshot::Snapshot;
use crate::{catalog, names, quantity};

/// The API's limit on a set.
const MOST_COUNTERS: usize = 32;
/// What one slice takes in every version: 1.34 wants a set's devices in the set's own slice.
const MOST_DEVICES: usize = 64;
const MOST_CONSUMED: usize = 1024;
const SET: &str = "card";

type Counters = BTreeMap<String, Counter>;

pub struct SplitCard<'a> {
    pub snapshot: &'a Snapshot,
    pub pool: &'a str,
    /// The card's position.
    pub at: usize,
    pub state: &'a Splittable,
    pub card: &'a Card,
}

impl SplitCard<'_> {
    /// `None` if the card has more partitions than the API can describe.
    pub fn offers(&self, describer: &Describer) -> Option<Pool> {
        let whole = &self.snapshot.inventory.devices()[self.at];
        let all_slots = u64::MAX >> (u64::BITS - self.card.slots);
        let (mut counters, mut offers, mut consumed) = (slot_counters(all_slots), Vec::new(), 0);
        let mut offer =
            |mut device: k8s_openapi::api::resource::v1::Device, uses: Counters, standing| {
                consumed += uses.len();
                let uses = DeviceCounterConsumption {
                    counter_set: SET.into(),
                    counters: uses,
                    ..Default::default()
                };
                device.consumes_counters = Some(vec![uses]);
                offers.push(Offer { device, standing });
            };
        for (profile, site) in catalog::sites(whole, self.card) {
            let slots = profile.slots_at(site.start);
            let mut uses = slot_counters(slots);
            // Such a profile needs something else that the card has few of, like a video engine.
            if profile.most < most_that_fit(profile) {
                let number = self.card.profiles.iter().position(|it| it == profile)?;
                counters.insert(format!("profile-{number}"), counter(profile.most));
                uses.insert(format!("profile-{number}"), counter(1));
            }
            let name = names::site(&whole.id, &site);
            let device =
                describer.partition(name, self.at, &part_of(whole, profile), &profile.name);
            offer(device, uses, self.standing(slots, Some(&site)));
        }
        offer(describer.device(self.at), slot_counters(all_slots), self.standing(all_slots, None));
        let fits = counters.len() <= MOST_COUNTERS
            && offers.len() <= MOST_DEVICES
            && consumed <= MOST_CONSUMED;
        fits.then(|| Pool { counters: Some(CounterSet { name: SET.into(), counters }), offers })
    }

    /// The worst of how the card stands, and how each part on these slots does. So a part that is
    /// omitted, whose counters the scheduler then forgets, takes all that overlap it along.
    fn standing(&self, slots: u64, site: Option<&Site>) -> Option<Standing> {
        let overlaps = |part: &&Part| {
            let profile = self.card.profile(&part.site.profile);
            profile.is_some_and(|it| it.slots_at(part.site.start) & slots != 0)
        };
        let parts = self.card.parts.iter().filter(overlaps).map(|part| {
            // Only the parts that Hostler has made give way.
            let is_in_the_way = Some(&part.site) != site && !self.state.made.contains(&part.site);
            self.standing_of_part(part).max(if is_in_the_way {
                Standing::Occupied
            } else {
                Standing::Fit
            })
        });
        match (self.standing_of_card(), parts.max().unwrap_or(Standing::Fit)) {
            (None, Standing::Fit | Standing::Degraded) => None,
            (card, parts) => card.max(Some(parts)),
        }
    }

    fn standing_of_card(&self) -> Option<Standing> {
        let own = &self.snapshot.devices[&self.at];
        let unit = names::unit(self.pool, &names::device(&self.state.id));
        let is_split = !self.card.is_whole() || self.state.is_changing;
        match own.availability {
            Availability::Unhealthy(_) => Some(Standing::Unhealthy),
            _ if self.state.is_drained => Some(Standing::Drained),
            _ if own.is_held_besides(&unit) => Some(Standing::Occupied),
            _ if self.state.is_resetting => Some(Standing::Unavailable),
            // Neither being split nor being about to be is a fault.
            Availability::Withheld(_) if is_split => Some(Standing::Fit),
            Availability::Resetting(_) => Some(Standing::Fit),
            _ => own.standing(&unit),
        }
    }

    fn standing_of_part(&self, part: &Part) -> Standing {
        let unit = names::unit(self.pool, &names::site(&self.state.id, &part.site));
        let positions = part.devices.iter().filter_map(|id| self.snapshot.inventory.position(id));
        let standings = positions.map(|at| match self.snapshot.devices.get(&at) {
            None => Standing::Unavailable,
            Some(it) if it.is_held_besides(&unit) => {
                it.standing(&unit).unwrap_or(Standing::Occupied)
            }
            // It is about to be removed, or has just been made.
            Some(it) if matches!(it.availability, Availability::Resetting(_)) => Standing::Fit,
            Some(it) => it.standing(&unit).unwrap_or(Standing::Fit),
        });
        standings.max().unwrap_or(Standing::Fit)
    }
}

/// Stands for a partition that may not exist yet.
fn part_of(whole: &Device, profile: &Profile) -> Device {
    let (resource, class) = (profile.resource.clone(), profile.class.clone());
    let mut part = Device { resource, class, parent: Some(whole.id.clone()), ..whole.clone() };
    part.attributes.remove("memory");
    let memory = profile.memory.and_then(|bytes| i64::try_from(bytes).ok());
    part.attributes.extend(memory.map(|bytes| ("memory".into(), Value::Integer(bytes))));
    part
}

/// How many parts of a profile the slots alone would allow.
fn most_that_fit(profile: &Profile) -> u32 {
    let mut starts = profile.starts.clone();
    starts.sort_unstable();
    let (mut count, mut free_from) = (0, 0);
    for start in starts {
        if start >= free_from {
            (count, free_from) = (count + 1, start + profile.size);
        }
    }
    count
}

fn slot_counters(slots: u64) -> Counters {
    let taken = (0..u64::BITS).filter(|slot| slots >> slot & 1 == 1);
    taken.map(|slot| (format!("slot-{slot}"), counter(1))).collect()
}

fn counter(value: u32) -> Counter {
    Counter { value: quantity::from_number(value.into()) }
}
