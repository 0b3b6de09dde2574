//! The alternatives that count on devices which a change of a card has yet to bring.
//!
//! Such an alternative fits when the devices in the way of enough changes are free, and holds those
//! back like any others. It never makes an offer: the change is made first.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Alternative, Need};
use crate::partitions::{Change, Slots};
use crate::{Amount, CardShare, Inventory, Request, Selector, WHOLE, size};

impl Need {
    pub(super) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.makeable.iter().map(|(change, _)| &**change)
    }

    /// The devices that must be free for any of its changes.
    pub(super) fn in_the_way(&self) -> impl Iterator<Item = usize> {
        self.changes().flat_map(|it| it.in_the_way.iter().copied())
    }

    /// Its candidates, and the card of each change, with the thousandths that the request takes.
    pub(super) fn with_cards(&self) -> impl Iterator<Item = (usize, u32)> {
        let cards = self.makeable.iter().map(|(change, takes)| (change.card, *takes));
        self.candidates.iter().copied().chain(cards)
    }

    /// The most that one of its devices takes of a card that is split on demand.
    pub(super) fn most_of_a_card(&self, inventory: &Inventory) -> Option<(CardShare, Amount)> {
        let own = self.candidates.iter().map(|&(at, takes)| (inventory.card_share(at), takes));
        let made = self.makeable.iter();
        let made = made.map(|(it, takes)| (inventory.share_of_card(it.card, &it.device), *takes));
        let with_amount = |(card, takes): (Option<CardShare>, u32)| {
            let amount = card.as_ref()?.for_part(takes);
            Some((card?, amount))
        };
        own.chain(made).filter_map(with_amount).max_by_key(|(_, amount)| amount.0)
    }

    /// The changes that nothing is in the way of.
    fn open_changes(&self, room: &impl Fn(usize) -> u32) -> impl Iterator<Item = &Change> {
        self.changes().filter(move |it| it.in_the_way.iter().all(|&at| room(at) == WHOLE))
    }

    /// The cards that changes would make whole.
    pub(super) fn open_cards(&self, room: &impl Fn(usize) -> u32) -> impl Iterator<Item = usize> {
        self.open_changes(room).filter(|it| it.joins).map(|it| it.card)
    }

    /// The changes that make up for the devices that it lacks, the best first. `None` if those that
    /// are `allowed` are too few.
    pub(super) fn missing(
        &self,
        room: &impl Fn(usize) -> u32,
        allowed: &impl Fn(&Change) -> bool,
    ) -> Option<Vec<&Change>> {
        let mut open = Vec::from_iter(self.open_changes(room).filter(|it| allowed(it)));
        let is_there = |named: usize| self.open(room).any(|(at, _)| at == named);
        let mut named = Vec::new();
        for &card in self.required.iter().filter(|&&at| !is_there(at)) {
            named.push(open.remove(open.iter().position(|it| it.joins && it.card == card)?));
        }
        let lacking = self.count.saturating_sub(self.open(room).count() + named.len());
        // If placements overlap, the best ones may be too few. The first ones are then the most.
        let picked = pick(&open, lacking).or_else(|| {
            open.sort_by_key(|it| it.slots);
            pick(&open, lacking)
        });
        named.extend(picked?);
        Some(named)
    }

    /// What a need with changes holds back. See [`Alternative::holds_back`].
    pub(super) fn held_for_changes(&self, open: &impl Fn(usize) -> u32) -> Vec<usize> {
        let has_choice = self.count > self.required.len();
        let (mut held, changes) = match self.missing(open, &|_| true) {
            Some(changes) => (Vec::from_iter(self.open(open).map(|(at, _)| at)), changes),
            None => (self.positions().collect(), self.changes().collect()),
        };
        held.retain(|at| has_choice || self.required.contains(at));
        held.extend(changes.into_iter().flat_map(|it| &it.in_the_way));
        held
    }
}

/// Whether two of these resources come from the cards that the changes are about. A change for one
/// could then take what the other counts on, so no change is made for such a request.
pub(super) fn compete<'a>(
    resources: impl Iterator<Item = &'a str>,
    inventory: &Inventory,
    changes: &[Arc<Change>],
) -> bool {
    let is_affected = |resource: &&str| {
        let offers = |it: &Arc<Change>| {
            [&it.device, &inventory.devices()[it.card]].map(|it| it.resource == *resource)
        };
        changes.iter().flat_map(offers).any(|is_offered| is_offered)
    };
    !changes.is_empty() && resources.filter(is_affected).count() > 1
}

/// The first changes that go together and bring `count` devices.
fn pick<'a>(changes: &[&'a Change], mut count: usize) -> Option<Vec<&'a Change>> {
    let (mut picked, mut cards) = (Vec::new(), BTreeMap::<usize, (Slots, usize)>::new());
    for &change in changes {
        let (taken, made) = cards.entry(change.card).or_default();
        if count > 0 && *taken & change.slots == 0 && *made < change.most {
            (*taken, *made) = (*taken | change.slots, *made + 1);
            count = count.saturating_sub(change.count);
            picked.push(change);
        }
    }
    (count == 0).then_some(picked)
}

impl Alternative {
    pub fn needs_change(&self) -> bool {
        self.needs.iter().any(|need| !need.makeable.is_empty())
    }

    /// A copy without the parts of cards that are split on demand, if it has any and can do without
    /// them. A limit on the cards may allow only the other parts.
    pub(super) fn with_fixed_parts(&self, inventory: &Inventory) -> Option<Self> {
        let is_fixed = |at: usize| inventory.card_share(at).is_none();
        if self.needs_change() || self.needs.iter().flat_map(Need::positions).all(is_fixed) {
            return None;
        }
        self.narrowed(|_, at, _| is_fixed(at))
    }

    /// Every change that it could use.
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.needs.iter().flat_map(Need::changes)
    }

    /// The change to make first, if the request would then lack nothing but further changes.
    pub fn next_change(
        &self,
        room: &impl Fn(usize) -> u32,
        allowed: &impl Fn(&Change) -> bool,
    ) -> Option<&Change> {
        if !self.fits(room) {
            return None;
        }
        let linked = self.fabric.as_ref().and_then(|fabric| self.search(fabric, room));
        let is_linked = |it: &Change| {
            linked.as_ref().is_none_or(|set| set.changes().any(|c| c.card == it.card))
        };
        let need = self.needs.iter().find(|need| !need.makeable.is_empty())?;
        need.missing(room, &|it| allowed(it) && is_linked(it))?.first().copied()
    }
}

impl Request {
    /// Whether any of these changes brings a device of a kind that the request asks for.
    pub(crate) fn could_use(&self, changes: &[Arc<Change>]) -> bool {
        changes.iter().any(|it| {
            self.counts().any(|(key, _)| it.device.answers_to(key))
                || (it.joins && self.devices.contains(&it.device.id))
        })
    }

    /// The thousandths that the request would take of a new part, if that part would do.
    pub(super) fn takes_new_part(&self, inventory: &Inventory, change: &Change) -> Option<u32> {
        let Selector { min_memory, attributes, .. } = &self.select;
        let of_card = Selector { min_memory: None, attributes: Vec::new(), ..self.select.clone() };
        let suffices = |least| change.device.memory().is_some_and(|it| size::suffices(it, least));
        let would_do = self.part.is_none()
            && (!change.special || self.resources.contains_key(&change.device.resource))
            && !self.select.needs_links()
            && attributes.iter().all(|it| it.holds_for(&change.device.attributes))
            && min_memory.is_none_or(suffices)
            && of_card.takes(inventory, change.card);
        would_do.then_some(WHOLE)
    }
}
