//! Works out what an input does to a lease. Nothing here changes the state.

use std::time::Duration;

use super::{Context, ExtensionDenied, Policies, Rejection, State, Teardown};
use crate::{
    AccountId, Conflict, EligibleDevices, Event, EventDetails, Exit, Grant, Lease, LeaseId,
    LeaseKind, LeaseState, Now, Options, Outcome, PastUse, Queue, QueuePosition, Request,
    Situation,
};

/// One change to one lease.
#[derive(Clone, Debug)]
pub struct Transition {
    /// As it is afterwards.
    pub lease: Lease,
    pub change: Change,
    pub event: Option<Event>,
}

/// How a transition is stored and enforced.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// It happens only if it is stored. Then the kernel is told, and if that fails the lease ends.
    Enforce,
    /// It happens only if it is stored.
    Update,
    /// It happens even if the store fails. A job that must end may be what fills the disk.
    Force,
    /// A restart need not find it.
    InMemory,
    /// Some of its devices pass to this new lease, which is over. It happens only if both are stored.
    Split(Box<Lease>),
    /// The lease leaves the ledger, if that is stored. With its account's use of devices so far.
    Close(Option<(AccountId, PastUse)>),
}

impl Transition {
    pub(super) fn new(change: Change, lease: Lease, details: Option<EventDetails>) -> Self {
        Self { event: details.map(|details| Event::of_lease(&lease, details)), lease, change }
    }
}

impl State {
    /// What a new lease could have now. `None` means that it has to wait, and may.
    pub fn check(
        &self,
        lease: &Lease,
        wait: bool,
        now: Now,
        policies: &dyn Policies,
    ) -> Result<Option<EligibleDevices>, Rejection> {
        let ledger = &self.ledger;
        let eligible = ledger.eligible(lease, now.time, &mut |queue, it| policies.rank(queue, it));
        // In maintenance the list of devices is out of date, and after a reboot it is empty.
        let knows_devices =
            ledger.maintenance().is_none() || !ledger.inventory().devices().is_empty();
        let is_possible =
            lease.within.is_none() && (eligible.is_some() || ledger.could_serve(lease));
        if knows_devices && !is_possible {
            ledger.admit_lease(lease).map_err(Rejection::Impossible)?;
        }
        if eligible.is_none() && !wait {
            let reasons = ledger.wait_reasons(lease, &self.position_of(lease, now, policies));
            return Err(Rejection::Busy(ledger.inventory().describe(&lease.request), reasons));
        }
        Ok(eligible)
    }

    /// Where a lease stands in the queue, or would if it waited.
    pub fn position_of(&self, lease: &Lease, now: Now, policies: &dyn Policies) -> QueuePosition {
        let mut rank = |queue: &Queue, situation: &Situation| policies.rank(queue, situation);
        self.ledger.position_of(lease, now.time, &mut rank)
    }

    /// A lease that has not ended.
    pub fn live(&self, id: LeaseId) -> Result<&Lease, Rejection> {
        match self.ledger.get(id) {
            None => Err(Rejection::Unknown(id)),
            Some(lease) if lease.outcome.is_some() => Err(Rejection::Ended(id, lease.ending())),
            Some(lease) => Ok(lease),
        }
    }

    /// A lease that a process may enter. For a reservation, that makes a new lease within it.
    pub fn vacant(&self, id: LeaseId) -> Result<&Lease, Rejection> {
        match self.live(id)? {
            lease if lease.is_external() => {
                let manager = self.ledger.queues().manager_of(&lease.terms.queue);
                Err(Rejection::External(id, manager.map(|it| it.title)))
            }
            lease if lease.has_job() => Err(Rejection::Entered(id)),
            lease => Ok(lease),
        }
    }

    pub(super) fn submission(
        &self,
        mut lease: Lease,
        wait: bool,
        cx: &Context<'_>,
    ) -> Result<Transition, Rejection> {
        if lease.grant.is_none()
            && let Some(eligible) = self.check(&lease, wait, cx.now, cx.policies)?
        {
            lease = self.granted(lease, eligible, cx);
        }
        Ok(self.next_state(lease, cx.now))
    }

    pub(super) fn booking(
        &self,
        mut lease: Lease,
        admin: bool,
        cx: &Context<'_>,
    ) -> Result<Transition, Rejection> {
        let (ledger, clock) = (&self.ledger, self.ledger.clock());
        ledger.admit_lease(&lease).map_err(Rejection::Impossible)?;
        let wants = ledger.inventory().describe(&lease.request);
        let period =
            lease.booking().map(|it| clock.show_period(it.start, Some(it.end))).unwrap_or_default();
        let eligible = ledger.bookable(&lease, admin, cx.now.time).map_err(|(why, next)| {
            let (what, next) = (format!("{wants} {period}"), next.map(|it| clock.show(it)));
            Rejection::NotBooked { what, why, next }
        })?;
        lease.book(ledger.inventory(), cx.policies.choose(ledger, eligible, &lease));
        let details = EventDetails::LeaseBooked { request: public(&lease.request), period };
        let devices = lease.booking().into_iter().flat_map(|it| it.devices.keys());
        let event = Event { wants: Some(wants), ..Event::of_lease(&lease, details).on(devices) };
        Ok(Transition { lease, change: Change::Update, event: Some(event) })
    }

    pub(super) fn first_use(&self, id: LeaseId) -> Option<Transition> {
        let mut lease =
            self.ledger.get(id).filter(|it| self.ledger.lapse_of(it).is_some())?.clone();
        lease.booking_mut()?.used = true;
        Some(Transition::new(Change::Update, lease, None))
    }

    /// The lease with the devices that its policy chooses.
    pub(super) fn granted(
        &self,
        lease: Lease,
        eligible: EligibleDevices,
        cx: &Context<'_>,
    ) -> Lease {
        let (backfilled, lent_by) = (eligible.backfills, eligible.lent_by.clone());
        let choice = cx.policies.choose(&self.ledger, eligible, &lease);
        let grant = Grant::new(self.ledger.inventory(), &lease.request, choice, cx.now.time);
        self.with_grant(lease, Grant { backfilled, lent_by, ..grant }, cx.now)
    }

    pub(super) fn with_grant(&self, lease: Lease, grant: Grant, now: Now) -> Lease {
        let lease = self.ledger.with_final_terms(lease, now.time);
        let ends = lease.terms.time.map(|time| now.uptime.after(time));
        // What is prepared for a lease is prepared for those within it.
        let preparing = lease.within.is_none() && grant.devices.iter().any(|it| it.steps.prepare);
        Lease { grant: Some(Grant { preparing, ends, ..grant }), ..lease }
    }

    /// Starts a lease whose devices have been prepared, unless it has ended meanwhile.
    pub(super) fn activation(&self, id: LeaseId, now: Now) -> Option<Transition> {
        let mut lease =
            self.ledger.get(id).filter(|it| it.state() == LeaseState::Preparing)?.clone();
        lease.grant.as_mut()?.preparing = false;
        Some(self.next_state(lease, now))
    }

    /// For a lease that has just been queued, granted or prepared.
    pub(super) fn next_state(&self, mut lease: Lease, now: Now) -> Transition {
        lease.expires = Some(now.uptime.after(self.enter_within));
        let request = public(&lease.request);
        let reservation = lease.is_reservation();
        let details = match &lease.grant {
            None => EventDetails::LeaseQueued { request },
            Some(grant) if grant.preparing => {
                let labels =
                    grant.devices.iter().map(|it| self.ledger.inventory().label_of(&it.id));
                EventDetails::LeasePreparing { prepared: labels.collect() }
            }
            Some(grant) => {
                if let LeaseKind::Reservation(reservation) = &mut lease.kind {
                    reservation.requester = None;
                }
                EventDetails::LeaseGranted { request, reason: grant.reason.clone(), reservation }
            }
        };
        let wants = Some(self.ledger.inventory().describe(&lease.request));
        let event = Event { wants, ..Event::of_lease(&lease, details) };
        Transition { lease, change: Change::Enforce, event: Some(event) }
    }

    pub(super) fn restoration(&self, lease: Lease, now: Now) -> Transition {
        // Its client could not enter it while the daemon was down, so that time starts again.
        let expires = Some(now.uptime.after(self.enter_within));
        let nomination = lease.nomination.clone().map(|it| it.renewed(now.time));
        Transition::new(Change::InMemory, Lease { expires, nomination, ..lease }, None)
    }

    /// Its event names the lease as it was known until now.
    pub(super) fn update(
        &self,
        lease: Lease,
        details: Option<EventDetails>,
    ) -> Result<Transition, Rejection> {
        let old = self.ledger.get(lease.id).ok_or(Rejection::Unknown(lease.id))?;
        Ok(Transition {
            event: details.map(|it| Event::of_lease(old, it)),
            lease,
            change: Change::Update,
        })
    }

    pub(super) fn attachment(&self, id: LeaseId) -> Result<Transition, Rejection> {
        let mut lease = self.vacant(id)?.clone();
        if let LeaseKind::Job { attached, .. } = &mut lease.kind {
            *attached = true;
        }
        Ok(Transition::new(Change::Enforce, lease, None))
    }

    pub(super) fn renewal(&self, id: LeaseId, period: Duration, now: Now) -> Option<Transition> {
        let lease =
            self.ledger.get(id).filter(|it| it.state() == LeaseState::Waiting && !it.has_job())?;
        let expires = Some(now.uptime.after(self.enter_within + period));
        Some(Transition::new(Change::InMemory, Lease { expires, ..lease.clone() }, None))
    }

    pub(super) fn extension(
        &self,
        id: LeaseId,
        time: Duration,
        user: String,
        admin: bool,
        now: Now,
    ) -> Result<Option<Transition>, Rejection> {
        let old = self.live(id)?;
        let denied = |why| Rejection::NotExtended(id, why);
        let mut lease = old.clone();
        let grant = lease.grant.as_mut().ok_or(denied(ExtensionDenied::Waiting))?;
        let has = old.terms.time.ok_or(denied(ExtensionDenied::Unlimited))?;
        let added =
            time.checked_sub(has).ok_or(denied(ExtensionDenied::Shorter { has, asked: time }))?;
        if added.is_zero() {
            return Ok(None);
        }
        if !admin && old.within.is_none() {
            if let Some(maintenance) = self.ledger.maintenance() {
                return Err(denied(ExtensionDenied::Maintenance(maintenance.clone())));
            }
            let limit = self.ledger.queues().get(&old.terms.queue).time_limit(Some(time));
            limit.map_err(|why| denied(ExtensionDenied::QueueLimit(why)))?;
        }
        if grant.backfilled && self.ledger.is_awaited(old) {
            return Err(denied(ExtensionDenied::Backfilled));
        }
        let conflict = self.ledger.conflict_until(old, grant.time + time, now.time);
        let conflict = conflict.filter(|it| !admin || *it != Conflict::Maintenance);
        if let Some(conflict) = conflict.and_then(|it| self.conflict_in_words(it)) {
            return Err(denied(ExtensionDenied::Conflict(conflict)));
        }
        (grant.ends, grant.warned) = (grant.ends.map(|ends| ends.after(added)), false);
        lease.terms.time = Some(time);
        let [added_ms, time_ms] = [added, time].map(|it| it.as_millis() as u64);
        let details = EventDetails::LeaseExtended { added_ms, time_ms, user };
        Ok(Some(Transition::new(Change::Update, lease, Some(details))))
    }

    /// `None` for a lease that has ended already. The first outcome is the one that counts.
    pub(super) fn ending(
        &self,
        id: LeaseId,
        outcome: Outcome,
        detail: Option<String>,
        now: Now,
    ) -> Option<Transition> {
        let lease = self.live(id).ok()?;
        let outer = lease.within.and_then(|outer| self.ledger.get(outer));
        let ended_outer =
            outer.filter(|outer| outer.outcome.is_some() && outcome == Outcome::Released);
        let detail = detail.or_else(|| {
            ended_outer.map(|it| format!("lease {}, which it ran within, {}", it.id, it.ending()))
        });
        let lease = Lease { outcome: Some(outcome), detail, nomination: None, ..lease.clone() };
        let needs_teardown = Teardown::is_needed(&lease) || self.ledger.inner(id).next().is_some();
        Some(if needs_teardown {
            Transition::new(Change::Force, lease, None)
        } else {
            self.close(lease, now)
        })
    }

    /// A second release must not succeed while a restart would still undo the first.
    pub(super) fn storing_again(&self, id: LeaseId) -> Option<Transition> {
        let lease = self.ledger.get(id).filter(|_| self.unstored.contains(&id))?;
        Some(Transition::new(Change::Force, lease.clone(), None))
    }

    pub(super) fn exit(&self, id: LeaseId, exit: Option<Exit>, now: Now) -> Option<Transition> {
        let lease = self.ledger.get(id)?;
        // Until the command runs, the process is the client, whose status says nothing of the job.
        let is_news = lease.has_job() && lease.job_has_run() && lease.exit.is_none();
        if !is_news || exit.is_none() {
            return self.ending(id, Outcome::Exited, None, now);
        }
        let outcome = lease.outcome.or(Some(Outcome::Exited));
        Some(Transition::new(Change::Force, Lease { outcome, exit, ..lease.clone() }, None))
    }

    pub(super) fn closing(&self, id: LeaseId, now: Now) -> Option<Transition> {
        let lease = self.ledger.get(id).filter(|lease| lease.outcome.is_some())?;
        Some(self.close(lease.clone(), now))
    }

    fn close(&self, lease: Lease, now: Now) -> Transition {
        let details = EventDetails::LeaseEnded { ending: lease.ending() };
        Transition::new(
            Change::Close(self.ledger.use_after(&lease, now.time)),
            lease,
            Some(details),
        )
    }
}

/// A request for the event log, which everybody can read long after the lease has ended.
fn public(request: &Request) -> Request {
    Request { options: Options::new(), ..request.clone() }
}
