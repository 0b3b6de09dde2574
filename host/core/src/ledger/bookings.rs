//! Chooses the devices of a booking, and says what is due for the bookings and for maintenance.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::calendar::{Calendar, Outlook};
use super::{Action, Conflict, Ledger, Limited, Lines, Tenure};
use crate::{Availability, Booking, EligibleDevices, Lease, LeaseId, LeaseState, Request, WHOLE};

/// How many bookings a user may have. Each makes every pass over the queue a little slower.
const MOST_BOOKINGS: usize = 32;

const ADMINS_HORIZON: Duration = Duration::from_hours(10 * 365 * 24);

type Period = (SystemTime, SystemTime);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BookingDenied {
    Past,
    /// With how far ahead a booking may begin.
    TooFarAhead(Duration),
    TooMany(usize),
    Limit(Limited),
    /// Too few devices are left beside other bookings, and beside leases that end later.
    Taken,
    Maintenance,
    /// It would pass requests that wait for the same devices. With the notice that it must give.
    Waiters(Duration),
}

impl Ledger {
    /// The devices that a new booking may have. If there are too few, the error comes with the
    /// earliest start by the wall clock at which there are enough.
    pub(crate) fn bookable(
        &self,
        lease: &Lease,
        admin: bool,
        now: SystemTime,
    ) -> Result<EligibleDevices, (BookingDenied, Option<SystemTime>)> {
        let rules = self.queues.booking;
        let Some((start, end)) = self.period_of(lease).filter(|&(start, _)| start > now) else {
            return Err((BookingDenied::Past, None));
        };
        let horizon = if admin { ADMINS_HORIZON } else { rules.horizon };
        let latest = now + horizon;
        if start > latest {
            return Err((BookingDenied::TooFarAhead(horizon), None));
        }
        if self.bookings().filter(|it| it.user.uid == lease.user.uid).count() >= MOST_BOOKINGS {
            return Err((BookingDenied::TooMany(MOST_BOOKINGS), None));
        }
        let (calendar, length) =
            (Calendar::new(self, now, None), end.duration_since(start).unwrap_or_default());
        let [overdue, awaited] = if admin { Default::default() } else { self.awaited_devices(now) };
        let attempt = |start: SystemTime| {
            let period = (start, start + length);
            let kept = if start < now + rules.notice { &awaited } else { &overdue };
            let offer = |allowed: &dyn Fn(usize) -> bool| {
                self.offer_for(&calendar, lease, &lease.request, period, Outlook::Hopeful, allowed)
            };
            match offer(&|at| !kept.contains(&at)) {
                Err(BookingDenied::Taken) if offer(&|_| true).is_ok() => {
                    Err(BookingDenied::Waiters(rules.notice))
                }
                offer => offer,
            }
        };
        attempt(start).map_err(|denied| {
            let ends = self.holding().filter_map(Lease::until).chain(calendar.ends());
            // A minute is added to the notice, so that the answer still holds once it is typed.
            let notice = now + rules.notice + Duration::from_mins(1);
            let times = ends.chain([notice]).map(|time| self.next_whole_minute(time));
            let times = BTreeSet::from_iter(times.filter(|&time| start < time && time <= latest));
            let next = times.into_iter().find(|&time| attempt(time).is_ok());
            (denied, next.map(|time| self.clock.from_lease_time(time)))
        })
    }

    fn next_whole_minute(&self, time: SystemTime) -> SystemTime {
        let since = self.clock.from_lease_time(time).duration_since(SystemTime::UNIX_EPOCH);
        let minutes = since.unwrap_or_default().as_millis().div_ceil(60_000) as u64;
        self.clock.to_lease_time(SystemTime::UNIX_EPOCH + Duration::from_mins(minutes))
    }

    /// The devices that a request could use which has waited for too long, and those that any
    /// waiter could use. Without these bounds, bookings could keep a waiter from ever starting.
    fn awaited_devices(&self, now: SystemTime) -> [BTreeSet<usize>; 2] {
        let [mut overdue, mut awaited] = [BTreeSet::new(), BTreeSet::new()];
        for (_, waiters) in self.lines.get(&None).into_iter().flat_map(Lines::accounts) {
            for (requirements, line) in waiters.lines() {
                let Some(first) = line.first().and_then(|rank| self.get(rank.id)) else { continue };
                awaited.extend(&requirements.usable);
                if first.created + self.queues.patience <= now {
                    overdue.extend(&requirements.usable);
                }
            }
        }
        [overdue, awaited]
    }

    /// Devices that are sure to be free. If those are too few, a hopeful `outlook` also takes those
    /// that a lease without a time limit holds.
    fn offer_for(
        &self,
        calendar: &Calendar<'_>,
        lease: &Lease,
        request: &Request,
        period: Period,
        outlook: Outlook,
        allowed: impl Fn(usize) -> bool,
    ) -> Result<EligibleDevices, BookingDenied> {
        let (mut alternatives, mut limited) = (self.alternatives(request, None, None), None);
        alternatives.retain(|it| {
            let exceeded = calendar.limited(lease, &it.wants, period);
            exceeded.map(|it| limited = Some(it)).is_none()
        });
        if let (Some(limited), true) = (limited, alternatives.is_empty()) {
            return Err(BookingDenied::Limit(limited));
        }
        let rooms = |outlook| {
            let room = |at| match outlook {
                Outlook::Sure if self.expected(None, at) == 0 => 0,
                _ if allowed(at) => calendar.room_during(at, period, outlook),
                _ => 0,
            };
            Vec::from_iter((0..self.holders.len()).map(room))
        };
        let (sure, hopeful) = (rooms(Outlook::Sure), rooms(outlook));
        let offer = |room: &[u32]| {
            let is_well = |at: usize| self.availability[at] != Availability::Degraded;
            EligibleDevices::of(request, alternatives.iter(), &|at| room[at], is_well)
        };
        let fallback = || {
            let mut eligible = offer(&hopeful)?;
            eligible.favour(|at| sure[at] == hopeful[at]);
            Some(eligible)
        };
        let Some(mut eligible) = offer(&sure).or_else(fallback) else {
            let in_window = self.window_period(period.0).is_some_and(|it| overlap(it, period));
            return Err(if in_window { BookingDenied::Maintenance } else { BookingDenied::Taken });
        };
        // A booked device is closed to jobs without a time limit, so few devices should be booked.
        if request.counts().map(|(_, count)| count).sum::<usize>() == 1 {
            eligible.favour(|at| calendar.is_booked(at));
        }
        Ok(eligible)
    }

    /// The next thing that is due for a booking, or for the scheduled maintenance.
    pub(super) fn calendar_action(&self, now: SystemTime) -> Option<Action> {
        let of_booking = |lease: &Lease| {
            let (period, booking) = (self.period_of(lease)?, lease.booking()?);
            if period.1 <= now {
                return Some(Action::Lapse(lease.id));
            }
            // The list of devices may be out of date.
            if self.paused {
                return None;
            }
            let devices = Vec::from_iter(self.locate(&booking.devices));
            let has_failed = self.has_lost_a_device(booking);
            if has_failed || !self.will_be_free(&devices, period.0.max(now)) {
                return self.relocation(lease, has_failed, now);
            }
            if period.0 <= now && self.is_free(&devices) {
                let (devices, reason) =
                    (devices.iter().map(|it| it.0).collect(), booking.reason.clone());
                return Some(Action::StartOn(lease.id, devices, reason));
            }
            let victim = devices.iter().find_map(|&it| self.victim_on(it, period.0, now))?;
            Some(Action::End { victim, needed_for: Conflict::Booking(lease.id) })
        };
        let for_maintenance = || {
            let (start, _) = self.window_period(now).filter(|&(_, end)| end > now)?;
            let victim = self.preemptible_leases().find(|it| self.must_give_way(it, start, now))?;
            Some(Action::End { victim: victim.id, needed_for: Conflict::Maintenance })
        };
        self.bookings().find_map(of_booking).or_else(for_maintenance)
    }

    /// Whether nothing but preemptible jobs can be in the way of these shares at a time.
    fn will_be_free(&self, devices: &[(usize, u32)], time: SystemTime) -> bool {
        devices.iter().all(|&(at, share)| {
            let stays = |id| self.get(id).is_some_and(|it| self.may_last(it, time, Outlook::Sure));
            self.expected(None, at) > 0 && self.room_beside(None, at, |it| stays(it.lease)) >= share
        })
    }

    /// Whether these shares can be granted now. A nominated waiter comes after a booking.
    pub(super) fn is_free(&self, devices: &[(usize, u32)]) -> bool {
        devices.iter().all(|&(at, share)| {
            self.availability[at].is_leasable()
                && !self.has_previous_owner(at)
                && self.room_beside(None, at, |it| it.tenure != Tenure::Nominated) >= share
        })
    }

    /// The leases that may still have a booking's devices when it begins.
    pub fn in_the_way_of_booking(&self, lease: &Lease) -> Vec<&Lease> {
        let Some(((start, _), booking)) = self.period_of(lease).zip(lease.booking()) else {
            return Vec::new();
        };
        let taken = self.locate(&booking.devices).filter(|&it| !self.will_be_free(&[it], start));
        let holders = BTreeSet::from_iter(taken.flat_map(|(at, _)| self.holders(at)));
        let holders = holders.into_iter().filter_map(|id| self.get(id));
        holders.filter(|it| self.may_last(it, start, Outlook::Sure)).collect()
    }

    /// When a booking that has begun lapses, unless it has been used.
    pub fn lapse_of(&self, lease: &Lease) -> Option<SystemTime> {
        let is_unused = !lease.booking()?.used && lease.state() == LeaseState::Active;
        is_unused.then_some(lease.grant.as_ref()?.time + self.queues.booking.lapse_after)
    }

    /// Whether a booking has a device that is out of use or gone.
    pub fn has_lost_a_device(&self, booking: &Booking) -> bool {
        let well =
            self.locate(&booking.devices).filter(|it| self.capacity_for(None, None, it.0) > 0);
        well.count() < booking.devices.len()
    }

    /// The booking that a window of maintenance would cut into. A window without an end is expected
    /// to be over before the bookings that begin later.
    pub fn booking_within(&self, start: SystemTime, end: Option<SystemTime>) -> Option<&Lease> {
        let window = (start, end.unwrap_or(start + Duration::from_secs(1)));
        self.bookings()
            .find(|it| it.booking().is_some_and(|it| overlap((it.start, it.end), window)))
    }

    /// Moves a booking to equal devices. Unless a device `has_failed`, they must be sure to be free.
    fn relocation(&self, lease: &Lease, has_failed: bool, now: SystemTime) -> Option<Action> {
        let ((start, end), booking) = self.period_of(lease).zip(lease.booking())?;
        let (start, calendar) = (start.max(now), Calendar::new(self, now, Some(lease.id)));
        let request = self.without_failed_names(lease);
        let is_allowed = |at: usize| booking.accepts(&self.inventory.devices()[at]);
        let outlook = if has_failed { Outlook::Hopeful } else { Outlook::Sure };
        let eligible =
            self.offer_for(&calendar, lease, &request, (start, end), outlook, is_allowed).ok()?;
        Some(Action::Move { id: lease.id, request, eligible, has_failed })
    }

    /// A booking's request, in which a named device that has failed is only counted.
    fn without_failed_names(&self, lease: &Lease) -> Request {
        let mut request = lease.request.clone();
        let is_well = |id: &_| {
            self.inventory.position(id).is_some_and(|at| self.capacity_for(None, None, at) > 0)
        };
        request.devices.retain(is_well);
        if request != lease.request {
            request.resources.clear();
            for (resource, _) in lease.booking().iter().flat_map(|it| &it.kinds) {
                *request.resources.entry(resource.clone()).or_default() += 1;
            }
        }
        request
    }

    /// A preemptible job that must be told to go now, if a share of its device is to be free at
    /// `start`. Of several it is the one that has done the least work.
    fn victim_on(
        &self,
        (at, share): (usize, u32),
        start: SystemTime,
        now: SystemTime,
    ) -> Option<LeaseId> {
        let stays = |until: Option<SystemTime>| until.is_none_or(|until| until > start.max(now));
        let holders = || {
            let all = self.present_holders(None, at);
            all.filter(|it| it.tenure != Tenure::Ending && stays(it.until))
        };
        let covers = |lease: &&Lease| {
            self.period_of(lease).is_some_and(|it| (it.0..it.1).contains(&start.max(now)))
        };
        let id = &self.inventory.devices()[at].id;
        let booked = self.bookings().filter(covers).filter_map(|it| it.booking()?.devices.get(id));
        if holders().map(|it| it.share).sum::<u32>() + booked.sum::<u32>().max(share) <= WHOLE {
            return None;
        }
        let victims = holders().filter(|it| it.tenure == Tenure::Preemptible);
        let victims = victims.filter_map(|it| self.get(it.lease));
        let victim = victims.min_by_key(|it| it.work_done(now))?;
        self.must_give_way(victim, start, now).then_some(victim.id)
    }

    /// Whether a preemptible job must begin its grace time now, so that it is gone at `start`.
    fn must_give_way(&self, lease: &Lease, start: SystemTime, now: SystemTime) -> bool {
        lease.until().is_none_or(|until| until > start) && now + self.lead_time(lease) >= start
    }

    /// The longest time from a job's preemption to its end.
    pub(super) fn lead_time(&self, lease: &Lease) -> Duration {
        self.queues.preemption.grace_of(lease) + self.queues.grace
    }

    /// The next time at which something falls due for a booking or for the scheduled maintenance.
    pub(super) fn next_on_calendar(&self, now: SystemTime) -> Option<SystemTime> {
        let periods = self.bookings().filter_map(|it| self.period_of(it));
        let periods = Vec::from_iter(periods.chain(self.window_period(now)));
        if periods.is_empty() {
            return None;
        }
        let leads = BTreeSet::from_iter(self.preemptible_leases().map(|it| self.lead_time(it)));
        let times = periods.iter().flat_map(|&(start, end)| {
            leads.iter().filter_map(move |&lead| start.checked_sub(lead)).chain([start, end])
        });
        times.filter(|&time| time > now).min()
    }
}

fn overlap(one: Period, other: Period) -> bool {
    one.0 < other.1 && other.0 < one.1
}
