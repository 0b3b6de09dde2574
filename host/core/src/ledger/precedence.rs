//! Whose turn it is: first whoever has been passed over for too long, then the queues that are
//! below their guarantee, then those that have borrowed least. Within a queue, its policy says.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use super::lines::{AccountId, Prospect};
use super::{Ledger, Pool};
use crate::text::span;
use crate::{Account, Amount, Holdings, Lease, Queue, Ranking, Situation, Waiter};

/// Ranks the waiters of a queue by its policy.
pub type Order<'a> = &'a mut dyn FnMut(&Queue, &Situation) -> Ranking;

pub(super) struct Candidate<'a> {
    pub lease: &'a Lease,
    pub account: AccountId,
    pub prospect: Arc<Prospect>,
    /// Whether the free devices are enough for it.
    pub fits: bool,
    /// Why it goes before those after it.
    pub reason: String,
}

pub(super) struct Precedence<'a> {
    overdue: VecDeque<Candidate<'a>>,
    queues: Vec<(&'a Queue, VecDeque<Candidate<'a>>)>,
    capacity: Holdings,
}

/// The lower goes first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Claim {
    /// Its guarantee covers the request. With the part of that which it has.
    Guaranteed(f64),
    /// It is below its guarantee, but would have to borrow the rest.
    Below(f64),
    /// With the part of the node that it has beyond its guarantee.
    Borrowing(f64),
}

impl<'a> Precedence<'a> {
    /// `candidates` are oldest first.
    pub fn new(
        ledger: &'a Ledger,
        pool: Pool,
        candidates: Vec<Candidate<'a>>,
        now: SystemTime,
        order: Order<'_>,
    ) -> Self {
        // A job shares out its own devices in the order in which it asks.
        if pool.is_some() || candidates.len() < 2 {
            let (queues, capacity) = Default::default();
            return Self { overdue: candidates.into(), queues, capacity };
        }
        let patience = ledger.queues.patience;
        let (mut overdue, mut by_queue) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for mut candidate in candidates {
            let passed = ledger.passed.get(&candidate.lease.id);
            match passed.filter(|&&since| now.duration_since(since).is_ok_and(|t| t >= patience)) {
                Some(since) => {
                    candidate.reason = format!("it has been passed over for {}", span(patience));
                    overdue.push((since, candidate));
                }
                None => {
                    by_queue.entry(candidate.account.queue.clone()).or_default().push(candidate)
                }
            }
        }
        overdue.sort_by_key(|&(since, _)| since);
        let capacity = ledger.capacity();
        let ranked = |(name, candidates): (Arc<str>, Vec<Candidate<'a>>)| {
            let queue = ledger.queues.get(&name);
            if candidates.len() < 2 || candidates.len() > Situation::MOST_WAITERS {
                return (queue, candidates.into());
            }
            let ranking = order(queue, &situation(ledger, &candidates, &capacity, now));
            let mut candidates = Vec::from_iter(candidates.into_iter().map(Some));
            let turns = ranking.into_turns().into_iter().filter_map(|(at, reason)| {
                Some(Candidate { reason, ..candidates.get_mut(at)?.take()? })
            });
            (queue, turns.collect())
        };
        let queues = by_queue.into_iter().map(ranked).collect();
        Self { overdue: overdue.into_iter().map(|(_, first)| first).collect(), queues, capacity }
    }

    /// `taken` tells how much of a class or resource a queue holds or has been promised.
    pub fn next(&mut self, taken: impl Fn(&Queue, &str) -> Amount) -> Option<Candidate<'a>> {
        if let Some(first) = self.overdue.pop_front() {
            return Some(first);
        }
        let claims = self.queues.iter().enumerate().filter_map(|(at, (queue, waiters))| {
            let first = waiters.front()?;
            Some((self.claim(queue, first, &taken), first.lease.id, at))
        });
        let (claim, _, at) =
            claims.reduce(|best, other| if other < best { other } else { best })?;
        let contested = self.queues.len() > 1;
        let (queue, waiters) = &mut self.queues[at];
        let mut first = waiters.pop_front()?;
        match claim {
            Claim::Guaranteed(_) | Claim::Below(_) if contested => {
                first.reason = format!("queue {} is below its guarantee", queue.name);
            }
            Claim::Borrowing(_) if contested && first.reason.is_empty() => {
                first.reason = format!("queue {} has borrowed least", queue.name);
            }
            _ => {}
        }
        Some(first)
    }

    fn claim(
        &self,
        queue: &Queue,
        first: &Candidate<'_>,
        taken: &impl Fn(&Queue, &str) -> Amount,
    ) -> Claim {
        let wants = |key: &str| {
            first.prospect.ways.iter().map(|way| way.wants.of(key)).max().unwrap_or_default()
        };
        let guarantees =
            queue.guaranteed.iter().filter(|(key, sure)| sure.0 > 0 && wants(key).0 > 0);
        let met =
            guarantees.clone().map(|(key, sure)| taken(queue, key).devices() / sure.devices());
        if let Some(part) = met.reduce(f64::max).filter(|&part| part < 1.0) {
            let covered =
                { guarantees }.all(|(key, sure)| taken(queue, key).0 + wants(key).0 <= sure.0);
            return if covered { Claim::Guaranteed(part) } else { Claim::Below(part) };
        }
        // The capacity lists no resource of which there is none.
        let borrowed = self.capacity.iter().map(|(resource, class, _)| {
            let key = if queue.guaranteed.contains_key(resource) { resource } else { class };
            let sure = queue.guaranteed.get(key).copied().unwrap_or_default();
            (taken(queue, key).devices() - sure.devices()) / self.capacity.of(key).devices()
        });
        Claim::Borrowing(borrowed.fold(0.0, f64::max))
    }
}

fn situation(
    ledger: &Ledger,
    candidates: &[Candidate<'_>],
    capacity: &Holdings,
    now: SystemTime,
) -> Situation {
    let (mut accounts, mut positions) = (Vec::new(), BTreeMap::new());
    let waiter = |Candidate { lease, account, prospect, fits, .. }: &Candidate<'_>| Waiter {
        account: *positions.entry(account.uid).or_insert_with(|| {
            accounts.push(Account {
                user: lease.user.name.clone(),
                queue: account.queue.to_string(),
                holds: ledger.holdings(account).quantities(),
                used: ledger.use_until(account, now).used,
            });
            accounts.len() - 1
        }),
        wants: prospect.wants.clone(),
        waited: now.duration_since(lease.created).unwrap_or_default(),
        fits: *fits,
        time: lease.terms.time,
    };
    let waiters = candidates.iter().map(waiter).collect();
    Situation {
        waiters,
        accounts,
        capacity: capacity.quantities(),
        half_life: ledger.queues.half_life,
    }
}
