//! Prints the runs side by side.

use serde::Serialize;

use super::metrics::{ClassMetrics, Metrics, PreemptionMetrics, Waits};
use super::trace::Skipped;
use crate::output::{self, or_dash};

/// The text lists this many users, classes and reasons. The JSON lists all of them.
const MAX_LISTED: usize = 12;

#[derive(Serialize)]
pub struct Report {
    /// `None` for real hardware.
    pub simulation: Option<String>,
    pub gpus: usize,
    pub rows: usize,
    pub jobs: usize,
    pub skipped: Skipped,
    pub users_from: Option<&'static str>,
    pub notes: Vec<String>,
    pub runs: Vec<Metrics>,
}

type Figure = (&'static str, fn(&Metrics) -> String);

const FIGURES: &[&[Figure]] = &[
    &[
        ("utilisation", |run| percent(run.utilisation)),
        ("  while jobs wait", |run| percent(run.utilisation_while_waiting)),
        ("last job ends after", |run| time(Some(run.length_seconds))),
    ],
    &[
        ("jobs that waited", |run| percent(run.waits.waited)),
        ("mean wait", |run| time(run.waits.mean_seconds)),
        ("  for several GPUs", |run| time(run.multi_gpu_waits.mean_seconds)),
        ("median wait", |run| time(run.waits.median_seconds)),
        ("95th percentile", |run| time(run.waits.p95_seconds)),
        ("longest wait", |run| time(run.waits.longest_seconds)),
        ("mean slowdown", |run| decimal(run.waits.slowdown, 1)),
        ("fairness", |run| decimal(run.fairness, 3)),
    ],
    &[
        ("ring speed", |run| percent(run.ring_speed)),
        ("best rings", |run| format!("{} of {}", percent(run.best_rings), run.ring_jobs)),
        ("fragmentation", |run| percent(run.fragmentation)),
    ],
    &[
        ("ordering failures", |run| format!("{} of {}", run.ordering.failures, run.ordering.calls)),
        ("placement failures", |run| {
            format!("{} of {}", run.placement.failures, run.placement.calls)
        }),
    ],
];

type PreemptionFigure = (&'static str, fn(&PreemptionMetrics) -> String);

const PREEMPTION_FIGURES: &[PreemptionFigure] = &[
    ("preemptions", |it| it.preemptions.to_string()),
    ("  jobs preempted", |it| it.preempted_jobs.to_string()),
    ("  most of one job", |it| it.most_of_one_job.to_string()),
    ("GPU-hours lost", |it| format!("{:.1}", it.lost_gpu_hours)),
    ("useful utilisation", |it| percent(it.useful_utilisation)),
    ("  while jobs wait", |it| percent(it.useful_utilisation_while_waiting)),
];

impl Report {
    pub fn text(&self) -> anyhow::Result<String> {
        let node = self.simulation.as_ref();
        let node = node.map_or("this node".into(), |name| format!("the simulated node {name}"));
        let (jobs, rows, gpus) = (self.jobs, self.rows, self.gpus);
        let mut lines = vec![format!("{jobs} of {rows} tasks, on the {gpus} GPUs of {node}")];
        lines.extend(reasons(&self.skipped).into_iter().chain(self.notes.clone()));
        Ok(format!("{}\n{}", output::lines(lines), self.table()?))
    }

    fn table(&self) -> anyhow::Result<String> {
        let mut rows = Vec::new();
        let mut row = |label: &str, cell: &dyn Fn(&Metrics) -> String| {
            rows.push(Vec::from_iter([label.into()].into_iter().chain(self.runs.iter().map(cell))));
        };
        let gap = |_: &Metrics| String::new();
        row("ORDERING", &|run| run.ordering.policy.clone());
        row("PLACEMENT", &|run| run.placement.policy.clone());
        for group in FIGURES {
            group.iter().for_each(|(label, figure)| row(label, figure));
            row("", &gap);
        }
        if let Some(first) = self.runs.first().filter(|run| run.preemption.is_some()) {
            for (label, figure) in PREEMPTION_FIGURES {
                row(label, &|run| or_dash(run.preemption.as_ref().map(figure)));
            }
            row("", &gap);
            row("MEAN WAIT (DELAY) BY CLASS", &gap);
            let mut classes = Vec::from_iter(&first.classes);
            classes.sort_by(|(_, a), (_, b)| b.gpu_hours.total_cmp(&a.gpu_hours));
            for &(name, class) in classes.iter().take(MAX_LISTED) {
                let cell = |it: &ClassMetrics| {
                    format!("{} ({})", time(it.waits.mean_seconds), time(it.mean_delay_seconds))
                };
                let label = label(name, &class.waits, class.gpu_hours);
                row(&label, &|run| or_dash(run.classes.get(name).map(cell)));
            }
            if classes.len() > MAX_LISTED {
                row(&format!("{} more in --json", classes.len() - MAX_LISTED), &gap);
            }
            row("", &gap);
        }
        row("MEAN WAIT (SLOWDOWN)", &gap);
        let mut users = Vec::from_iter(self.runs.iter().take(1).flat_map(|run| &run.users));
        users.sort_by(|(_, a), (_, b)| b.gpu_hours.total_cmp(&a.gpu_hours));
        for &(name, user) in users.iter().take(MAX_LISTED) {
            let label = label(name, &user.waits, user.gpu_hours);
            let cell =
                |it: &Waits| format!("{} ({})", time(it.mean_seconds), decimal(it.slowdown, 1));
            row(&label, &|run| or_dash(run.users.get(name).map(|user| cell(&user.waits))));
        }
        if users.len() > MAX_LISTED {
            row(&format!("{} more in --json", users.len() - MAX_LISTED), &gap);
        }
        output::aligned(rows)
    }
}

/// Returns a line for each reason to skip tasks, the most frequent first.
pub fn reasons(skipped: &Skipped) -> Vec<String> {
    let mut all = Vec::from_iter(skipped);
    all.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let rest: usize = all.iter().skip(MAX_LISTED).map(|(_, count)| **count).sum();
    let listed = all.iter().take(MAX_LISTED).map(|(why, count)| format!("skipped {count}: {why}"));
    listed.chain((rest > 0).then(|| format!("skipped {rest} for other reasons"))).collect()
}

fn label(name: &str, waits: &Waits, gpu_hours: f64) -> String {
    format!("{name}: {} jobs, {gpu_hours:.1} GPU-hours", waits.jobs)
}

fn percent(part: Option<f64>) -> String {
    or_dash(part.map(|part| format!("{:.1}%", part * 100.0)))
}

fn decimal(value: Option<f64>, places: usize) -> String {
    or_dash(value.map(|value| format!("{value:.places$}")))
}

/// Formats a time in a single unit, so that columns are easy to compare.
fn time(seconds: Option<f64>) -> String {
    or_dash(seconds.map(|seconds| {
        let units = [("d", 86_400.0), ("h", 3600.0), ("min", 60.0)];
        let unit = units.into_iter().find(|(_, size)| seconds >= 2.0 * size);
        let (unit, size) = unit.unwrap_or(("s", 1.0));
        format!("{:.1} {unit}", seconds / size)
    }))
}
