//! Looks at all running jobs once a second, for what the kernel sends no notification of.

use std::collections::HashSet;
use std::sync::Arc;

use hostler_core::{Input, LeaseId, LeaseState, printable};
use hostler_linux::{Description, Job, describe};

use crate::polling::{NEARLY_A_SECOND, sleep_to_tick};
use crate::processes::stderr;
use crate::runtime::off_thread;
use crate::{Engine, NodeState};

/// What is wrong with a job's first process.
struct Finding {
    warning: Option<String>,
    has_escaped: bool,
    is_killed: bool,
}

pub async fn follow(engine: Arc<Engine>) {
    let mut told_of_escape = HashSet::new();
    loop {
        sleep_to_tick(NEARLY_A_SECOND).await;
        let jobs = {
            let state = engine.state();
            told_of_escape.retain(|&id| is_active(&state, id));
            let running = state.isolation.jobs().filter(|&(id, _)| is_active(&state, id));
            Vec::from_iter(running.map(|(id, job)| (id, job.clone())))
        };
        if jobs.is_empty() {
            continue;
        }
        for (id, job, finding) in off_thread(move || inspect_all(jobs)).await {
            let mut state = engine.state();
            if !is_active(&state, id) {
                continue;
            }
            // A killed process that is stuck in a driver never exits.
            if finding.is_killed {
                state.send(Input::Exited(id, None));
                continue;
            }
            if finding.has_escaped && told_of_escape.insert(id) {
                tokio::spawn(stderr::warn_left_cgroup(id, job));
            }
            state.notes.set_warning(id, finding.warning);
        }
    }
}

fn is_active(state: &NodeState, id: LeaseId) -> bool {
    state.ledger().get(id).is_some_and(|lease| lease.state() == LeaseState::Active)
}

fn inspect_all(jobs: Vec<(LeaseId, Arc<Job>)>) -> Vec<(LeaseId, Arc<Job>, Finding)> {
    if let Err(error) = Job::follow_descendants(jobs.iter().map(|(_, job)| &**job)) {
        tracing::warn!("{error}");
    }
    let with_finding = |(id, job): (LeaseId, Arc<Job>)| {
        let finding = inspect(id, &job);
        (id, job, finding)
    };
    jobs.into_iter().map(with_finding).collect()
}

fn inspect(id: LeaseId, job: &Job) -> Finding {
    let Description { pid, name, stopped, killed, .. } = describe(job.record().process.pid);
    let has_escaped = job.has_left_cgroup().unwrap_or_else(|error| {
        tracing::warn!(lease = id.0, "{}", printable(&error.to_string()));
        false
    });
    let escape = has_escaped.then_some("has left the job's cgroup");
    let problem = escape.or(stopped.then_some("is stopped"));
    Finding {
        warning: problem.map(|problem| format!("process {pid} ({}) {problem}", printable(&name))),
        has_escaped,
        // The end of a process that has gone is reported with its exit status.
        is_killed: killed && !job.has_ended(),
    }
}
