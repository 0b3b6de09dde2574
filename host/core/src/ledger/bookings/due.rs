//! What falls due for the bookings and for scheduled maintenance as time passes.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::SystemTime;

use crate::ledger::calendar::{Calendar, Outlook};
use crate::ledger::{Action, Conflict, Holder, Ledger, MoveCause, Tenure};
use crate::{Lease, LeaseId, Request, WHOLE};

impl Ledger {
    /// The next thing that is due for a booking, or for the scheduled maintenance.
    pub(in crate::ledger) fn calendar_action(&self, now: SystemTime) -> Option<Action> {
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
            if self.has_lost_a_device(booking) {
                return self.relocation(lease, MoveCause::Failed, now);
            }
            if !self.will_be_free(&devices, period.0.max(now)) {
                return self.relocation(lease, MoveCause::Late, now);
            }
            if period.0 <= now && self.is_free(&devices) {
                let (devices, reason) =
                    (devices.iter().map(|it| it.0).collect(), booking.reason.clone());
                return Some(Action::StartOn(lease.id, devices, reason));
            }
            let victim = devices.iter().find_map(|&it| self.victim_on(it, period.0, now))?;
            let preemption = Action::End { victim, needed_for: Conflict::Booking(lease.id) };
            self.relocation(lease, MoveCause::InUse, now).or(Some(preemption))
        };
        let for_maintenance = || {
            let (start, _) = self.window_period(now).filter(|&(_, end)| end > now)?;
            let victim = self.preemptible_leases().find(|it| self.must_give_way(it, start, now))?;
            Some(Action::End { victim: victim.id, needed_for: Conflict::Maintenance })
        };
        self.bookings().find_map(of_booking).or_else(for_maintenance)
    }

    /// Moves a booking to equal devices. Unless one has failed, they must be sure to be free.
    fn relocation(&self, lease: &Lease, cause: MoveCause, now: SystemTime) -> Option<Action> {
        let ((start, end), booking) = self.period_of(lease).zip(lease.booking())?;
        let start = start.max(now);
        let is_allowed = |at: usize| {
            let device = &self.inventory.devices()[at];
            let is_new = !booking.devices.contains_key(&device.id);
            let is_in_the_way = |it: &Holder| match (it.tenure, cause) {
                // That waiter would have preempted in vain.
                (Tenure::Nominated, MoveCause::Late | MoveCause::InUse) => is_new,
                (Tenure::Preemptible, MoveCause::InUse) => it.until.is_none_or(|it| it > start),
                (Tenure::Ending, MoveCause::InUse) => is_new,
                _ => false,
            };
            let mut holders = self.holders[at].iter().filter(|it| it.pool.is_none());
            booking.accepts(device) && !holders.any(is_in_the_way)
        };
        // A booking can stay blocked for days, and is looked at on every pass.
        let (share, has_failed) = (*booking.devices.values().min()?, cause == MoveCause::Failed);
        let may_do = |&at: &usize| {
            is_allowed(at) && (has_failed || self.will_be_free(&[(at, share)], start))
        };
        if (0..self.holders.len()).filter(may_do).count() < booking.devices.len() {
            return None;
        }
        let request = self.without_failed_names(lease);
        let calendar = Calendar::new(self, now, Some(lease.id)).without_endless_window();
        let outlook = if has_failed { Outlook::Hopeful } else { Outlook::Sure };
        let eligible =
            self.offer_for(&calendar, lease, &request, (start, end), outlook, is_allowed).ok()?;
        Some(Action::Move { id: lease.id, request, eligible, cause })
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
    /// `start`.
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
        let wanted = holders().map(|it| it.share).sum::<u32>() + booked.sum::<u32>().max(share);
        let jobs = holders().filter(|it| it.tenure == Tenure::Preemptible);
        let jobs = jobs.filter_map(|it| Some((self.get(it.lease)?, it.share)));
        // Work is counted at the start, so that the choice is the same for each job's lead time.
        let victims = least_work(jobs.collect(), wanted.saturating_sub(WHOLE), start.max(now));
        victims.into_iter().find(|it| self.must_give_way(it, start, now)).map(|it| it.id)
    }

    /// Whether a preemptible job must begin its grace time now, so that it is gone at `start`.
    fn must_give_way(&self, lease: &Lease, start: SystemTime, now: SystemTime) -> bool {
        lease.until().is_none_or(|until| until > start) && now + self.lead_time(lease) >= start
    }

    /// The next time at which something falls due for a booking or for the scheduled maintenance.
    pub(in crate::ledger) fn next_on_calendar(&self, now: SystemTime) -> Option<SystemTime> {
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

/// Of the jobs on one device, each with its share, those that must go to free `lacking` of it. Every
/// job that can be spared is, beginning with the one that has done the most work.
fn least_work(mut jobs: Vec<(&Lease, u32)>, lacking: u32, time: SystemTime) -> Vec<&Lease> {
    let mut spare = jobs.iter().map(|&(_, share)| share).sum::<u32>().saturating_sub(lacking);
    jobs.sort_by_key(|(job, _)| Reverse(job.work_done(time)));
    jobs.retain(|&(_, share)| spare.checked_sub(share).map(|rest| spare = rest).is_none());
    jobs.into_iter().map(|(job, _)| job).collect()
}
