//! Which jobs a waiter may preempt, and which of those it does.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use super::commitments::{Commitments, Scope, Shortfall};
use super::precedence::Candidate;
use super::victims::{Deficit, Goal, Search, Victim};
use super::{AccountId, Availability, Ledger, Place, Tenure};
use crate::alternatives::Alternative;
use crate::{EligibleDevices, Grant, Lease, LeaseId, Nomination, Outcome, Request, WHOLE};

/// Why a waiter may preempt a job.
enum Ground<'a> {
    Always,
    /// Only while the job's queue has more of this than it is guaranteed.
    OverGuarantee(&'a str, u64),
    /// Only while the job's user has more of this than the per-user limit.
    OverLimit(&'a str, u64),
}

/// The jobs that one waiter may preempt.
pub(super) struct Preemption<'a, 'r> {
    ledger: &'a Ledger,
    commitments: &'r Commitments<'a>,
    waiter: &'r Candidate<'a>,
    search: Search,
}

impl<'a, 'r> Preemption<'a, 'r> {
    /// Considers only the jobs that it `may_take`. Of a device that `is_kept` for another waiter,
    /// this one can have only what its victims free.
    pub fn new(
        ledger: &'a Ledger,
        commitments: &'r Commitments<'a>,
        waiter: &'r Candidate<'a>,
        now: SystemTime,
        may_take: impl Fn(&Lease) -> bool,
        is_kept: impl Fn(usize) -> bool,
    ) -> Self {
        let is_open = |at: usize| ledger.expected(None, at) > 0 && !ledger.has_previous_owner(at);
        let soon_free = |at| ledger.room_beside(None, at, |it| it.tenure != Tenure::Ending);
        let positions = || 0..ledger.holders.len();
        let search = Search {
            victims: Vec::new(),
            surpluses: Vec::new(),
            waiter_is_preemptible: waiter.preemptible,
            room: positions().map(|at| if is_kept(at) { 0 } else { soon_free(at) }).collect(),
            ceiling: positions().map(|at| if is_open(at) { WHOLE } else { 0 }).collect(),
        };
        let mut this = Self { ledger, commitments, waiter, search };
        let mut frees = BTreeMap::<LeaseId, Vec<(usize, u32)>>::new();
        for at in positions() {
            let holders =
                ledger.present_holders(None, at).filter(|it| it.tenure == Tenure::Preemptible);
            holders.for_each(|it| frees.entry(it.lease).or_default().push((at, it.share)));
        }
        let is_guaranteed = this.is_within_guarantee();
        let mut surpluses = BTreeMap::new();
        for (account, ids) in &ledger.granted {
            let mut jobs =
                ids.iter().filter_map(|id| Some((ledger.get(*id)?, frees.remove(id)?))).peekable();
            if jobs.peek().is_none() {
                continue;
            }
            let (over_guarantee, over_limit) =
                (this.over_guarantee(account), this.over_limit(account));
            for (job, frees) in jobs.filter(|(job, _)| may_take(job)) {
                let ground = this.ground(job, account, is_guaranteed, &over_guarantee, &over_limit);
                let (uid, key, amount) = match ground {
                    None => continue,
                    Some(Ground::Always) => (None, None, 0),
                    Some(Ground::OverGuarantee(key, amount)) => (None, Some(key), amount),
                    Some(Ground::OverLimit(key, amount)) => (Some(account.uid), Some(key), amount),
                };
                let surplus = key.map(|key| {
                    let number = surpluses.entry((&account.queue, uid, key)).or_insert_with(|| {
                        this.search.surpluses.push(amount);
                        this.search.surpluses.len() - 1
                    });
                    (*number, job.amount_of(key))
                });
                this.search.victims.push(Victim {
                    id: job.id,
                    loss: job.work_done(now),
                    frees,
                    surplus,
                });
            }
        }
        this
    }

    pub fn victims(&self) -> impl Iterator<Item = &'a Lease> {
        self.search.victims.iter().filter_map(|it| self.ledger.get(it.id))
    }

    /// Lowers the most that the waiter may take of each device.
    pub fn limit_to(&mut self, ceiling: impl Fn(usize) -> u32) {
        self.search.ceiling.iter_mut().enumerate().for_each(|(at, it)| *it = ceiling(at).min(*it));
    }

    /// How many jobs the waiter would preempt. It is 0 if it only awaits leases that are over.
    pub fn victims_needed(&self, allowed: impl Fn(&Alternative) -> bool) -> Option<usize> {
        let goals = self.goals(&self.waiter.requirements.alternatives, &allowed);
        self.search.cheapest(&goals).map(|(victims, _)| victims.len())
    }

    /// The victims, and the devices that the waiter gets. `None` if preempting would not let it
    /// start, or is not needed for that.
    pub fn nominate(
        &self,
        allowed: impl Fn(&Alternative) -> bool,
        now: SystemTime,
        place: Place<'_>,
    ) -> Option<Nomination> {
        let (ledger, lease) = (self.ledger, self.waiter.lease);
        let goals = self.goals(&self.waiter.requirements.alternatives, &allowed);
        let (mut victims, goal) = self.search.cheapest(&goals).filter(|it| !it.0.is_empty())?;
        let mut alternative = goals[goal].alternative;
        let closer = self.well_placed(&goals, place);
        let closer = self.goals(&closer, &allowed);
        if let Some((dearer, goal)) = self.search.cheapest(&closer) {
            (victims, alternative) = (dearer, closer[goal].alternative);
        }
        let choice = place(ledger, self.eligible([alternative].into_iter(), &victims)?, lease);
        let grant = Grant::new(&ledger.inventory, &lease.request, choice, now);
        let victims = BTreeSet::from_iter(victims.iter().map(|&it| self.search.victims[it].id));
        let devices = grant.shares();
        let ending = ledger.ending_on(ledger.locate(&devices).map(|(at, _)| at));
        let leaving = victims.iter().filter_map(|&id| ledger.get(id)).chain(ending);
        let due = now + leaving.map(|it| ledger.lead_time(it)).max().unwrap_or_default();
        Some(Nomination { devices, reason: grant.reason, victims, time: now, due })
    }

    /// The ways to place the waiter as well as its policy would if it could have every victim's
    /// devices: all linked to each other, or else on one NUMA node. Empty if any way is as good.
    fn well_placed(&self, goals: &[Goal<'_>], place: Place<'_>) -> Vec<Alternative> {
        let (ledger, lease) = (self.ledger, self.waiter.lease);
        if lease.request.counts().all(|(_, count)| count < 2) {
            return Vec::new();
        }
        let everybody = Vec::from_iter(0..self.search.victims.len());
        let Some(eligible) = self.eligible(goals.iter().map(|it| it.alternative), &everybody)
        else {
            return Vec::new();
        };
        let (ideal, room) = (place(ledger, eligible, lease), self.search.room_without(&everybody));
        let on_ideal = |at: usize| if ideal.devices().contains(&at) { room[at] } else { 0 };
        let [mut linked, mut local]: [Request; 2] = [lease.request.clone(), lease.request.clone()];
        (linked.select.linked, local.select.same_numa) = (true, true);
        let mut stricter =
            [linked, local].into_iter().map(|it| ledger.alternatives(&it, None, None));
        stricter.find(|ways| ways.iter().any(|it| it.fits(&on_ideal))).unwrap_or_default()
    }

    fn eligible<'w>(
        &self,
        alternatives: impl Iterator<Item = &'w Alternative>,
        victims: &[usize],
    ) -> Option<EligibleDevices> {
        let room = self.search.room_without(victims);
        let is_well = |at: usize| self.ledger.availability[at] != Availability::Degraded;
        EligibleDevices::of(&self.waiter.lease.request, alternatives, &|at| room[at], is_well)
    }

    fn goals<'w>(
        &self,
        alternatives: &'w [Alternative],
        allowed: &impl Fn(&Alternative) -> bool,
    ) -> Vec<Goal<'w>> {
        let Candidate { lease, account, .. } = self.waiter;
        let deficit = |Shortfall { scope, key, amount }| {
            let relief = |job: &Lease| {
                let theirs = self.ledger.account(job);
                let counts = match scope {
                    Scope::Nobody => false,
                    Scope::Account => theirs == *account,
                    Scope::Queue => theirs.queue == account.queue,
                };
                if counts { job.amount_of(&key) } else { 0 }
            };
            Deficit { amount, relief: self.victims().map(relief).collect() }
        };
        let goal = |alternative: &'w Alternative| {
            let shortfalls = self.commitments.shortfalls(lease, account, &alternative.wants);
            Goal { alternative, deficits: shortfalls.into_iter().map(deficit).collect() }
        };
        // No job is preempted for a change of its card.
        alternatives.iter().filter(|it| !it.needs_change() && allowed(it)).map(goal).collect()
    }

    /// No two jobs may preempt each other on the same grounds.
    fn ground(
        &self,
        job: &Lease,
        account: &AccountId,
        is_guaranteed: bool,
        over_guarantee: &[(&'a str, u64)],
        over_limit: &[(&'a str, u64)],
    ) -> Option<Ground<'a>> {
        let (waiter, queues) = (self.waiter.lease, &self.ledger.queues);
        if job.grant.as_ref()?.lent_by.contains(&waiter.id) {
            return Some(Ground::Always);
        }
        if job.terms.front || waiter.terms.front {
            return (!job.terms.front).then_some(Ground::Always);
        }
        if *account == self.waiter.account && waiter.terms.priority > job.terms.priority {
            return Some(Ground::Always);
        }
        let counts = |(key, _): &&(&str, u64)| job.amount_of(key) > 0;
        let outranks =
            queues.get(&self.waiter.account.queue).priority > queues.get(&account.queue).priority;
        if account.queue != self.waiter.account.queue && (outranks || is_guaranteed) {
            match over_guarantee.iter().filter(counts).max_by_key(|(_, surplus)| surplus) {
                None => return Some(Ground::Always),
                Some(&(key, surplus)) if surplus > 0 => {
                    return Some(Ground::OverGuarantee(key, surplus));
                }
                Some(_) => {}
            }
        }
        let (key, surplus) = over_limit.iter().filter(counts).find(|(_, surplus)| *surplus > 0)?;
        Some(Ground::OverLimit(key, *surplus))
    }

    /// The most that the waiter could take of a class or a resource.
    fn wants(&self, key: &str) -> u64 {
        let alternatives = self.waiter.requirements.alternatives.iter();
        alternatives.map(|it| it.wants.of(key).0).max().unwrap_or(0)
    }

    fn is_within_guarantee(&self) -> bool {
        let queue = self.ledger.queues.get(&self.waiter.account.queue);
        let mut guarantees =
            queue.guaranteed.iter().filter(|(key, _)| self.wants(key) > 0).peekable();
        guarantees.peek().is_some()
            && guarantees.all(|(key, amount)| {
                self.commitments.lasting_in_queue(&queue.name, key) + self.wants(key) <= amount.0
            })
    }

    /// For each guarantee of an account's queue, how much more the queue has.
    fn over_guarantee(&self, account: &AccountId) -> Vec<(&'a str, u64)> {
        let accounts = || self.ledger.granted.keys().filter(|it| it.queue == account.queue);
        let guarantees = self.ledger.queues.get(&account.queue).guaranteed.iter();
        let held = |key: &str| accounts().map(|it| self.held(it, key)).sum::<u64>();
        guarantees.map(|(key, amount)| (&**key, held(key).saturating_sub(amount.0))).collect()
    }

    /// For each per-user limit that an account's jobs may exceed, by how much they do.
    fn over_limit(&self, account: &AccountId) -> Vec<(&'a str, u64)> {
        let (queue, is_own) =
            (self.ledger.queues.get(&account.queue), *account == self.waiter.account);
        // A user's preemptible jobs do not push each other out.
        if !queue.preemptible_exceeds_per_user || (is_own && self.waiter.preemptible) {
            return Vec::new();
        }
        let total = |key: &str| self.held(account, key) + if is_own { self.wants(key) } else { 0 };
        queue
            .per_user
            .iter()
            .map(|(key, limit)| (&**key, total(key).saturating_sub(limit.0)))
            .collect()
    }

    fn held(&self, account: &AccountId, key: &str) -> u64 {
        let ids = self.ledger.granted.get(account).into_iter().flatten();
        let live = ids.filter_map(|&id| self.ledger.get(id)).filter(|it| it.outcome.is_none());
        live.map(|it| it.amount_of(key)).sum()
    }
}

impl Lease {
    /// The thousandths of a device that it holds, times the milliseconds for which it has. A job
    /// that has just started counts for one millisecond, so that fewer victims are preferred.
    pub(crate) fn work_done(&self, now: SystemTime) -> u128 {
        let shares: u128 = self.devices().iter().map(|held| u128::from(held.share)).sum();
        shares * (self.run_time(now).as_millis() + 1)
    }

    pub(crate) fn run_time(&self, now: SystemTime) -> Duration {
        self.grant.as_ref().and_then(|it| now.duration_since(it.time).ok()).unwrap_or_default()
    }
}

impl Ledger {
    /// The longest time from a job's preemption, or from a lease's end, until it is gone.
    pub(super) fn lead_time(&self, lease: &Lease) -> Duration {
        match lease.outcome {
            None | Some(Outcome::Preempted) => {
                self.queues.preemption.grace_of(lease) + self.queues.grace
            }
            Some(_) => self.queues.grace,
        }
    }

    /// The leases that are over, and still have the devices at these positions.
    pub(super) fn ending_on(
        &self,
        positions: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = &Lease> {
        let holders = positions.flat_map(|at| self.present_holders(None, at));
        holders.filter(|it| it.tenure == Tenure::Ending).filter_map(|it| self.get(it.lease))
    }

    pub(super) fn preemptible_leases(&self) -> impl Iterator<Item = &Lease> {
        self.preemptible.iter().filter_map(|&id| self.get(id))
    }
}
