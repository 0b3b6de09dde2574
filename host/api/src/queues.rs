//! The queues, as the API shows them.

use std::collections::BTreeMap;

use hostler_core::{Amount, Amounts, Quantities};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Queue {
    pub name: String,
    /// `users` and `groups` are both null if the queue is open to everybody.
    pub users: Option<Vec<String>>,
    pub groups: Option<Vec<String>>,
    pub placement: String,
    pub ordering: String,
    /// Its requests go before those of queues with a lower priority, and may preempt their jobs.
    #[serde(default)]
    pub priority: i32,
    /// True if all its jobs are preemptible.
    #[serde(default)]
    pub preemptible: bool,
    /// True if preemptible jobs may go beyond the per-user limit, on devices that would lie idle.
    #[serde(default)]
    pub preemptible_exceeds_per_user: bool,
    pub default_time_ms: Option<u64>,
    pub max_time_ms: Option<u64>,
    /// One entry for each class of device, and for each resource that has a limit.
    pub resources: BTreeMap<String, QueueResource>,
    /// The users who have a lease or a waiting job in it.
    pub accounts: Vec<QueueUser>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct QueueResource {
    pub held: Amount,
    /// What the node can lease, and the devices that are out of use but still held. It is therefore
    /// never less than `held`.
    pub capacity: Amount,
    /// `held` as a fraction of `capacity`. Null if the capacity is zero.
    pub share: Option<f64>,
    pub guaranteed: Option<Amount>,
    pub maximum: Option<Amount>,
    pub per_user: Option<Amount>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct QueueUser {
    pub user: String,
    /// By resource name.
    pub held: Amounts,
    /// Device-seconds held so far, in which older use counts for less.
    pub recent_seconds: Quantities,
    /// How many of the user's leases are running.
    pub running: usize,
    /// How many wait, including the submitted jobs that have no lease yet and are not held.
    pub waiting: usize,
}
