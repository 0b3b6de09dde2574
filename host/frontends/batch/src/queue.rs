//! The submissions that are open, and their jobs that have not ended. This is an index of what the
//! store holds, so a job is stored first and [`put`](Queue::put) here afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hostler_core::{JobId, JobState, Request};
use hostler_engine::store::{BatchJob, Submission};

/// A user's uid, and their name for one of their runners.
pub type RunnerId = (u32, String);

/// What makes the leases of two jobs wait in one line of the ledger.
type Line = (u32, String, Request, Option<Duration>);

/// One submission.
pub struct Group {
    pub submission: Submission,
    pub runner: RunnerId,
    /// Equal for groups whose jobs ask for the same.
    pub line: usize,
    pub jobs: BTreeMap<JobId, BatchJob>,
    /// The jobs that wait and have no lease.
    pub ready: BTreeSet<JobId>,
    /// The jobs that have a lease, or whose last lease has yet to be judged.
    pub leased: BTreeSet<JobId>,
    pub has_started: bool,
    /// Whether one of its jobs has ended without succeeding.
    pub has_failure: bool,
    /// Why the node last refused a lease for its jobs.
    pub refusal: Option<String>,
}

impl Group {
    pub fn awaits_others(&self) -> bool {
        !self.submission.plan.after.is_empty() || !self.submission.plan.after_any.is_empty()
    }

    pub fn is_at_its_limit(&self) -> bool {
        self.submission.plan.max_running.is_some_and(|most| self.leased.len() >= most as usize)
    }
}

#[derive(Default)]
pub struct Queue {
    groups: BTreeMap<JobId, Group>,
    /// The jobs in any group's `leased`.
    leased: BTreeSet<JobId>,
    /// The groups that have no job left.
    finished: BTreeSet<JobId>,
    lines: BTreeMap<Line, usize>,
    /// How many groups each runner has.
    runners: BTreeMap<RunnerId, usize>,
}

impl Queue {
    pub fn open(&mut self, submission: Submission) -> &mut Group {
        let (uid, plan) = (submission.user.uid, &submission.plan);
        let line = (uid, plan.queue.clone(), submission.request.clone(), plan.time);
        let unused = self.lines.len();
        let runner = (uid, plan.runner.clone());
        *self.runners.entry(runner.clone()).or_default() += 1;
        self.finished.insert(submission.id);
        self.groups.entry(submission.id).or_insert(Group {
            line: *self.lines.entry(line).or_insert(unused),
            submission,
            runner,
            jobs: BTreeMap::new(),
            ready: BTreeSet::new(),
            leased: BTreeSet::new(),
            has_started: false,
            has_failure: false,
            refusal: None,
        })
    }

    pub fn close(&mut self, id: JobId) {
        let Some(group) = self.groups.remove(&id) else { return };
        self.finished.remove(&id);
        self.runners.entry(group.runner).and_modify(|count| *count -= 1);
        self.runners.retain(|_, count| *count > 0);
        if self.groups.is_empty() {
            self.lines.clear();
        }
    }

    /// Adds or replaces a job. One that is over leaves the queue.
    pub fn put(&mut self, job: BatchJob, is_leased: bool) {
        let Some(group) = self.groups.get_mut(&job.submission) else { return };
        let (id, is_over) = (job.id, job.state.is_over());
        let include = |set: &mut BTreeSet<JobId>, id, belongs| {
            if belongs { set.insert(id) } else { set.remove(&id) }
        };
        include(&mut group.ready, id, job.state == JobState::Waiting && !is_leased);
        include(&mut group.leased, id, is_leased && !is_over);
        include(&mut self.leased, id, is_leased && !is_over);
        group.has_started |= job.attempts > 0;
        group.has_failure |= is_over && job.state != JobState::Succeeded;
        if is_over {
            group.jobs.remove(&id);
        } else {
            group.jobs.insert(id, job);
        }
        include(&mut self.finished, group.submission.id, group.jobs.is_empty());
    }

    pub fn group(&self, id: JobId) -> Option<&Group> {
        self.groups.get(&id)
    }

    pub fn group_mut(&mut self, id: JobId) -> Option<&mut Group> {
        self.groups.get_mut(&id)
    }

    /// Oldest first.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.values()
    }

    pub fn job(&self, id: JobId) -> Option<(&Group, &BatchJob)> {
        let (_, group) = self.groups.range(..=id).next_back()?;
        Some((group, group.jobs.get(&id)?))
    }

    /// The jobs that have not ended of an array, or the one job with this id.
    pub fn jobs_of(&self, id: JobId) -> impl Iterator<Item = (&Group, &BatchJob)> {
        let group = self.group(id);
        let all = group.into_iter().flat_map(|it| it.jobs.values().map(move |job| (it, job)));
        all.chain(if group.is_none() { self.job(id) } else { None })
    }

    pub fn leased(&self) -> impl Iterator<Item = (&Group, &BatchJob)> {
        self.leased.iter().filter_map(|&id| self.job(id))
    }

    pub fn is_leased(&self, id: JobId) -> bool {
        self.leased.contains(&id)
    }

    pub fn finished(&self) -> impl Iterator<Item = &Group> {
        self.finished.iter().filter_map(|&id| self.group(id))
    }

    /// The runners that have work left.
    pub fn runners(&self) -> impl Iterator<Item = &RunnerId> {
        self.runners.keys()
    }

    pub fn needs(&self, runner: &RunnerId) -> bool {
        self.runners.contains_key(runner)
    }
}
