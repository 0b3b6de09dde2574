//! The queues, and what each user has in them.

use std::collections::BTreeMap;

use hostler_api as api;
use hostler_core::{AccountId, Amount, Amounts, Holdings, LeaseState, Ledger, Queue};
use hostler_engine::{NodeState, clock};

use crate::daemon::Daemon;

pub fn queues(daemon: &Daemon) -> impl FnOnce() -> Vec<api::Queue> + use<> {
    let state = daemon.engine.state();
    let (ledger, unleased) = (state.ledger().snapshot(), daemon.front_ends.batch.unleased());
    move || with_backlog(&ledger, &unleased.backlog(&ledger))
}

pub fn with_backlog(ledger: &Ledger, backlog: &[api::Backlog]) -> Vec<api::Queue> {
    let now = clock::now();
    let mut users: BTreeMap<_, api::QueueUser> = BTreeMap::new();
    let new_user = |account: &AccountId, name: &str| api::QueueUser {
        user: name.into(),
        held: by_resource(&ledger.holdings(account)),
        recent_seconds: ledger.use_until(account, now).used,
        ..Default::default()
    };
    for jobs in backlog.iter().filter(|jobs| jobs.waiting > 0) {
        let account =
            AccountId { queue: ledger.queues().get(&jobs.queue).name.clone(), uid: jobs.uid };
        let user = users.entry(account).or_insert_with_key(|it| new_user(it, &jobs.user));
        user.waiting += jobs.waiting as usize;
    }
    for lease in ledger.leases().filter(|lease| lease.within.is_none()) {
        let account = ledger.account(lease);
        let user = users.entry(account).or_insert_with_key(|it| new_user(it, &lease.user.name));
        user.running += usize::from(lease.grant.is_some());
        user.waiting += usize::from(lease.state() == LeaseState::Waiting);
    }
    let capacity = ledger.capacity_with_held();
    let view = |queue: &Queue| {
        let accounts = users.iter().filter(|(account, _)| account.queue == queue.name);
        let mut held = Holdings::default();
        accounts.clone().for_each(|(account, _)| held.add_all(&ledger.holdings(account)));
        let limits = [&queue.guaranteed, &queue.maximum, &queue.per_user];
        let named = limits.into_iter().flat_map(Amounts::keys).map(String::as_str);
        let resource = |key: &str| api::QueueResource {
            held: held.of(key),
            capacity: capacity.of(key),
            share: (capacity.of(key).0 > 0)
                .then(|| held.of(key).devices() / capacity.of(key).devices()),
            guaranteed: queue.guaranteed.get(key).copied(),
            maximum: queue.maximum.get(key).copied(),
            per_user: queue.per_user.get(key).copied(),
        };
        let classes = capacity.iter().map(|(_, class, _)| class);
        let millis = |time: std::time::Duration| time.as_millis() as u64;
        api::Queue {
            name: queue.name.to_string(),
            users: queue.members.as_ref().map(|members| members.users.clone()),
            groups: queue.members.as_ref().map(|members| members.groups.clone()),
            placement: queue.placement.clone(),
            ordering: queue.ordering.clone(),
            priority: queue.priority,
            preemptible: queue.preemptible,
            preemptible_exceeds_per_user: queue.preemptible_exceeds_per_user,
            default_time_ms: queue.default_time.map(millis),
            max_time_ms: queue.max_time.map(millis),
            resources: named.chain(classes).map(|key| (key.into(), resource(key))).collect(),
            accounts: accounts.map(|(_, user)| user.clone()).collect(),
        }
    };
    ledger.queues().iter().map(view).collect()
}

fn by_resource(holdings: &Holdings) -> Amounts {
    let mut amounts = Amounts::new();
    for (resource, _, amount) in holdings.iter() {
        amounts.entry(resource.into()).or_default().0 += amount.0;
    }
    amounts
}

/// The guarantees that this node cannot keep.
pub fn notes(state: &NodeState) -> Vec<String> {
    let (ledger, mut notes) = (state.ledger(), Vec::new());
    let known =
        |key: &str| ledger.inventory().devices().iter().any(|device| device.answers_to(key));
    let mut guarantees: BTreeMap<&str, Amount> = BTreeMap::new();
    for queue in ledger.queues().iter() {
        for (key, amount) in &queue.guaranteed {
            guarantees.entry(key).or_default().0 += amount.0;
        }
    }
    let capacity = ledger.capacity();
    for (key, amount) in
        guarantees.into_iter().filter(|(key, amount)| known(key) && *amount > capacity.of(key))
    {
        let (amount, leasable) = (amount.named(key), capacity.of(key));
        notes.push(format!(
            "the queues are guaranteed {amount} in all, and {leasable} can be leased"
        ));
    }
    notes
}
