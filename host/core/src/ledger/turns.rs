//! Who can be served now, and with what.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::lines::{Lines, Rank, Requirements, Turn};
use super::precedence::{Candidate, Order};
use super::round::Round;
use super::{Availability, Conflict, Ledger, Pool};
use crate::{
    Choice, EligibleDevices, Impossible, Lease, LeaseId, Nomination, Now, Request, Situation, WHOLE,
};

/// Chooses a lease's devices by its policy.
pub type Place<'a> = &'a mut dyn FnMut(&Ledger, EligibleDevices, &Lease) -> Choice;

/// The next change that the scheduler wants.
#[allow(clippy::large_enum_variant, reason = "it is handled at once, and not kept")]
pub(crate) enum Action {
    Start(LeaseId, EligibleDevices),
    /// Grants the devices at these positions, which were promised to a lease for this reason.
    StartOn(LeaseId, Vec<usize>, String),
    Nominate(LeaseId, Nomination),
    Preempt {
        victim: LeaseId,
        waiter: LeaseId,
    },
    /// Puts a nominated waiter back in its line.
    Withdraw(LeaseId),
    /// Preempts a job for a booking or for maintenance.
    End {
        victim: LeaseId,
        needed_for: Conflict,
    },
    /// Gives a booking other devices.
    Move {
        id: LeaseId,
        request: Request,
        eligible: EligibleDevices,
        cause: MoveCause,
    },
    /// Ends a booking whose time has passed before it could begin.
    Lapse(LeaseId),
}

/// Why a booking gets other devices.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MoveCause {
    Failed,
    /// A lease that cannot be preempted may still have one of its devices when it begins.
    Late,
    /// It would have to preempt a job.
    InUse,
}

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
        let mut own = None;
        while let Some(candidate) = round.next() {
            if candidate.lease.id != lease.id {
                round.hold_back(&candidate);
                continue;
            }
            let eligible = round.eligible(&candidate);
            if eligible.is_some() || !self.queues.may_exceed(lease) {
                return eligible;
            }
            own = Some(candidate);
        }
        round.eligible_beyond_limit(&own?)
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

    /// What to do next, if anything. Promises that have been made come before new ones.
    pub(crate) fn next_action(
        &self,
        now: Now,
        order: Order<'_>,
        place: Place<'_>,
    ) -> Option<Action> {
        self.promised_action(now.time)
            .or_else(|| self.lines.keys().find_map(|&pool| self.next_in(pool, now, order, place)))
    }

    /// What to do next for the bookings, the scheduled maintenance and the nominated waiters.
    pub(crate) fn promised_action(&self, now: SystemTime) -> Option<Action> {
        self.calendar_action(now).or_else(|| self.nomination_action(now))
    }

    /// The next time at which [`next_action`](Self::next_action) may change by itself.
    pub(crate) fn next_event(&self, now: SystemTime) -> Option<SystemTime> {
        self.next_on_calendar(now).into_iter().chain(self.next_for_preemption(now)).min()
    }

    fn next_in(&self, pool: Pool, now: Now, order: Order<'_>, place: Place<'_>) -> Option<Action> {
        let room = self.room(pool);
        let candidates = self.candidates(pool, None, &room);
        // If nobody can start, the order does not matter, so no policy is called.
        if !candidates.iter().any(|it| it.fits) && !self.has_victims(pool) {
            return None;
        }
        let mut round = Round::new(self, pool, candidates, room, now.time, order);
        let mut over_limit = Vec::new();
        while (round.can_serve_more() || !over_limit.is_empty())
            && let Some(candidate) = round.next()
        {
            if let Some(eligible) = round.eligible(&candidate) {
                return Some(Action::Start(candidate.lease.id, eligible));
            }
            if let Some(nomination) = round.nomination(&candidate, now.uptime, place) {
                return Some(Action::Nominate(candidate.lease.id, nomination));
            }
            round.hold_back(&candidate);
            if candidate.fits && self.queues.may_exceed(candidate.lease) {
                over_limit.push(candidate);
            }
        }
        over_limit
            .iter()
            .find_map(|it| Some(Action::Start(it.lease.id, round.eligible_beyond_limit(it)?)))
    }

    pub(super) fn has_victims(&self, pool: Pool) -> bool {
        pool.is_none() && !self.paused && !self.preemptible.is_empty()
    }

    /// A waiter that is about to be served may use the turn of another of its user's. This returns
    /// that other one with the waiter's place, and the place that the waiter has used.
    pub(crate) fn trade(&self, waiter: &Lease) -> Option<(Lease, LeaseId)> {
        if waiter.terms.front || waiter.nomination.is_some() {
            return None;
        }
        let (rank, waiters) =
            (Rank::of(waiter), self.lines.get(&waiter.within)?.of(&self.account(waiter))?);
        let turn = waiters.all.contains_key(&rank).then(|| waiters.turn_of(rank))?;
        let mut other = self.get(turn.owner).filter(|it| it.id != waiter.id)?.clone();
        other.terms.place = Some(Turn::of(waiter).place);
        Some((other, turn.place))
    }

    /// The waiters that may go next, by their turns. If a queue has too many, every account's first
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
            let window = window
                .map(|(depth, (rank, it))| ((depth, waiters.turn_of(rank)), rank.id, account, it));
            by_queue.entry(&account.queue).or_default().extend(window);
        }
        let candidate = |lease, turn, account, requirements: Arc<Requirements>| Candidate {
            fits: requirements.fits(&|at| room[at]),
            reason: String::new(),
            preemptible: self.queues.is_preemptible(lease),
            overdue: false,
            lease,
            turn,
            account,
            requirements,
        };
        let mut candidates = Vec::new();
        for mut windows in by_queue.into_values() {
            windows.sort_unstable_by_key(|&(depth_and_age, ..)| depth_and_age);
            // One place is left for a newcomer.
            windows.truncate(Situation::MOST_WAITERS - 1);
            for ((_, turn), id, account, requirements) in windows {
                let Some(lease) = self.get(id) else { continue };
                candidates.push(candidate(lease, turn, account.clone(), requirements.clone()));
            }
        }
        candidates.extend(
            newcomer.map(|new| {
                candidate(new, Turn::of(new), self.account(new), self.requirements(new))
            }),
        );
        candidates.sort_unstable_by_key(|candidate| candidate.turn);
        candidates
    }
}
