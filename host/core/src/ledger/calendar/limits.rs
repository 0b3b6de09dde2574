//! Keeps bookings, and the leases that last into them, within their queue's limits.

use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use super::{Calendar, Outlook};
use crate::{AccountId, Amount, Holdings, Lease, Limited};

/// What one limit covers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Scope {
    queue: Arc<str>,
    /// `None` for the queue's maximum.
    uid: Option<u32>,
    key: String,
}

/// What counts against a limit at one time.
#[derive(Clone, Copy)]
pub(super) struct Load {
    time: SystemTime,
    held: Amount,
    booked: Amount,
}

impl Scope {
    fn covers(&self, account: &AccountId) -> bool {
        account.queue == self.queue && self.uid.is_none_or(|uid| uid == account.uid)
    }
}

impl Calendar<'_> {
    /// The limit that `wants` would exceed beside the bookings, at some time of a period.
    pub fn limited(
        &self,
        lease: &Lease,
        wants: &Holdings,
        (start, end): (SystemTime, SystemTime),
    ) -> Option<Limited> {
        let queue = self.ledger.queues.get(&lease.terms.queue);
        let per_user = queue.per_user.iter().map(|limit| (limit, Some(lease.user.uid)));
        let limits = per_user.chain(queue.maximum.iter().map(|limit| (limit, None)));
        limits.filter(|((key, _), _)| wants.of(key).0 > 0).find_map(|((key, &limit), uid)| {
            let scope = Scope { queue: queue.name.clone(), uid, key: key.clone() };
            let loads = self.loads_at_starts(&scope);
            let later = loads.iter().copied().filter(|it| (start..end).contains(&it.time));
            // What a new job meets at once is the business of its round.
            let at_once = lease.booking().map(|_| self.load(&scope, start));
            let left = limit.0.checked_sub(wants.of(key).0);
            let over = later.chain(at_once).find(|it| Some(it.held.0 + it.booked.0) > left)?;
            let Scope { queue, key, .. } = scope;
            Some(Limited {
                queue,
                per_user: uid.is_some(),
                key,
                limit,
                held: over.held,
                promised: over.booked,
            })
        })
    }

    /// A load rises only when a booking begins.
    fn loads_at_starts(&self, scope: &Scope) -> Rc<[Load]> {
        let periods = self.periods.iter().filter(|it| scope.covers(&it.account));
        let loads = || periods.map(|it| self.load(scope, it.start)).collect();
        self.loads.borrow_mut().entry(scope.clone()).or_insert_with(loads).clone()
    }

    fn load(&self, scope: &Scope, time: SystemTime) -> Load {
        let (ledger, key) = (self.ledger, &scope.key);
        let periods = self.periods.iter().filter(|it| (it.start..it.end).contains(&time));
        let booked = periods.filter(|it| scope.covers(&it.account)).map(|it| it.wants.of(key).0);
        let granted = ledger.granted.iter().filter(|(account, _)| scope.covers(account));
        let granted = granted.flat_map(|(_, ids)| ids).filter_map(|&id| ledger.get(id));
        let nominated =
            ledger.nominations().filter(|(lease, _)| scope.covers(&ledger.account(lease)));
        let held = granted
            .map(|lease| (lease, lease.amount_of(key)))
            .chain(nominated.map(|(lease, it)| (lease, ledger.holdings_of(&it.devices).of(key).0)))
            .filter(|(it, _)| {
                Some(it.id) != self.except && ledger.may_last(it, time, Outlook::Sure)
            });
        Load {
            time,
            held: Amount(held.map(|(_, amount)| amount).sum()),
            booked: Amount(booked.sum()),
        }
    }
}
