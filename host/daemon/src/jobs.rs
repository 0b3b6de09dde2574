//! The list of jobs: the store's rows, with what only the running daemon knows of the live ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hostler_api::{self as api, JobFilter, MOST_JOBS_LISTED, output_path};
use hostler_core::{
    Code, Estimate, Exit, JobId, JobState, Lease, LeaseId, LeaseState, Refusal, and_list,
};
use hostler_engine::accounts::Account;
use hostler_engine::clock;
use hostler_engine::store::{FoundJob, JobOrigin, JobQuery};

use crate::daemon::Daemon;
use crate::recent_estimates::Estimates;
use crate::views::{self, Report};

/// An array repeats its command for each job. Beyond this many bytes, commands and paths are left out.
const PRIVATE_BYTES: usize = 8 << 20;

#[derive(Default)]
struct Live {
    leases: BTreeMap<LeaseId, api::Lease>,
    /// By submission: why its jobs have no lease yet.
    backlog: BTreeMap<JobId, String>,
    estimates: Arc<Estimates>,
}

pub async fn find(daemon: &Daemon, filter: JobFilter) -> Result<Vec<FoundJob>, Refusal> {
    let (query, stepped) = (query(filter)?, clock::measure_steps());
    daemon.engine.read_store(move |store| store.find_jobs(&query, stepped)).await
}

/// Returns the function that describes these jobs, as far as this account may see them.
pub fn describe(
    daemon: &Daemon,
    account: Account,
    found: Vec<FoundJob>,
) -> impl FnOnce() -> Vec<api::Job> + use<> {
    let any_live = found.iter().any(|job| !job.state.is_over());
    let report = any_live.then(|| Report::new(daemon, &daemon.engine.state()));
    let simulated = daemon.engine.simulation.is_some();
    move || {
        let live = report.as_ref().map(Live::of).unwrap_or_default();
        let mut left = PRIVATE_BYTES;
        let show = |mut found: FoundJob| {
            let error = match &mut found.origin {
                JobOrigin::Batch { job, .. } => job.error.take(),
                JobOrigin::Lease => None,
            };
            let mut job = view(found, &live, simulated)?;
            let texts = job.command.iter().flatten().chain(&job.output);
            let size: usize = texts.map(|text| text.len() + size_of::<String>()).sum();
            if (account.admin || account.user.uid == job.uid) && size <= left {
                left -= size;
                job.reason.extend(error.map(|error| format!(" ({error})")));
            } else {
                (job.command, job.output) = (None, None);
            }
            Some(job)
        };
        found.into_iter().filter_map(show).collect()
    }
}

fn query(filter: JobFilter) -> Result<JobQuery, Refusal> {
    let JobFilter { id, array_index, user, name, state, since_ms, until_ms, limit } = filter;
    let states = state.iter().flat_map(|list| list.split(',')).map(|word| {
        let why = || format!("there is no state {word:?}, only {}", and_list(JobState::ALL));
        JobState::from_word(word.trim()).ok_or_else(|| Refusal::new(Code::Invalid, why()))
    });
    let time = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    Ok(JobQuery {
        states: states.collect::<Result<_, _>>()?,
        since: since_ms.map(time),
        until: until_ms.map(time),
        limit: limit.unwrap_or(MOST_JOBS_LISTED).min(MOST_JOBS_LISTED) as usize,
        id,
        array_index,
        user,
        name,
    })
}

impl Live {
    fn of(report: &Report) -> Self {
        Self {
            leases: report.leases().into_iter().map(|lease| (lease.id, lease)).collect(),
            backlog: report.backlog().into_iter().map(|it| (it.id, it.reason)).collect(),
            estimates: report.estimates(),
        }
    }
}

fn view(found: FoundJob, live: &Live, simulated: bool) -> Option<api::Job> {
    let FoundJob { id, state, created, started, ended, origin, lease, utilisation, peak_memory } =
        found;
    let draft;
    // A job that has no lease is described by the lease that it would get.
    let source: &Lease = match (&lease, &origin) {
        (Some(lease), _) => lease,
        (None, JobOrigin::Batch { submission, job, .. }) => {
            draft = submission.lease(job, id, created);
            &draft
        }
        (None, JobOrigin::Lease) => return None,
    };
    let held = if started.is_some() { source.devices() } else { &[] };
    let workload = source.terms.workload.as_ref().map(ToString::to_string);
    let mut job = api::Job {
        id,
        name: source.terms.name.clone().or(workload).unwrap_or_default(),
        user: source.user.name.clone(),
        uid: source.user.uid,
        state,
        reason: source.ending().of_job(),
        exit_code: None,
        signal: None,
        command: Some(source.terms.command.clone()).filter(|words| !words.is_empty()),
        output: None,
        batch: false,
        array: None,
        array_index: None,
        attempts: started.is_some().into(),
        preemptions: (state == JobState::Preempted).into(),
        preemptible: source.terms.preemptible,
        priority: source.terms.priority,
        front: source.terms.front,
        lease: lease.as_ref().map(|lease| lease.id),
        within: source.within,
        queue: source.terms.queue.clone(),
        request: source.request.clone(),
        time_ms: source.terms.time.map(|time| time.as_millis() as u64),
        devices: held.iter().map(|held| held.id.clone()).collect(),
        created,
        started,
        ended,
        estimated_start: None,
        no_estimate: None,
        utilisation,
        peak_memory,
        simulated,
    };
    let mut exit = if started.is_some() { source.exit } else { None };
    let mut last_attempt = None;
    if let JobOrigin::Batch { submission, job: row, line } = origin {
        let plan = &submission.plan;
        job.command = Some(plan.command.iter().cloned().chain(line).collect());
        job.output = Some(output_path(&plan.output, id, submission.id, row.array_index));
        job.array = row.array_index.map(|_| submission.id);
        (job.batch, job.array_index, job.attempts) = (true, row.array_index, row.attempts);
        (job.preemptions, job.priority, job.front) = (row.preemptions, row.priority, row.front);
        exit = row.exit;
        job.reason = match state {
            JobState::Waiting => {
                last_attempt = row.reason;
                live.backlog.get(&submission.id).cloned().unwrap_or_default()
            }
            JobState::Held => row.reason.unwrap_or_else(|| "it was submitted as held".into()),
            _ => row.reason.unwrap_or_default(),
        };
    }
    if state.is_over() {
        (job.exit_code, job.signal) = (exit.and_then(Exit::code), exit.and_then(Exit::signal));
    } else {
        add_live(&mut job, live);
    }
    job.reason.extend(last_attempt.map(|last| format!("; {last}")));
    Some(job)
}

fn add_estimate(job: &mut api::Job, estimate: Option<&Estimate>) {
    (job.estimated_start, job.no_estimate) = match estimate {
        Some(_) => views::shown_estimate(estimate),
        None => (None, Some(job.reason.clone())),
    };
}

fn add_live(job: &mut api::Job, live: &Live) {
    // The job may have got its first lease since the store was read.
    let lease = live.leases.get(&job.lease.unwrap_or(job.id));
    job.preemptible |= lease.is_some_and(|lease| lease.preemptible);
    match (job.state, lease) {
        (JobState::Held, _) => job.no_estimate = Some("it is held".into()),
        (JobState::Waiting, Some(lease)) if lease.state == LeaseState::Waiting => {
            job.reason.clone_from(&lease.reason);
            add_estimate(job, live.estimates.starts.get(&lease.id));
        }
        (JobState::Waiting, Some(lease)) => {
            job.reason = "it has its devices, and is about to start".into();
            job.estimated_start = lease.granted;
        }
        (JobState::Waiting, None) => add_estimate(job, live.estimates.starts.get(&job.id)),
        (_, Some(lease)) => {
            job.reason.clone_from(&lease.reason);
            let sum = |seconds: fn(&api::DeviceUse) -> f64| lease.usage.iter().map(seconds).sum();
            let (used, measured): (f64, f64) =
                (sum(|it| it.used_seconds), sum(|it| it.measured_seconds));
            job.utilisation = (measured > 0.0).then(|| used / measured);
            job.peak_memory = lease.usage.iter().filter_map(|it| it.peak_memory).max();
        }
        (_, None) => job.reason = "its process has ended, and its runner has yet to say how".into(),
    }
}
