//! Finds sets of devices in which every two are linked.

use super::{Budget, Fabric, GaveUp, Listing, MAX_LISTED, Set, THOROUGH};

impl Fabric {
    /// Lists the largest sets.
    pub(super) fn list_cliques(&self) -> Result<Listing, GaveUp> {
        let mut sets = Vec::new();
        let Some(open) = self.linked_to_required(self.all.clone()) else {
            return Ok(Listing { sets, complete: true });
        };
        let (mut chosen, tried) = (self.required.clone(), Set::with_capacity(open.len()));
        let listed = self.grow(&mut chosen, open, tried, &mut sets, &mut self.budget(THOROUGH));
        if listed.is_err() && sets.is_empty() {
            sets.extend(self.find_clique(self.all.clone(), self.budget(THOROUGH))?);
        }
        Ok(Listing { complete: listed.is_ok() || sets.is_empty(), sets })
    }

    /// The devices of `open` that are linked to all named devices. `None` if the named devices are
    /// not all open and linked.
    fn linked_to_required(&self, mut open: Set) -> Option<Set> {
        for &named in &self.required {
            if !open.contains(named) {
                return None;
            }
            open.intersect_with(&self.neighbours[named]);
        }
        Some(open)
    }

    /// Bron and Kerbosch's search, with a pivot, less the branches that have too few devices.
    fn grow(
        &self,
        chosen: &mut Vec<usize>,
        mut open: Set,
        mut tried: Set,
        sets: &mut Vec<Vec<usize>>,
        budget: &mut Budget,
    ) -> Result<(), GaveUp> {
        budget.spend(1 + chosen.len())?;
        if self.lacking(chosen).any(|(lacks, group)| open.intersection_count(group) < lacks) {
            return Ok(());
        }
        let Some(pivot) = tried.minimum().or(open.minimum()) else {
            let mut set = chosen.clone();
            set.sort_unstable();
            sets.push(set);
            return if sets.len() < MAX_LISTED { Ok(()) } else { Err(GaveUp) };
        };
        for next in Vec::from_iter(open.difference(&self.neighbours[pivot])) {
            let near = &self.neighbours[next];
            chosen.push(next);
            self.grow(chosen, &open & near, &tried & near, sets, budget)?;
            chosen.pop();
            open.remove(next);
            tried.insert(next);
        }
        Ok(())
    }

    pub(super) fn find_clique(
        &self,
        among: Set,
        mut budget: Budget,
    ) -> Result<Option<Vec<usize>>, GaveUp> {
        let Some(mut open) = self.linked_to_required(among) else { return Ok(None) };
        let mut chosen = self.required.clone();
        if !self.complete(&mut chosen, open.clone(), &mut budget)? {
            return Ok(None);
        }
        // The set is made as large as possible, so that a policy has a choice.
        chosen.iter().for_each(|&at| open.intersect_with(&self.neighbours[at]));
        while let Some(next) = open.minimum() {
            chosen.push(next);
            open.intersect_with(&self.neighbours[next]);
        }
        chosen.sort_unstable();
        Ok(Some(chosen))
    }

    /// Adds devices of `open` until every quota is met, and says whether it could.
    ///
    /// This is Tomita's branch and bound: a linked set has at most one device of each colour.
    fn complete(
        &self,
        chosen: &mut Vec<usize>,
        mut open: Set,
        budget: &mut Budget,
    ) -> Result<bool, GaveUp> {
        let mut missing = 0;
        for (lacks, group) in self.lacking(chosen) {
            if open.intersection_count(group) < lacks {
                return Ok(false);
            } else if lacks == 0 {
                open.difference_with(group);
            }
            missing += lacks;
        }
        if missing == 0 {
            return Ok(true);
        }
        budget.spend(open.count_ones(..))?;
        let coloured = self.colour(open.clone()).into_iter().rev();
        for (next, _) in coloured.take_while(|&(_, colour)| colour >= missing) {
            chosen.push(next);
            if self.complete(chosen, &open & &self.neighbours[next], budget)? {
                return Ok(true);
            }
            chosen.pop();
            open.remove(next);
        }
        Ok(false)
    }

    /// Each device with a colour from 1 up, in that order. No two of one colour are linked.
    fn colour(&self, mut left: Set) -> Vec<(usize, usize)> {
        let (mut coloured, mut colour) = (Vec::new(), 0);
        while !left.is_clear() {
            colour += 1;
            let mut unlinked = left.clone();
            while let Some(next) = unlinked.minimum() {
                coloured.push((next, colour));
                left.remove(next);
                unlinked.remove(next);
                unlinked.difference_with(&self.neighbours[next]);
            }
        }
        coloured
    }
}
