//! Tells processes why they are about to be ended, on their standard error.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Lease, LeaseId, printable, short_list};
use hostler_linux::stderr::{Origin, Recipients, tell_as};
use hostler_linux::{Description, Job, Process, ProcessId, ProcessState, describe, process_state};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::Engine;
use crate::hardware::MYSELF;
use crate::runtime::off_thread;

/// The subcommand that runs [`stderr_worker`].
pub const STDERR_WORKER: &str = "stderr-worker";
/// The longest that a job's end is put off for its last line.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// Limits the workers, because a thousand jobs may end together.
static WORKERS: Semaphore = Semaphore::const_new(32);
/// The most processes that one message is written to.
const MAX_RECIPIENTS: usize = 64;
/// How many processes a sentence names.
const MAX_NAMED: usize = 8;
/// Carries the recipients' path to the worker, because every user can read a command line.
const PATH_VARIABLE: &str = "HOSTLER_STDERR_PATH";

#[derive(Serialize, Deserialize)]
struct Message {
    uid: u32,
    to: Recipients,
    line: String,
}

/// The entry point of the worker process, which delivers one message.
pub fn stderr_worker(message: &str) -> std::io::Result<()> {
    let Message { uid, mut to, line } = serde_json::from_str(message)?;
    to.path = std::env::var_os(PATH_VARIABLE).map(Into::into);
    tell_as(uid, &to, &line).map_err(std::io::Error::other)
}

/// Writes a line as `uid` to the standard error of these jobs' first processes, if they still run.
pub async fn write_to_jobs(uid: u32, jobs: &[Arc<Job>], text: &str) {
    let mut to = Recipients::default();
    for job in jobs.iter().filter(|job| !job.has_ended()).take(MAX_RECIPIENTS) {
        to.processes.push(job.record().process);
        to.origins.extend(job.stderr().and_then(Origin::id));
    }
    write_line(uid, to, text).await;
}

/// Returns when the line is written, or the attempt has failed.
async fn write_line(uid: u32, to: Recipients, text: &str) {
    if to.processes.is_empty() && to.terminal.is_none() && to.path.is_none() {
        return;
    }
    let message = Message { uid, to, line: format!("hostler: {}", printable(text)) };
    let why = match timeout(WRITE_TIMEOUT, deliver(&message)).await {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it took too long".into(),
    };
    tracing::warn!("cannot write {:?} to a job's standard error: {}", text, printable(&why));
}

/// Tells a job's first process that it has been moved out of the job's cgroup.
pub async fn warn_left_cgroup(id: LeaseId, job: Arc<Job>) {
    let text = format!(
        "this process has left lease {id}, so device numbers that it inherited, such as 0, now mean \
         other devices; instead, put what moved it, such as systemd-run, before `hostler run`"
    );
    write_to_jobs(job.record().uid, &[job], &text).await;
}

async fn deliver(message: &Message) -> std::io::Result<()> {
    let _permit = WORKERS.acquire().await;
    let mut worker = Command::new(MYSELF);
    worker.arg(STDERR_WORKER).arg(serde_json::to_string(message)?).env_clear().current_dir("/");
    worker.envs(message.to.path.iter().map(|path| (PATH_VARIABLE, path)));
    worker.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let output = off_thread(move || worker.spawn()).await?.wait_with_output().await?;
    if output.status.success() {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(std::io::Error::other(format!("{} {}", output.status, stderr.trim_end())))
}

/// Names the processes that outlive their lease and are about to be ended: in an event, in the log,
/// on their standard error, and on that of the lease's job if it can still be reached.
pub async fn announce_leftovers(
    engine: &Engine,
    lease: &Lease,
    pids: BTreeSet<i32>,
    job: Option<Arc<Job>>,
) {
    let uid = job.as_ref().map_or(lease.user.uid, |job| job.record().uid);
    // A container's terminals and paths are its own.
    let job = if lease.is_container() { None } else { job };
    let origin = job.as_ref().and_then(|job| job.stderr());
    let origins = Vec::from_iter(origin.and_then(Origin::id));
    let terminal = origin.and_then(Origin::terminal);
    let path = origin.and_then(Origin::path).map(Into::into);
    let (running, processes) = off_thread(move || {
        let running = still_running(pids);
        let sharer = job.and_then(|job| job.stderr()?.sharer()).map(describe);
        let processes = owned_by(uid, sharer.iter().chain(&running));
        (running, processes)
    })
    .await;
    if running.is_empty() {
        return;
    }
    let names = short_list(
        running.iter().map(|it| format!("{} ({})", it.pid, printable(&it.name))),
        MAX_NAMED,
    );
    let (noun, verb) = if running.len() == 1 { ("process", "is") } else { ("processes", "are") };
    let what = format!("{}, so its leftover {noun} {names} {verb} being ended", lease.ending());
    let text = engine.state().log_warning(lease, what, None);
    write_line(uid, Recipients { processes, origins, terminal, path }, &text).await;
}

/// Describes the processes that are not already ending. It may block.
fn still_running(pids: BTreeSet<i32>) -> Vec<Description> {
    let running =
        pids.into_iter().filter(|&pid| process_state(pid) == ProcessState::Running).map(describe);
    running.filter(|process| !process.killed).collect()
}

/// The line has names that the user chose, and must not reach the files of other users.
fn owned_by<'a>(uid: u32, processes: impl Iterator<Item = &'a Description>) -> Vec<ProcessId> {
    let own = processes.filter(|process| uid == 0 || process.uid == Some(uid)).take(MAX_RECIPIENTS);
    own.filter_map(|process| Some(Process::open(process.pid).ok()??.id())).collect()
}
