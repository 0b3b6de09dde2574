//! Waiting in order.
//!
//! A waiter keeps every device that it could use from all later requests. So none starves, and a
//! request for other devices is not held up.

use std::collections::{BTreeMap, BTreeSet};

use super::{Fitness, Ledger, Pool};
use crate::{LeaseId, Offer, Request};

/// Where a request stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// From 1, among the waiters that want any of the same devices.
    pub position: usize,
    /// The leases that hold devices which it could use.
    pub holders: Vec<LeaseId>,
}

impl Ledger {
    /// The devices that a request could have now without passing an older one.
    pub fn offer(&self, id: LeaseId, request: &Request, within: Pool) -> Option<Offer> {
        let mut open = self.free(within);
        for (_, older) in self.heads(within).into_iter().take_while(|&(head, _)| head < id) {
            if !self.keep_for(older, within, &mut open) {
                break;
            }
        }
        self.offer_from(request, |at| open[at])
    }

    /// What a request would be offered if these devices of the node were free, and no others.
    pub fn offer_among(&self, request: &Request, free: impl Fn(usize) -> bool) -> Option<Offer> {
        self.offer_from(request, |at| self.usable(None, at) && free(at))
    }

    fn offer_from(&self, request: &Request, open: impl Fn(usize) -> bool) -> Option<Offer> {
        let fit = |at: usize| self.fitness[at] == Fitness::Fit;
        // Another vendor's healthy devices come before this one's doubtful ones.
        let mut offer = request
            .offer(&self.inventory, |at| open(at) && fit(at))
            .or_else(|| request.offer(&self.inventory, &open))?;
        offer.favour(fit);
        offer.last_resort = offer
            .demands
            .iter()
            .flat_map(|demand| &demand.candidates)
            .copied()
            .filter(|&at| !fit(at))
            .collect();
        Some(offer)
    }

    /// A waiter that can be served now.
    pub fn next_turn(&self) -> Option<(LeaseId, Offer)> {
        self.lines.keys().find_map(|&pool| {
            let mut open = self.free(pool);
            for (id, request) in self.heads(pool) {
                if let Some(offer) = self.offer_from(request, |at| open[at]) {
                    return Some((id, offer));
                }
                // Only a request for no device could go now, and that never waits.
                if !self.keep_for(request, pool, &mut open) {
                    break;
                }
            }
            None
        })
    }

    /// Where a request with this id stands, or would.
    pub fn place(&self, id: LeaseId, request: &Request, within: Pool) -> Place {
        let reach = self.reach(request, within);
        let lines = self.lines.get(&within).into_iter().flatten();
        let rivals = lines.filter(|(other, _)| !self.reach(other, within).is_disjoint(&reach));
        let ahead: usize = rivals.map(|(_, line)| line.range(..id).count()).sum();
        Place { position: ahead + 1, holders: self.holders_of(&reach, within) }
    }

    /// Where every waiter stands, in one pass over the queue.
    pub fn places(&self) -> BTreeMap<LeaseId, Place> {
        let mut places = BTreeMap::new();
        for (&pool, lines) in &self.lines {
            let reaches: Vec<_> = lines.keys().map(|request| self.reach(request, pool)).collect();
            let mut waiters = BTreeMap::new();
            for (line, reach) in lines.values().zip(&reaches) {
                waiters.extend(line.iter().map(|&id| (id, reach)));
            }
            // The waiters so far, counted by the devices that they could use.
            let mut passed: BTreeMap<&BTreeSet<usize>, usize> = BTreeMap::new();
            for (id, reach) in waiters {
                let rivals = passed.iter().filter(|(other, _)| !other.is_disjoint(reach));
                let position = 1 + rivals.map(|(_, count)| count).sum::<usize>();
                places.insert(id, Place { position, holders: self.holders_of(reach, pool) });
                *passed.entry(reach).or_default() += 1;
            }
        }
        places
    }

    /// The first waiter of each line, oldest first.
    fn heads(&self, pool: Pool) -> Vec<(LeaseId, &Request)> {
        let lines = self.lines.get(&pool).into_iter().flatten();
        let mut heads: Vec<_> =
            lines.filter_map(|(request, line)| Some((*line.first()?, request))).collect();
        heads.sort_unstable_by_key(|&(id, _)| id);
        heads
    }

    fn free(&self, pool: Pool) -> Vec<bool> {
        let ready = |at: usize| matches!(self.fitness[at], Fitness::Fit | Fitness::Doubtful);
        let open = |at: usize| pool.is_some() || (!self.paused && ready(at));
        let free =
            |at| open(at) && self.usable(pool, at) && self.holders_in(pool, at).next().is_none();
        (0..self.holders.len()).map(free).collect()
    }

    /// Empty for a waiter whose devices have gone, which therefore holds up nobody.
    fn reach(&self, request: &Request, pool: Pool) -> BTreeSet<usize> {
        request.reach(&self.inventory, |at| self.usable(pool, at))
    }

    /// False if that leaves nothing open.
    fn keep_for(&self, request: &Request, pool: Pool, open: &mut [bool]) -> bool {
        self.reach(request, pool).into_iter().for_each(|at| open[at] = false);
        open.contains(&true)
    }

    fn holders_of(&self, reach: &BTreeSet<usize>, pool: Pool) -> Vec<LeaseId> {
        let holders: BTreeSet<_> = reach.iter().flat_map(|&at| self.holders_in(pool, at)).collect();
        holders.into_iter().collect()
    }
}
