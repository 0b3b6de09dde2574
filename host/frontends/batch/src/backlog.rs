//! Describes the jobs that have no lease yet.

use std::sync::Arc;

use hostler_api::Backlog;
use hostler_core::{JobId, LaterJobs, LeaseId, Ledger, short_list};
use hostler_engine::store::{BatchJob, Submission};
use hostler_engine::{Snapshot, clock};

use crate::Batch;
use crate::queue::Group;

/// Those jobs as they were at one instant, by submission and oldest first. Copying them is much
/// cheaper than describing them, which can then be done on another thread.
pub struct Unleased(Vec<Jobs>);

struct Jobs {
    submission: Arc<Submission>,
    /// Those that are not held, in their order.
    ready: Vec<JobId>,
    first: Option<BatchJob>,
    held: usize,
    /// The leases of the submission's other jobs.
    leases: Vec<LeaseId>,
    is_at_its_limit: bool,
    has_runner: bool,
    /// Why the last lease of an equal job was refused.
    refusal: Option<String>,
}

impl Batch {
    /// To agree with the ledger, this must be called under the state's lock.
    pub fn unleased(&self) -> Unleased {
        let scheduler = self.scheduler();
        let copy = |group: &Group| Jobs {
            submission: group.submission.clone(),
            ready: group.ready.iter().map(|rank| rank.1).collect(),
            first: group.ready.first().and_then(|rank| group.jobs.get(&rank.1)).cloned(),
            held: group.jobs.len() - group.leased.len() - group.ready.len(),
            leases: group.leased.iter().filter_map(|id| group.jobs.get(id)?.lease).collect(),
            is_at_its_limit: group.is_at_its_limit(),
            has_runner: scheduler.runners.contains_key(&group.runner),
            refusal: scheduler.refusals.get(&group.line).cloned(),
        };
        let groups = scheduler.queue.groups();
        Unleased(groups.filter(|group| group.jobs.len() > group.leased.len()).map(copy).collect())
    }
}

impl Unleased {
    pub fn backlog(&self, ledger: &Ledger) -> Vec<Backlog> {
        let backlog = |jobs: &Jobs| {
            let (submission, waiting) = (&jobs.submission, jobs.ready.len());
            Backlog {
                id: submission.id,
                job_name: submission.plan.name.clone(),
                user: submission.user.name.clone(),
                uid: submission.user.uid,
                queue: ledger.queues().get(&submission.plan.queue).name.to_string(),
                request: submission.request.clone(),
                waiting: waiting as u32,
                held: jobs.held as u32,
                reason: match waiting {
                    0 => "it is held".into(),
                    _ => jobs.obstacle().unwrap_or_else(|| jobs.turn()),
                },
                estimated_start: None,
                no_estimate: None,
                created: submission.created,
            }
        };
        self.0.iter().map(backlog).collect()
    }

    /// The jobs that wait only for their turn, for the estimates of when they and others start.
    pub fn later(&self, snapshot: &Snapshot) -> Vec<LaterJobs> {
        let now = clock::now();
        let later = |jobs: &Jobs| {
            let like = BatchJob { id: jobs.submission.id, ..jobs.first.clone()? };
            Some(LaterJobs {
                like: jobs.submission.lease(&like, snapshot.next_id, now),
                ids: jobs.ready.clone(),
                at_once: jobs.submission.plan.max_running,
                array: jobs.leases.clone(),
            })
        };
        self.0.iter().filter(|jobs| jobs.obstacle().is_none()).filter_map(later).collect()
    }
}

impl Jobs {
    /// Says what keeps the ready jobs out of the queue, other than that it is not their turn.
    fn obstacle(&self) -> Option<String> {
        let (plan, user) = (&self.submission.plan, &self.submission.user.name);
        let awaited = |ids: &[_], how| {
            let noun = if ids.len() == 1 { "job" } else { "jobs" };
            (!ids.is_empty()).then(|| format!("{noun} {} to {how}", short_list(ids, 5)))
        };
        if !self.has_runner {
            Some(format!("{user}'s runner is not running; `hostler runner` starts it"))
        } else if !plan.after.is_empty() || !plan.after_any.is_empty() {
            let both = [awaited(&plan.after, "succeed"), awaited(&plan.after_any, "end")];
            let both = Vec::from_iter(both.into_iter().flatten());
            Some(format!("it waits for {}", both.join(", and for ")))
        } else {
            self.refusal.clone()
        }
    }

    fn turn(&self) -> String {
        match self.submission.plan.max_running {
            Some(most) if self.is_at_its_limit => {
                format!("its array runs at most {most} at a time")
            }
            _ => format!("earlier jobs of {} go first", self.submission.user.name),
        }
    }
}
