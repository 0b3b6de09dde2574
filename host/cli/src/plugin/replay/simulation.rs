//! Drives the daemon's own state machine, on a clock that jumps from one event to the next.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::ensure;
use hostler_core::{
    Choice, Context, EligibleDevices, Executor, Input, Lease, LeaseId, LeaseState, Ledger, Now,
    Outcome, Policies, ProcessStatus, Queue, Ranking, Refusal, Situation, State, Step, Transition,
    Uptime, WHOLE,
};

use super::policies::PolicyPair;
use super::workload::{Workload, gpus};

/// What happened in a run.
#[derive(Default)]
pub struct History {
    /// One entry for each job, in the workload's order.
    pub jobs: Vec<JobHistory>,
    pub overall: GpuTime,
    /// Counts only the times when at least one job waited.
    pub contended: GpuTime,
    /// When the last job ended.
    pub end: Duration,
}

#[derive(Clone, Default)]
pub struct JobHistory {
    /// Before its first start, and after each preemption.
    pub waited: Duration,
    /// Those of its last attempt.
    pub devices: Vec<usize>,
    /// The GPU-seconds of its work, without what it lost.
    pub booked: f64,
    pub preemptions: usize,
    /// How long it held devices for work that it lost, or for its grace time.
    pub lost: Duration,
    /// The work that its preempted attempts have saved.
    saved: Duration,
}

/// In GPU-seconds.
#[derive(Default)]
pub struct GpuTime {
    pub capacity: f64,
    /// Counts each GPU that had at least one lease as a whole.
    pub touched: f64,
    pub booked: f64,
    /// The part of `booked` that preempted jobs lost.
    pub lost: f64,
}

struct Plugins<'a> {
    pair: RefCell<&'a mut PolicyPair>,
    now: Cell<SystemTime>,
}

impl Policies for Plugins<'_> {
    fn rank(&self, _: &Queue, situation: &Situation) -> Ranking {
        self.pair.borrow_mut().rank(situation)
    }

    fn choose(&self, ledger: &Ledger, eligible: EligibleDevices, lease: &Lease) -> Choice {
        self.pair.borrow_mut().choose(ledger, &eligible, lease, self.now.get())
    }
}

#[derive(Clone, Copy, Default)]
struct Clock {
    now: Duration,
    /// For how long so far at least one job has waited.
    contended: Duration,
}

/// What is about to happen to a lease that has devices.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    /// Its job finishes, or its grace time is over.
    End,
    /// It has had its minimum run time, so a waiter may now preempt it.
    MinRunTime,
}

/// A lease that has devices.
struct Attempt {
    /// Since when it has done work that a preemption would lose.
    unsaved_since: Clock,
    ends: Duration,
    min_run_time_ends: Vec<Duration>,
}

/// Stands in for the store and the kernel. It starts each job at its grant.
struct Run<'a> {
    workload: &'a Workload,
    gpus: Vec<usize>,
    clock: Clock,
    /// For each lease's id, the position of its job in the workload.
    job_of: Vec<usize>,
    attempts: BTreeMap<LeaseId, Attempt>,
    agenda: BTreeSet<(Duration, Due, LeaseId)>,
    /// The leases of preempted jobs that have given up their devices and are not yet queued again.
    preempted: Vec<Lease>,
    history: History,
}

pub fn replay(workload: &Workload, policies: &mut PolicyPair) -> anyhow::Result<History> {
    let mut state = State::new(workload.ledger(), LeaseId(0), Duration::MAX);
    policies.inform(&mut state.ledger);
    let policies = &Plugins { pair: RefCell::new(policies), now: Cell::new(UNIX_EPOCH) };
    let history =
        History { jobs: vec![JobHistory::default(); workload.jobs.len()], ..Default::default() };
    let mut run = Run {
        workload,
        gpus: gpus(&workload.inventory),
        clock: Clock::default(),
        job_of: Vec::new(),
        attempts: BTreeMap::new(),
        agenda: BTreeSet::new(),
        preempted: Vec::new(),
        history,
    };
    let mut arrivals = workload.jobs.iter().enumerate().peekable();
    loop {
        let next_due = run.agenda.first().map(|&(time, ..)| time);
        let arrival = arrivals.next_if(|(_, job)| next_due.is_none_or(|due| job.arrives < due));
        let Some(time) = arrival.map(|(_, job)| job.arrives).or(next_due) else { break };
        run.advance(&state.ledger, time);
        let mut inputs = match arrival {
            Some((at, job)) => vec![run.submission(at, job.lease.clone())],
            None => run.take_due(),
        };
        while !inputs.is_empty() {
            let now = Now { uptime: Uptime(time), time: UNIX_EPOCH + time };
            policies.now.set(now.time);
            let cx = &mut Context { now, policies, executor: &mut run };
            let handled = inputs.into_iter().try_for_each(|input| state.handle(input, cx));
            handled.map_err(Refusal::from)?;
            state.settle(cx);
            inputs = Vec::from_iter(run.requeue_one());
        }
    }
    let left = state.ledger.leases().count();
    ensure!(left == 0, "{left} jobs still wait on the idle node, which is a bug in Hostler");
    Ok(History { end: run.clock.now, ..run.history })
}

impl Run<'_> {
    fn advance(&mut self, ledger: &Ledger, to: Duration) {
        let passed = to - self.clock.now;
        let seconds = passed.as_secs_f64();
        let contended = ledger.has_waiters().then_some(&mut self.history.contended);
        if contended.is_some() {
            self.clock.contended += passed;
        }
        for time in contended.into_iter().chain([&mut self.history.overall]) {
            for booked in self.gpus.iter().map(|&at| ledger.booked(at)) {
                time.capacity += seconds;
                time.touched += if booked > 0 { seconds } else { 0.0 };
                time.booked += seconds * f64::from(booked) / f64::from(WHOLE);
            }
        }
        self.clock.now = to;
    }

    /// Gives a lease the next id, because the ledger takes ids to rise with time.
    fn submission(&mut self, job: usize, mut lease: Lease) -> Input {
        let id = LeaseId(self.job_of.len() as u64);
        self.job_of.push(job);
        // Every job counts as submitted, and so keeps its place if it is preempted.
        lease.terms.job.get_or_insert(id);
        Input::Submit { lease: Lease { id, ..lease }, wait: true }
    }

    /// Jobs that end at the same moment free their devices together.
    fn take_due(&mut self) -> Vec<Input> {
        let last = (self.clock.now, Due::MinRunTime, LeaseId(u64::MAX));
        let mut inputs = Vec::new();
        for (_, due, id) in self.agenda.extract_if(..=last, |_| true) {
            match due {
                Due::End => {
                    inputs.extend([Input::End(id, Outcome::Exited, None), Input::Discard(id)]);
                }
                Due::MinRunTime => inputs.push(Input::Reconsider),
            }
        }
        inputs
    }

    /// A preempted job asks for a new lease in its old place, as a submitted job does.
    fn requeue_one(&mut self) -> Option<Input> {
        let last = self.preempted.pop()?;
        let at = self.job_of[last.id.0 as usize];
        let mut lease = self.workload.jobs[at].lease.clone();
        lease.follow(&last);
        lease.created = UNIX_EPOCH + self.clock.now;
        Some(self.submission(at, lease))
    }

    fn start_attempt(&mut self, ledger: &Ledger, lease: &Lease) {
        let (at, now) = (self.job_of[lease.id.0 as usize], self.clock.now);
        let (job, history) = (&self.workload.jobs[at], &mut self.history.jobs[at]);
        // Since it arrived, it has either waited or held devices.
        history.waited = now - job.arrives - history.saved - history.lost;
        history.booked = gpu_seconds(lease, job.runs);
        let held = lease.devices().iter();
        history.devices = held.filter_map(|it| ledger.inventory().position(&it.id)).collect();
        let min_run_times = ledger.queues().preemption.min_run_times(lease);
        let attempt = Attempt {
            unsaved_since: self.clock,
            ends: now + job.runs - history.saved,
            min_run_time_ends: min_run_times.map(|time| now + time).collect(),
        };
        self.agenda.insert((attempt.ends, Due::End, lease.id));
        if lease.terms.preemptible {
            let ends = attempt.min_run_time_ends.iter();
            self.agenda.extend(ends.map(|&time| (time, Due::MinRunTime, lease.id)));
        }
        self.attempts.insert(lease.id, attempt);
    }

    /// The job stops working, and keeps its devices for all of its grace time.
    fn start_grace(&mut self, lease: &Lease) {
        let Some(attempt) = self.attempts.get_mut(&lease.id) else { return };
        let history = &mut self.history.jobs[self.job_of[lease.id.0 as usize]];
        history.preemptions += 1;
        if self.workload.checkpoints {
            history.saved += self.clock.now - attempt.unsaved_since.now;
            attempt.unsaved_since = self.clock;
        }
        self.agenda.remove(&(attempt.ends, Due::End, lease.id));
        let over = lease.grant.as_ref().and_then(|grant| grant.ends);
        attempt.ends = over.map_or(self.clock.now, |over| over.0);
        self.agenda.insert((attempt.ends, Due::End, lease.id));
    }

    fn end_attempt(&mut self, lease: &Lease) {
        let Some(attempt) = self.attempts.remove(&lease.id) else { return };
        for time in attempt.min_run_time_ends {
            self.agenda.remove(&(time, Due::MinRunTime, lease.id));
        }
        if lease.outcome == Some(Outcome::Preempted) {
            let (clock, since) = (self.clock, attempt.unsaved_since);
            self.history.jobs[self.job_of[lease.id.0 as usize]].lost += clock.now - since.now;
            self.history.overall.lost += gpu_seconds(lease, clock.now - since.now);
            self.history.contended.lost += gpu_seconds(lease, clock.contended - since.contended);
            self.preempted.push(lease.clone());
        }
    }
}

fn gpu_seconds(lease: &Lease, time: Duration) -> f64 {
    let shares: u32 = lease.devices().iter().map(|it| it.share).sum();
    time.as_secs_f64() * f64::from(shares) / f64::from(WHOLE)
}

impl Executor for Run<'_> {
    fn applied(
        &mut self,
        ledger: &mut Ledger,
        Transition { lease, .. }: &Transition,
        before: Option<LeaseState>,
    ) {
        match ledger.state(lease.id) {
            None => self.end_attempt(lease),
            after if after == before => {}
            Some(LeaseState::Preparing | LeaseState::Active) => self.start_attempt(ledger, lease),
            Some(_) if lease.outcome == Some(Outcome::Preempted) => self.start_grace(lease),
            Some(_) => {}
        }
    }

    fn store(&mut self, _: &Transition) -> Result<(), String> {
        Ok(())
    }

    fn enforce(&mut self, _: &Ledger, _: &Lease) -> Result<(), String> {
        Ok(())
    }

    fn start(&mut self, _: LeaseId, _: Step) {}

    fn process_status(&self, _: &Lease) -> ProcessStatus {
        ProcessStatus::Running
    }
}
