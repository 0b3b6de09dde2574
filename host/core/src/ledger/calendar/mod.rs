//! What is spoken for in the future: bookings, and a window of maintenance.
//!
//! All times here are by the clock of leases. A period that has no end is given [`NEVER`].

mod limits;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use limits::{Load, Scope};

use super::{AccountId, Estimate, Holder, Ledger, NoEstimate, Tenure};
use crate::{Holdings, Lease, LeaseId, WHOLE};

/// Longer than any time limit.
pub(super) const NEVER: Duration = Duration::from_hours(1000 * 365 * 24);

/// What a lease would run into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conflict {
    Booking(LeaseId),
    Maintenance,
}

/// Which of the present holders are taken to be there still, at a later time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outlook {
    /// Those whose time limit comes later, and those that have none.
    Sure,
    /// Only those whose time limit comes later.
    Hopeful,
    Empty,
}

struct Period<'a> {
    lease: &'a Lease,
    account: AccountId,
    /// Never in the past.
    start: SystemTime,
    end: SystemTime,
    wants: Holdings,
}

pub(super) struct Calendar<'a> {
    ledger: &'a Ledger,
    now: SystemTime,
    /// By their starts.
    periods: Vec<Period<'a>>,
    /// By device position: the periods that have the device, and their shares. Empty if none has.
    by_device: Vec<Vec<(usize, u32)>>,
    window: Option<(SystemTime, SystemTime)>,
    except: Option<LeaseId>,
    /// The loads that have been worked out, since every waiter under a limit asks for the same.
    loads: RefCell<BTreeMap<Scope, Rc<[Load]>>>,
}

impl<'a> Calendar<'a> {
    /// `except` is left out, so that a booking or a holder can be checked against the others.
    pub fn new(ledger: &'a Ledger, now: SystemTime, except: Option<LeaseId>) -> Self {
        let period = |lease: &'a Lease| {
            let (start, end) = ledger.period_of(lease)?;
            let wants = ledger.holdings_of(&lease.booking()?.devices);
            Some(Period {
                lease,
                account: ledger.account(lease),
                start: start.max(now),
                end,
                wants,
            })
        };
        let periods = ledger.bookings().filter(|it| Some(it.id) != except).filter_map(period);
        let mut periods = Vec::from_iter(periods.filter(|it| it.end > now));
        periods.sort_by_key(|it| it.start);
        let mut by_device = Vec::new();
        for (number, period) in periods.iter().enumerate() {
            by_device.resize(ledger.holders.len(), Vec::new());
            let devices =
                period.lease.booking().into_iter().flat_map(|it| ledger.locate(&it.devices));
            devices.for_each(|(at, share)| by_device[at].push((number, share)));
        }
        let window = ledger.window_period(now).filter(|&(_, end)| end > now);
        Self { ledger, now, periods, by_device, window, except, loads: RefCell::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.periods.is_empty() && self.window.is_none()
    }

    /// The times at which something that is spoken for begins.
    pub fn starts(&self) -> impl Iterator<Item = SystemTime> {
        self.periods.iter().map(|it| it.start).chain(self.window.map(|(start, _)| start))
    }

    /// The times at which something that is spoken for ends.
    pub fn ends(&self) -> impl Iterator<Item = SystemTime> {
        self.periods.iter().map(|it| it.end).chain(self.window.map(|(_, end)| end))
    }

    pub fn is_booked(&self, at: usize) -> bool {
        self.on(at).next().is_some()
    }

    pub fn is_booked_before(&self, at: usize, time: SystemTime) -> bool {
        self.on(at).any(|(period, _)| period.start < time)
    }

    /// A window without an end is expected to be over before the bookings that begin later.
    pub fn without_endless_window(self) -> Self {
        let has_end = self.ledger.window.as_ref().is_some_and(|it| it.end.is_some());
        Self { window: if has_end { self.window } else { None }, ..self }
    }

    /// The most that a lease can take of a device from now until `until`, beside what is spoken for.
    pub fn room_until(&self, at: usize, until: SystemTime) -> u32 {
        self.tightest(at, self.now, until, Outlook::Sure)
    }

    /// Like [`room_until`](Self::room_until), once the device's present holders have gone.
    pub fn room_once_empty(&self, at: usize, until: SystemTime) -> u32 {
        self.tightest(at, self.now, until, Outlook::Empty)
    }

    /// The most that can be booked of a device for a period.
    pub fn room_during(
        &self,
        at: usize,
        (start, end): (SystemTime, SystemTime),
        outlook: Outlook,
    ) -> u32 {
        self.left(at, start, outlook).min(self.tightest(at, start, end, outlook))
    }

    /// What keeps a lease from having `share` of a device until `until`.
    pub fn conflicts(
        &self,
        at: usize,
        share: u32,
        until: SystemTime,
    ) -> impl Iterator<Item = Conflict> {
        let periods = self.on(at).map(|(period, _)| period).filter(move |it| it.start < until);
        let bookings = periods.filter(move |it| self.left(at, it.start, Outlook::Sure) < share);
        let window = self.is_in_window(at, self.now, until).then_some(Conflict::Maintenance);
        bookings.map(|it| Conflict::Booking(it.lease.id)).chain(window)
    }

    fn on(&self, at: usize) -> impl Iterator<Item = (&Period<'a>, u32)> {
        let periods = self.by_device.get(at).into_iter().flatten();
        periods.map(|&(number, share)| (&self.periods[number], share))
    }

    /// A cluster manager's devices stay in use until the maintenance begins.
    fn is_in_window(&self, at: usize, start: SystemTime, end: SystemTime) -> bool {
        self.window.is_some_and(|(from, until)| from < end && start < until)
            && self.ledger.inventory.owner(at).is_none()
    }

    /// The least that is left of a device when something begins within a period.
    fn tightest(&self, at: usize, start: SystemTime, end: SystemTime, outlook: Outlook) -> u32 {
        if self.is_in_window(at, start, end) {
            return 0;
        }
        let mut times = self.on(at).map(|(it, _)| it.start).filter(|it| (start..end).contains(it));
        // A booking of the whole device ends the search, which would otherwise be quadratic.
        let least =
            |least: u32, time| Some(least.min(self.left(at, time, outlook))).filter(|&it| it > 0);
        times.try_fold(WHOLE, least).unwrap_or(0)
    }

    /// The thousandths of a device that are neither held nor booked at a later time.
    fn left(&self, at: usize, time: SystemTime, outlook: Outlook) -> u32 {
        let stays = |holder: &Holder| {
            matches!(holder.tenure, Tenure::Firm | Tenure::Nominated)
                && Some(holder.lease) != self.except
                && self
                    .ledger
                    .get(holder.lease)
                    .is_some_and(|it| self.ledger.may_last(it, time, outlook))
        };
        let booked = self.on(at).filter(|(it, _)| (it.start..it.end).contains(&time));
        let booked: u32 = booked.map(|(_, share)| share).sum();
        self.ledger.room_beside(None, at, stays).saturating_sub(booked)
    }
}

impl Ledger {
    /// When a booking begins and ends.
    pub(crate) fn period_of(&self, lease: &Lease) -> Option<(SystemTime, SystemTime)> {
        let booking = lease.booking()?;
        Some((self.clock.to_lease_time(booking.start), self.clock.to_lease_time(booking.end)))
    }

    pub(super) fn window_period(&self, now: SystemTime) -> Option<(SystemTime, SystemTime)> {
        let window = self.window.as_ref()?;
        let end = window.end.map_or(now + NEVER, |end| self.clock.to_lease_time(end));
        Some((self.clock.to_lease_time(window.start), end))
    }

    /// Whether a holder, or a nominated waiter, may have its devices beyond a time against anyone's
    /// wish.
    pub(super) fn may_last(&self, lease: &Lease, time: SystemTime, outlook: Outlook) -> bool {
        let until = match &lease.nomination {
            Some(nomination) => lease.terms.time.map(|time| nomination.due + time),
            None => lease.until(),
        };
        lease.outcome.is_none()
            && outlook != Outlook::Empty
            && !self.queues.is_preemptible(lease)
            && until.map_or(outlook == Outlook::Sure, |until| until > time)
    }

    /// Until when a waiter must be sure of its devices, if it starts at `start`.
    pub(super) fn needs_until(&self, lease: &Lease, start: SystemTime) -> SystemTime {
        let rules = &self.queues.preemption;
        let limit = self.queues.get(&lease.terms.queue).time_limit_now(lease.terms.time);
        let mut time = limit.unwrap_or(NEVER);
        if self.queues.is_preemptible(lease) {
            time = time.min(rules.min_run_time + rules.grace_of(lease));
        }
        start + time + self.queues.grace
    }

    /// What a lease would run into if it kept its devices until `until`.
    pub(crate) fn conflict_until(
        &self,
        lease: &Lease,
        until: SystemTime,
        now: SystemTime,
    ) -> Option<Conflict> {
        if lease.within.is_some() || self.queues.is_preemptible(lease) {
            return None;
        }
        let calendar = Calendar::new(self, now, Some(lease.id));
        let mut wants = Holdings::default();
        wants.add_allocations(lease.devices());
        let conflicts = lease.devices().iter().filter_map(|held| {
            calendar.conflicts(self.inventory.position(&held.id)?, held.share, until).next()
        });
        let over_limit = || {
            let limited = calendar.limited(lease, &wants, (now, until))?;
            let mut periods =
                calendar.periods.iter().filter(|it| it.account.queue == limited.queue);
            let booking =
                periods.find(|it| !limited.per_user || it.account.uid == lease.user.uid)?;
            Some(Conflict::Booking(booking.lease.id))
        };
        // An admin may overrule maintenance but no booking, so a booking is reported first.
        let conflicts = Vec::from_iter(conflicts.chain(over_limit()));
        conflicts.into_iter().min_by_key(|it| *it == Conflict::Maintenance)
    }

    /// Whether a waiter with this estimate can start only after the scheduled maintenance.
    pub fn is_delayed_by_maintenance(
        &self,
        waiter: &Lease,
        estimate: Option<&Estimate>,
        now: SystemTime,
    ) -> bool {
        let Some((start, _)) = self.window_period(now) else { return false };
        let earliest = estimate.and_then(|it| it.as_ref().ok()).map_or(now, |&time| time);
        waiter.within.is_none()
            && self.queues.manager_of(&waiter.terms.queue).is_none()
            && (self.needs_until(waiter, earliest) > start
                || estimate == Some(&Err(NoEstimate::ScheduledMaintenance)))
    }

    /// The leases that may still have devices when the scheduled maintenance begins.
    pub fn in_the_way_of_maintenance(&self, now: SystemTime) -> Vec<&Lease> {
        let Some((start, _)) = self.window_period(now) else { return Vec::new() };
        let lasts = |it: &&Lease| it.within.is_none() && self.may_last(it, start, Outlook::Sure);
        self.holding().chain(self.nominations().map(|(lease, _)| lease)).filter(lasts).collect()
    }
}
