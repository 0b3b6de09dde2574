//! The operator's queues: who may use each, and how much.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::{Amounts, Holdings, Lease, LeaseKind, Manager, User, and_list, span};

/// `docs/operators/queues.md` describes the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    pub name: Arc<str>,
    /// `None` if it is open to everybody.
    pub members: Option<Members>,
    pub guaranteed: Amounts,
    pub maximum: Amounts,
    pub per_user: Amounts,
    pub default_time: Option<Duration>,
    pub max_time: Option<Duration>,
    pub placement: String,
    pub ordering: String,
    pub priority: i32,
    pub preemptible: bool,
    pub preemptible_exceeds_per_user: bool,
}

/// `docs/operators/preemption.md` describes the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PreemptionRules {
    pub min_run_time: Duration,
    pub grace: Duration,
    pub max_grace: Duration,
}

impl Default for PreemptionRules {
    fn default() -> Self {
        Self {
            min_run_time: Duration::from_mins(1),
            grace: Duration::from_secs(30),
            max_grace: Duration::from_mins(5),
        }
    }
}

/// Enough to turn a second into half a year.
const MOST_DOUBLINGS: u32 = 24;

impl PreemptionRules {
    /// How long a job has to save its state when it is preempted.
    pub fn grace_of(&self, lease: &Lease) -> Duration {
        lease.terms.signal.map_or(self.grace, |signal| signal.grace.min(self.max_grace))
    }

    /// How long a job must have run before a waiter may preempt it.
    ///
    /// Jobs could preempt each other in a circle, on different grounds. Each round of that raises
    /// the count of both sides and so doubles this time, until it is enough for a job to finish.
    pub fn min_run_time_against(&self, job: &Lease, waiter: &Lease) -> Duration {
        self.doubled(job.terms.preemptions.min(waiter.terms.preemptions))
    }

    /// Every value that [`min_run_time_against`](Self::min_run_time_against) can have for a job.
    pub fn min_run_times(self, job: &Lease) -> impl Iterator<Item = Duration> + use<> {
        (0..=job.terms.preemptions.min(MOST_DOUBLINGS)).map(move |times| self.doubled(times))
    }

    fn doubled(&self, times: u32) -> Duration {
        match times.min(MOST_DOUBLINGS) {
            0 => self.min_run_time,
            times => self.min_run_time.max(Duration::from_secs(1)) * (1 << times),
        }
    }
}

/// `docs/users/booking.md` describes the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BookingRules {
    pub horizon: Duration,
    pub notice: Duration,
    pub lapse_after: Duration,
}

impl Default for BookingRules {
    fn default() -> Self {
        Self {
            horizon: Duration::from_hours(14 * 24),
            notice: Duration::from_hours(1),
            lapse_after: Duration::from_hours(1),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Members {
    /// Names or uids.
    pub users: Vec<String>,
    pub groups: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Queues {
    /// The default queue's rules also apply to the leases of a queue that is no longer configured.
    default: Queue,
    others: BTreeMap<Arc<str>, Queue>,
    /// The queues of the cluster managers, which have limits of their own. Users cannot choose
    /// them.
    managers: Vec<(Manager, Queue)>,
    /// The time after which past use counts for half.
    pub half_life: Duration,
    /// How long a user's oldest request may be passed over before it goes first.
    pub patience: Duration,
    /// How long a job may take to end after its time limit.
    pub grace: Duration,
    pub preemption: PreemptionRules,
    pub booking: BookingRules,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoQueue {
    #[error("there is no queue {name:?}, only {known}")]
    Unknown { name: String, known: String },
    #[error("{user} is not a member of queue {name}; {instead}")]
    Closed { user: String, name: String, instead: String },
}

impl Default for Queues {
    fn default() -> Self {
        Self::new([], Self::HALF_LIFE, Self::PATIENCE)
    }
}

impl Queues {
    pub const DEFAULT: &str = "default";
    pub const HALF_LIFE: Duration = Duration::from_hours(7 * 24);
    pub const PATIENCE: Duration = Duration::from_hours(24);

    pub fn new(
        queues: impl IntoIterator<Item = Queue>,
        half_life: Duration,
        patience: Duration,
    ) -> Self {
        let mut others = BTreeMap::from_iter(queues.into_iter().map(|q| (q.name.clone(), q)));
        let default = others.remove(Self::DEFAULT);
        let default =
            default.unwrap_or_else(|| Queue { name: Self::DEFAULT.into(), ..Default::default() });
        Self {
            default,
            others,
            managers: Vec::new(),
            half_life,
            patience,
            grace: Duration::ZERO,
            preemption: PreemptionRules::default(),
            booking: BookingRules::default(),
        }
    }

    /// Adds a cluster manager's queue, with these policies.
    pub fn with_manager(mut self, manager: Manager, placement: &str, ordering: &str) -> Self {
        let (name, placement, ordering) = (manager.name.into(), placement.into(), ordering.into());
        self.managers.push((manager, Queue { name, placement, ordering, ..Default::default() }));
        self
    }

    /// The manager whose pool the leases of a queue draw on, if it is a manager's queue.
    pub(crate) fn manager_of(&self, queue: &str) -> Option<Manager> {
        self.managers.iter().map(|&(manager, _)| manager).find(|manager| manager.name == queue)
    }

    /// By name, and the default last.
    pub fn iter(&self) -> impl Iterator<Item = &Queue> + Clone {
        self.others.values().chain([&self.default])
    }

    pub fn with_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// The queue whose rules apply to a lease that was made in queue `name`.
    pub fn get(&self, name: &str) -> &Queue {
        let managed =
            || self.managers.iter().map(|(_, queue)| queue).find(|queue| *queue.name == *name);
        self.others.get(name).or_else(managed).unwrap_or(&self.default)
    }

    /// Whether a lease may be preempted, or for a waiter whether it will be once it has started.
    /// Reservations, inner leases and the leases of cluster managers never are.
    pub fn is_preemptible(&self, lease: &Lease) -> bool {
        let Lease { terms, grant, .. } = lease;
        // A job that has started keeps its terms, and a queue that is gone imposes none.
        let by_queue = || {
            let queue = self.get(&terms.queue);
            let is_its_own = *queue.name == *terms.queue;
            grant.is_none() && queue.preemptible && is_its_own
        };
        (terms.preemptible || by_queue())
            && matches!(lease.kind, LeaseKind::Job { .. })
            && lease.within.is_none()
            && self.manager_of(&terms.queue).is_none()
    }

    /// Whether a lease may go beyond its user's limit, on devices that nobody else can use.
    pub fn may_exceed(&self, lease: &Lease) -> bool {
        self.get(&lease.terms.queue).preemptible_exceeds_per_user && self.is_preemptible(lease)
    }

    /// Why a lease of queue `name` could never have this much, if it could not.
    pub(crate) fn forbids(&self, name: &str, wants: &Holdings, may_exceed: bool) -> Option<String> {
        let queue = self.get(name);
        if *queue.name != *name && queue.members.is_some() {
            return Some(format!(
                "queue {name} is gone, and queue {} is not open to all",
                queue.name
            ));
        }
        let limits = [(&queue.per_user, "each user "), (&queue.maximum, "")];
        limits.into_iter().skip(may_exceed.into()).find_map(|(limits, to)| {
            let (key, limit) = limits.iter().find(|(key, limit)| wants.of(key) > **limit)?;
            Some(format!("queue {} allows {to}{}", queue.name, limit.named(key)))
        })
    }

    /// The queue that a request goes to: the one that it asks for, or else the first that names
    /// its user, the first that names one of their groups, or the default.
    pub fn choose(
        &self,
        asked: Option<&str>,
        user: &User,
        groups: &[String],
        admin: bool,
    ) -> Result<&Queue, NoQueue> {
        let is_user = |name: &String| *name == user.name || name.parse() == Ok(user.uid);
        let by_name = |q: &&Queue| q.members.iter().flat_map(|m| &m.users).any(is_user);
        let by_group =
            |q: &&Queue| q.members.iter().flat_map(|m| &m.groups).any(|g| groups.contains(g));
        let open = |queue: &&Queue| queue.members.is_none() || by_name(queue) || by_group(queue);
        let queue = match asked {
            Some(name) => self.iter().find(|queue| &*queue.name == name).ok_or_else(|| {
                let known = and_list(self.iter().map(|queue| &queue.name));
                NoQueue::Unknown { name: name.into(), known }
            })?,
            None => {
                self.iter().find(by_name).or(self.iter().find(by_group)).unwrap_or(&self.default)
            }
        };
        if admin || open(&queue) {
            return Ok(queue);
        }
        let instead = match and_list(self.iter().filter(open).map(|queue| &queue.name)) {
            none if none.is_empty() => "no queue is open to them".into(),
            names => format!("they may name {names} with --queue"),
        };
        Err(NoQueue::Closed { user: user.name.clone(), name: queue.name.to_string(), instead })
    }
}

impl Queue {
    /// The time limit that a request gets, or why it cannot have the one that it asks for.
    pub fn time_limit(&self, asked: Option<Duration>) -> Result<Option<Duration>, String> {
        match (asked, self.max_time) {
            (Some(asked), Some(most)) if asked > most => Err(format!(
                "queue {} allows a lease {} at most, not {}",
                self.name,
                span(most),
                span(asked)
            )),
            _ => Ok(asked.or(self.default_time).or(self.max_time)),
        }
    }

    /// The time limit of a waiter that is being granted. The rules may have changed while it
    /// waited.
    pub(crate) fn time_limit_now(&self, had: Option<Duration>) -> Option<Duration> {
        self.time_limit(had).unwrap_or(self.max_time)
    }
}
