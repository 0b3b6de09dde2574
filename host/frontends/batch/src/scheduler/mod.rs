//! Keeps the jobs' leases in step with the jobs: it judges the leases that have closed, ends those
//! that are no longer wanted, and gives the next jobs theirs.

mod judging;
mod leasing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use hostler_core::{Input, JobId, JobState, Lease, LeaseId, Outcome, Refusal};
use hostler_engine::NodeState;
use hostler_engine::store::BatchJob;
use hostler_linux::boot;

use crate::dependencies;
use crate::queue::{Group, Line, Queue, RunnerId};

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
    /// When to forget the refusals in any case, if an admission plugin had a part in one.
    pub readmit: Option<Instant>,
    /// The jobs that others wait for, and that are live leases. No submitted job is among them.
    awaited_leases: BTreeSet<JobId>,
    /// The runners that may have outlived the last daemon, and have yet to call this one.
    pub expected: BTreeSet<RunnerId>,
    /// When the latest finished health check began.
    pub checked: Option<Instant>,
    /// When each job that has yet to be judged was first seen with its lease closed.
    closed: BTreeMap<JobId, Instant>,
    false_starts: BTreeMap<JobId, u32>,
    /// How often devices had been renamed when the submissions' requests were last read.
    times_renamed: u64,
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
        self.follow_renamed(state)?;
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

    /// The engine changes the devices' ids in the stored requests, so those are read again.
    fn follow_renamed(&mut self, state: &mut NodeState) -> Result<(), Refusal> {
        let times = state.devices.discovered.times_renamed;
        if self.times_renamed != times {
            for submission in state.read(|store| store.open_submissions())? {
                self.queue.set_request(submission.id, submission.request);
            }
            self.times_renamed = times;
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
}
