//! The tasks to replay, whichever format they came from.

use std::collections::BTreeMap;
use std::time::Duration;

use hostler_core::Request;

pub const GPU: &str = "gpu";
/// This limit accepts seconds since 1970, and rejects milliseconds.
pub const MAX_SECONDS: f64 = 1e10;
/// The user of a task that names none.
pub const NO_USER: &str = "-";
/// The report's name for the tasks that have no class.
pub const NO_CLASS: &str = "-";

pub const NO_GPU: &str = "it asks for no GPU";
pub const NEVER_RAN: &str = "it never ran, so its length is unknown";
pub const NO_END: &str = "it has no end, so its length is unknown";

#[derive(Debug, PartialEq)]
pub struct Task {
    pub user: String,
    pub name: Option<String>,
    pub queue: Option<TaskQueue>,
    /// The name by which `--preemptible` and `--priority` select it.
    pub class: Option<String>,
    pub preemptible: bool,
    /// Its order among its user's waiting tasks.
    pub priority: i32,
    /// Its only resource is [`GPU`]. The devices that it names may be another node's.
    pub request: Request,
    pub arrives: Duration,
    pub runs: Duration,
    pub limit: Option<Duration>,
    /// How its replay differs from what happened. Each one follows the word "tasks".
    pub caveats: Vec<&'static str>,
}

#[derive(Debug, PartialEq)]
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
    pub skipped: Skipped,
    /// What was assumed about the whole trace.
    pub notes: Vec<String>,
    /// How to get a trace of which more can be used.
    pub help: Option<String>,
}

impl Trace {
    /// Adds a row's task, or the reason why it has none.
    pub fn add(&mut self, row: Result<Task, &str>) {
        self.rows += 1;
        match row {
            Ok(task) => self.tasks.push(task),
            Err(why) => *self.skipped.entry(why.into()).or_default() += 1,
        }
    }
}
