//! Carries out what the scheduler wants: it starts waiters, preempts jobs and keeps bookings.

use super::{Change, Context, Input, ProcessStatus, Rejection, State, Transition};
use crate::ledger::{Action, MoveCause};
use crate::{
    Conflict, EligibleDevices, Event, EventDetails, Grant, Lease, LeaseId, Nomination, Outcome,
    Request, and_list,
};

impl State {
    pub(super) fn serve_next(&mut self, cx: &mut Context<'_>) -> Result<(), Rejection> {
        let policies = cx.policies;
        let action = if self.requeuing.is_empty() {
            self.ledger.next_action(
                cx.now,
                &mut |queue, situation| policies.rank(queue, situation),
                &mut |ledger, eligible, lease| policies.choose(ledger, eligible, lease),
            )
        } else {
            self.ledger.promised_action(cx.now.time)
        };
        let Some(action) = action else { return Ok(()) };
        self.act(action, cx)?;
        self.to_serve = true;
        Ok(())
    }

    fn act(&mut self, action: Action, cx: &mut Context<'_>) -> Result<(), Rejection> {
        match action {
            Action::Start(id, eligible) => {
                let Some(waiter) = self.take_turn(id, cx)? else { return Ok(()) };
                let lease = self.granted(waiter, eligible, cx);
                self.commit(self.next_state(lease, cx.now), cx)
            }
            Action::StartOn(id, positions, reason) => {
                let Some(lease) = self.take_turn(id, cx)? else { return Ok(()) };
                let inventory = self.ledger.inventory();
                let grant = Grant::on(inventory, &lease.request, &positions, reason, cx.now.time);
                self.commit(self.next_state(self.with_grant(lease, grant, cx.now), cx.now), cx)
            }
            Action::Nominate(id, nomination) => self.nominate(id, nomination, cx),
            Action::Withdraw(id) => {
                let lease = Lease { nomination: None, ..self.live(id)?.clone() };
                self.commit(Transition::new(Change::Update, lease, None), cx)
            }
            Action::Preempt { victim, waiter } => {
                let (job, waiter) = (self.live(victim)?, self.live(waiter)?);
                // Otherwise a user's next job could use the same turn again, and so on for ever.
                let loses_place =
                    !waiter.terms.front && self.ledger.account(job) == self.ledger.account(waiter);
                let place = if loses_place { Some(self.next_id()) } else { job.terms.place };
                self.preempt(victim, format!("{} needs its devices", waiter.label()), place, cx)
            }
            Action::End { victim, needed_for } => {
                let cause =
                    self.conflict_in_words(needed_for).map(|it| format!("{it} needs its devices"));
                self.preempt(victim, cause.unwrap_or_default(), self.live(victim)?.terms.place, cx)
            }
            Action::Move { id, request, eligible, cause } => {
                self.commit(self.relocation(id, request, eligible, cause, cx)?, cx)
            }
            Action::Lapse(id) => {
                let why = Some("its devices did not become free in time".into());
                self.handle(Input::End(id, Outcome::Lapsed, why), cx)
            }
        }
    }

    /// Like `scheduled maintenance at Fri 2027-01-01 09:00 CET`.
    pub(super) fn conflict_in_words(&self, conflict: Conflict) -> Option<String> {
        self.ledger.describe_conflict(conflict).map(|(what, start)| format!("{what} at {start}"))
    }

    /// The waiter with the place that it uses up, unless its process could not use a grant.
    fn take_turn(&mut self, id: LeaseId, cx: &mut Context<'_>) -> Result<Option<Lease>, Rejection> {
        let mut waiter = self.live(id)?.clone();
        // The watchers of its process may not have noticed yet.
        match cx.executor.process_status(&waiter) {
            ProcessStatus::Running => {}
            ProcessStatus::Ended => {
                return self.handle(Input::End(id, Outcome::Exited, None), cx).map(|()| None);
            }
            ProcessStatus::Stopped => {
                self.ledger.set_stopped(id, true);
                return Ok(None);
            }
        }
        // The other waiter is stored first, so that a crash in between gains its user no turn.
        if let Some((other, place)) = self.ledger.trade(&waiter) {
            self.commit(Transition::new(Change::Update, other, None), cx)?;
            waiter.terms.place = Some(place);
        }
        Ok(Some(waiter))
    }

    fn nominate(
        &mut self,
        id: LeaseId,
        nomination: Nomination,
        cx: &mut Context<'_>,
    ) -> Result<(), Rejection> {
        let mut victims = nomination.victims.iter().filter_map(|&id| self.ledger.get(id));
        // Without that job, fewer or other victims may do.
        if let Some(done) =
            victims.find(|it| cx.executor.process_status(it) == ProcessStatus::Ended)
        {
            return self.handle(Input::End(done.id, Outcome::Exited, None), cx);
        }
        let Some(waiter) = self.take_turn(id, cx)? else { return Ok(()) };
        let details =
            EventDetails::LeasePreempts { victims: nomination.victims.iter().copied().collect() };
        let event = Some(Event::of_lease(&waiter, details).on(nomination.devices.keys()));
        let lease = Lease { nomination: Some(nomination), ..waiter };
        self.commit(Transition { lease, change: Change::Update, event }, cx)
    }

    /// `place` is where the job's next attempt will wait.
    fn preempt(
        &mut self,
        id: LeaseId,
        cause: String,
        place: Option<LeaseId>,
        cx: &mut Context<'_>,
    ) -> Result<(), Rejection> {
        let job = self.live(id)?;
        // A job that has finished must not be run again.
        if cx.executor.process_status(job) == ProcessStatus::Ended {
            return self.handle(Input::End(id, Outcome::Exited, None), cx);
        }
        let over = cx.now.uptime.after(self.ledger.queues().preemption.grace_of(job));
        let Some(mut ending) = self.ending(id, Outcome::Preempted, Some(cause), cx.now) else {
            return Ok(());
        };
        ending.lease.terms.place = place;
        if let Some(grant) = &mut ending.lease.grant {
            grant.ends = Some(grant.ends.map_or(over, |limit| limit.min(over)));
        }
        self.commit(ending, cx)
    }

    fn relocation(
        &self,
        id: LeaseId,
        request: Request,
        eligible: EligibleDevices,
        cause: MoveCause,
        cx: &Context<'_>,
    ) -> Result<Transition, Rejection> {
        let (mut lease, inventory) =
            (Lease { request, ..self.live(id)?.clone() }, self.ledger.inventory());
        lease.book(inventory, cx.policies.choose(&self.ledger, eligible, &lease));
        let devices = || lease.booking().into_iter().flat_map(|it| it.devices.keys());
        let warning = format!(
            "is now booked on {}, because a device that it had booked {}",
            and_list(devices().map(|id| inventory.label_of(id))),
            match cause {
                MoveCause::Failed => "is out of use",
                MoveCause::Late => "may not be free in time",
                MoveCause::InUse => "has a job that would have to be preempted",
            }
        );
        let details = EventDetails::LeaseWarning { warning, cause: None };
        let event = Some(Event::of_lease(&lease, details).on(devices()));
        Ok(Transition { lease, change: Change::Update, event })
    }
}
