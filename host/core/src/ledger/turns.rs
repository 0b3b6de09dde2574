//! Who can be served now, and with what.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::lines::{Lines, Requirements};
use super::precedence::{Candidate, Order};
use super::round::Round;
use super::{Availability, Ledger, Pool};
use crate::{EligibleDevices, Impossible, Lease, LeaseId, Request, Situation, WHOLE};

impl Ledger {
    /// The devices that a new lease could have now.
    pub fn eligible(
        &self,
        lease: &Lease,
        now: SystemTime,
        order: Order<'_>,
    ) -> Option<EligibleDevices> {
        let (room, requirements) = (self.room(lease.within), self.requirements(lease));
        if requirements.usable.is_empty() || !requirements.fits(&|at| room[at]) {
            // A request for no device never waits.
            let alternatives = requirements.alternatives.iter();
            return EligibleDevices::of(&lease.request, alternatives, &|_| 0, |_| true);
        }
        let candidates = self.candidates(lease.within, Some(lease), &room);
        let mut round = Round::new(self, lease.within, candidates, room, now, order);
        while let Some(candidate) = round.next() {
            if candidate.lease.id == lease.id {
                return round.eligible(&candidate);
            }
            round.hold_back(&candidate);
        }
        None
    }

    /// What a user's request would be offered if nobody waited. With `among`, exactly those devices
    /// count as free, even if they belong to a cluster manager.
    pub fn eligible_among(
        &self,
        request: &Request,
        among: Option<&[usize]>,
    ) -> Option<EligibleDevices> {
        let free = self.room(None);
        let room =
            |at: usize| among.map_or(free[at], |among| WHOLE * u32::from(among.contains(&at)));
        let alternatives = match among {
            Some(among) => request.alternatives(&self.inventory, &self.capacity_among(among)),
            None => self.alternatives(request, None, None),
        };
        EligibleDevices::of(request, alternatives.iter(), &room, |at| {
            self.availability[at] != Availability::Degraded
        })
    }

    /// Refuses a request if the search for a linked set among these devices gives up.
    pub fn decide_among(&self, request: &Request, among: &[usize]) -> Result<(), Impossible> {
        let alternatives =
            request.search_alternatives(&self.inventory, &self.capacity_among(among));
        alternatives.map(drop).map_err(|_| Impossible::undecided(request, &self.inventory))
    }

    fn capacity_among(&self, among: &[usize]) -> impl Fn(usize) -> u32 {
        move |at| if among.contains(&at) { self.capacity_of(None, at) } else { 0 }
    }

    /// A waiter that can be served now.
    pub(crate) fn next_turn(
        &self,
        now: SystemTime,
        order: Order<'_>,
    ) -> Option<(LeaseId, EligibleDevices)> {
        self.lines.keys().find_map(|&pool| {
            let room = self.room(pool);
            let candidates = self.candidates(pool, None, &room);
            // If nobody fits, the order does not matter, so no policy is called.
            if !candidates.iter().any(|candidate| candidate.fits) {
                return None;
            }
            let mut round = Round::new(self, pool, candidates, room, now, order);
            while round.can_serve_more() {
                let candidate = round.next()?;
                if let Some(eligible) = round.eligible(&candidate) {
                    return Some((candidate.lease.id, eligible));
                }
                round.hold_back(&candidate);
            }
            None
        })
    }

    /// The waiters that may go next, oldest first. If a queue has too many, every account's oldest
    /// waiter is included before any account's second.
    pub(super) fn candidates<'a>(
        &'a self,
        pool: Pool,
        newcomer: Option<&'a Lease>,
        room: &[u32],
    ) -> Vec<Candidate<'a>> {
        let mut by_queue: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for (account, waiters) in self.lines.get(&pool).into_iter().flat_map(Lines::accounts) {
            let window = waiters.window(|it| it.fits(&|at| room[at])).enumerate();
            let window = window.map(|(depth, (id, it))| ((depth, id), account, it));
            by_queue.entry(&account.queue).or_default().extend(window);
        }
        let candidate = |lease, account, requirements: Arc<Requirements>| Candidate {
            fits: requirements.fits(&|at| room[at]),
            reason: String::new(),
            lease,
            account,
            requirements,
        };
        let mut candidates = Vec::new();
        for mut windows in by_queue.into_values() {
            windows.sort_unstable_by_key(|&(depth_and_age, ..)| depth_and_age);
            // One place is left for a newcomer.
            windows.truncate(Situation::MOST_WAITERS - 1);
            for ((_, id), account, requirements) in windows {
                let Some(lease) = self.get(id) else { continue };
                candidates.push(candidate(lease, account.clone(), requirements.clone()));
            }
        }
        candidates
            .extend(newcomer.map(|new| candidate(new, self.account(new), self.requirements(new))));
        candidates.sort_unstable_by_key(|candidate| candidate.lease.id);
        candidates
    }
}
