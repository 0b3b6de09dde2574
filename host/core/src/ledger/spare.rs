//! Which idle devices are worth freeing, because a waiter would then start.
//!
//! The answer comes from running the scheduler on a copy of the ledger. It therefore respects the
//! limits, the order of the queue, the bookings, and what earlier waiters hold back.

use std::collections::{BTreeSet, VecDeque};

use super::{Action, Ledger, Lines, Order};
use crate::{Choice, DeviceId, EligibleDevices, Grant, Lease, LeaseId, Now};

/// After this many passes over the queue, no further waiter is looked for.
const MOST_PASSES: usize = 1024;
/// How many of an account's first waiters are copied, beside those that may go next.
const MOST_WAITERS: usize = 64;

/// Some of a lease's devices, which are freed together or not at all.
pub type Spare = (LeaseId, Vec<DeviceId>);

impl Ledger {
    /// Those of `spare` that waiters need in order to start, with a preference for earlier ones.
    /// None of them could be left out, and none is for a waiter that the leases which are ending
    /// make room for. A booking whose time has come counts as a waiter.
    ///
    /// The ledger learns that a waiter's process is stopped only at its turn, so `is_stopped` is
    /// asked about each waiter whose turn would come.
    pub fn needed_of(
        &self,
        spare: Vec<Spare>,
        now: Now,
        order: Order<'_>,
        is_stopped: &dyn Fn(&Lease) -> bool,
    ) -> Vec<Spare> {
        if spare.is_empty() || (!self.lines.contains_key(&None) && self.booked.is_empty()) {
            return Vec::new();
        }
        let (copy, running) = (self.for_trial(), BTreeSet::new());
        let mut trial = Trial { real: self, copy, now, order, is_stopped, running, passes: 0 };
        let (mut rest, mut freed, mut needed) = (VecDeque::from(spare), Vec::new(), Vec::new());
        trial.serve_all();
        while trial.passes < MOST_PASSES
            && let Some(next) = rest.pop_front()
        {
            trial.set_free(&next, true);
            if !trial.can_serve() {
                freed.push(next);
                continue;
            }
            needed.push(next);
            // This is never cut short, since whatever was left untried would count as needed.
            while let Some(earlier) = freed.pop() {
                trial.set_free(&earlier, false);
                if trial.can_serve() {
                    rest.push_front(earlier);
                } else {
                    trial.set_free(&earlier, true);
                    needed.push(earlier);
                }
            }
            trial.serve_all();
        }
        needed
    }

    /// The node's pool, once the leases that are ending have gone.
    fn for_trial(&self) -> Self {
        let mut copy = self.without_leases();
        let stays = |it: &&Lease| it.outcome.is_none() || self.lingering.contains(&it.id);
        for lease in self.holding().filter(|it| it.within.is_none()).filter(stays) {
            copy.put(lease.clone());
        }
        let mut ids = &self.booked | &self.nominated;
        for (_, waiters) in self.lines.get(&None).into_iter().flat_map(Lines::accounts) {
            ids.extend(waiters.window(|_| true).map(|(rank, _)| rank.id));
            ids.extend(waiters.all.keys().take(MOST_WAITERS).map(|rank| rank.id));
        }
        ids.into_iter().filter_map(|id| self.get(id)).for_each(|it| copy.put(it.clone()));
        copy
    }
}

fn first_fit(eligible: EligibleDevices) -> Choice {
    eligible.choose(|offer| offer.first_fit(String::new()))
}

/// A waiter that can start on the devices at these positions, once these jobs are preempted.
struct Start {
    id: LeaseId,
    positions: Vec<usize>,
    victims: BTreeSet<LeaseId>,
}

struct Trial<'a, 'o> {
    real: &'a Ledger,
    copy: Ledger,
    now: Now,
    order: Order<'o>,
    is_stopped: &'a dyn Fn(&Lease) -> bool,
    /// The waiters that were found not to be stopped.
    running: BTreeSet<LeaseId>,
    passes: usize,
}

impl Trial<'_, '_> {
    fn set_free(&mut self, (id, devices): &Spare, free: bool) {
        let (Some(real), Some(mut lease)) = (self.real.get(*id), self.copy.get(*id).cloned())
        else {
            return;
        };
        let Some(Grant { devices: held, .. }) = &mut lease.grant else { return };
        held.retain(|it| !devices.contains(&it.id));
        if !free {
            held.extend(real.devices().iter().filter(|it| devices.contains(&it.id)).cloned());
        }
        self.copy.put(lease);
    }

    /// The next start of a waiter that could use its devices.
    fn next_start(&mut self) -> Option<Start> {
        loop {
            let start = self.next_turn()?;
            if self.running.contains(&start.id) || !(self.is_stopped)(self.copy.get(start.id)?) {
                self.running.insert(start.id);
                return Some(start);
            }
            self.copy.remove(start.id);
        }
    }

    /// Carries out the scheduler's other actions, until it wants to serve a waiter.
    fn next_turn(&mut self) -> Option<Start> {
        let copy = &mut self.copy;
        for _ in 0..MOST_PASSES {
            self.passes += 1;
            let start = |id, positions| Some(Start { id, positions, victims: BTreeSet::new() });
            match copy.next_action(self.now, self.order, &mut |_, it, _| first_fit(it))? {
                Action::Start(id, eligible) => {
                    return start(id, first_fit(eligible).devices().into());
                }
                Action::StartOn(id, positions, _) => return start(id, positions),
                Action::Nominate(id, nomination) => {
                    let positions = copy.locate(&nomination.devices).map(|(at, _)| at).collect();
                    return Some(Start { id, positions, victims: nomination.victims });
                }
                Action::Withdraw(id) => {
                    copy.put(Lease { nomination: None, ..copy.get(id)?.clone() })
                }
                Action::Preempt { victim: id, .. }
                | Action::End { victim: id, .. }
                | Action::Lapse(id) => {
                    copy.remove(id);
                }
                Action::Move { id, request, eligible, .. } => {
                    let mut lease = Lease { request, ..copy.get(id)?.clone() };
                    lease.book(&copy.inventory, first_fit(eligible));
                    copy.put(lease);
                }
            }
        }
        None
    }

    fn can_serve(&mut self) -> bool {
        self.next_start().is_some()
    }

    fn serve_all(&mut self) {
        while self.passes < MOST_PASSES
            && let Some(Start { id, positions, victims }) = self.next_start()
            && let Some(lease) = self.copy.get(id).cloned()
        {
            let (copy, time) = (&mut self.copy, self.now.time);
            victims.into_iter().for_each(|victim| drop(copy.remove(victim)));
            let grant = Grant::on(&copy.inventory, &lease.request, &positions, String::new(), time);
            copy.put(Lease { grant: Some(grant), ..copy.with_final_terms(lease, time) });
        }
    }
}
