//! Keeps the jobs' leases in step with the jobs: it judges the leases that have closed, ends those
//! that are no longer wanted, and gives the next jobs theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use hostler_core::{Code, Input, JobId, JobState, Lease, LeaseId, LeaseState, Outcome, Refusal};
use hostler_engine::store::BatchJob;
use hostler_engine::{NodeState, clock};
use hostler_linux::boot;

use crate::queue::{Group, Line, Queue, RunnerId};
use crate::{attempts, dependencies};

/// How many equal jobs of one user wait as leases. That is enough for the ledger to fill devices
/// that become free together, and it keeps a large array from costing a lease for each job.
const WAITING_LEASES: usize = 8;
/// How many leases one pass makes, so that requests are answered in between.
const LEASED_AT_ONCE: usize = 32;
/// How long a runner has to report how a job ended.
const REPORT_TIME: Duration = Duration::from_secs(10);
/// How long a runner that is not running has to come back, and to say how a job ended or to close a
/// finished submission.
const CLOSING_TIME: Duration = Duration::from_hours(24);

pub struct RunnerProcess {
    pub pid: i32,
    /// The leases that it has a process for, as of its last call.
    pub launched: Vec<LeaseId>,
}

#[derive(Default)]
pub struct Scheduler {
    pub queue: Queue,
    /// The runners that are running.
    pub runners: BTreeMap<RunnerId, RunnerProcess>,
    /// Why the node refuses leases for these lines, until its devices or its queues change.
    pub refusals: BTreeMap<Line, String>,
    /// The jobs that others wait for, and that are live leases. No submitted job is among them.
    awaited_leases: BTreeSet<JobId>,
    /// The runners that may have outlived the last daemon, and have yet to call this one.
    pub expected: BTreeSet<RunnerId>,
    /// When the latest finished health check began.
    pub checked: Option<Instant>,
    /// When each job that has yet to be judged was first seen with its lease closed.
    closed: BTreeMap<JobId, Instant>,
    false_starts: BTreeMap<JobId, u32>,
}

/// What a pass has left undone.
#[derive(Default)]
pub struct Pending {
    /// Another pass has work at once.
    pub work: bool,
    /// A job has failed, and its devices must be checked before it is judged.
    pub check: bool,
    /// A job's exit status may still be reported.
    pub report: bool,
}

impl Scheduler {
    pub fn load(state: &mut NodeState) -> Result<Self, Refusal> {
        let mut this = Self::default();
        let submissions = state.read(|store| store.open_submissions())?;
        if !submissions.is_empty() {
            state.write(|store| store.forget_old_lease_ids())?;
        }
        for submission in submissions {
            let states = state.read(|store| store.job_states(submission.id))?;
            let has_run = |&(it, _): &(JobState, u32)| it.is_over() && it != JobState::Cancelled;
            this.queue.open(submission, states.iter().any(has_run));
        }
        for mut job in state.read(|store| store.unfinished_batch_jobs())? {
            let lease = job.lease.map(|id| state.read(|store| store.lease(id))).transpose()?;
            let is_leased = lease.flatten().is_some_and(|it| it.terms.job == Some(job.id));
            // The last daemon may have died before it used an id, which is then not kept for the job.
            if !is_leased && job.lease != Some(job.id) {
                job.lease = None;
            }
            let is_leased = is_leased || job.state == JobState::Running;
            this.queue.put(job, is_leased);
        }
        this.expected = this.queue.runners().cloned().collect();
        let is_orphan = |lease: &&Lease| {
            let job = lease.terms.job.map(|job| this.queue.job(job));
            job.is_some_and(|job| job.is_none_or(|(_, job)| job.lease != Some(lease.id)))
        };
        let orphans = state.ledger().leases().filter(is_orphan).filter(|it| !it.has_job());
        let ends = orphans.map(|lease| Input::End(lease.id, Outcome::Withdrawn, None)).collect();
        state.handle_all(ends).map(|()| this)
    }

    /// Stores jobs, each with whether it has a lease, and then applies them.
    pub fn save(
        &mut self,
        state: &mut NodeState,
        jobs: Vec<(BatchJob, bool)>,
    ) -> Result<(), Refusal> {
        if !jobs.is_empty() {
            let (jobs, leased): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
            state.write(|store| store.save_batch_jobs(&jobs))?;
            jobs.into_iter().zip(leased).for_each(|(job, leased)| self.queue.put(job, leased));
        }
        Ok(())
    }

    pub fn pass(&mut self, state: &mut NodeState) -> Result<Pending, Refusal> {
        let ends = self.unwanted_leases(state, None);
        state.handle_all(ends)?;
        let mut pending = self.judge_closed(state)?;
        self.resolve_dependencies(state)?;
        pending.work |= self.lease_next(state)?;
        Ok(pending)
    }

    pub fn pid_of(&self, runner: &RunnerId) -> Option<i32> {
        self.runners.get(runner).map(|process| process.pid)
    }

    /// Closes the submissions that finished long ago, and whose runner has not come back.
    pub fn close_abandoned(&mut self, state: &mut NodeState) -> Result<(), Refusal> {
        let old = self.queue.finished().filter(|(_, since)| since.elapsed() > CLOSING_TIME);
        let old = Vec::from_iter(old.map(|(group, _)| group.submission.id));
        self.close(state, &old)
    }

    pub fn close(&mut self, state: &mut NodeState, submissions: &[JobId]) -> Result<(), Refusal> {
        if !submissions.is_empty() {
            let now = boot::wall_clock();
            state.write(|store| {
                submissions.iter().try_for_each(|&id| store.close_submission(id, now))
            })?;
            submissions.iter().for_each(|&id| self.queue.close(id));
        }
        Ok(())
    }

    fn resolve_dependencies(&mut self, state: &mut NodeState) -> Result<(), Refusal> {
        for id in self.awaited_leases.extract_if(.., |&id| !dependencies::is_lease_job(state, id)) {
            self.queue.set_to_review(id, true);
        }
        while let Some(id) = self.queue.next_to_review() {
            dependencies::review(&mut self.queue, state, id)?;
            if dependencies::is_lease_job(state, id) {
                self.awaited_leases.insert(id);
            }
        }
        Ok(())
    }

    /// The inputs that end the leases of jobs that are cancelled or held, or that nobody could start.
    pub fn unwanted_leases(&self, state: &NodeState, cancellation: Option<&str>) -> Vec<Input> {
        let end = |(group, job): (&Group, &BatchJob)| {
            let lease = state.ledger().get(job.lease?).filter(|it| it.outcome.is_none())?;
            if job.cancelled {
                return Some(Input::End(lease.id, Outcome::Released, cancellation.map(Into::into)));
            }
            let is_stranded = job.state == JobState::Waiting
                && !lease.has_job()
                && !self.runners.contains_key(&group.runner)
                && !self.expected.contains(&group.runner);
            (job.state == JobState::Held || is_stranded).then_some(Input::End(
                lease.id,
                Outcome::Withdrawn,
                None,
            ))
        };
        self.queue.leased().filter_map(end).collect()
    }

    fn judge_closed(&mut self, state: &mut NodeState) -> Result<Pending, Refusal> {
        let (mut pending, mut judged, now) = (Pending::default(), Vec::new(), boot::wall_clock());
        for (group, job) in self.queue.leased() {
            if job.lease.is_some_and(|id| state.ledger().get(id).is_some()) {
                continue;
            }
            let id = job.lease.unwrap_or(job.id);
            // A short `history.keep` may have dropped the lease.
            let lease = state.read(|store| store.lease(id))?.unwrap_or_else(|| Lease {
                outcome: Some(Outcome::Exited),
                ..group.submission.lease(job.id, id, now)
            });
            let was_launched =
                self.runners.get(&group.runner).is_some_and(|it| it.launched.contains(&id));
            if job.state != JobState::Running {
                if lease.outcome == Some(Outcome::Expired) && !was_launched {
                    // The runner is stopped or stuck. It counts as running again when it next calls.
                    self.runners.remove(&group.runner);
                    pending.work = true;
                }
                let count = self.false_starts.entry(job.id).or_default();
                *count += u32::from(attempts::is_false_start(&lease, was_launched));
                judged.push((attempts::after_no_attempt(job, &lease, *count, now), false));
                continue;
            }
            let closed = *self.closed.entry(job.id).or_insert_with(Instant::now);
            // A runner may know more than the kernel told the daemon: that a success came from a
            // shutdown, or how a job ended that the daemon did not see end.
            let awaits_report = job.exit.is_none()
                && job.reason.is_none()
                && (self.expected.contains(&group.runner)
                    || was_launched && closed.elapsed() < REPORT_TIME);
            // A runner that has stopped may have saved the exit status, and tells it when it is back.
            let awaits_runner = job.exit.or(lease.exit).is_none()
                && matches!(lease.outcome, Some(Outcome::Exited | Outcome::Reboot))
                && job.reason.is_none()
                && !job.cancelled
                && !self.runners.contains_key(&group.runner)
                && closed.elapsed() < CLOSING_TIME;
            let needs_check =
                lease.outcome != Some(Outcome::Reboot) && self.checked.is_none_or(|at| at < closed);
            match attempts::state_after(job, &lease) {
                _ if awaits_report => pending.report = true,
                _ if awaits_runner => {}
                JobState::Failed if needs_check => {
                    pending.check = true;
                }
                _ => {
                    let (retries, fault) =
                        (group.submission.plan.retries, state.fault_under(&lease));
                    let ended = state.read(|store| store.lease_end(id))?.unwrap_or(now);
                    let ended = ended.max(job.started.unwrap_or(ended));
                    judged
                        .push((attempts::after_attempt(job, &lease, retries, fault, ended), false));
                }
            }
        }
        self.save(state, judged)?;
        self.closed.retain(|&id, _| self.queue.is_leased(id));
        self.false_starts.retain(|&id, count| {
            *count > 0 && self.queue.job(id).is_some_and(|(_, it)| it.state != JobState::Running)
        });
        Ok(pending)
    }

    /// Returns true if it has stopped early.
    fn lease_next(&mut self, state: &mut NodeState) -> Result<bool, Refusal> {
        let mut waiting = BTreeMap::<Line, usize>::new();
        for (group, job) in self.queue.leased() {
            let lease_state = job.lease.and_then(|id| state.ledger().state(id));
            *waiting.entry(group.line.clone()).or_default() +=
                usize::from(lease_state == Some(LeaseState::Waiting));
        }
        for _ in 0..LEASED_AT_ONCE {
            let has_room = |line: &Line| {
                // Submitted jobs leave half of a user's leases for `hostler run`.
                state.ledger().count_for(line.0) < state.settings.leases.per_user.div_ceil(2)
                    && waiting.get(line).is_none_or(|&count| count < WAITING_LEASES)
                    && !self.refusals.contains_key(line)
                    && self
                        .runners
                        .range((line.0, String::new())..)
                        .next()
                        .is_some_and(|it| it.0.0 == line.0)
            };
            let may_start =
                |it: &&Group| !it.is_at_its_limit() && self.runners.contains_key(&it.runner);
            let lines = self.queue.startable().filter(|(line, _)| has_room(line));
            let firsts = lines.filter_map(|(_, mut groups)| groups.find(may_start));
            let Some(group) = firsts.min_by_key(|group| group.submission.id) else {
                return Ok(false);
            };
            let line = group.line.clone();
            let lease = self.lease_first(state, group.submission.id)?;
            if lease.and_then(|id| state.ledger().state(id)) == Some(LeaseState::Waiting) {
                *waiting.entry(line).or_default() += 1;
            }
        }
        Ok(true)
    }

    /// Makes a lease for the first ready job of a group, or notes why the node refuses one.
    fn lease_first(
        &mut self,
        state: &mut NodeState,
        group: JobId,
    ) -> Result<Option<LeaseId>, Refusal> {
        let first = self.queue.group(group).and_then(|it| self.queue.job(*it.ready.first()?));
        let Some((found, job)) = first else { return Ok(None) };
        let (mut job, id) = (job.clone(), job.lease.unwrap_or_else(|| state.next_id()));
        let (lease, line) = (found.submission.lease(job.id, id, clock::now()), found.line.clone());
        if job.lease.replace(id).is_none() {
            self.save(state, vec![(job.clone(), false)])?;
            state.reserve_ids_through(id);
        }
        match state.handle(Input::Submit { lease, wait: true }) {
            Ok(()) => self.queue.put(job, true),
            Err(refusal) if refusal.code == Code::Failed => return Err(refusal),
            Err(refusal) => {
                self.refusals.insert(line, refusal.error);
                return Ok(None);
            }
        }
        Ok(Some(id))
    }
}
