//! The changes of a card that could be made for a waiting request.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Card, Part, Profile, Site, Slots, Step};
use crate::{Device, DeviceId, Inventory, Link, Value};

/// A card that may be split and joined for requests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OnDemand {
    pub id: DeviceId,
    pub card: Card,
    /// The parts that give way when they are idle.
    pub removable: BTreeSet<Site>,
    /// The far end and the kind of each link that it had when it was whole. A split card may have none.
    pub links: BTreeSet<(DeviceId, String)>,
    /// Why such changes cannot be made for now. Requests that need one wait, and hold nothing back.
    pub pauses: BTreeMap<Aim, String>,
}

/// What a change is for. A card that fails at one may well manage the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Aim {
    Split,
    Join,
}

impl Aim {
    pub const ALL: [Self; 2] = [Self::Split, Self::Join];

    pub fn of(steps: &[Step]) -> Self {
        if steps.iter().any(|it| matches!(it, Step::Create(_))) { Self::Split } else { Self::Join }
    }
}

/// Makes one part, or makes a card whole.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    /// The card's position.
    pub card: usize,
    /// Stands for each device that the change brings.
    pub device: Device,
    /// How many devices it brings.
    pub count: usize,
    /// Whether it makes the card whole.
    pub joins: bool,
    /// Whether only a request that names its resource may have it.
    pub special: bool,
    /// The links that the card then has again.
    pub links: Vec<Link>,
    pub slots: Slots,
    /// How many changes of this kind the card can take together.
    pub most: usize,
    /// The positions of the devices that must be free.
    pub in_the_way: Vec<usize>,
    /// False while the inventory and the card's description disagree.
    pub is_current: bool,
    pub steps: Vec<Step>,
    pub cost: Cost,
}

/// The lowest is the best. The fields are in their order of importance.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    splits_whole_card: bool,
    removed: usize,
    loss: Vec<(u32, usize)>,
    memory: Option<u64>,
    /// Of two profiles with the same memory, the smaller is the one of which a card can have more.
    most: Reverse<u32>,
    start: Reverse<u32>,
}

impl OnDemand {
    /// Why one of its changes cannot be made for now.
    pub(crate) fn pause_of(&self, change: &Change) -> Option<&String> {
        self.pauses.get(&Aim::of(&change.steps))
    }

    /// Every change that only removable parts are in the way of. `is_usable` says whether the card
    /// can be leased whole as it is.
    pub(crate) fn changes(&self, inventory: &Inventory, is_usable: bool) -> Vec<Change> {
        let Some(at) = inventory.position(&self.id) else { return Vec::new() };
        let whole = &inventory.devices()[at];
        let mut changes = Vec::new();
        // A request could not tell such parts from whole cards.
        for profile in self.card.profiles.iter().filter(|it| it.resource != whole.resource) {
            let make = |&start| self.making(inventory, at, profile, start);
            changes.extend(profile.starts.iter().filter_map(make));
        }
        if !is_usable {
            let link = |(other, kind): &(DeviceId, String)| {
                let (b, kind) = (inventory.position(other)?, kind.clone());
                Some(Link { a: at, b, kind, count: 1, bandwidth: None })
            };
            let links = self.links.iter().filter_map(link).collect();
            let join = self.clearing(inventory, at, Slots::MAX, None);
            changes.extend(join.map(|join| Change { links, ..join }));
        }
        changes
    }

    fn making(
        &self,
        inventory: &Inventory,
        at: usize,
        profile: &Profile,
        start: u32,
    ) -> Option<Change> {
        let (card, slots) = (&self.card, profile.slots_at(start));
        let is_listed = |part: &&Part| part.devices.iter().any(|id| inventory.get(id).is_some());
        let twins = || card.parts.iter().filter(|it| it.site.profile == profile.name);
        let most = (profile.most as usize).saturating_sub(twins().filter(is_listed).count());
        if most == 0 || card.slots_under(twins().filter(is_listed)) & slots != 0 {
            return None;
        }
        let change = self.clearing(inventory, at, slots, Some(profile.site(start)))?;
        let (resource, class) = (profile.resource.clone(), profile.class.clone());
        let mut device = Device { resource, class, ..change.device };
        device.attributes.remove("memory");
        let memory = profile.memory.and_then(|bytes| i64::try_from(bytes).ok());
        device.attributes.extend(memory.map(|bytes| ("memory".into(), Value::Integer(bytes))));
        let cost = Cost {
            splits_whole_card: card.is_whole(),
            loss: card.loss(card.slots_under(&card.parts), slots),
            memory: profile.memory,
            most: Reverse(profile.most),
            start: Reverse(start),
            ..change.cost
        };
        let (count, special) = (profile.devices as usize, profile.special);
        Some(Change { device, count, special, most, cost, ..change })
    }

    /// Removes the parts on some slots, and then makes `site`, or without one makes the card whole.
    fn clearing(
        &self,
        inventory: &Inventory,
        at: usize,
        slots: Slots,
        site: Option<Site>,
    ) -> Option<Change> {
        let card = &self.card;
        let sites = card.parts.iter().map(|part| &part.site);
        let remove = Vec::from_iter(sites.filter(|it| card.slots_of(it) & slots != 0).cloned());
        if !remove.iter().all(|site| self.removable.contains(site)) {
            return None;
        }
        let (joins, cost) = (site.is_none(), Cost { removed: remove.len(), ..Cost::default() });
        let steps = card.steps(remove, !joins, Vec::from_iter(site));
        let ids = card.in_the_way(&self.id, &steps);
        let in_the_way = Vec::from_iter(ids.iter().filter_map(|id| inventory.position(id)));
        Some(Change {
            card: at,
            device: inventory.devices()[at].clone(),
            count: 1,
            joins,
            special: false,
            links: Vec::new(),
            slots,
            most: 1,
            is_current: in_the_way.len() == ids.len() && !steps.is_empty(),
            in_the_way,
            steps,
            cost,
        })
    }
}
