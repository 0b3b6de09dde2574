//! Turns tasks into requests. Every run gets the same requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use clap::Args;
use hostler_core::{
    Inventory, Lease, LeaseId, LeaseKind, Ledger, Queue, Queues, Request, Terms, User, WallClock,
    span,
};

use super::classes::ClassFlags;
use super::trace::{GPU, NO_GPU, Task, TaskKind, TaskQueue, Trace, whole_gpus};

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

/// A workload may have millions of these, so each gets its lease only when it arrives.
pub struct Job {
    /// A position in [`Workload::users`].
    pub user: u32,
    /// A position in [`Workload::templates`].
    pub template: u32,
    /// The time since the first job arrived.
    pub arrives: Duration,
    /// How long it runs, unless its limit ends it first.
    pub runs: Duration,
    pub limit: Option<Duration>,
}

impl Job {
    pub fn run_time(&self) -> Duration {
        self.limit.map_or(self.runs, |limit| limit.min(self.runs))
    }
}

/// What the jobs of one kind in one queue have in common.
pub struct Template {
    pub kind: Arc<TaskKind>,
    pub lease: Lease,
    pub preemptible: bool,
    pub jobs: usize,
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
    pub users: Vec<User>,
    pub templates: Vec<Template>,
    /// Sorted by arrival.
    pub jobs: Vec<Job>,
}

impl Workload {
    /// Takes the trace's tasks, and counts those that it leaves out as skipped. Tasks that arrive
    /// together keep their order.
    pub fn new(
        inventory: Inventory,
        queues: Queues,
        trace: &mut Trace,
        shape: &WorkloadFlags,
        classes: &ClassFlags,
    ) -> Self {
        // Uids count down from the top, so that none matches a uid that a queue names.
        let users = (0..=u32::MAX).rev().zip(&trace.users);
        let mut workload = Self {
            inventory: Arc::new(inventory),
            queues: classes.queues(queues),
            began: Duration::ZERO,
            checkpoints: classes.checkpoint,
            compares_classes: classes.has_priorities(),
            users: users.map(|(uid, name)| User { uid, name: name.to_string() }).collect(),
            templates: Vec::new(),
            jobs: Vec::new(),
        };
        let mut admission = Admission {
            ledger: workload.ledger(),
            users: &workload.users,
            shape,
            classes,
            templates: Vec::new(),
            verdicts: BTreeMap::new(),
        };
        let admit = |task| {
            admission.job(&task).map_err(|why| *trace.skipped.entry(why).or_default() += 1).ok()
        };
        workload.jobs = std::mem::take(&mut trace.tasks).into_iter().filter_map(admit).collect();
        workload.templates = admission.templates;
        workload.compares_classes |= workload.templates.iter().any(|it| it.preemptible);

        workload.jobs.sort_by_key(|job| job.arrives);
        workload.began = workload.jobs.first().map(|job| job.arrives).unwrap_or_default();
        for job in &mut workload.jobs {
            job.arrives = (job.arrives - workload.began).mul_f64(shape.stretch);
        }
        workload
    }

    pub fn template(&self, job: &Job) -> &Template {
        &self.templates[job.template as usize]
    }

    pub fn user(&self, job: &Job) -> &User {
        &self.users[job.user as usize]
    }

    /// The lease of a job's first attempt.
    pub fn lease(&self, job: &Job, id: LeaseId) -> Lease {
        let mut lease = self.template(job).lease.clone();
        lease.id = id;
        lease.user = self.user(job).clone();
        lease.created = UNIX_EPOCH + job.arrives;
        lease.terms.time = job.limit;
        // Every job counts as submitted, and so keeps its place if it is preempted.
        lease.terms.job = Some(id);
        lease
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

/// Does for each task what the daemon does with a new request.
struct Admission<'a> {
    ledger: Ledger,
    /// Sorted by name.
    users: &'a [User],
    shape: &'a WorkloadFlags,
    classes: &'a ClassFlags,
    templates: Vec<Template>,
    /// For each kind and queue, its template or the reason why the node refuses it.
    verdicts: BTreeMap<(Arc<TaskKind>, Arc<str>), Result<u32, String>>,
}

impl Admission<'_> {
    /// The error says why the task is skipped.
    fn job(&mut self, task: &Task) -> Result<Job, String> {
        if let Some(longest) = self.shape.longest.filter(|&longest| task.runs > longest) {
            return Err(format!("it ran for longer than {} (--longest)", span(longest)));
        }
        let request = request(self.ledger.inventory(), &task.kind, self.shape).ok_or(NO_GPU)?;
        let user = self.users.partition_point(|user| *user.name < *task.user);
        let queue = self.queue(&task.kind, &self.users[user])?;
        let limit = queue.time_limit(task.limit)?;
        let key = (task.kind.clone(), queue.name.clone());
        if !self.verdicts.contains_key(&key) {
            let verdict = self.add_template(&task.kind, request, &key.1);
            self.verdicts.insert(key.clone(), verdict);
        }
        let template = self.verdicts[&key].clone()?;
        self.templates[template as usize].jobs += 1;
        Ok(Job { user: user as u32, template, arrives: task.arrives, runs: task.runs, limit })
    }

    fn queue(&self, kind: &TaskKind, user: &User) -> Result<&Queue, String> {
        let queues = self.ledger.queues();
        let is_configured = |name: &str| queues.iter().any(|queue| &*queue.name == name);
        let named = match &kind.queue {
            Some(TaskQueue::Required(name)) => Some(name.as_str()),
            Some(TaskQueue::IfConfigured(name)) if is_configured(name) => Some(name.as_str()),
            _ => None,
        };
        let asked = self.classes.queue_of(kind).or(named);
        // A trace has no groups, so a task that names a queue counts as a member of it.
        queues.choose(asked, user, &[], asked.is_some()).map_err(|why| why.to_string())
    }

    fn add_template(
        &mut self,
        kind: &Arc<TaskKind>,
        request: Request,
        queue: &str,
    ) -> Result<u32, String> {
        let terms = Terms {
            queue: queue.into(),
            name: kind.name.clone(),
            priority: kind.priority,
            preemptible: self.classes.is_preemptible(kind),
            ..Default::default()
        };
        let nobody = User { uid: u32::MAX, name: String::new() };
        let mut lease = Lease::new(LeaseId(0), nobody, request, terms, UNIX_EPOCH);
        self.ledger.admit_lease(&lease).map_err(|why| why.to_string())?;
        let preemptible = self.ledger.queues().is_preemptible(&lease);
        // Only a lease that has a process keeps its devices during its grace time.
        lease.kind = LeaseKind::Job { attached: preemptible, container: false };
        self.templates.push(Template { kind: kind.clone(), lease, preemptible, jobs: 0 });
        Ok(self.templates.len() as u32 - 1)
    }
}

/// A task keeps the GPUs that it named if this node has them. A device that this node does not have
/// stands for any GPU. Returns `None` if the task needs no GPU.
fn request(inventory: &Inventory, task: &TaskKind, shape: &WorkloadFlags) -> Option<Request> {
    let Request { resources, mut devices, part, select, options, .. } = task.request.clone();
    devices.retain(|id| inventory.get(id).is_none_or(|device| device.class == GPU));
    let count = resources.values().sum::<u32>().max(devices.len() as u32);
    devices.retain(|id| inventory.get(id).is_some());
    let part = if shape.whole { None } else { part };
    (count > 0).then(|| Request { devices, part, select, options, ..whole_gpus(count) })
}
