//! Drives the ledger as the daemon does, on a clock that jumps from one event to the next.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::ensure;
use hostler_core::{Grant, Lease, LeaseId, Ledger, Opening, WHOLE};

use super::policies::Pair;
use super::workload::{Workload, gpus};

/// What happened in a run.
#[derive(Default)]
pub struct History {
    /// For each job.
    pub starts: Vec<Start>,
    pub overall: GpuTime,
    /// Of the times when at least one job waited.
    pub contended: GpuTime,
    /// When the last job ended.
    pub end: Duration,
}

#[derive(Clone, Default)]
pub struct Start {
    pub waited: Duration,
    pub devices: Vec<usize>,
    /// In GPU-seconds.
    pub booked: f64,
}

/// In GPU-seconds.
#[derive(Default)]
pub struct GpuTime {
    pub capacity: f64,
    /// Of the GPUs that had at least one lease.
    pub touched: f64,
    pub booked: f64,
}

struct Run<'a> {
    workload: &'a Workload,
    policies: &'a mut Pair,
    ledger: Ledger,
    gpus: Vec<usize>,
    now: Duration,
    ends: BTreeSet<(Duration, LeaseId)>,
    history: History,
}

pub fn replay(workload: &Workload, policies: &mut Pair) -> anyhow::Result<History> {
    let starts = vec![Start::default(); workload.jobs.len()];
    let mut run = Run {
        workload,
        policies,
        ledger: workload.ledger(),
        gpus: gpus(&workload.inventory),
        now: Duration::ZERO,
        ends: BTreeSet::new(),
        history: History { starts, ..Default::default() },
    };
    for job in &workload.jobs {
        run.end_jobs_until(job.arrives);
        run.advance(job.arrives);
        run.arrive(job.lease.clone());
    }
    run.end_jobs_until(Duration::MAX);
    let left = run.ledger.leases().count();
    ensure!(left == 0, "{left} jobs still wait on the idle node, which is a bug in Hostler");
    Ok(History { end: run.now, ..run.history })
}

impl Run<'_> {
    fn wall_clock(&self) -> SystemTime {
        UNIX_EPOCH + self.now
    }

    fn advance(&mut self, to: Duration) {
        let seconds = (to - self.now).as_secs_f64();
        let contended = self.ledger.has_waiters().then_some(&mut self.history.contended);
        for time in contended.into_iter().chain([&mut self.history.overall]) {
            for booked in self.gpus.iter().map(|&at| self.ledger.booked(at)) {
                time.capacity += seconds;
                time.touched += if booked > 0 { seconds } else { 0.0 };
                time.booked += seconds * f64::from(booked) / f64::from(WHOLE);
            }
        }
        self.now = to;
    }

    fn end_jobs_until(&mut self, until: Duration) {
        while let Some(&(end, id)) = self.ends.first().filter(|(end, _)| *end <= until) {
            self.ends.pop_first();
            self.advance(end);
            let lease = self.ledger.remove(id);
            let charged = lease.and_then(|lease| self.ledger.use_after(&lease, self.wall_clock()));
            charged.into_iter().for_each(|(account, past)| self.ledger.set_past_use(account, past));
            // Jobs that end at the same moment free their devices together.
            if self.ends.first().is_none_or(|&(next, _)| next > end) {
                self.serve_waiters();
            }
        }
    }

    fn arrive(&mut self, lease: Lease) {
        let now = self.wall_clock();
        match self.ledger.opening(&lease, now, &mut |_, shown| self.policies.rank(shown)) {
            Some(opening) => self.start(lease, &opening),
            None => self.ledger.put(lease),
        }
        self.serve_waiters();
    }

    fn serve_waiters(&mut self) {
        let now = self.wall_clock();
        while let Some((id, opening)) =
            self.ledger.next_turn(now, &mut |_, shown| self.policies.rank(shown))
            && let Some(lease) = self.ledger.get(id)
        {
            self.start(lease.clone(), &opening);
        }
    }

    fn start(&mut self, mut lease: Lease, opening: &Opening) {
        let (at, inventory) = (lease.id.0 as usize, &self.workload.inventory);
        let (job, choice) = (&self.workload.jobs[at], self.policies.choose(inventory, opening));
        let devices = choice.devices().to_vec();
        self.ends.insert((self.now + job.runs, lease.id));
        let grant = Grant::new(inventory, &lease.request, choice, self.wall_clock());
        let shares: u32 = grant.devices.iter().map(|held| held.share).sum();
        let booked = job.runs.as_secs_f64() * f64::from(shares) / f64::from(WHOLE);
        self.history.starts[at] = Start { waited: self.now - job.arrives, devices, booked };
        lease.grant = Some(Grant { passed: opening.passes, ..grant });
        self.ledger.put(lease);
    }
}
