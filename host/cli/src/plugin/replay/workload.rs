//! Turns tasks into requests. Every run gets the same requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use clap::Args;
use hostler_core::{
    Inventory, Lease, LeaseId, LeaseKind, Ledger, Queues, Request, Terms, User, WallClock, span,
};

use super::classes::ClassFlags;
use super::trace::{GPU, NO_GPU, Skipped, Task, TaskQueue, whole_gpus};

/// The flags that scale a cluster's trace down to one node.
#[derive(Args)]
#[group(skip)]
pub struct WorkloadFlags {
    /// Skip the tasks that ran for longer than this, like 12h
    #[arg(long, value_name = "DURATION", value_parser = hostler_core::duration::parse)]
    longest: Option<Duration>,
    /// Multiply the times between arrivals by this: 2 halves the load
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = factor)]
    pub stretch: f64,
    /// Give a whole GPU to a task that asks for a share
    #[arg(long)]
    pub whole: bool,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor| (0.001..=1000.0).contains(factor));
    factor.ok_or("give a number from 0.001 to 1000")
}

pub struct Job {
    /// Each run gives it an id.
    pub lease: Lease,
    pub class: Option<String>,
    pub preemptible: bool,
    /// The time since the first job arrived.
    pub arrives: Duration,
    pub runs: Duration,
    pub exceeds_limit: bool,
    pub caveats: Vec<&'static str>,
}

pub struct Workload {
    pub inventory: Arc<Inventory>,
    pub queues: Queues,
    /// When the first job arrived, by the trace's own clock.
    began: Duration,
    /// Whether a preempted job keeps its work.
    pub checkpoints: bool,
    /// Whether the report has the figures of preemption and of each class.
    pub compares_classes: bool,
    /// Sorted by arrival.
    pub jobs: Vec<Job>,
}

impl Workload {
    /// Adds the tasks that it leaves out to `skipped`. Tasks that arrive together keep their order.
    pub fn new(
        inventory: Inventory,
        queues: Queues,
        tasks: &[Task],
        shape: &WorkloadFlags,
        classes: &ClassFlags,
        skipped: &mut Skipped,
    ) -> Self {
        let mut workload = Self {
            inventory: Arc::new(inventory),
            queues: classes.queues(queues),
            checkpoints: classes.checkpoint,
            compares_classes: classes.has_priorities(),
            jobs: Vec::new(),
            began: Duration::ZERO,
        };
        let (ledger, mut uids, mut first) = (workload.ledger(), BTreeMap::new(), None);
        let mut tasks = Vec::from_iter(tasks);
        tasks.sort_by_key(|task| task.arrives);
        for task in tasks {
            // Uids count down from the top, so that none matches a uid that a queue names.
            let unused = u32::MAX - uids.len() as u32;
            let user =
                User { uid: *uids.entry(&task.user).or_insert(unused), name: task.user.clone() };
            let mut lease = match admit(&ledger, task, user, shape, classes) {
                Ok(admitted) => admitted,
                Err(why) => {
                    *skipped.entry(why).or_default() += 1;
                    continue;
                }
            };
            let arrives =
                (task.arrives - *first.get_or_insert(task.arrives)).mul_f64(shape.stretch);
            lease.created = UNIX_EPOCH + arrives;
            workload.began = first.unwrap_or_default();
            let runs = lease.terms.time.map_or(task.runs, |limit| limit.min(task.runs));
            let preemptible = ledger.queues().is_preemptible(&lease);
            // Only a lease that has a process keeps its devices during its grace time.
            lease.kind = LeaseKind::Job { attached: preemptible, container: false };
            workload.compares_classes |= preemptible;
            workload.jobs.push(Job {
                lease,
                class: task.class.clone(),
                preemptible,
                arrives,
                runs,
                exceeds_limit: runs < task.runs,
                caveats: task.caveats.clone(),
            });
        }
        workload
    }

    /// Returns the ledger of the idle node.
    pub fn ledger(&self) -> Ledger {
        let mut ledger = Ledger::default();
        ledger.set_inventory(self.inventory.clone());
        ledger.set_queues(self.queues.clone());
        let ahead_ms = self.began.as_millis() as i64;
        ledger.set_clock(WallClock { ahead_ms, zone: jiff::tz::TimeZone::system() });
        ledger
    }
}

/// The positions of the GPUs that can be leased.
pub fn gpus(inventory: &Inventory) -> Vec<usize> {
    let devices = inventory.devices().iter().enumerate();
    devices.filter(|(_, it)| it.class == GPU && it.withheld.is_none()).map(|(at, _)| at).collect()
}

fn admit(
    ledger: &Ledger,
    task: &Task,
    user: User,
    shape: &WorkloadFlags,
    classes: &ClassFlags,
) -> Result<Lease, String> {
    if let Some(longest) = shape.longest.filter(|&longest| task.runs > longest) {
        return Err(format!("it ran for longer than {} (--longest)", span(longest)));
    }
    let request = request(ledger.inventory(), task, shape).ok_or(NO_GPU)?;
    let is_configured = |name: &str| ledger.queues().iter().any(|queue| &*queue.name == name);
    let named = match &task.queue {
        Some(TaskQueue::Required(name)) => Some(name.as_str()),
        Some(TaskQueue::IfConfigured(name)) if is_configured(name) => Some(name.as_str()),
        _ => None,
    };
    let asked = classes.queue_of(task).or(named);
    // A trace has no groups, so a task that names a queue counts as a member of it.
    let queue = ledger.queues().choose(asked, &user, &[], asked.is_some());
    let queue = queue.map_err(|why| why.to_string())?;
    let terms = Terms {
        queue: queue.name.to_string(),
        time: queue.time_limit(task.limit)?,
        name: task.name.clone(),
        priority: task.priority,
        preemptible: classes.is_preemptible(task),
        ..Default::default()
    };
    let lease = Lease::new(LeaseId(0), user, request, terms, UNIX_EPOCH);
    ledger.admit_lease(&lease).map_err(|why| why.to_string())?;
    Ok(lease)
}

/// A task keeps the GPUs that it named if this node has them. A device that this node does not have
/// stands for any GPU. Returns `None` if the task needs no GPU.
fn request(inventory: &Inventory, task: &Task, shape: &WorkloadFlags) -> Option<Request> {
    let Request { resources, mut devices, part, select, options, .. } = task.request.clone();
    devices.retain(|id| inventory.get(id).is_none_or(|device| device.class == GPU));
    let count = resources.values().sum::<u32>().max(devices.len() as u32);
    devices.retain(|id| inventory.get(id).is_some());
    let part = if shape.whole { None } else { part };
    (count > 0).then(|| Request { devices, part, select, options, ..whole_gpus(count) })
}
