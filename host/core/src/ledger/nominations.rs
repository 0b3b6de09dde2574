//! The waiters that have preempted jobs, and wait for those to go.
//!
//! A nomination is stored before any victim is told, and keeps its devices from everybody else. A
//! daemon that dies in between therefore finds it, and goes on where the last one stopped.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::calendar::Calendar;
use super::{Action, Conflict, Ledger, QueuePosition};
use crate::{Lease, Nomination};

/// How long a waiter holds on after its victims were killed. A process can be stuck in a driver,
/// and other devices may be free by then.
const OVERTIME: Duration = Duration::from_mins(1);

impl Ledger {
    pub(super) fn nominations(&self) -> impl Iterator<Item = (&Lease, &Nomination)> {
        let leases = self.nominated.iter().filter_map(|&id| self.get(id));
        leases.filter_map(|lease| Some((lease, lease.nomination.as_ref()?)))
    }

    pub(super) fn nomination_action(&self, now: SystemTime) -> Option<Action> {
        // After a restart, the devices are known only once they have been checked.
        if self.paused && self.maintenance.is_none() {
            return None;
        }
        self.nominations().find_map(|(lease, nomination)| {
            let devices = Vec::from_iter(self.locate(&nomination.devices));
            let is_lost = |&(at, _): &(usize, u32)| {
                self.expected(None, at) == 0 || self.inventory.owner(at).is_some()
            };
            if self.paused
                || self.is_stopped(lease.id)
                || devices.len() < nomination.devices.len()
                || devices.iter().any(is_lost)
            {
                return Some(Action::Withdraw(lease.id));
            }
            let victims = || nomination.victims.iter().filter_map(|&id| self.get(id));
            if let Some(victim) = victims().find(|it| it.outcome.is_none()) {
                return Some(Action::Preempt { victim: victim.id, waiter: lease.id });
            }
            if victims().next().is_none() && self.is_free(&devices) {
                if self.is_too_late(lease, nomination, now) {
                    return Some(Action::Withdraw(lease.id));
                }
                let positions = devices.iter().map(|&(at, _)| at).collect();
                return Some(Action::StartOn(lease.id, positions, nomination.reason.clone()));
            }
            (nomination.due + OVERTIME <= now).then_some(Action::Withdraw(lease.id))
        })
    }

    /// Whether a waiter that was held up would now run into something. A booking that was made
    /// after the nomination has allowed for it.
    fn is_too_late(&self, lease: &Lease, nomination: &Nomination, now: SystemTime) -> bool {
        let (calendar, until) =
            (Calendar::new(self, now, Some(lease.id)), self.needs_until(lease, now));
        let devices = self.locate(&nomination.devices);
        devices.flat_map(|(at, share)| calendar.conflicts(at, share, until)).any(|it| match it {
            Conflict::Booking(id) => self.get(id).is_some_and(|it| it.created < nomination.time),
            Conflict::Maintenance => true,
        })
    }

    /// A nominated waiter is the first for its devices.
    pub(super) fn nominated_position(&self, lease: &Lease) -> Option<QueuePosition> {
        let nomination = lease.nomination.as_ref()?;
        let usable = BTreeSet::from_iter(self.locate(&nomination.devices).map(|(at, _)| at));
        let victims = nomination.victims.iter().filter_map(|&id| self.get(id));
        let holders = victims.chain(self.ending_on(usable.iter().copied())).map(|it| it.id);
        Some(QueuePosition {
            holders: BTreeSet::from_iter(holders).into_iter().collect(),
            usable: usable.into_iter().collect(),
            ..QueuePosition::default()
        })
    }

    /// The next time at which a job may become a victim, or a nomination may be given up.
    pub(super) fn next_for_preemption(&self, now: SystemTime) -> Option<SystemTime> {
        let jobs = self.lines.contains_key(&None).then(|| self.preemptible_leases());
        let ripe = jobs.into_iter().flatten().flat_map(|job| {
            let start = job.grant.as_ref().map_or(now, |it| it.time);
            self.queues.preemption.min_run_times(job).map(move |time| start + time)
        });
        let overdue = self.nominations().map(|(_, it)| it.due + OVERTIME);
        ripe.chain(overdue).filter(|&time| time > now).min()
    }
}
