//! The tasks to replay, whichever format they came from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use hostler_core::Request;

pub const GPU: &str = "gpu";
/// This limit accepts seconds since 1970, and rejects milliseconds.
pub const MAX_SECONDS: f64 = 1e10;
// Memory grows with these, for each pair of policies.
const MAX_USERS: usize = 50_000;
const MAX_KINDS: usize = 100_000;
/// The user of a task that names none.
pub const NO_USER: &str = "-";
/// The report's name for the tasks that have no class.
pub const NO_CLASS: &str = "-";

pub const NO_GPU: &str = "it asks for no GPU";
pub const NEVER_RAN: &str = "it never ran, so its length is unknown";
pub const NO_END: &str = "it has no end, so its length is unknown";

/// A trace may have millions of these, so equal users and kinds share their memory.
#[derive(Debug, PartialEq)]
pub struct Task {
    pub user: Arc<str>,
    pub kind: Arc<TaskKind>,
    pub arrives: Duration,
    pub runs: Duration,
    pub limit: Option<Duration>,
}

/// What many tasks have in common.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskKind {
    pub name: Option<String>,
    pub queue: Option<TaskQueue>,
    /// The name by which `--preemptible` and `--priority` select it.
    pub class: Option<String>,
    pub preemptible: bool,
    /// Its order among its user's waiting tasks.
    pub priority: i32,
    /// Its only resource is [`GPU`]. The devices that it names may be another node's.
    pub request: Request,
    /// How its replay differs from what happened. Each one follows the word "tasks".
    pub caveats: Vec<&'static str>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskQueue {
    /// The task is skipped if the configuration has no such queue.
    Required(String),
    /// It comes from another configuration, so it counts only if this one has it too.
    IfConfigured(String),
}

pub fn whole_gpus(count: u32) -> Request {
    Request { resources: [(GPU.into(), count)].into(), ..Default::default() }
}

/// How many rows were left out, by the reason.
pub type Skipped = BTreeMap<String, usize>;

#[derive(Default)]
pub struct Trace {
    pub rows: usize,
    /// The column that the users' names are from.
    pub users_from: Option<&'static str>,
    pub tasks: Vec<Task>,
    pub users: BTreeSet<Arc<str>>,
    pub kinds: BTreeSet<Arc<TaskKind>>,
    pub skipped: Skipped,
    /// What was assumed about the whole trace.
    pub notes: Vec<String>,
    /// How to get a trace of which more can be used.
    pub help: Option<String>,
}

impl Trace {
    /// Adds a row's task, or the reason why it has none.
    pub fn add(&mut self, row: Result<Task, &str>) -> anyhow::Result<()> {
        self.rows += 1;
        match row {
            Ok(task) => self.tasks.push(Task {
                user: intern(&mut self.users, task.user),
                kind: intern(&mut self.kinds, task.kind),
                ..task
            }),
            Err(why) => *self.skipped.entry(why.into()).or_default() += 1,
        }
        ensure!(self.users.len() <= MAX_USERS, "it has more than {MAX_USERS} users");
        ensure!(
            self.kinds.len() <= MAX_KINDS,
            "its tasks have more than {MAX_KINDS} combinations of request, queue, class and name"
        );
        Ok(())
    }
}

fn intern<T: Ord + ?Sized>(known: &mut BTreeSet<Arc<T>>, value: Arc<T>) -> Arc<T> {
    known.get(&value).cloned().unwrap_or_else(|| {
        known.insert(value.clone());
        value
    })
}
