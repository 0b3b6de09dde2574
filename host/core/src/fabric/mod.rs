//! Finds sets of devices that a vendor's fabric joins.
//!
//! That takes exponential time on some made-up wirings, so each search has a budget of steps, and
//! says when it has used that up.

mod cliques;
mod connected;
mod consecutive;

use fixedbitset::FixedBitSet as Set;

use self::consecutive::Wiring;
use crate::{Inventory, Link, Selector};

/// Beyond this many, it is cheaper to search the free devices each time than to keep a list.
const MAX_LISTED: usize = 256;
/// A step looks at one device. Each search also gets the steps that it takes to build the graph,
/// which are enough where every device of a group is linked to every other.
const THOROUGH: usize = 500_000;
const QUICK: usize = 2_000;

/// A search used up its budget, so there may or may not be a set.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct GaveUp;

/// The links among the devices that a request could get, and what it needs of them.
#[derive(Debug)]
pub(crate) struct Fabric {
    /// By position in the inventory.
    neighbours: Vec<Set>,
    /// How many devices are needed from each group. The groups do not overlap.
    quotas: Vec<(usize, Set)>,
    required: Vec<usize>,
    all: Set,
    /// Whether every two devices of a set need a link. If not, a path within the set is enough.
    every_pair: bool,
    /// What a set of consecutive devices must meet besides.
    wiring: Option<Wiring>,
}

/// Sets of devices, from each of which any choice meets a request.
pub(crate) struct Listing {
    /// Each is ascending.
    pub sets: Vec<Vec<usize>>,
    /// Whether there are no others.
    pub complete: bool,
}

struct Budget(usize);

impl Budget {
    fn spend(&mut self, steps: usize) -> Result<(), GaveUp> {
        self.0 = self.0.checked_sub(steps).ok_or(GaveUp)?;
        Ok(())
    }
}

impl Fabric {
    /// `quotas` are counts, each with the positions of the devices that it is taken from. `regained`
    /// are the links that split cards will have once they are whole.
    pub fn new(
        inventory: &Inventory,
        select: &Selector,
        quotas: &[(usize, Vec<usize>)],
        required: Vec<usize>,
        regained: &[&Link],
    ) -> Self {
        let devices = inventory.devices();
        let empty = Set::with_capacity(devices.len());
        let mut links = vec![empty.clone(); devices.len()];
        let counts = |link: &&Link| match &select.connected_by {
            Some(kind) if !select.needs_consecutive() => link.kind.eq_ignore_ascii_case(kind),
            _ => link.is_fabric(),
        };
        for link in inventory.links().iter().chain(regained.iter().copied()).filter(counts) {
            links[link.a].insert(link.b);
            links[link.b].insert(link.a);
        }
        let successions = select.needs_consecutive().then(|| consecutive::successions(devices));
        let adjacent = successions.as_ref().unwrap_or(&links);
        let set_of = |members: &mut dyn Iterator<Item = usize>| {
            let mut set = empty.clone();
            set.extend(members);
            set
        };
        let all = set_of(&mut quotas.iter().flat_map(|(_, group)| group).copied());
        // A partition has the links of its card, and is joined to the card's other partitions.
        let parts_of = |card| inventory.overlaps().parts_of(card).iter().copied();
        let near = |a: usize| {
            if !all[a] {
                return empty.clone();
            }
            let card = devices[a].parent.as_ref();
            let card_at = card.and_then(|id| inventory.position(id));
            let direct = &adjacent[a] | &adjacent[card_at.unwrap_or(a)];
            // A linked device that is not a card has no parts.
            let cards = direct.ones().map(|at| &devices[at].id).chain(card);
            let mut near = set_of(&mut cards.flat_map(parts_of));
            near.union_with(&direct);
            near.intersect_with(&all);
            near.remove(a);
            near
        };
        let quota =
            |(count, group): &(usize, Vec<usize>)| (*count, set_of(&mut group.iter().copied()));
        Self {
            neighbours: (0..devices.len()).map(near).collect(),
            quotas: quotas.iter().map(quota).collect(),
            required,
            wiring: if select.needs_consecutive() { Wiring::among(&all, links) } else { None },
            all,
            every_pair: select.linked,
        }
    }

    /// Lists the sets that would do. The list has at least one set if there is any.
    pub fn list(&self) -> Result<Listing, GaveUp> {
        if self.every_pair { self.list_cliques() } else { self.list_connected() }
    }

    /// One set among the `free` devices, if a short search finds it.
    pub fn find_among(&self, free: impl Fn(usize) -> bool) -> Option<Vec<usize>> {
        let mut open = Set::with_capacity(self.all.len());
        open.extend(self.all.ones().filter(|&at| free(at)));
        let find = if self.every_pair { Self::find_clique } else { Self::find_connected };
        find(self, open, self.budget(QUICK)).ok()?
    }

    /// False if a device is sure to be in no set, beside those that the request names.
    pub fn could_include(&self, at: usize) -> bool {
        !self.every_pair
            || self.required.iter().all(|&named| named == at || self.neighbours[named][at])
    }

    fn budget(&self, steps: usize) -> Budget {
        Budget(steps + self.all.count_ones(..).pow(2))
    }

    /// For each group: how many more it must give, and its devices.
    fn lacking(&self, chosen: &[usize]) -> impl Iterator<Item = (usize, &Set)> {
        self.quotas.iter().map(move |(count, group)| {
            (count.saturating_sub(chosen.iter().filter(|&&at| group[at]).count()), group)
        })
    }
}
