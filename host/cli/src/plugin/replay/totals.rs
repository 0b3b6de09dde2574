//! Sums up jobs as they finish. Only a job's wait is kept singly, because percentiles need it.

use std::time::Duration;

/// A shorter job counts as this many seconds long, or a few of them would decide every slowdown.
const MIN_RUN_SECONDS: f64 = 60.0;

/// Every group in the report is a union of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group<'a> {
    pub user: &'a str,
    pub class: &'a str,
    pub multi_gpu: bool,
}

/// What a job's preemptions have cost it so far.
#[derive(Clone, Copy, Default)]
pub struct Setbacks {
    pub preemptions: usize,
    /// How long it held devices for work that it lost, or for its grace time.
    pub lost: Duration,
    /// The work that its preempted attempts have saved.
    pub saved: Duration,
}

pub struct FinishedJob {
    pub runs: Duration,
    /// Before its first start, and after each preemption.
    pub waited: Duration,
    pub setbacks: Setbacks,
    /// Those of its work, without what it lost.
    pub gpu_seconds: f64,
    pub ring_speed: Option<f64>,
}

/// Each number is a sum over the jobs, unless its name says otherwise.
#[derive(Default)]
pub struct Totals {
    pub jobs: usize,
    /// In seconds, and without those of 0.
    pub waits: Vec<f64>,
    /// How many seconds later the jobs ended than they would have on an idle node.
    pub delay: f64,
    pub slowdown: f64,
    pub gpu_seconds: f64,
    pub preemptions: usize,
    pub preempted_jobs: usize,
    pub most_preemptions: usize,
    pub ring_jobs: usize,
    pub ring_speed: f64,
    pub best_rings: usize,
}

impl Totals {
    pub fn add(&mut self, job: &FinishedJob) {
        let Setbacks { preemptions, lost, .. } = job.setbacks;
        let delay = (job.waited + lost).as_secs_f64();
        self.jobs += 1;
        if !job.waited.is_zero() {
            self.waits.push(job.waited.as_secs_f64());
        }
        self.delay += delay;
        self.slowdown += 1.0 + delay / job.runs.as_secs_f64().max(MIN_RUN_SECONDS);
        self.gpu_seconds += job.gpu_seconds;
        self.preemptions += preemptions;
        self.preempted_jobs += usize::from(preemptions > 0);
        self.most_preemptions = self.most_preemptions.max(preemptions);
        if let Some(speed) = job.ring_speed {
            self.ring_jobs += 1;
            self.ring_speed += speed;
            self.best_rings += usize::from(speed == 1.0);
        }
    }
}
