//! Describes the jobs that have no lease yet.

use hostler_api::Backlog;
use hostler_core::{LaterJobs, short_list};
use hostler_engine::store::BatchJob;
use hostler_engine::{NodeState, clock};

use crate::Batch;
use crate::queue::Group;
use crate::scheduler::Scheduler;

impl Batch {
    /// Oldest first.
    pub fn backlog(&self, state: &NodeState) -> Vec<Backlog> {
        let scheduler = self.scheduler();
        let backlog = |group: &Group| {
            let (submission, waiting) = (&group.submission, group.ready.len());
            Backlog {
                id: submission.id,
                job_name: submission.plan.name.clone(),
                user: submission.user.name.clone(),
                uid: submission.user.uid,
                queue: state.ledger().queues().get(&submission.plan.queue).name.to_string(),
                request: submission.request.clone(),
                waiting: waiting as u32,
                held: (group.jobs.len() - group.leased.len() - waiting) as u32,
                reason: scheduler.obstacle(group).unwrap_or_else(|| match waiting {
                    0 => "it is held".into(),
                    _ => turn(group),
                }),
                estimated_start: None,
                no_estimate: None,
                created: submission.created,
            }
        };
        let groups = scheduler.queue.groups();
        groups.filter(|group| group.jobs.len() > group.leased.len()).map(backlog).collect()
    }

    /// The jobs that wait only for their turn, for the estimates of when they and others start.
    pub fn later(&self, state: &NodeState) -> Vec<LaterJobs> {
        let (scheduler, now) = (self.scheduler(), clock::now());
        let later = |group: &Group| {
            let leases = group.leased.iter().filter_map(|id| group.jobs.get(id)?.lease);
            let first = group.jobs.get(&group.ready.first()?.1)?;
            let like = BatchJob { id: group.submission.id, ..first.clone() };
            Some(LaterJobs {
                like: group.submission.lease(&like, state.next_id(), now),
                ids: group.ready.iter().map(|rank| rank.1).collect(),
                at_once: group.submission.plan.max_running,
                array: leases.collect(),
            })
        };
        let groups = scheduler.queue.groups();
        groups.filter(|group| scheduler.obstacle(group).is_none()).filter_map(later).collect()
    }
}

impl Scheduler {
    /// Says what keeps a group's jobs out of the queue, other than that it is not their turn.
    fn obstacle(&self, group: &Group) -> Option<String> {
        let (plan, user) = (&group.submission.plan, &group.submission.user.name);
        let awaited = |ids: &[_], how| {
            let noun = if ids.len() == 1 { "job" } else { "jobs" };
            (!ids.is_empty()).then(|| format!("{noun} {} to {how}", short_list(ids, 5)))
        };
        if group.ready.is_empty() {
            None
        } else if !self.runners.contains_key(&group.runner) {
            Some(format!("{user}'s runner is not running; `hostler runner` starts it"))
        } else if group.awaited().next().is_some() {
            let both = [awaited(&plan.after, "succeed"), awaited(&plan.after_any, "end")];
            let both = Vec::from_iter(both.into_iter().flatten());
            Some(format!("it waits for {}", both.join(", and for ")))
        } else {
            self.refusals.get(&group.line).cloned()
        }
    }
}

fn turn(group: &Group) -> String {
    match group.submission.plan.max_running.filter(|_| group.is_at_its_limit()) {
        Some(most) => format!("its array runs at most {most} at a time"),
        None => format!("earlier jobs of {} go first", group.submission.user.name),
    }
}
