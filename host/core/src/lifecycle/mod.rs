//! The life of a lease, as a state machine: waiting, preparing, active, releasing, gone.
//!
//! Every change takes the same path. `decide.rs` works out a [`Transition`] and changes nothing.
//! The [`Executor`] stores it and has the kernel enforce it. Only then is it applied to the ledger,
//! so a grant that could not be stored never happened, and the daemon may die between any two
//! lines. Slow work runs outside as a [`Step`], and its result comes back as an [`Input`].

mod decide;
mod give_back;
mod input;
mod schedule;
mod teardown;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

pub use decide::{Change, Transition};
pub use input::{
    Context, Executor, ExtensionDenied, Input, Policies, ProcessStatus, Rejection, Step,
};
use teardown::Teardown;

use crate::{Lease, LeaseId, LeaseState, Ledger, Now, Outcome, Uptime};

/// How soon a change that could not be stored is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// A policy's order may change with time alone, and then free what was held back for another.
const RECONSIDER: Duration = Duration::from_secs(10);
/// How long the waiters are held up for a preempted job's next lease.
const REQUEUE_TIME: Duration = Duration::from_secs(1);
/// How many leases one tick ends, so that requests are answered in between.
const ENDED_AT_ONCE: usize = 32;

#[derive(Debug)]
pub struct State {
    /// The caller sets its inventory, availability and queues. Its leases change only through inputs.
    pub ledger: Ledger,
    /// How long a lease lasts while no process has entered it or asks after it.
    pub enter_within: Duration,
    last_id: LeaseId,
    teardowns: BTreeMap<LeaseId, Teardown>,
    /// The leases whose teardown may be able to go on.
    to_advance: BTreeSet<LeaseId>,
    /// The submitted jobs that were preempted and have no new lease yet, each with the time until
    /// which that is awaited. No waiter starts meanwhile, because it might pass them.
    requeuing: BTreeMap<LeaseId, Uptime>,
    /// The leases whose last change stands although it could not be stored.
    unstored: BTreeSet<LeaseId>,
    /// Whether a waiter may have become able to start.
    to_serve: bool,
    /// When the scheduler last looked for something to do.
    served: SystemTime,
    /// Whether the next tick must retry something that could not be stored.
    stalled: bool,
}

impl State {
    pub fn new(ledger: Ledger, last_id: LeaseId, enter_within: Duration) -> Self {
        let (teardowns, to_advance) = (BTreeMap::new(), BTreeSet::new());
        Self {
            ledger,
            enter_within,
            last_id,
            teardowns,
            to_advance,
            requeuing: BTreeMap::new(),
            unstored: BTreeSet::new(),
            to_serve: false,
            served: SystemTime::UNIX_EPOCH,
            stalled: false,
        }
    }

    /// The id that the next request will get.
    pub fn next_id(&self) -> LeaseId {
        LeaseId(self.last_id.0 + 1)
    }

    /// Keeps later requests from an id.
    pub fn reserve_id(&mut self, id: LeaseId) {
        self.last_id = self.last_id.max(id);
    }

    /// When to send [`Input::Tick`] next.
    pub fn next_tick(&self, Now { uptime, time }: Now) -> Option<Uptime> {
        if self.stalled {
            return Some(uptime.after(RETRY));
        }
        let reconsider = self.ledger.has_waiters().then(|| uptime.after(RECONSIDER));
        // It is counted from the last pass, or something that fell due since would be missed.
        let event = self.ledger.next_event(self.served.min(time));
        let event = event.map(|due| uptime.after(due.duration_since(time).unwrap_or_default()));
        let deadline = self.ledger.deadlines().next().map(|(due, ..)| due);
        let requeue = self.requeuing.values().copied().min();
        [deadline, reconsider, event, requeue].into_iter().flatten().min()
    }

    /// Takes in one input. Call [`settle`](Self::settle) after it, or after several that coincide.
    pub fn handle(&mut self, input: Input, cx: &mut Context<'_>) -> Result<(), Rejection> {
        let transition = match input {
            Input::Submit { lease, wait } => {
                if let Some(outer) = lease.within {
                    self.handle(Input::Used(outer), cx)?;
                }
                Some(self.submission(lease, wait, cx)?)
            }
            Input::Used(id) => self.first_use(id),
            Input::Book { lease, admin } => Some(self.booking(lease, admin, cx)?),
            Input::Restore(lease) => Some(self.restoration(lease, cx.now)),
            Input::Attach(id) => Some(self.attachment(id)?),
            Input::Renew(id, period) => self.renewal(id, period, cx.now),
            Input::Extend { id, time, user, admin } => {
                self.extension(id, time, user, admin, cx.now)?
            }
            Input::Update(lease, details) => Some(self.update(lease, details)?),
            Input::Correct(lease) => Some(Transition::new(Change::Force, lease, None)),
            Input::End(id, outcome, detail) => {
                self.ending(id, outcome, detail, cx.now).or_else(|| self.storing_again(id))
            }
            Input::GiveBack { id, devices, why } => self.giving_back(id, &devices, why),
            Input::Exited(id, exit) => self.exit(id, exit, cx.now),
            Input::Discard(id) => self.closing(id, cx.now),
            Input::Prepared(id, result) => return self.finish_preparing(id, result, cx),
            Input::Finished(id, step) => {
                self.finish_step(id, step);
                None
            }
            Input::Reconsider => {
                self.to_serve = true;
                None
            }
            Input::Tick => {
                self.tick(cx);
                None
            }
        };
        transition.map_or(Ok(()), |transition| self.commit(transition, cx))
    }

    /// Does all that follows from the inputs so far: it advances teardowns, and serves waiters.
    pub fn settle(&mut self, cx: &mut Context<'_>) {
        loop {
            // First, so that devices which are freed together are offered together.
            if let Some(id) = self.to_advance.pop_last() {
                self.stalled |= self.advance_teardown(id, cx).is_err();
            } else if std::mem::take(&mut self.to_serve) {
                self.served = cx.now.time;
                self.stalled |= self.serve_next(cx).is_err();
            } else {
                return;
            }
        }
    }

    fn finish_preparing(
        &mut self,
        id: LeaseId,
        result: Result<(), String>,
        cx: &mut Context<'_>,
    ) -> Result<(), Rejection> {
        let Some(start) = self.activation(id, cx.now) else { return Ok(()) };
        match result.map_err(Rejection::NotStored).and_then(|()| self.commit(start, cx)) {
            Err(Rejection::NotStored(why)) => {
                // It must end even if the store fails, since nothing would prepare it again.
                let (outcome, detail) = (Some(Outcome::Failed), Some(why));
                let failed = Lease { outcome, detail, ..self.live(id)?.clone() };
                self.commit(Transition::new(Change::Force, failed, None), cx)
            }
            started => started,
        }
    }

    fn tick(&mut self, cx: &mut Context<'_>) {
        let due = || self.ledger.deadlines().take_while(|&(due, ..)| due <= cx.now.uptime);
        let mut ending = Vec::from_iter(due().take(ENDED_AT_ONCE));
        // Some leases can end only if that is stored. They must not keep a job running past its limit.
        let needs_no_store = |id| self.ledger.get(id).is_some_and(Teardown::is_needed);
        if self.stalled {
            ending.extend(
                due().skip(ENDED_AT_ONCE).filter(|it| needs_no_store(it.1)).take(ENDED_AT_ONCE),
            );
            self.to_advance.extend(self.teardowns.keys());
        }
        (self.stalled, self.to_serve) = (false, true);
        self.requeuing.retain(|_, until| *until > cx.now.uptime);
        for (_, id, outcome) in ending {
            if !self.stalled || self.ledger.get(id).is_some_and(Teardown::is_needed) {
                self.stalled |= self.handle(Input::End(id, outcome, None), cx).is_err();
            }
        }
    }

    /// Stores a transition, enforces it, and applies it, in that order.
    fn commit(
        &mut self,
        mut transition: Transition,
        cx: &mut Context<'_>,
    ) -> Result<(), Rejection> {
        let stored = self.store(&transition, cx);
        if transition.change != Change::Force {
            stored.clone().map_err(Rejection::NotStored)?;
        }
        if transition.change == Change::Enforce
            && let Err(why) = cx.executor.enforce(&self.ledger, &transition.lease)
        {
            let failed =
                Lease { outcome: Some(Outcome::Failed), detail: Some(why), ..transition.lease };
            transition = Transition::new(Change::Force, failed, None);
            // If this fails too, a restart tries the grant again, which is as safe.
            let _ = self.store(&transition, cx);
        }
        self.apply(&transition, cx);
        stored.map_err(|error| Rejection::EndNotStored(transition.lease.id, error))
    }

    fn store(&mut self, transition: &Transition, cx: &mut Context<'_>) -> Result<(), String> {
        if transition.change == Change::InMemory {
            return Ok(());
        }
        let stored = cx.executor.store(transition);
        if stored.is_ok() {
            self.unstored.remove(&transition.lease.id);
        } else if transition.change == Change::Force {
            self.unstored.insert(transition.lease.id);
        }
        stored
    }

    fn apply(&mut self, transition: &Transition, cx: &mut Context<'_>) {
        let Transition { lease, change, event } = transition;
        let needs_watching = |it: &Lease| it.has_job() || it.is_reservation();
        let was_watched = self.ledger.get(lease.id).is_some_and(needs_watching);
        let before = self.ledger.state(lease.id);
        self.reserve_id(lease.id);
        if let Change::Close(past_use) = change {
            past_use.iter().for_each(|(account, past)| {
                self.ledger.set_past_use(account.clone(), past.clone())
            });
            self.ledger.remove(lease.id);
            self.teardowns.remove(&lease.id);
            self.to_advance.extend(lease.within);
            if let (Some(job), Some(Outcome::Preempted)) = (lease.terms.job, lease.outcome) {
                self.requeuing.insert(job, cx.now.uptime.after(REQUEUE_TIME));
            }
        } else {
            self.ledger.put(lease.clone());
            self.requeuing.remove(&lease.seniority());
        }
        // Before the executor sees the ledger, or it would take those devices to be free.
        if let Change::Split(split) = change {
            self.apply(&Transition::new(Change::Force, (**split).clone(), None), cx);
        }
        let after = self.ledger.state(lease.id);
        cx.executor.applied(&mut self.ledger, transition, before);
        // An extension, which has an event but no new state, may leave room to backfill.
        self.to_serve |= before != after || event.is_some();

        if needs_watching(lease) && !was_watched && lease.outcome.is_none() {
            cx.executor.start(lease.id, Step::Watch);
        }
        match after {
            Some(LeaseState::Preparing) if before != after => {
                cx.executor.start(lease.id, Step::Prepare)
            }
            Some(LeaseState::Releasing) if before != after => {
                self.teardowns.insert(lease.id, Teardown::of(lease));
                self.to_advance.insert(lease.id);
            }
            _ => {}
        }
    }
}
