//! Orders the waiters. Those that an admin has moved to the front go first, and then those that have
//! been passed over for too long. The queues follow by their guarantees, their priorities and what
//! they have borrowed. Within a queue, the queue's policy decides.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use super::lines::{AccountId, Requirements, Turn};
use super::{Ledger, Pool};
use crate::{Account, Amount, Holdings, Lease, Queue, Ranking, Situation, Waiter, span};

/// Ranks the waiters of a queue by its policy.
pub type Order<'a> = &'a mut dyn FnMut(&Queue, &Situation) -> Ranking;

pub(super) struct Candidate<'a> {
    pub lease: &'a Lease,
    pub account: AccountId,
    pub requirements: Arc<Requirements>,
    pub turn: Turn,
    pub preemptible: bool,
    /// Whether it goes first only because it has been passed over for too long.
    pub overdue: bool,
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

/// How a queue stands to its guarantee, for its first waiter. The lowest goes first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Standing {
    /// The queue's guarantee covers the request. The number is the fraction of it in use.
    Guaranteed(f64),
    /// The queue is below its guarantee, but would have to borrow part of the request.
    Below(f64),
    /// The number is the fraction of the node that the queue has beyond its guarantee.
    Borrowing(f64),
}

impl<'a> Precedence<'a> {
    /// `candidates` are in the order of their turns.
    pub fn new(
        ledger: &'a Ledger,
        pool: Pool,
        candidates: Vec<Candidate<'a>>,
        now: SystemTime,
        order: Order<'_>,
    ) -> Self {
        // A job shares out its own devices in the order in which it asks.
        if pool.is_some() || candidates.len() < 2 {
            let capacity = Holdings::default();
            return Self { overdue: candidates.into(), queues: Vec::new(), capacity };
        }
        let max_delay = ledger.queues.patience;
        let (mut overdue, mut by_queue) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for mut candidate in candidates {
            if candidate.lease.terms.front {
                candidate.reason = "an admin has moved it to the front".into();
                overdue.push((None, candidate));
            } else if let Some(&since) = ledger.passed_over.get(&candidate.lease.id)
                && now.duration_since(since).is_ok_and(|waited| waited >= max_delay)
            {
                candidate.reason = format!("it has been passed over for {}", span(max_delay));
                overdue.push((Some(since), Candidate { overdue: true, ..candidate }));
            } else {
                by_queue.entry(candidate.account.queue.clone()).or_default().push(candidate);
            }
        }
        overdue.sort_by_key(|&(since, _)| since);
        let capacity = ledger.capacity();
        let ranked = |(name, candidates): (Arc<str>, Vec<Candidate<'a>>)| {
            let queue = ledger.queues.get(&name);
            if candidates.len() < 2 || candidates.len() > Situation::MOST_WAITERS {
                return (queue, candidates.into());
            }
            let ranking = order(queue, &situation(ledger, queue, &candidates, &capacity, now));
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
        let keys = self.queues.iter().enumerate().filter_map(|(at, (queue, waiters))| {
            let first = waiters.front()?;
            let standing = self.standing(queue, first, &taken);
            let borrows = !matches!(standing, Standing::Guaranteed(_));
            Some((borrows, Reverse(queue.priority), standing, first.turn, at))
        });
        let (borrows, Reverse(priority), standing, _, at) =
            keys.reduce(|best, other| if other < best { other } else { best })?;
        let contested = self.queues.len() > 1;
        let outranks = self.queues.iter().any(|(other, _)| other.priority < priority);
        let (queue, waiters) = &mut self.queues[at];
        let mut first = waiters.pop_front()?;
        match standing {
            _ if borrows && outranks => {
                first.reason = format!("queue {} has a higher priority", queue.name);
            }
            Standing::Guaranteed(_) | Standing::Below(_) if contested => {
                first.reason = format!("queue {} is below its guarantee", queue.name);
            }
            Standing::Borrowing(_) if contested && first.reason.is_empty() => {
                first.reason = format!("queue {} has borrowed least", queue.name);
            }
            _ => {}
        }
        Some(first)
    }

    fn standing(
        &self,
        queue: &Queue,
        first: &Candidate<'_>,
        taken: &impl Fn(&Queue, &str) -> Amount,
    ) -> Standing {
        let alternatives = &first.requirements.alternatives;
        let wants = |key: &str| alternatives.iter().map(|it| it.wants.of(key).0).max().unwrap_or(0);
        let mut guarantees =
            queue.guaranteed.iter().filter(|(key, amount)| amount.0 > 0 && wants(key) > 0);
        let in_use =
            guarantees.clone().map(|(key, amount)| taken(queue, key).devices() / amount.devices());
        if let Some(part) = in_use.reduce(f64::max).filter(|&part| part < 1.0) {
            let covered =
                guarantees.all(|(key, amount)| taken(queue, key).0 + wants(key) <= amount.0);
            return if covered { Standing::Guaranteed(part) } else { Standing::Below(part) };
        }
        // The capacity has no entry of 0, so this never divides by 0.
        let borrowed = self.capacity.iter().map(|(resource, class, _)| {
            let key = if queue.guaranteed.contains_key(resource) { resource } else { class };
            let amount = queue.guaranteed.get(key).copied().unwrap_or_default();
            (taken(queue, key).devices() - amount.devices()) / self.capacity.of(key).devices()
        });
        Standing::Borrowing(borrowed.fold(0.0, f64::max))
    }
}

fn situation(
    ledger: &Ledger,
    queue: &Queue,
    candidates: &[Candidate<'_>],
    capacity: &Holdings,
    now: SystemTime,
) -> Situation {
    let (mut accounts, mut positions) = (Vec::new(), BTreeMap::new());
    let waiter =
        |Candidate { lease, account, requirements, fits, turn, .. }: &Candidate<'_>| Waiter {
            account: *positions.entry(account.uid).or_insert_with(|| {
                accounts.push(Account {
                    user: lease.user.name.clone(),
                    queue: account.queue.to_string(),
                    holds: ledger.holdings(account).quantities(),
                    used: ledger.use_until(account, now).used,
                });
                accounts.len() - 1
            }),
            wants: requirements.wants.clone(),
            // A priority must not make its user's turn look later or earlier than it is.
            waited: now
                .duration_since(ledger.get(turn.owner).unwrap_or(lease).created)
                .unwrap_or_default(),
            fits: *fits,
            time: lease.terms.time,
        };
    let waiters = candidates.iter().map(waiter).collect();
    let wanted = ledger.informed_orderings.get(&queue.ordering);
    Situation {
        waiters,
        accounts,
        capacity: capacity.quantities(),
        half_life: ledger.queues.half_life,
        facts: wanted
            .map(|&wanted| ledger.facts(wanted, candidates.iter().map(|it| it.lease), now)),
    }
}
