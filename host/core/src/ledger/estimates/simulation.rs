//! Runs the scheduler on a copy of the ledger, from one time limit to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use super::pending::{Line, Pending, copy};
use super::{Estimate, EstimateContext, NoEstimate};
use crate::ledger::calendar::NEVER;
use crate::ledger::{Action, LaterJobs, Ledger};
use crate::{EligibleDevices, Grant, Lease, LeaseId, LeaseState, Now, Outcome};

/// How much work a simulation may do. A pass over the queue costs [`PASS`], and 1 for each lease in
/// the copy. This is enough for 1,000 to 2,000 starts of one user's jobs on 8 devices.
const BUDGET: usize = 60_000;
const PASS: usize = 16;

pub(super) struct Simulation<'a, 'c> {
    ledger: Ledger,
    pending: Pending<'a>,
    cx: EstimateContext<'c>,
    time: SystemTime,
    /// When holders reach their time limits, and when waiters give up.
    deadlines: BTreeSet<(SystemTime, LeaseId)>,
    /// Whether some waiter cares which of a resource's devices are free. If none does, the
    /// placement policy changes no start, and is not called.
    placement_matters: bool,
    work: usize,
    estimates: BTreeMap<LeaseId, Estimate>,
}

struct OutOfBudget;

impl<'a, 'c> Simulation<'a, 'c> {
    pub fn new(real: &'a Ledger, later: &'a [LaterJobs], cx: EstimateContext<'c>) -> Self {
        let ledger = real.without_leases();
        let pending = Pending::new(real, later);
        let mut kinds = pending.lines.iter().filter_map(|line| Some(&line.rest.last()?.1.request));
        let mut simulation = Self {
            placement_matters: !real.booked.is_empty()
                || kinds.any(|it| {
                    let is_choosy = !it.select.is_empty() || !it.restrictions.is_empty();
                    !it.devices.is_empty() || it.part.is_some() || is_choosy
                }),
            time: cx.now,
            deadlines: BTreeSet::new(),
            work: 0,
            estimates: BTreeMap::new(),
            ledger,
            pending,
            cx,
        };
        // A job without devices still counts towards its array's limit.
        let arrays = later.iter().flat_map(|it| &it.array).filter_map(|&id| real.get(id));
        let others = arrays.filter(|it| it.devices().is_empty());
        for lease in real.holding().chain(others.filter(|it| it.state() != LeaseState::Waiting)) {
            simulation.add_holder(copy(lease));
        }
        real.bookings().for_each(|lease| simulation.ledger.put(copy(lease)));
        simulation
    }

    pub fn run(mut self) -> BTreeMap<LeaseId, Estimate> {
        let finished = self.run_to_end().is_ok();
        let positions = if finished {
            self.ledger.positions(self.time, self.cx.order)
        } else {
            BTreeMap::new()
        };
        let ledger = &self.ledger;
        let of_lease = |id: LeaseId| match ledger.get(id) {
            Some(lease) if lease.within.is_none() && ledger.paused => NoEstimate::Maintenance,
            Some(lease) if finished && lease.grant.is_some() => {
                ledger.why_endless(lease).unwrap_or(NoEstimate::Behind)
            }
            Some(_) if finished => ledger.why_blocked(id, &positions),
            _ => NoEstimate::TooFar,
        };
        let mut blocked = Vec::new();
        for Line { rest, copied, array, .. } in &self.pending.lines {
            blocked.extend(copied.iter().map(|&id| (id, Err(of_lease(id)))));
            // Whatever blocks a line's last copied waiter, or fills its array, blocks the rest too.
            let cause =
                copied.last().or(array.first()).map_or(NoEstimate::TooFar, |&it| of_lease(it));
            blocked.extend(rest.iter().rev().map(|&(id, _)| (id, Err(cause.clone()))));
        }
        self.estimates.into_iter().chain(blocked).collect()
    }

    fn run_to_end(&mut self) -> Result<(), OutOfBudget> {
        loop {
            self.end_what_is_due();
            self.serve()?;
            // A waiter goes first once it has been passed over for long enough.
            let patience = self.ledger.queues.patience;
            let passed = self.ledger.passed_over.values();
            let overdue = passed.filter_map(|it| it.checked_add(patience));
            let deadline = self.deadlines.first().map(|&(time, _)| time);
            let event =
                self.ledger.next_event(self.time).filter(|&time| time < self.cx.now + NEVER / 2);
            match overdue.filter(|&time| time > self.time).chain(deadline).chain(event).min() {
                Some(time) if !self.pending.is_empty() => self.time = time,
                _ => return Ok(()),
            }
        }
    }

    fn end_what_is_due(&mut self) {
        let mut ending = Vec::new();
        while let Some(&(_, id)) = self.deadlines.first().filter(|it| it.0 <= self.time) {
            self.deadlines.pop_first();
            match self.ledger.state(id) {
                Some(LeaseState::Waiting) => self.turn_away(id, NoEstimate::GivesUp),
                Some(_) => ending.push(id),
                None => {}
            }
        }
        let ending = self.ledger.with_inner(ending, |inner| inner.grant.is_some());
        for &outer in &ending {
            for id in Vec::from_iter(self.ledger.inner(outer)) {
                if self.ledger.state(id) == Some(LeaseState::Waiting) {
                    self.turn_away(id, NoEstimate::OuterEnds(outer));
                }
            }
        }
        for &id in ending.iter().rev() {
            let Some(lease) = self.ledger.remove(id) else { continue };
            if let Some((account, past)) = self.ledger.use_after(&lease, self.time) {
                self.ledger.set_past_use(account, past);
            }
            self.pending.ends(id);
        }
    }

    /// Starts every waiter that can start now.
    fn serve(&mut self) -> Result<(), OutOfBudget> {
        loop {
            while let Some(waiter) = self.pending.next() {
                self.add_waiter(waiter)?;
            }
            self.spend(PASS + self.ledger.leases.len())?;
            let passed = self.time.duration_since(self.cx.now).unwrap_or_default();
            let now = Now { time: self.time, uptime: self.cx.uptime.after(passed) };
            let action = self.ledger.next_action(now, self.cx.order, self.cx.place);
            if action.and_then(|action| self.act(action)).is_none() {
                return Ok(());
            }
        }
    }

    /// A preempted job is taken to use all of its grace time, and not to come back.
    fn act(&mut self, action: Action) -> Option<()> {
        match action {
            Action::Start(id, eligible) => {
                let waiter = self.take_turn(id)?;
                self.start(waiter, eligible);
            }
            Action::StartOn(id, positions, reason) => {
                let lease = self.ledger.get(id)?.clone();
                let grant = Grant::on(
                    &self.ledger.inventory,
                    &lease.request,
                    &positions,
                    reason,
                    self.time,
                );
                self.begin(lease, grant);
            }
            Action::Nominate(id, nomination) => {
                let waiter = self.take_turn(id)?;
                self.ledger.put(Lease { nomination: Some(nomination), ..waiter });
            }
            Action::Withdraw(id) => {
                self.ledger.put(Lease { nomination: None, ..self.ledger.get(id)?.clone() })
            }
            Action::Preempt { victim, .. } | Action::End { victim, .. } => {
                let victim = self.ledger.get(victim)?.clone();
                self.deadlines.insert((
                    self.time + self.ledger.queues.preemption.grace_of(&victim),
                    victim.id,
                ));
                self.ledger.put(Lease { outcome: Some(Outcome::Preempted), ..victim });
            }
            Action::Move { id, request, eligible, .. } => {
                let mut lease = Lease { request, ..self.ledger.get(id)?.clone() };
                lease.book(
                    &self.ledger.inventory,
                    eligible.choose(|it| it.first_fit(String::new())),
                );
                self.ledger.put(lease);
            }
            Action::Lapse(id) => drop(self.ledger.remove(id)),
        }
        Some(())
    }

    fn take_turn(&mut self, id: LeaseId) -> Option<Lease> {
        let waiter = self.ledger.get(id)?.clone();
        if let Some((other, _)) = self.ledger.trade(&waiter) {
            self.ledger.put(other);
        }
        Some(waiter)
    }

    fn spend(&mut self, work: usize) -> Result<(), OutOfBudget> {
        self.work += work;
        if self.work <= BUDGET && (self.cx.has_time)() { Ok(()) } else { Err(OutOfBudget) }
    }

    fn add_waiter(&mut self, waiter: Lease) -> Result<(), OutOfBudget> {
        let (id, gives_up) = (waiter.id, self.gives_up(&waiter));
        let ended_outer = waiter.within.filter(|&outer| self.ledger.get(outer).is_none());
        let request = &waiter.request;
        if request.counts().next().is_none() && request.devices.is_empty() {
            // A request for no device never waits.
            if let Some(eligible) = self.ledger.eligible(&waiter, self.time, self.cx.order) {
                self.start(waiter, eligible);
                return self.spend(2 * PASS);
            }
        }
        self.ledger.put(waiter);
        match (ended_outer, gives_up) {
            (Some(outer), _) => self.turn_away(id, NoEstimate::OuterEnds(outer)),
            (None, Some(time)) if time <= self.time => self.turn_away(id, NoEstimate::GivesUp),
            (None, time) => {
                self.deadlines.extend(time.map(|time| (time, id)));
                return Ok(());
            }
        }
        self.spend(PASS)
    }

    fn gives_up(&self, waiter: &Lease) -> Option<SystemTime> {
        self.cx.now.checked_add(waiter.wait_deadline?.0.saturating_sub(self.cx.uptime.0))
    }

    /// Removes a waiter that will not start. If a lease that may end at any time is in its way, it
    /// may start after all, so that is the cause instead.
    fn turn_away(&mut self, id: LeaseId, why: NoEstimate) {
        let Some(waiter) = self.ledger.get(id) else { return };
        let why = match waiter.within {
            None if self.ledger.paused => NoEstimate::Maintenance,
            _ => self.ledger.endless_holder(waiter).unwrap_or(why),
        };
        self.estimates.insert(id, Err(why));
        self.ledger.remove(id);
        self.pending.ends(id);
    }

    fn start(&mut self, lease: Lease, eligible: EligibleDevices) {
        let (backfilled, lent_by) = (eligible.backfills, eligible.lent_by.clone());
        let choice = if self.placement_matters {
            (self.cx.place)(&self.ledger, eligible, &lease)
        } else {
            eligible.choose(|offer| offer.first_fit(String::new()))
        };
        let grant = Grant::new(&self.ledger.inventory, &lease.request, choice, self.time);
        self.begin(lease, Grant { backfilled, lent_by, ..grant });
    }

    fn begin(&mut self, lease: Lease, grant: Grant) {
        if let Some(time) = self.gives_up(&lease) {
            self.deadlines.remove(&(time, lease.id));
        }
        let mut lease = self.ledger.with_final_terms(lease, self.time);
        lease.grant = Some(grant);
        self.estimates.insert(lease.id, Ok(self.time));
        self.pending.stops_waiting(lease.id);
        self.add_holder(lease);
    }

    fn add_holder(&mut self, lease: Lease) {
        if self.ledger.why_endless(&lease).is_none() {
            let ends = match (lease.outcome, lease.grant.as_ref().and_then(|it| it.ends)) {
                (None, _) => lease.until(),
                (Some(Outcome::Preempted), Some(ends)) => {
                    self.time.checked_add(ends.0.saturating_sub(self.cx.uptime.0))
                }
                (Some(_), _) => None,
            };
            self.deadlines.insert((ends.map_or(self.time, |it| it.max(self.time)), lease.id));
        }
        self.ledger.put(lease);
    }
}
