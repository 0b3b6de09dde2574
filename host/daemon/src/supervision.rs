//! Follows one job until its devices can safely go to the next.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::{LeaseId, LeaseState, Outcome, printable};
use hostler_linux::{Description, Job, Process, describe, terminal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{sleep, timeout};

use crate::books::fate;
use crate::containers::is_containers;
use crate::node::{Node, off_thread};
use crate::{outsiders, steps, views};

/// Ends of processes wake the supervisor. This is for what does not, and for trying again.
pub const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// A cgroup empties a moment after its last process has ended.
const A_MOMENT: Duration = Duration::from_millis(1);
/// After this, a process that was killed is worth the operator's notice.
const SLOW_TO_DIE: Duration = Duration::from_secs(2);
/// How much longer a job gets than its containers: their engine's monitor may be one of its
/// processes, and has to see them end.
const CLEARING_UP: Duration = Duration::from_secs(3);
const LOOK_IN: Duration = Duration::from_secs(1);

pub async fn supervise(node: Arc<Node>, id: LeaseId, job: Arc<Job>) {
    let over = async {
        leaves(&node, id, LeaseState::Waiting).await;
        leaves(&node, id, LeaseState::Preparing).await;
        while timeout(LOOK_IN, leaves(&node, id, LeaseState::Active)).await.is_err() {
            let (warning, killed) = attempt(id, &job, look_in).await;
            // One that is stuck in a driver never gets as far as ending.
            if killed {
                return;
            }
            node.books().warn(id, warning);
        }
    };
    tokio::select! {
        () = over => {}
        () = async { if let Some(process) = job.process() { ends(process).await } } => {}
    }
    release(&node, id, Outcome::Exited).await;
    let Some(lease) = node.books().ledger().get(id).cloned() else { return };
    let inner: Vec<LeaseId> = node.books().ledger().inner(id).collect();
    let is_container = |id: &LeaseId| node.books().ledger().get(*id).is_some_and(is_containers);
    let extra = if inner.iter().any(is_container) { CLEARING_UP } else { Duration::ZERO };
    for &inner in &inner {
        release(&node, inner, Outcome::Released).await;
    }

    node.books().warn(id, None);
    let ready = lease.grant.as_ref().is_some_and(|grant| !grant.preparing);
    if ready && lease.outcome != Some(Outcome::Moved) {
        // Its client has become the command, and so cannot say why that is about to end.
        if matches!(lease.outcome, Some(Outcome::OutOfTime | Outcome::Evicted | Outcome::Released))
        {
            let (job, line) =
                (job.clone(), format!("hostler: lease {id} {}", printable(&fate(&lease))));
            off_thread(move || job.process().map(|it| terminal::tell(it, job.record().uid, &line)))
                .await;
        }
        evict(&node, id, &job, node.config().leases.kill_after + extra).await;
    } else {
        disband(id, &job).await;
    }
    for inner in inner {
        leaves(&node, inner, LeaseState::Releasing).await;
    }
    // The outer job may open an inner lease's devices, and is searched for when it ends.
    if ready && lease.within.is_none() {
        outsiders::outlast(&node, &lease).await;
        steps::clean_up(&node, &lease).await;
    }
    while node.books().close(id).is_err() {
        sleep(LOOK_AGAIN).await;
    }
}

/// What is amiss with a running job, and whether its first process has been killed.
fn look_in(job: &Job) -> hostler_linux::Result<(Option<String>, bool)> {
    if job.mark().is_some() {
        // Without a cgroup, a child is known by its descent only while its parent lives.
        job.pids()?;
    }
    let Description { pid, name, stopped, killed, .. } = describe(job.record().process.pid);
    let strayed = job.has_strayed()?.then_some("has left the job's cgroup");
    let amiss = strayed.or(stopped.then_some("is stopped"));
    Ok((amiss.map(|amiss| format!("process {pid} ({}) {amiss}", printable(&name))), killed))
}

/// Returns once a lease is not in this state.
pub async fn leaves(node: &Node, id: LeaseId, state: LeaseState) {
    while changes(node, id, state).await {}
}

/// Returns when there is news of a lease, or at once and with false if it is not in this state.
pub async fn changes(node: &Node, id: LeaseId, state: LeaseState) -> bool {
    let Some(mut watch) = node.books().watch(id, state) else { return false };
    // Nothing is ever sent: the change drops the sender.
    let _ = watch.changed().await;
    true
}

pub async fn release(node: &Node, id: LeaseId, outcome: Outcome) {
    while node.books().release(id, outcome).is_err() {
        sleep(LOOK_AGAIN).await;
    }
}

#[allow(unsafe_code)]
pub async fn ends(process: &Process) {
    // SAFETY: the borrow keeps the descriptor open and unchanged, and the watch is not leaked.
    let watch = unsafe { AsyncFd::register_with_interest(process.as_fd(), Interest::READABLE) };
    while !process.has_ended() {
        match &watch {
            Ok(watch) if let Ok(mut ready) = watch.readable().await => ready.clear_ready(),
            _ => sleep(LOOK_AGAIN).await,
        }
    }
}

/// Waits until the first of these processes ends, but no longer than `most`. True if it did.
pub async fn pause(pids: &BTreeSet<i32>, most: Duration) -> bool {
    match pids.first().and_then(|&pid| Process::open(pid).ok()?) {
        Some(process) => timeout(most, ends(&process)).await.is_ok(),
        None => {
            sleep(most).await;
            false
        }
    }
}

/// Runs a step that may block. A failure is logged, and gives the value that means "not yet".
async fn attempt<T: Default + Send + 'static>(
    id: LeaseId,
    job: &Arc<Job>,
    step: fn(&Job) -> hostler_linux::Result<T>,
) -> T {
    let job = job.clone();
    off_thread(move || step(&job)).await.unwrap_or_else(|error| {
        tracing::warn!(lease = id.0, "{}", printable(&error.to_string()));
        T::default()
    })
}

/// Lets go of a job that never started. Its process is not harmed.
pub async fn disband(id: LeaseId, job: &Arc<Job>) {
    let mut wait = A_MOMENT;
    while !attempt(id, job, Job::disband).await {
        sleep(wait).await;
        wait = LOOK_AGAIN.min(wait * 2);
    }
}

/// Ends what is left of a job, and returns when the kernel agrees that nothing is.
async fn evict(node: &Node, id: LeaseId, job: &Arc<Job>, kill_after: Duration) {
    if attempt(id, job, Job::clear).await {
        return;
    }
    attempt(id, job, Job::terminate).await;
    let kill_at = Instant::now() + kill_after;
    let (mut wait, mut warned) = (A_MOMENT, false);
    while !attempt(id, job, Job::clear).await {
        let grace = kill_at.checked_duration_since(Instant::now());
        if grace.is_none() {
            attempt(id, job, Job::kill).await;
        }
        let pids = attempt(id, job, Job::pids).await;
        let blockers = outsiders::name(&pids, false).await;
        if !warned && !blockers.is_empty() && kill_at.elapsed() > SLOW_TO_DIE {
            tracing::warn!(lease = id.0, "killed, but {}", views::blocked_by(&blockers));
            warned = true;
        }
        node.books().set_blockers(id, blockers);
        let progress = pause(&pids, wait.min(grace.unwrap_or(wait))).await;
        wait = if progress { A_MOMENT } else { LOOK_AGAIN.min(wait * 2) };
    }
    node.books().set_blockers(id, Vec::new());
}
