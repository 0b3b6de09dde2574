//! Chooses the devices of a booking, and tells how a booking stands.

mod due;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::calendar::{Calendar, Outlook};
use super::commitments::Commitments;
use super::{Ledger, Limited, Lines, Tenure};
use crate::{Availability, Booking, EligibleDevices, Lease, LeaseState, Request};

/// How many bookings a user may have. Each makes every pass over the queue a little slower.
const MOST_BOOKINGS: usize = 32;

const ADMINS_HORIZON: Duration = Duration::from_hours(10 * 365 * 24);

type Period = (SystemTime, SystemTime);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BookingDenied {
    Past,
    /// With how far ahead a booking may begin.
    TooFarAhead(Duration),
    /// Not even an admin can book so far ahead.
    BeyondCalendar(Duration),
    TooMany(usize),
    Limit(Limited),
    /// Too few devices are left beside other bookings, and beside leases that end later.
    Taken,
    Maintenance,
    /// It would pass requests that wait for the same devices. With the notice that it must give.
    Waiters(Duration),
    /// It would preempt other users' jobs. With the notice that it must give.
    Victims(Duration),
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
            let denied =
                if admin { BookingDenied::BeyondCalendar } else { BookingDenied::TooFarAhead };
            return Err((denied(horizon), None));
        }
        if self.bookings().filter(|it| it.user.uid == lease.user.uid).count() >= MOST_BOOKINGS {
            return Err((BookingDenied::TooMany(MOST_BOOKINGS), None));
        }
        let (calendar, length) =
            (Calendar::new(self, now, None), end.duration_since(start).unwrap_or_default());
        let [overdue, awaited] = if admin { Default::default() } else { self.awaited_devices(now) };
        let attempt = |start: SystemTime| {
            let period = (start, start + length);
            let is_soon = !admin && start < now + rules.notice;
            let is_kept = |at| if is_soon { &awaited } else { &overdue }.contains(&at);
            let is_in_use = |at| is_soon && self.has_protected_job(at, lease, start);
            let offer = |allowed: &dyn Fn(usize) -> bool| {
                self.offer_for(&calendar, lease, &lease.request, period, Outlook::Hopeful, allowed)
            };
            match offer(&|at| !is_kept(at) && !is_in_use(at)) {
                Err(BookingDenied::Taken) if offer(&|at| !is_kept(at)).is_ok() => {
                    Err(BookingDenied::Victims(rules.notice))
                }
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

    /// Whether a device has a preemptible job that would still run at `start`, and that a booking
    /// may not end at short notice. Otherwise any user could end any preemptible job at once.
    fn has_protected_job(&self, at: usize, booking: &Lease, start: SystemTime) -> bool {
        let priority = |lease: &Lease| self.queues.get(&lease.terms.queue).priority;
        let jobs = self.present_holders(None, at).filter(|it| {
            it.tenure == Tenure::Preemptible && it.until.is_none_or(|until| until > start)
        });
        jobs.filter_map(|it| self.get(it.lease))
            .any(|job| job.user.uid != booking.user.uid && priority(job) >= priority(booking))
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
        let commitments = Commitments::new(self, None);
        for (account, waiters) in self.lines.get(&None).into_iter().flat_map(Lines::accounts) {
            for (requirements, line) in waiters.lines() {
                let Some(first) = line.first().and_then(|rank| self.get(rank.id)) else { continue };
                // A preemptible job can run beside a booking, and one at a limit cannot run anyway.
                if self.queues.is_preemptible(first)
                    || commitments.limit_on(first, account, requirements).is_some()
                {
                    continue;
                }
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

    /// Whether nothing but preemptible jobs can be in the way of these shares at a time.
    fn will_be_free(&self, devices: &[(usize, u32)], time: SystemTime) -> bool {
        devices.iter().all(|&(at, share)| {
            let stays = |id| self.get(id).is_some_and(|it| self.may_last(it, time, Outlook::Sure));
            self.expected(None, at) > 0 && self.room_beside(None, at, |it| stays(it.lease)) >= share
        })
    }

    /// The leases that may still have a booking's devices when it begins.
    pub fn in_the_way_of_booking(&self, lease: &Lease) -> Vec<&Lease> {
        let Some(((start, _), booking)) = self.period_of(lease).zip(lease.booking()) else {
            return Vec::new();
        };
        let taken = self.locate(&booking.devices).filter(|&it| !self.will_be_free(&[it], start));
        // A waiter that has preempted jobs for a device is about to have it.
        let holders = taken.flat_map(|(at, _)| &self.holders[at]).filter(|it| it.pool.is_none());
        let holders = BTreeSet::from_iter(holders.map(|it| it.lease));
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
        // While granting is paused, the list of devices may be out of date.
        !self.paused && well.count() < booking.devices.len()
    }

    /// The booking that a window of maintenance would cut into. A window without an end is expected
    /// to be over before the bookings that begin later.
    pub fn booking_within(&self, start: SystemTime, end: Option<SystemTime>) -> Option<&Lease> {
        let window = (start, end.unwrap_or(start + Duration::from_secs(1)));
        self.bookings()
            .find(|it| it.booking().is_some_and(|it| overlap((it.start, it.end), window)))
    }
}

fn overlap(one: Period, other: Period) -> bool {
    one.0 < other.1 && other.0 < one.1
}
