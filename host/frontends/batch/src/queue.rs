//! The submissions that are open, and their jobs that have not ended. This is an index of what the
//! store holds, so a job is stored first and [`put`](Queue::put) here afterwards.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::{JobId, JobState, Request};
use hostler_engine::store::{BatchJob, Submission};

/// A user's uid, and their name for one of their runners.
pub type RunnerId = (u32, String);

/// What makes the leases of two jobs wait in one line of the ledger: their uid, queue, request and
/// time limit, and whether they are preemptible.
pub type Line = Arc<(u32, String, Request, Option<Duration>, bool)>;

/// Orders one user's jobs as the ledger does. The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(Reverse<(bool, i32)>, pub JobId);

impl Rank {
    pub fn of(job: &BatchJob) -> Self {
        Self(Reverse((job.front, job.priority)), job.id)
    }
}

/// One submission.
pub struct Group {
    /// Without the command and the output's path, which only the store needs.
    pub submission: Arc<Submission>,
    pub runner: RunnerId,
    pub line: Line,
    pub jobs: BTreeMap<JobId, BatchJob>,
    /// The jobs that wait and have no lease.
    pub ready: BTreeSet<Rank>,
    /// The jobs that have a lease, or whose last lease has yet to be judged.
    pub leased: BTreeSet<JobId>,
    pub has_started: bool,
    /// Its entry in the queue's `startable`.
    listed_as: Option<Rank>,
}

impl Group {
    pub fn awaited(&self) -> impl Iterator<Item = JobId> {
        self.submission.plan.after.iter().chain(&self.submission.plan.after_any).copied()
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
    /// The groups that have no job left, and since when.
    finished: BTreeMap<JobId, Instant>,
    /// The first job of each group that waits only for a lease.
    startable: BTreeMap<Line, BTreeSet<Rank>>,
    /// For each job or array that others wait for: their groups.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    /// The awaited jobs and arrays that may have ended or failed since they were last looked at.
    to_review: BTreeSet<JobId>,
    /// How many groups each runner has.
    runners: BTreeMap<RunnerId, usize>,
    /// Rises with each change.
    pub revision: u64,
}

impl Queue {
    pub fn open(&mut self, mut submission: Submission, has_started: bool) {
        (submission.plan.command, submission.plan.output) = (Vec::new(), String::new());
        let (id, uid, plan) = (submission.id, submission.user.uid, &submission.plan);
        let group = Group {
            line: line_of(&submission),
            runner: (uid, plan.runner.clone()),
            submission: Arc::new(submission),
            jobs: BTreeMap::new(),
            ready: BTreeSet::new(),
            leased: BTreeSet::new(),
            has_started,
            listed_as: None,
        };
        for awaited in group.awaited() {
            self.dependents.entry(awaited).or_default().insert(id);
            self.to_review.insert(awaited);
        }
        *self.runners.entry(group.runner.clone()).or_default() += 1;
        self.groups.insert(id, group);
        self.index(id);
    }

    /// Gives a group's later leases another request, which moves it to another line.
    pub fn set_request(&mut self, id: JobId, request: Request) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let Some(first) = group.listed_as.take() {
            remove_from(&mut self.startable, &group.line, first);
        }
        Arc::make_mut(&mut group.submission).request = request;
        group.line = line_of(&group.submission);
        self.index(id);
    }

    pub fn close(&mut self, id: JobId) {
        let Some(group) = self.groups.remove(&id) else { return };
        self.finished.remove(&id);
        for awaited in group.awaited() {
            remove_from(&mut self.dependents, &awaited, id);
        }
        self.runners.entry(group.runner).and_modify(|count| *count -= 1);
        self.runners.retain(|_, count| *count > 0);
    }

    /// Adds or replaces a job. One that is over leaves the queue.
    pub fn put(&mut self, job: BatchJob, is_leased: bool) {
        let Some(group) = self.groups.get_mut(&job.submission) else { return };
        let (id, submission, is_over) = (job.id, job.submission, job.state.is_over());
        let include = |set: &mut BTreeSet<JobId>, belongs| {
            if belongs { set.insert(id) } else { set.remove(&id) }
        };
        group.jobs.get(&id).map(|before| group.ready.remove(&Rank::of(before)));
        group.ready.extend((job.state == JobState::Waiting && !is_leased).then(|| Rank::of(&job)));
        include(&mut group.leased, is_leased && !is_over);
        include(&mut self.leased, is_leased && !is_over);
        group.has_started |= job.attempts > 0;
        if is_over {
            group.jobs.remove(&id);
            let awaited =
                [id, submission].into_iter().filter(|it| self.dependents.contains_key(it));
            self.to_review.extend(awaited);
        } else {
            group.jobs.insert(id, job);
        }
        self.index(submission);
    }

    fn index(&mut self, id: JobId) {
        self.revision += 1;
        let Some(group) = self.groups.get_mut(&id) else { return };
        let first =
            if group.awaited().next().is_none() { group.ready.first().copied() } else { None };
        if let Some(before) = std::mem::replace(&mut group.listed_as, first) {
            remove_from(&mut self.startable, &group.line, before);
        }
        if let Some(first) = first {
            self.startable.entry(group.line.clone()).or_default().insert(first);
        }
        if group.jobs.is_empty() {
            self.finished.entry(id).or_insert_with(Instant::now);
        } else {
            self.finished.remove(&id);
        }
    }

    /// The oldest awaited job or array that may have ended or failed.
    pub fn next_to_review(&self) -> Option<JobId> {
        self.to_review.first().copied()
    }

    pub fn set_to_review(&mut self, id: JobId, is_due: bool) {
        if is_due {
            self.to_review.insert(id)
        } else {
            self.to_review.remove(&id)
        };
    }

    /// The groups that wait for a job or an array.
    pub fn dependents(&self, awaited: JobId) -> impl Iterator<Item = &Group> {
        self.dependents.get(&awaited).into_iter().flatten().filter_map(|&id| self.group(id))
    }

    /// Lets no group wait any longer for a job or an array.
    pub fn stop_awaiting(&mut self, awaited: JobId) {
        for id in self.dependents.remove(&awaited).unwrap_or_default() {
            if let Some(Group { submission, .. }) = self.groups.get_mut(&id) {
                let plan = &mut Arc::make_mut(submission).plan;
                plan.after.retain(|&it| it != awaited);
                plan.after_any.retain(|&it| it != awaited);
            }
            self.index(id);
        }
    }

    pub fn group(&self, id: JobId) -> Option<&Group> {
        self.groups.get(&id)
    }

    /// Oldest first.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.values()
    }

    /// By line: each group's first job that waits only for a lease, in their order.
    pub fn startable(
        &self,
    ) -> impl Iterator<Item = (&Line, impl Iterator<Item = (&Group, &BatchJob)>)> {
        self.startable
            .iter()
            .map(move |(line, ranks)| (line, ranks.iter().filter_map(move |it| self.job(it.1))))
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

    /// The groups that have no job left, and since when.
    pub fn finished(&self) -> impl Iterator<Item = (&Group, Instant)> {
        self.finished.iter().filter_map(|(&id, &since)| Some((self.group(id)?, since)))
    }

    /// The runners that have work left.
    pub fn runners(&self) -> impl Iterator<Item = &RunnerId> {
        self.runners.keys()
    }

    pub fn needs(&self, runner: &RunnerId) -> bool {
        self.runners.contains_key(runner)
    }
}

fn line_of(Submission { user, request, plan, .. }: &Submission) -> Line {
    Arc::new((user.uid, plan.queue.clone(), request.clone(), plan.time, plan.preemptible))
}

/// Takes an item out of one set of a table, and drops the set if that empties it.
fn remove_from<K: Ord, T: Ord>(sets: &mut BTreeMap<K, BTreeSet<T>>, key: &K, item: T) {
    if sets.get_mut(key).is_some_and(|set| set.remove(&item) && set.is_empty()) {
        sets.remove(key);
    }
}
