//! The figures of one run, as `docs/plugin-authors/replay.md` defines them. A figure that has no
//! data is `None`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::policies::{PolicyPair, PolicyStats};
use super::rings::Rings;
use super::simulation::{GpuTime, History, JobHistory};
use super::trace::NO_CLASS;
use super::workload::{Job, Workload};

/// A shorter job counts as this many seconds long, or a few of them would decide every slowdown.
const MIN_RUN_SECONDS: f64 = 60.0;

#[derive(Serialize)]
pub struct Metrics {
    pub ordering: PolicyStats,
    pub placement: PolicyStats,
    pub length_seconds: f64,
    pub utilisation: Option<f64>,
    pub utilisation_while_waiting: Option<f64>,
    pub waits: Waits,
    pub multi_gpu_waits: Waits,
    pub fairness: Option<f64>,
    pub ring_jobs: usize,
    pub ring_speed: Option<f64>,
    pub best_rings: Option<f64>,
    pub fragmentation: Option<f64>,
    pub users: BTreeMap<String, UserMetrics>,
    /// This and `classes` are left out unless a job is preemptible or a class has a priority.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preemption: Option<PreemptionMetrics>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub classes: BTreeMap<String, ClassMetrics>,
}

#[derive(Serialize)]
pub struct PreemptionMetrics {
    pub preemptions: usize,
    pub preempted_jobs: usize,
    pub most_of_one_job: usize,
    pub lost_gpu_hours: f64,
    pub useful_utilisation: Option<f64>,
    pub useful_utilisation_while_waiting: Option<f64>,
}

#[derive(Serialize)]
pub struct ClassMetrics {
    pub gpu_hours: f64,
    pub preemptions: usize,
    pub mean_delay_seconds: Option<f64>,
    #[serde(flatten)]
    pub waits: Waits,
}

#[derive(Serialize)]
pub struct UserMetrics {
    pub gpu_hours: f64,
    #[serde(flatten)]
    pub waits: Waits,
}

#[derive(Serialize)]
pub struct Waits {
    pub jobs: usize,
    pub waited: Option<f64>,
    pub mean_seconds: Option<f64>,
    pub median_seconds: Option<f64>,
    pub p95_seconds: Option<f64>,
    pub longest_seconds: Option<f64>,
    pub slowdown: Option<f64>,
}

type Served<'a> = (&'a Job, &'a JobHistory);

impl Metrics {
    pub fn of(
        workload: &Workload,
        history: &History,
        rings: Option<&Rings>,
        pair: PolicyPair,
    ) -> Self {
        let all = Vec::from_iter(workload.jobs.iter().zip(&history.jobs));
        let large = Vec::from_iter(all.iter().copied().filter(|(_, it)| it.devices.len() > 1));
        let users = grouped(&all, |job| &job.lease.user.name, UserMetrics::of);
        let compared = if workload.compares_classes { &all[..] } else { &[] };
        let classes =
            grouped(compared, |job| job.class.as_deref().unwrap_or(NO_CLASS), ClassMetrics::of);
        let slowdowns = Vec::from_iter(users.values().filter_map(|user| user.waits.slowdown));
        let qualities =
            Vec::from_iter(large.iter().filter_map(|(_, it)| rings?.quality(&it.devices)));
        let History { overall, contended, .. } = history;
        Self {
            ordering: pair.ordering,
            placement: pair.placement,
            length_seconds: history.end.as_secs_f64(),
            utilisation: ratio(overall.booked, overall.capacity),
            utilisation_while_waiting: ratio(contended.booked, contended.capacity),
            waits: Waits::of(&all),
            multi_gpu_waits: Waits::of(&large),
            fairness: jain(&slowdowns),
            ring_jobs: qualities.len(),
            ring_speed: mean(&qualities, |&quality| quality),
            best_rings: mean(&qualities, |&quality| f64::from(quality == 1.0)),
            fragmentation: ratio((overall.touched - overall.booked).max(0.0), overall.touched),
            users,
            preemption: workload.compares_classes.then(|| PreemptionMetrics::of(history)),
            classes,
        }
    }
}

impl PreemptionMetrics {
    fn of(history: &History) -> Self {
        let counts = || history.jobs.iter().map(|job| job.preemptions);
        let useful = |time: &GpuTime| ratio((time.booked - time.lost).max(0.0), time.capacity);
        Self {
            preemptions: counts().sum(),
            preempted_jobs: counts().filter(|&count| count > 0).count(),
            most_of_one_job: counts().max().unwrap_or(0),
            lost_gpu_hours: history.overall.lost / 3600.0,
            useful_utilisation: useful(&history.overall),
            useful_utilisation_while_waiting: useful(&history.contended),
        }
    }
}

impl UserMetrics {
    fn of(jobs: &[Served<'_>]) -> Self {
        Self { gpu_hours: gpu_hours(jobs), waits: Waits::of(jobs) }
    }
}

impl ClassMetrics {
    fn of(jobs: &[Served<'_>]) -> Self {
        Self {
            gpu_hours: gpu_hours(jobs),
            preemptions: jobs.iter().map(|(_, it)| it.preemptions).sum(),
            mean_delay_seconds: mean(jobs, |(_, it)| delay(it)),
            waits: Waits::of(jobs),
        }
    }
}

impl Waits {
    fn of(jobs: &[Served<'_>]) -> Self {
        let mut waits = Vec::from_iter(jobs.iter().map(|(_, it)| it.waited.as_secs_f64()));
        waits.sort_unstable_by(f64::total_cmp);
        let rank = |percent: usize| (waits.len() * percent).div_ceil(100).checked_sub(1);
        let percentile = |percent| rank(percent).map(|at| waits[at]);
        let slowdown = |(job, history): &Served<'_>| {
            1.0 + delay(history) / job.runs.as_secs_f64().max(MIN_RUN_SECONDS)
        };
        Self {
            jobs: jobs.len(),
            waited: mean(&waits, |&wait| f64::from(wait > 0.0)),
            mean_seconds: mean(&waits, |&wait| wait),
            median_seconds: percentile(50),
            p95_seconds: percentile(95),
            longest_seconds: percentile(100),
            slowdown: mean(jobs, slowdown),
        }
    }
}

fn grouped<T>(
    jobs: &[Served<'_>],
    name: fn(&Job) -> &str,
    figures: fn(&[Served<'_>]) -> T,
) -> BTreeMap<String, T> {
    let mut groups: BTreeMap<&str, Vec<Served<'_>>> = BTreeMap::new();
    jobs.iter().for_each(|&it| groups.entry(name(it.0)).or_default().push(it));
    groups.into_iter().map(|(name, jobs)| (name.to_owned(), figures(&jobs))).collect()
}

fn gpu_hours(jobs: &[Served<'_>]) -> f64 {
    jobs.iter().map(|(_, it)| it.booked).sum::<f64>() / 3600.0
}

/// How many seconds later a job ended than it would have on an idle node.
fn delay(job: &JobHistory) -> f64 {
    (job.waited + job.lost).as_secs_f64()
}

/// Jain's fairness index, which is undefined for a single user.
fn jain(values: &[f64]) -> Option<f64> {
    let (plain, squares) = (mean(values, |&value| value)?, mean(values, |value| value * value)?);
    (values.len() > 1).then(|| plain * plain / squares)
}

fn mean<T>(items: &[T], value: impl Fn(&T) -> f64) -> Option<f64> {
    ratio(items.iter().map(value).sum(), items.len() as f64)
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}
