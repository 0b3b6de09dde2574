//! The figures of one run, as `docs/plugin-authors/replay.md` defines them. A figure that has no
//! data is `None`.

use std::collections::BTreeMap;
use std::iter::Sum;

use serde::Serialize;

use super::policies::{PolicyPair, PolicyStats};
use super::simulation::{GpuTime, History};
use super::totals::{Group, Totals};
use super::workload::Workload;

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

impl Metrics {
    pub fn of(workload: &Workload, history: &History<'_>, pair: PolicyPair) -> Self {
        let History { groups, overall, contended, end } = history;
        let all = Vec::from_iter(groups.values());
        let large = Vec::from_iter(groups.iter().filter(|it| it.0.multi_gpu).map(|it| it.1));
        let users = grouped(groups, |group| group.user, UserMetrics::of);
        let (preemption, classes) = if workload.compares_classes {
            let classes = grouped(groups, |group| group.class, ClassMetrics::of);
            (Some(PreemptionMetrics::of(history, &all)), classes)
        } else {
            (None, BTreeMap::new())
        };
        let slowdowns = Vec::from_iter(users.values().filter_map(|user| user.waits.slowdown));
        let ring_jobs = sum(&all, |it| it.ring_jobs);
        Self {
            ordering: pair.ordering,
            placement: pair.placement,
            length_seconds: end.as_secs_f64(),
            utilisation: ratio(overall.booked, overall.capacity),
            utilisation_while_waiting: ratio(contended.booked, contended.capacity),
            waits: Waits::of(&all),
            multi_gpu_waits: Waits::of(&large),
            fairness: jain(&slowdowns),
            ring_jobs,
            ring_speed: ratio(sum(&all, |it| it.ring_speed), ring_jobs as f64),
            best_rings: ratio(sum(&all, |it| it.best_rings) as f64, ring_jobs as f64),
            fragmentation: ratio((overall.touched - overall.booked).max(0.0), overall.touched),
            users,
            preemption,
            classes,
        }
    }
}

impl PreemptionMetrics {
    fn of(history: &History<'_>, all: &[&Totals]) -> Self {
        let useful = |time: &GpuTime| ratio((time.booked - time.lost).max(0.0), time.capacity);
        Self {
            preemptions: sum(all, |it| it.preemptions),
            preempted_jobs: sum(all, |it| it.preempted_jobs),
            most_of_one_job: all.iter().map(|it| it.most_preemptions).max().unwrap_or(0),
            lost_gpu_hours: history.overall.lost / 3600.0,
            useful_utilisation: useful(&history.overall),
            useful_utilisation_while_waiting: useful(&history.contended),
        }
    }
}

impl UserMetrics {
    fn of(groups: &[&Totals]) -> Self {
        Self { gpu_hours: gpu_hours(groups), waits: Waits::of(groups) }
    }
}

impl ClassMetrics {
    fn of(groups: &[&Totals]) -> Self {
        let waits = Waits::of(groups);
        Self {
            gpu_hours: gpu_hours(groups),
            preemptions: sum(groups, |it| it.preemptions),
            mean_delay_seconds: ratio(sum(groups, |it| it.delay), waits.jobs as f64),
            waits,
        }
    }
}

impl Waits {
    fn of(groups: &[&Totals]) -> Self {
        let jobs = sum(groups, |it| it.jobs);
        let mut waits = Vec::from_iter(groups.iter().flat_map(|it| &it.waits).copied());
        waits.sort_unstable_by(f64::total_cmp);
        let percentile = |percent: usize| {
            let rank = (jobs * percent).div_ceil(100).checked_sub(1)?;
            // The jobs that did not wait come first, and are not in the list.
            Some(rank.checked_sub(jobs - waits.len()).map_or(0.0, |at| waits[at]))
        };
        let per_job = |total| ratio(total, jobs as f64);
        Self {
            jobs,
            waited: per_job(waits.len() as f64),
            // An empty sum of floats would be -0.
            mean_seconds: per_job(waits.iter().fold(0.0, |sum, wait| sum + wait)),
            median_seconds: percentile(50),
            p95_seconds: percentile(95),
            longest_seconds: percentile(100),
            slowdown: per_job(sum(groups, |it| it.slowdown)),
        }
    }
}

fn grouped<'a, T>(
    groups: &BTreeMap<Group<'a>, Totals>,
    name: fn(&Group<'a>) -> &'a str,
    figures: fn(&[&Totals]) -> T,
) -> BTreeMap<String, T> {
    let mut named: BTreeMap<&str, Vec<&Totals>> = BTreeMap::new();
    groups.iter().for_each(|(group, totals)| named.entry(name(group)).or_default().push(totals));
    named.into_iter().map(|(name, groups)| (name.to_owned(), figures(&groups))).collect()
}

fn sum<T: Sum>(groups: &[&Totals], value: fn(&Totals) -> T) -> T {
    groups.iter().map(|it| value(it)).sum()
}

fn gpu_hours(groups: &[&Totals]) -> f64 {
    sum(groups, |it| it.gpu_seconds) / 3600.0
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
