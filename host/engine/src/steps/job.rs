//! The steps of a lease that has a job: watching it, telling it why it ends, and ending it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::{Exit, Input, Lease, LeaseId, LeaseState, Outcome, blocked_by, printable, span};
use hostler_linux::{ExitStatus, Job};
use tokio::time::{sleep, timeout};

use super::grace;
use crate::processes::{POLL_INTERVAL, ends, outsiders, pause, stderr};
use crate::runtime::off_thread;
use crate::{Engine, memory_caps};

/// A cgroup empties a moment after its last process has ended.
const FIRST_POLL: Duration = Duration::from_millis(1);
/// A process that survives SIGKILL for this long is logged.
const SLOW_KILL: Duration = Duration::from_secs(2);
/// How much longer a job gets than its containers: their engine's monitor may be one of its
/// processes, and has to see them end.
const CONTAINER_GRACE: Duration = Duration::from_secs(3);
/// Helpers such as `tee` end by themselves just after a job's first process, and are no leftovers.
const HELPER_GRACE: Duration = Duration::from_millis(200);

/// Ends the lease when its job's first process ends. Until then it warns of the time limit.
pub async fn watch(engine: &Engine, id: LeaseId, job: Arc<Job>) {
    let while_live = async {
        engine.wait_while(id, LeaseState::Waiting).await;
        engine.wait_while(id, LeaseState::Preparing).await;
        let has_signal =
            engine.state().ledger().get(id).is_some_and(|it| it.terms.signal.is_some());
        let while_active = || engine.wait_while(id, LeaseState::Active);
        while has_signal && timeout(POLL_INTERVAL, while_active()).await.is_err() {
            grace::warn_of_time_limit(engine, id, &job).await;
        }
        while_active().await;
    };
    tokio::select! {
        () = while_live => {}
        () = first_process_ends(&job) => {}
    }
    let has_run = engine.state().ledger().get(id).is_some_and(Lease::job_has_run);
    let exit = if has_run { exit_of(&job).await } else { None };
    let mut state = engine.state();
    state.notes.set_warning(id, None);
    // A job's lease ends even if the store fails.
    state.send(Input::Exited(id, exit));
}

pub(super) async fn first_process_ends(job: &Job) {
    if let Some(process) = job.process() {
        ends(process).await;
    }
}

/// `None` if the first process still runs, or the kernel cannot say how it ended.
async fn exit_of(job: &Job) -> Option<Exit> {
    loop {
        match job.exit_status() {
            ExitStatus::Known(exit) => return Some(exit),
            ExitStatus::Pending if job.has_ended() => sleep(FIRST_POLL).await,
            ExitStatus::Pending | ExitStatus::Unknown => return None,
        }
    }
}

/// Tells a job that still runs why it is about to be ended, and with it the jobs within it, which
/// get the same signals. Their clients have become the commands, and so cannot say.
pub async fn notify(engine: &Engine, lease: &Lease, job: &Job) {
    let jobs = {
        let state = engine.state();
        let outer = lease.within.and_then(|outer| state.ledger().get(outer));
        let outer_has_notified = outer.is_some_and(|it| it.has_job() && it.outcome.is_some());
        if lease.outcome == Some(Outcome::Released) && outer_has_notified {
            return;
        }
        let leases =
            state.ledger().with_inner(vec![lease.id], |it| it.state() == LeaseState::Active);
        // A first process that has been killed needs no reason, even if it is slow to go.
        let skipped = usize::from(lease.outcome == Some(Outcome::Exited));
        Vec::from_iter(leases[skipped..].iter().filter_map(|&id| state.isolation.job(id)).cloned())
    };
    let limit = match (lease.outcome, lease.terms.time, &lease.detail) {
        (Some(Outcome::OutOfTime), Some(limit), None) => format!(" of {}", span(limit)),
        _ => String::new(),
    };
    let fate = grace::announcement(lease).unwrap_or_else(|| "is being ended".into());
    let text = format!("lease {} {}{limit}, so this job {fate}", lease.id, lease.ending());
    stderr::write_to_jobs(job.record().uid, &jobs, &text).await;
}

/// Returns when the kernel agrees that nothing is left of a job.
pub async fn terminate(engine: &Arc<Engine>, lease: &Lease, job: &Arc<Job>) {
    if !lease.job_has_run() {
        return unconfine(lease.id, job).await;
    }
    if lease.exit.is_some() {
        return clear(engine, lease, job).await;
    }
    let record_exit = async || {
        let exit = exit_of(job).await;
        engine.state().send(Input::Exited(lease.id, exit));
    };
    // The other processes may take long to go, and a restart meanwhile would lose the status.
    let record_early = async {
        first_process_ends(job).await;
        record_exit().await;
        std::future::pending().await
    };
    tokio::select! {
        () = clear(engine, lease, job) => record_exit().await,
        () = record_early => {}
    }
}

/// Ends the processes of a job that has run, unless they go by themselves.
async fn clear(engine: &Arc<Engine>, lease: &Lease, job: &Arc<Job>) {
    let id = lease.id;
    let has_container = {
        let state = engine.state();
        state.ledger().inner(id).any(|it| state.ledger().get(it).is_some_and(Lease::is_container))
    };
    let was_cut_short = lease.outcome != Some(Outcome::Exited) && !job.has_ended();
    if empties(engine, id, job, if was_cut_short { Duration::ZERO } else { HELPER_GRACE }).await {
        return;
    }
    if !was_cut_short {
        let pids = attempt(id, job, Job::pids).await;
        stderr::announce_leftovers(engine, lease, pids, Some(job.clone())).await;
    }
    let extra = if has_container { CONTAINER_GRACE } else { Duration::ZERO };
    end_processes(engine, id, job, engine.settings().leases.kill_after + extra).await;
}

/// Runs a step that may block. A failure is logged, and returns the value that means "not yet".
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

/// Moves the process of a job that never started back out of its cgroup, unharmed.
pub async fn unconfine(id: LeaseId, job: &Arc<Job>) {
    let mut wait = FIRST_POLL;
    while !attempt(id, job, Job::unconfine).await {
        sleep(wait).await;
        wait = POLL_INTERVAL.min(wait * 2);
    }
}

/// Removes every trace of a job if its last process is gone, and says whether it is.
async fn is_cleared(engine: &Arc<Engine>, id: LeaseId, job: &Arc<Job>) -> bool {
    memory_caps::lift(engine, id, job).await && attempt(id, job, Job::clear).await
}

/// Whether nothing is left of a job within this time, without any signal.
pub(super) async fn empties(
    engine: &Arc<Engine>,
    id: LeaseId,
    job: &Arc<Job>,
    within: Duration,
) -> bool {
    let (began, mut wait) = (Instant::now(), FIRST_POLL);
    while !is_cleared(engine, id, job).await {
        let Some(left) = within.checked_sub(began.elapsed()) else { return false };
        sleep(wait.min(left)).await;
        wait = HELPER_GRACE.min(wait * 2);
    }
    true
}

/// Ends what is left of a job, and returns when the kernel agrees that nothing is.
async fn end_processes(engine: &Arc<Engine>, id: LeaseId, job: &Arc<Job>, kill_after: Duration) {
    attempt(id, job, Job::terminate).await;
    let kill_at = Instant::now() + kill_after;
    let (mut wait, mut warned) = (FIRST_POLL, false);
    while !is_cleared(engine, id, job).await {
        let grace = kill_at.checked_duration_since(Instant::now());
        if grace.is_none() {
            attempt(id, job, Job::kill).await;
        }
        let pids = attempt(id, job, Job::pids).await;
        let blockers = outsiders::name(&pids, false).await;
        if !warned && !blockers.is_empty() && kill_at.elapsed() > SLOW_KILL {
            tracing::warn!(lease = id.0, "killed, but {}", blocked_by(&blockers));
            warned = true;
        }
        engine.state().set_blockers(id, blockers);
        let progress = pause(&pids, wait.min(grace.unwrap_or(wait))).await;
        wait = if progress { FIRST_POLL } else { POLL_INTERVAL.min(wait * 2) };
    }
    engine.state().set_blockers(id, Vec::new());
}
