//! What each queue and each user holds or has been promised, against their limits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::{AccountId, Ledger, Pool};
use crate::{Amount, Amounts, Holdings, Lease};

/// The limit that a waiter would exceed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limited {
    pub queue: Arc<str>,
    /// Whether it is the one for each user, and not the queue's maximum.
    pub per_user: bool,
    pub key: String,
    pub limit: Amount,
    pub held: Amount,
    /// To the waiters before it.
    pub promised: Amount,
}

/// Which leases and promises count.
#[derive(Clone, Copy)]
pub(super) enum View {
    All,
    /// Not the promises that a job which ends at this time cannot get in the way of.
    Passing(SystemTime),
    /// Not the jobs that have passed a waiter since this time, or they could cost it what it keeps.
    Firm(SystemTime),
    /// Only what is sure to last beyond this time.
    Beyond(SystemTime),
}

#[derive(Default)]
struct Taken<'a> {
    held: Vec<&'a Lease>,
    /// Each with the earliest time at which its waiter could start.
    promised: Vec<(Holdings, SystemTime)>,
    both: Holdings,
}

pub(super) struct Commitments<'a> {
    /// `None` for the pool of a lease, which has no limits.
    ledger: Option<&'a Ledger>,
    by_queue: BTreeMap<Arc<str>, Taken<'a>>,
    by_account: BTreeMap<AccountId, Taken<'a>>,
}

impl<'a> Commitments<'a> {
    pub fn new(ledger: &'a Ledger, pool: Pool) -> Self {
        let (by_queue, by_account) = Default::default();
        let mut all = Self { ledger: pool.is_none().then_some(ledger), by_queue, by_account };
        for (account, ids) in ledger.granted.iter().filter(|_| pool.is_none()) {
            for taken in all.of(account) {
                for lease in ids.iter().filter_map(|&id| ledger.get(id)) {
                    taken.both.add_held(lease.devices());
                    taken.held.push(lease);
                }
            }
        }
        all
    }

    /// The user's, and then the queue's.
    fn of(&mut self, account: &AccountId) -> [&mut Taken<'a>; 2] {
        let own = self.by_account.entry(account.clone()).or_default();
        [own, self.by_queue.entry(account.queue.clone()).or_default()]
    }

    /// How much of a class or resource a queue holds or has been promised.
    pub fn taken(&self, queue: &str, key: &str) -> Amount {
        self.by_queue.get(queue).map(|taken| taken.both.of(key)).unwrap_or_default()
    }

    pub fn promise(
        &mut self,
        account: &AccountId,
        wants: &Holdings,
        start: SystemTime,
        in_queue: bool,
    ) {
        for taken in self.of(account).into_iter().take(if in_queue { 2 } else { 1 }) {
            taken.both.add_all(wants);
            taken.promised.push((wants.clone(), start));
        }
    }

    /// The user's own limit comes first.
    pub fn limited(&self, account: &AccountId, wants: &Holdings, view: View) -> Option<Limited> {
        let queue = self.ledger?.queues.get(&account.queue);
        let exceeded = |limits: &Amounts, taken: Option<&Taken<'_>>, per_user| {
            limits.iter().find_map(|(key, &limit)| {
                let (wants, taken) = (wants.of(key).0, taken?);
                (wants > 0 && taken.both.of(key).0 + wants > limit.0).then_some(())?;
                let (held, promised) = taken.seen(key, view);
                (held.0 + promised.0 + wants > limit.0).then(|| {
                    let (queue, key) = (queue.name.clone(), key.clone());
                    Limited { queue, per_user, key, limit, held, promised }
                })
            })
        };
        exceeded(&queue.per_user, self.by_account.get(account), true)
            .or_else(|| exceeded(&queue.maximum, self.by_queue.get(&account.queue), false))
    }
}

impl Taken<'_> {
    fn seen(&self, key: &str, view: View) -> (Amount, Amount) {
        let held = self.held.iter().filter(|lease| match view {
            View::All | View::Passing(_) => true,
            View::Firm(since) => {
                lease.grant.as_ref().is_some_and(|it| !it.passed || it.time < since)
            }
            View::Beyond(time) => lease.outcome.is_none() && lease.until() > Some(time),
        });
        let promised = self.promised.iter().filter(|&&(_, start)| match view {
            View::All | View::Firm(_) => true,
            View::Passing(ends) => start < ends,
            View::Beyond(time) => start > time,
        });
        let devices = held.flat_map(|lease| lease.devices());
        let devices = devices.filter(|held| held.class == key || held.resource == key);
        let held = devices.map(|held| u64::from(held.share)).sum();
        (Amount(held), Amount(promised.map(|(wants, _)| wants.of(key).0).sum()))
    }
}
