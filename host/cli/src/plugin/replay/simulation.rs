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
use indicatif::ProgressBar;

use super::backlog::Backlog;
use super::policies::PolicyPair;
use super::rings::Rings;
use super::totals::{FinishedJob, Group, Setbacks, Totals};
use super::trace::NO_CLASS;
use super::workload::{Job, Workload, gpus};

/// This bounds a run's memory, and the time of a scheduling pass.
const MAX_WAITERS: usize = 40_000;

/// What happened in a run.
#[derive(Default)]
pub struct History<'a> {
    pub groups: BTreeMap<Group<'a>, Totals>,
    pub overall: GpuTime,
    /// Counts only the times when at least one job waited.
    pub contended: GpuTime,
    /// When the last job ended.
    pub end: Duration,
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
    /// How long its job has waited in all.
    waited: Duration,
    /// Since when it has done work that a preemption would lose.
    unsaved_since: Clock,
    ends: Duration,
    min_run_time_ends: Vec<Duration>,
}

/// Stands in for the store and the kernel. It starts each job at its grant.
struct Run<'a> {
    workload: &'a Workload,
    rings: Option<&'a Rings>,
    progress: &'a ProgressBar,
    gpus: Vec<usize>,
    clock: Clock,
    /// For each lease's id, the position of its job in the workload.
    job_of: Vec<u32>,
    backlog: Backlog,
    /// For the unfinished jobs that have been preempted, by their positions.
    setbacks: BTreeMap<u32, Setbacks>,
    attempts: BTreeMap<LeaseId, Attempt>,
    agenda: BTreeSet<(Duration, Due, LeaseId)>,
    /// The leases of preempted jobs that have given up their devices and are not yet queued again.
    preempted: Vec<Lease>,
    history: History<'a>,
}

/// Advances `progress` by one for each job.
pub fn replay<'a>(
    workload: &'a Workload,
    policies: &mut PolicyPair,
    rings: Option<&'a Rings>,
    progress: &'a ProgressBar,
) -> anyhow::Result<History<'a>> {
    let mut state = State::new(workload.ledger(), LeaseId(0), Duration::MAX);
    policies.inform(&mut state.ledger);
    let policies = &Plugins { pair: RefCell::new(policies), now: Cell::new(UNIX_EPOCH) };
    let mut run = Run {
        workload,
        rings,
        progress,
        gpus: gpus(&workload.inventory),
        clock: Clock::default(),
        job_of: Vec::new(),
        backlog: Backlog::new(workload.templates.iter().any(|it| it.kind.priority != 0)),
        setbacks: BTreeMap::new(),
        attempts: BTreeMap::new(),
        agenda: BTreeSet::new(),
        preempted: Vec::new(),
        history: History::default(),
    };
    let mut arrivals = (0..).zip(&workload.jobs).peekable();
    loop {
        let next_due = run.agenda.first().map(|&(time, ..)| time);
        let arrival = arrivals.next_if(|(_, job)| next_due.is_none_or(|due| job.arrives < due));
        let Some(time) = arrival.map(|(_, job)| job.arrives).or(next_due) else { break };
        run.advance(&state.ledger, time);
        let newcomer = arrival.map(|(at, _)| run.new_id(at));
        let mut inputs = match newcomer {
            Some(id) => vec![Input::Submit { lease: workload.lease(run.job(id), id), wait: true }],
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
        if let Some(id) = newcomer {
            run.defer_if_far_back(&mut state.ledger, id);
        }
        ensure!(
            run.backlog.in_ledger() <= MAX_WAITERS,
            "it overloads this node, so that more than {MAX_WAITERS} tasks wait at once, not \
             counting long runs of equal ones\n  help: lower the load with --stretch or --longest"
        );
    }
    let left = state.ledger.leases().count();
    ensure!(left == 0, "{left} jobs still wait on the idle node, which is a bug in Hostler");
    Ok(History { end: run.clock.now, ..run.history })
}

impl<'a> Run<'a> {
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

    /// The id for the next lease of the job at this position. The ledger takes ids to rise with time.
    fn new_id(&mut self, job: u32) -> LeaseId {
        self.job_of.push(job);
        LeaseId(self.job_of.len() as u64 - 1)
    }

    fn position(&self, id: LeaseId) -> u32 {
        self.job_of[id.0 as usize]
    }

    fn job(&self, id: LeaseId) -> &'a Job {
        &self.workload.jobs[self.position(id) as usize]
    }

    fn defer_if_far_back(&mut self, ledger: &mut Ledger, id: LeaseId) {
        if ledger.get(id).is_some_and(is_in_line) && !self.backlog.join(id, self.job(id)) {
            ledger.remove(id);
        }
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
        let id = self.new_id(self.position(last.id));
        let mut lease = self.workload.lease(self.job(id), id);
        lease.follow(&last);
        lease.created = UNIX_EPOCH + self.clock.now;
        Some(Input::Submit { lease, wait: true })
    }

    fn start_attempt(&mut self, ledger: &Ledger, lease: &Lease) {
        let (job, now) = (self.job(lease.id), self.clock.now);
        let Setbacks { saved, lost, .. } =
            self.setbacks.get(&self.position(lease.id)).copied().unwrap_or_default();
        let min_run_times = ledger.queues().preemption.min_run_times(lease);
        let attempt = Attempt {
            // Since it arrived, it has either waited or held devices.
            waited: now - job.arrives - saved - lost,
            unsaved_since: self.clock,
            ends: now + job.run_time() - saved,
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
        let position = self.position(lease.id);
        let Some(attempt) = self.attempts.get_mut(&lease.id) else { return };
        let setbacks = self.setbacks.entry(position).or_default();
        setbacks.preemptions += 1;
        if self.workload.checkpoints {
            setbacks.saved += self.clock.now - attempt.unsaved_since.now;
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
            self.setbacks.entry(self.position(lease.id)).or_default().lost += clock.now - since.now;
            self.history.overall.lost += gpu_seconds(lease, clock.now - since.now);
            self.history.contended.lost += gpu_seconds(lease, clock.contended - since.contended);
            self.preempted.push(lease.clone());
        } else {
            self.finish_job(lease, attempt.waited);
        }
    }

    fn finish_job(&mut self, lease: &Lease, waited: Duration) {
        let (workload, job) = (self.workload, self.job(lease.id));
        let held = lease.devices().iter();
        let devices = Vec::from_iter(held.filter_map(|it| workload.inventory.position(&it.id)));
        let group = Group {
            user: &workload.user(job).name,
            class: workload.template(job).kind.class.as_deref().unwrap_or(NO_CLASS),
            multi_gpu: devices.len() > 1,
        };
        let finished = FinishedJob {
            runs: job.run_time(),
            waited,
            setbacks: self.setbacks.remove(&self.position(lease.id)).unwrap_or_default(),
            gpu_seconds: gpu_seconds(lease, job.run_time()),
            ring_speed: self.rings.and_then(|rings| rings.quality(&devices)),
        };
        self.history.groups.entry(group).or_default().add(&finished);
        self.progress.inc(1);
    }
}

/// Whether it waits, and no devices have been promised to it.
fn is_in_line(lease: &Lease) -> bool {
    lease.state() == LeaseState::Waiting && lease.nomination.is_none()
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
        if !is_in_line(lease)
            && let Some(next) = self.backlog.leave(lease.id, self.job(lease.id))
        {
            ledger.put(self.workload.lease(self.job(next), next));
        }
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
