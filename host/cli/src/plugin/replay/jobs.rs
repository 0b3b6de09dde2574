//! Turns a node's own jobs into a trace.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::anyhow;
use hostler_api::{Client, Job, JobFilter, MOST_JOBS_LISTED};
use hostler_core::{Queues, Request};

use super::trace::{GPU, NEVER_RAN, NO_END, Task, TaskKind, TaskQueue, Trace, whole_gpus};

/// Asks the daemon for the jobs that ran within the last `period`, or for all that it has.
pub async fn fetch(mut client: Client, period: Option<Duration>) -> anyhow::Result<Trace> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let since_ms = period.map(|period| now.saturating_sub(period).as_millis() as u64);
    let filter = JobFilter { since_ms, limit: Some(MOST_JOBS_LISTED), ..Default::default() };
    let jobs = client.jobs(&filter).await?;
    let is_full =
        jobs.iter().filter(|job| job.state.is_over()).count() >= MOST_JOBS_LISTED as usize;
    let mut trace = trace(jobs)?;
    trace
        .notes
        .extend(is_full.then(|| format!("the daemon lists only its last {MOST_JOBS_LISTED} jobs")));
    Ok(trace)
}

/// Reads what `hostler jobs --json` prints.
pub fn parse(text: &str) -> anyhow::Result<Trace> {
    let jobs = serde_json::from_str(text).map_err(|why| {
        let why = String::from_iter(why.to_string().chars().take(300));
        anyhow!(
            "it is not a list of jobs: {why}\n  help: save one with `hostler jobs --all --json`"
        )
    })?;
    trace(jobs)
}

fn trace(mut jobs: Vec<Job>) -> anyhow::Result<Trace> {
    // The jobs of an array are created at the same moment, and queue in the order of their ids.
    jobs.sort_by_key(|job| job.id);
    let mut trace = Trace { users_from: Some("user"), ..Default::default() };
    jobs.into_iter().try_for_each(|job| trace.add(task(job)))?;
    Ok(trace)
}

fn task(job: Job) -> Result<Task, &'static str> {
    // Its devices were the outer lease's, and it never queued for the node's.
    if job.within.is_some() {
        return Err("it ran inside another job or on a reservation");
    }
    let started = job.started.ok_or(NEVER_RAN)?;
    let ended = job.ended.ok_or(NO_END)?;
    let runs = ended.duration_since(started).or(Err("it ended before it started"))?;

    let Request { resources, devices, part, select, options, .. } = job.request;
    let is_gpu = |name: &str| name.rsplit('/').next() == Some(GPU);
    let counts = resources.iter().filter(|(name, _)| is_gpu(name));
    let gpus = counts.fold(0, |sum: u32, (_, &count)| sum.saturating_add(count));
    let caveats = [
        (job.batch, "from submit, whose dependencies, holds and array limits are ignored"),
        (job.attempts > 1, "that were retried, of which the last attempt is replayed"),
        (resources.keys().any(|name| !is_gpu(name)), "whose devices other than GPUs are ignored"),
    ];
    let kind = TaskKind {
        name: Some(job.name),
        class: Some(job.queue.clone()),
        preemptible: job.preemptible,
        priority: job.priority,
        // Most jobs are in the default queue only because no other queue had their user.
        queue: (job.queue != Queues::DEFAULT).then_some(TaskQueue::IfConfigured(job.queue)),
        request: Request { devices, part, select, options, ..whole_gpus(gpus) },
        caveats: caveats.into_iter().filter(|it| it.0).map(|it| it.1).collect(),
    };
    Ok(Task {
        user: job.user.into(),
        kind: kind.into(),
        arrives: job.created.duration_since(UNIX_EPOCH).unwrap_or_default(),
        runs,
        limit: job.time_ms.map(Duration::from_millis),
    })
}
