//! What each queue and each user holds or has been promised, against their limits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::{AccountId, Ledger, Pool, Requirements};
use crate::{Amount, Holdings, Lease, Queue};

/// The limit that a waiter would exceed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limited {
    pub queue: Arc<str>,
    /// True for the per-user limit, and false for the queue's maximum.
    pub per_user: bool,
    pub key: String,
    pub limit: Amount,
    pub held: Amount,
    /// What is promised to earlier waiters, or booked.
    pub promised: Amount,
}

/// Thousandths of a class or resource that must be given up before a waiter is within a limit.
pub(super) struct Shortfall {
    pub scope: Scope,
    pub key: String,
    pub amount: u64,
}

/// Whose preemptible jobs count against a limit: those of the waiter's account, or of its queue.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Nobody,
    Account,
    Queue,
}

/// Which leases and promises count.
#[derive(Clone, Copy)]
pub(super) enum View {
    All,
    /// Leaves out the promises to waiters that cannot start before a job that ends at this time.
    Backfill(SystemTime),
    /// Leaves out the jobs that were backfilled since this time. Otherwise they could cost a waiter
    /// the devices that it holds back.
    WithoutBackfills(SystemTime),
    /// Only what is sure to last beyond this time.
    Beyond(SystemTime),
}

#[derive(Default)]
struct Committed<'a> {
    held: Vec<&'a Lease>,
    /// Each with the earliest time at which its waiter could start.
    promised: Vec<(Holdings, SystemTime)>,
    /// The sum of `held` and `promised`.
    total: Holdings,
}

pub(super) struct Commitments<'a> {
    /// `None` for the pool of a lease, which has no limits.
    ledger: Option<&'a Ledger>,
    by_queue: BTreeMap<Arc<str>, Committed<'a>>,
    by_account: BTreeMap<AccountId, Committed<'a>>,
    /// Without the jobs that may exceed the per-user limit, which must not keep their user's other
    /// leases from starting. Only the queues that allow such jobs have entries.
    firm_by_account: BTreeMap<AccountId, Committed<'a>>,
}

impl<'a> Commitments<'a> {
    pub fn new(ledger: &'a Ledger, pool: Pool) -> Self {
        let mut all = Self {
            ledger: None,
            by_queue: BTreeMap::new(),
            by_account: BTreeMap::new(),
            firm_by_account: BTreeMap::new(),
        };
        if pool.is_some() {
            return all;
        }
        all.ledger = Some(ledger);
        for (account, ids) in &ledger.granted {
            let leases = || ids.iter().filter_map(|&id| ledger.get(id));
            all.by_account.entry(account.clone()).or_default().hold(leases());
            all.by_queue.entry(account.queue.clone()).or_default().hold(leases());
            if ledger.queues.get(&account.queue).preemptible_exceeds_per_user {
                let firm = leases().filter(|it| !ledger.queues.is_preemptible(it));
                all.firm_by_account.entry(account.clone()).or_default().hold(firm);
            }
        }
        for (lease, nomination) in ledger.nominations() {
            let wants = ledger.holdings_of(&nomination.devices);
            all.promise(lease, &ledger.account(lease), &wants, nomination.time, true);
        }
        all
    }

    /// Whether a lease's per-user limit leaves out its user's preemptible jobs.
    fn is_firm(&self, lease: &Lease, account: &AccountId) -> bool {
        self.ledger.is_some_and(|Ledger { queues, .. }| {
            queues.get(&account.queue).preemptible_exceeds_per_user && !queues.is_preemptible(lease)
        })
    }

    /// What counts against a waiter's per-user limit.
    fn of_user(&self, lease: &Lease, account: &AccountId) -> Option<&Committed<'a>> {
        let is_firm = self.is_firm(lease, account);
        if is_firm { self.firm_by_account.get(account) } else { self.by_account.get(account) }
    }

    /// By how much `wants` exceeds each limit, even once the leases that are over have gone.
    pub fn shortfalls(
        &self,
        lease: &Lease,
        account: &AccountId,
        wants: &Holdings,
    ) -> Vec<Shortfall> {
        let Some(queue) = self.ledger.map(|it| it.queues.get(&account.queue)) else {
            return Vec::new();
        };
        // No victim counts against the limit of a firm waiter.
        let own = if self.is_firm(lease, account) { Scope::Nobody } else { Scope::Account };
        let limits = [
            (&queue.per_user, self.of_user(lease, account), own),
            (&queue.maximum, self.by_queue.get(&account.queue), Scope::Queue),
        ];
        let mut shortfalls = Vec::new();
        for (limits, taken, scope) in limits {
            for (key, limit) in limits.iter().filter(|(key, _)| wants.of(key).0 > 0) {
                let lasting = taken.map_or(0, |taken| taken.lasting(key));
                let amount = (lasting + wants.of(key).0).saturating_sub(limit.0);
                shortfalls.extend((amount > 0).then(|| Shortfall {
                    scope,
                    key: key.clone(),
                    amount,
                }));
            }
        }
        shortfalls
    }

    /// How much a queue holds or has been promised, without its leases that are over.
    pub fn lasting_in_queue(&self, queue: &str, key: &str) -> u64 {
        self.by_queue.get(queue).map_or(0, |taken| taken.lasting(key))
    }

    /// How much of a class or resource a queue holds or has been promised.
    pub fn taken(&self, queue: &str, key: &str) -> Amount {
        self.by_queue.get(queue).map(|taken| taken.total.of(key)).unwrap_or_default()
    }

    /// Counts a waiter's needs against its user's limit, and if `in_queue` against its queue's.
    pub fn promise(
        &mut self,
        lease: &Lease,
        account: &AccountId,
        wants: &Holdings,
        start: SystemTime,
        in_queue: bool,
    ) {
        let is_firm = self.is_firm(lease, account);
        let entries = [
            Some(self.by_account.entry(account.clone()).or_default()),
            in_queue.then(|| self.by_queue.entry(account.queue.clone()).or_default()),
            is_firm.then(|| self.firm_by_account.entry(account.clone()).or_default()),
        ];
        for taken in entries.into_iter().flatten() {
            taken.total.add_all(wants);
            taken.promised.push((wants.clone(), start));
        }
    }

    /// The limit that blocks a waiter, if every one of its alternatives exceeds a limit.
    pub fn limit_on(
        &self,
        lease: &Lease,
        account: &AccountId,
        requirements: &Requirements,
    ) -> Option<Limited> {
        let alternatives = requirements.alternatives.iter();
        let limits = alternatives.map(|it| self.limited(lease, account, &it.wants, View::All));
        limits.min_by_key(|limited| limited.as_ref().map(|limited| limited.per_user))?
    }

    /// The limit that `wants` would exceed. The per-user limit is checked first.
    pub fn limited(
        &self,
        lease: &Lease,
        account: &AccountId,
        wants: &Holdings,
        view: View,
    ) -> Option<Limited> {
        let queue = self.ledger?.queues.get(&account.queue);
        let taken = if queue.per_user.is_empty() { None } else { self.of_user(lease, account) };
        exceeded(queue, true, taken, wants, view)
            .or_else(|| self.over_maximum(account, wants, view))
    }

    /// The limit of the whole queue that `wants` would exceed.
    pub fn over_maximum(
        &self,
        account: &AccountId,
        wants: &Holdings,
        view: View,
    ) -> Option<Limited> {
        let queue = self.ledger?.queues.get(&account.queue);
        exceeded(queue, false, self.by_queue.get(&account.queue), wants, view)
    }
}

fn exceeded(
    queue: &Queue,
    per_user: bool,
    taken: Option<&Committed<'_>>,
    wants: &Holdings,
    view: View,
) -> Option<Limited> {
    let (limits, nothing) =
        (if per_user { &queue.per_user } else { &queue.maximum }, Committed::default());
    limits.iter().find_map(|(key, &limit)| {
        let (wants, taken) = (wants.of(key).0, taken.unwrap_or(&nothing));
        if wants == 0 || taken.total.of(key).0 + wants <= limit.0 {
            return None;
        }
        let (held, promised) = taken.amounts(key, view);
        (held.0 + promised.0 + wants > limit.0).then(|| {
            let (queue, key) = (queue.name.clone(), key.clone());
            Limited { queue, per_user, key, limit, held, promised }
        })
    })
}

impl<'a> Committed<'a> {
    fn hold(&mut self, leases: impl Iterator<Item = &'a Lease>) {
        for lease in leases {
            self.total.add_allocations(lease.devices());
            self.held.push(lease);
        }
    }

    /// The total, without the leases that are over.
    fn lasting(&self, key: &str) -> u64 {
        let over = self.held.iter().filter(|lease| lease.outcome.is_some());
        self.total.of(key).0 - over.map(|lease| lease.amount_of(key)).sum::<u64>()
    }

    /// How much of a class or resource is held, and how much is promised, in this view.
    fn amounts(&self, key: &str, view: View) -> (Amount, Amount) {
        let held = self.held.iter().filter(|lease| match view {
            View::All | View::Backfill(_) => true,
            View::WithoutBackfills(since) => {
                lease.grant.as_ref().is_some_and(|it| !it.backfilled || it.time < since)
            }
            View::Beyond(time) => lease.outcome.is_none() && lease.until() > Some(time),
        });
        let promised = self.promised.iter().filter(|&&(_, start)| match view {
            View::All | View::WithoutBackfills(_) => true,
            View::Backfill(ends) => start < ends,
            View::Beyond(time) => start > time,
        });
        let held = held.map(|lease| lease.amount_of(key)).sum();
        (Amount(held), Amount(promised.map(|(wants, _)| wants.of(key).0).sum()))
    }
}
