//! Gives a job time to save its state: before its time limit, and when it is preempted.

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Input, Lease, LeaseId, Outcome, WarningSignal, printable, span};
use hostler_linux::{Job, boot};
use tokio::time::timeout;

use super::job::{empties, first_process_ends};
use crate::Engine;
use crate::processes::stderr;
use crate::runtime::off_thread;

/// Sends a running job its signal, if its time limit is near. The signal is sent before that is
/// stored, so after a crash a job may get it twice, but never not at all.
pub async fn warn_of_time_limit(engine: &Engine, id: LeaseId, job: &Arc<Job>) {
    let due = |lease: &&Lease| lease.warning_due().is_some_and(|due| due <= boot::uptime());
    let Some(lease) = engine.state().leases.live(id).ok().filter(due).cloned() else { return };
    let Some(signal) = lease.terms.signal else { return };
    let warning = format!(
        "reaches its time limit in {}, so its job gets {}",
        time_left_in_words(&lease),
        signal.name()
    );
    let text = engine.state().log_warning(&lease, warning, None);
    stderr::write_to_jobs(job.record().uid, std::slice::from_ref(job), &text).await;
    send(id, job, Some(signal)).await;
    let mut state = engine.state();
    // It may have been extended meanwhile, and is then warned again.
    let Some(mut lease) = state.leases.live(id).ok().filter(due).cloned() else { return };
    lease.grant.iter_mut().for_each(|grant| grant.warned = true);
    state.send(Input::Correct(lease));
}

/// What a preempted job is told will happen, to follow "so this job".
pub fn announcement(lease: &Lease) -> Option<String> {
    let signal = lease.terms.signal.map_or_else(|| "SIGTERM".into(), WarningSignal::name);
    let is_preempted = lease.outcome == Some(Outcome::Preempted);
    is_preempted.then(|| format!("gets {signal} and has {} to end", time_left_in_words(lease)))
}

/// Signals a preempted job, and returns when it has ended or its grace time is over.
pub async fn let_save(engine: &Arc<Engine>, lease: &Lease, job: &Arc<Job>) {
    let signal = lease.terms.signal;
    send(lease.id, job, signal).await;
    let _ = timeout(time_left(lease), first_process_ends(job)).await;
    // SIGTERM has ended the shell around a script at once, and the script may still be saving.
    if signal.is_none() {
        empties(engine, lease.id, job, time_left(lease)).await;
    }
}

fn time_left(lease: &Lease) -> Duration {
    let ends = lease.grant.as_ref().and_then(|grant| grant.ends);
    ends.map_or(Duration::ZERO, |ends| ends.0.saturating_sub(boot::uptime().0))
}

fn time_left_in_words(lease: &Lease) -> String {
    span(Duration::from_secs(time_left(lease).as_millis().div_ceil(1000) as u64))
}

/// Without a signal of the job's own, all its processes get SIGTERM.
async fn send(id: LeaseId, job: &Arc<Job>, signal: Option<WarningSignal>) {
    let job = job.clone();
    let sent = off_thread(move || signal.map_or_else(|| job.terminate(), |it| job.warn(it.number)));
    if let Err(error) = sent.await {
        tracing::warn!(lease = id.0, "{}", printable(&error.to_string()));
    }
}
