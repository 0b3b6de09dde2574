//! Finds sets of devices that are connected among themselves, like neighbours on a ring or a mesh.
//!
//! A part of such a set need not be connected, so each set has exactly the size that is asked for.

use super::{Budget, Fabric, GaveUp, Listing, MAX_LISTED, Set, THOROUGH};

struct Search<'a> {
    fabric: &'a Fabric,
    budget: Budget,
    sets: Vec<Vec<usize>>,
    /// It stops once it has this many sets.
    most: usize,
}

impl Fabric {
    pub(super) fn list_connected(&self) -> Result<Listing, GaveUp> {
        let (sets, outcome) = self.connected(self.all.clone(), self.budget(THOROUGH), MAX_LISTED);
        if sets.is_empty() && outcome.is_err() {
            return Err(GaveUp);
        }
        Ok(Listing { complete: outcome.is_ok() && sets.len() < MAX_LISTED, sets })
    }

    pub(super) fn find_connected(
        &self,
        among: Set,
        budget: Budget,
    ) -> Result<Option<Vec<usize>>, GaveUp> {
        let (mut sets, outcome) = self.connected(among, budget, 1);
        outcome.map(|()| sets.pop())
    }

    fn connected(
        &self,
        open: Set,
        budget: Budget,
        most: usize,
    ) -> (Vec<Vec<usize>>, Result<(), GaveUp>) {
        let mut search = Search { fabric: self, budget, sets: Vec::new(), most };
        let outcome = search.grow(&mut Vec::new(), open);
        (search.sets, outcome)
    }

    fn neighbours_of(&self, members: impl Iterator<Item = usize>, among: &Set) -> Set {
        let mut near = Set::with_capacity(among.len());
        members.for_each(|at| near.union_with(&self.neighbours[at]));
        &near & among
    }

    /// The devices of `open` that are at most `hops` links from those in `first`, through `open`.
    fn within_reach(&self, first: &Set, open: &Set, hops: usize) -> Set {
        let (mut reached, mut latest) = (first.clone(), first.clone());
        for _ in 0..hops {
            latest = self.neighbours_of(latest.ones(), open);
            latest.difference_with(&reached);
            if latest.is_clear() {
                break;
            }
            reached.union_with(&latest);
        }
        reached
    }
}

impl Search<'_> {
    fn record(&mut self, mut set: Vec<usize>) {
        set.sort_unstable();
        if self.fabric.wiring.as_ref().is_none_or(|wiring| wiring.connects(&set)) {
            self.sets.push(set);
        }
    }

    /// Finds the sets that add devices of `open` to the connected ones that are `chosen`. Each
    /// neighbour is first taken and then left out, so no set is found twice.
    fn grow(&mut self, chosen: &mut Vec<usize>, mut open: Set) -> Result<(), GaveUp> {
        let fabric = self.fabric;
        let awaited =
            Vec::from_iter(fabric.required.iter().copied().filter(|it| !chosen.contains(it)));
        let counted = [&chosen[..], &awaited].concat();
        if !awaited.iter().all(|&at| open[at]) {
            return Ok(());
        }
        let mut missing = awaited.len();
        for (lacks, group) in fabric.lacking(&counted) {
            missing += lacks;
            if lacks == 0 {
                open.difference_with(group);
            }
        }
        open.extend(awaited.iter().copied());
        if missing == 0 {
            self.record(chosen.clone());
            return Ok(());
        }
        while self.sets.len() < self.most {
            self.budget.spend(1 + open.count_ones(..))?;
            let near = if chosen.is_empty() {
                open.clone()
            } else {
                fabric.neighbours_of(chosen.iter().copied(), &open)
            };
            let mut reach = fabric.within_reach(&near, &open, missing - 1);
            let reaches_awaited = awaited.iter().all(|&at| reach[at]);
            awaited.iter().for_each(|&at| reach.remove(at));
            let has_enough = fabric
                .lacking(&counted)
                .all(|(lacks, group)| reach.intersection_count(group) >= lacks);
            let named = awaited.iter().copied().find(|&at| near[at]);
            let Some(next) = named.or(near.minimum()) else { break };
            if !reaches_awaited || !has_enough {
                break;
            }
            if !chosen.is_empty() && awaited.len() + reach.count_ones(..) == missing {
                // No choice is left, as when a request wants every device.
                self.record(counted.into_iter().chain(reach.ones()).collect());
                break;
            }
            open.remove(next);
            chosen.push(next);
            self.grow(chosen, open.clone())?;
            chosen.pop();
        }
        Ok(())
    }
}
