//! What a job asks for, and which devices could meet it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Demand, Device, DeviceId, Inventory, Offer, and_list};

/// Met whole or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Request {
    /// A key is a class or a resource name. Each key is met from a single resource.
    pub resources: BTreeMap<String, u32>,
    /// Devices that it must get. They count towards a key that covers them.
    pub devices: BTreeSet<DeviceId>,
    /// For plugins, such as the image that an FPGA is to hold.
    #[serde(default, skip_serializing_if = "Options::is_empty")]
    pub options: Options,
}

pub type Options = BTreeMap<String, String>;

/// One way to read a request: how many devices of each resource.
type Plan<'a> = BTreeMap<&'a str, usize>;

impl Request {
    /// The devices from which it can be met, if those that are `usable` are enough.
    pub fn offer(&self, inventory: &Inventory, usable: impl Fn(usize) -> bool) -> Option<Offer> {
        self.offers(inventory, usable).next()
    }

    /// Every device that could go to it once all that are `usable` are free.
    pub(crate) fn reach(
        &self,
        inventory: &Inventory,
        usable: impl Fn(usize) -> bool,
    ) -> BTreeSet<usize> {
        let takes = |demand: Demand| {
            if demand.count == demand.required.len() { demand.required } else { demand.candidates }
        };
        self.offers(inventory, usable).flat_map(|offer| offer.demands).flat_map(takes).collect()
    }

    fn offers(
        &self,
        inventory: &Inventory,
        usable: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = Offer> {
        let devices = inventory.devices();
        let locate = |id| inventory.position(id).filter(|&at| usable(at));
        let named: Vec<usize> = self.devices.iter().filter_map(locate).collect();
        let plans = if named.len() == self.devices.len() { self.plans(inventory) } else { vec![] };
        plans.into_iter().filter_map(move |plan| {
            let demand = |(resource, count): (&str, usize)| {
                let fits = |at: &usize| devices[*at].resource == resource && usable(*at);
                let candidates: Vec<usize> = (0..devices.len()).filter(fits).collect();
                let required = named.iter().copied().filter(fits).collect();
                (candidates.len() >= count).then_some(Demand {
                    count,
                    share: None,
                    candidates,
                    required,
                })
            };
            let demands = plan.into_iter().map(demand).collect::<Option<_>>()?;
            Some(Offer { demands, options: self.options.clone(), ..Default::default() })
        })
    }

    /// Each way to give every key one resource, in the inventory's order.
    fn plans<'a>(&self, inventory: &'a Inventory) -> Vec<Plan<'a>> {
        let mut plans = vec![Plan::new()];
        for (key, count) in self.counts() {
            let resources = resources_of(inventory.devices().iter(), key);
            let with = |plan: &Plan<'a>, resource: &'a str| {
                let mut plan = plan.clone();
                *plan.entry(resource).or_default() += count;
                plan
            };
            plans = plans.iter().flat_map(|p| resources.iter().map(|r| with(p, r))).collect();
        }
        let mut counted = Plan::new();
        for device in self.devices.iter().filter_map(|id| inventory.get(id)) {
            if self.resources.keys().any(|key| device.answers_to(key)) {
                *counted.entry(&device.resource).or_default() += 1;
            } else {
                plans.iter_mut().for_each(|plan| *plan.entry(&device.resource).or_default() += 1);
            }
        }
        plans.retain(|plan| counted.iter().all(|(resource, n)| plan.get(resource) >= Some(n)));
        plans
    }

    /// The keys that ask for something.
    pub(crate) fn counts(&self) -> impl Iterator<Item = (&str, usize)> {
        let counts = self.resources.iter().map(|(key, &count)| (key.as_str(), count as usize));
        counts.filter(|&(_, count)| count > 0)
    }
}

/// The resources that a key covers, in the order in which they first appear.
pub(crate) fn resources_of<'a>(
    devices: impl Iterator<Item = &'a Device>,
    key: &str,
) -> Vec<&'a str> {
    let mut resources = Vec::new();
    for device in devices.filter(|device| device.answers_to(key)) {
        if !resources.contains(&device.resource.as_str()) {
            resources.push(&device.resource);
        }
    }
    resources
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = and_list(self.counts().map(|(key, count)| amount(count, key)));
        match (counts.is_empty(), self.devices.is_empty()) {
            (true, true) => f.write_str("no device"),
            (false, true) => f.write_str(&counts),
            (true, false) => f.write_str(&and_list(&self.devices)),
            (false, false) => write!(f, "{counts} with {}", and_list(&self.devices)),
        }
    }
}

/// `2 GPUs`, `1 nic`, `3 amd.com/gpu`.
pub(crate) fn amount(count: usize, key: &str) -> String {
    match (key, count) {
        ("gpu", 1) => "1 GPU".to_owned(),
        ("gpu", _) => format!("{count} GPUs"),
        _ => format!("{count} {key}"),
    }
}
