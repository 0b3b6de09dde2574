//! The daemon's side of the runners, which start their users' jobs.
//!
//! An attempt starts at most once, because only one process can enter its lease, and that process
//! gets its answer only when the attempt is on the disk.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hostler_api::{
    FinishedSubmission, JobStart, Launch, LaunchExit, Progress, Runner, RunnerReport, Work,
    WorkRequest,
};
use hostler_core::{Code, Input, JobState, LeaseState, Outcome, Refusal, excerpt};
use hostler_engine::accounts::Account;
use hostler_engine::store::BatchJob;
use hostler_engine::throttle::long_poll;
use hostler_engine::{NodeState, admission};
use hostler_linux::boot;
use tokio::time::{Instant, timeout_at};

use crate::Batch;
use crate::queue::{Group, RunnerId};
use crate::scheduler::{RunnerProcess, Scheduler};

/// How many finished submissions a runner deals with at a time.
const MOST_CLOSING: usize = 64;
const LONGEST_ERROR: usize = 400;

impl Batch {
    pub fn runners(&self, uid: u32) -> Vec<Runner> {
        let scheduler = self.scheduler();
        let own = scheduler.queue.runners().filter(|runner| runner.0 == uid);
        own.map(|it| Runner { runner: it.1.clone(), pid: scheduler.pid_of(it) }).collect()
    }

    /// Waits up to `limit` until there is work for the calling process, whose pid is `caller`.
    pub async fn work(
        self: &Arc<Self>,
        account: &Account,
        caller: Option<i32>,
        socket: Arc<OwnedFd>,
        request: &WorkRequest,
        limit: Duration,
    ) -> Result<Work, Refusal> {
        let runner = (account.user.uid, request.runner.clone());
        let present = self.scheduler().pid_of(&runner);
        if present.is_none() || request.take_over && present != caller {
            self.register(account, socket, runner.clone(), request).await?;
        }
        let deadline = Instant::now() + limit;
        let mut changes = self.changed.subscribe();
        loop {
            let work = {
                let state = self.engine.state();
                self.scheduler().work(&state, &runner, caller, request)?
            };
            if !work.finished.is_empty() {
                // The runner tells the user and removes the files, which a power cut cannot undo.
                long_poll(self.engine.sync()).await?;
            }
            let is_empty = !work.done && work.launches.is_empty() && work.finished.is_empty();
            if !is_empty || long_poll(timeout_at(deadline, changes.changed())).await.is_err() {
                return Ok(work);
            }
        }
    }

    async fn register(
        self: &Arc<Self>,
        account: &Account,
        socket: Arc<OwnedFd>,
        runner: RunnerId,
        request: &WorkRequest,
    ) -> Result<(), Refusal> {
        let caller = admission::identify(&self.engine, socket).await?;
        let (pid, launched) = (caller.process().id().pid, request.launched.clone());
        let is_registered = self.change(|state, scheduler| {
            admission::require_outside(state, &caller, &account.user, "start a runner")?;
            let may = request.take_over || !scheduler.runners.contains_key(&runner);
            let is_wanted = may && scheduler.queue.needs(&runner);
            if is_wanted {
                scheduler.expected.remove(&runner);
                scheduler.runners.insert(runner.clone(), RunnerProcess { pid, launched });
            }
            Ok(is_wanted)
        })?;
        if is_registered {
            let this = self.clone();
            tokio::spawn(async move {
                let is_runner = |it: &Scheduler| it.pid_of(&runner) == Some(pid);
                let mut changes = this.changed.subscribe();
                tokio::select! {
                    () = hostler_engine::ends(caller.process()) => {}
                    _ = changes.wait_for(|()| !is_runner(&this.scheduler())) => return,
                }
                drop(this.change(|_, scheduler| {
                    if is_runner(scheduler) {
                        scheduler.runners.remove(&runner);
                    }
                    Ok(())
                }));
            });
        }
        Ok(())
    }

    /// Makes the calling process the job of a lease, and returns once the attempt is on the disk.
    pub async fn start(
        &self,
        account: &Account,
        socket: Arc<OwnedFd>,
        start: &JobStart,
    ) -> Result<(), Refusal> {
        let id = start.lease;
        let job_of = |state: &NodeState, scheduler: &Scheduler| {
            let lease = state.lease(id)?;
            let job = lease.terms.job.and_then(|job| scheduler.queue.job(job)).map(|it| it.1);
            let job = job.filter(|job| {
                job.lease == Some(id)
                    && job.state != JobState::Held
                    && lease.state() == LeaseState::Active
                    && lease.user.uid == account.user.uid
            });
            let why = || format!("lease {id} is not one that a job of yours can start in now");
            job.cloned().ok_or_else(|| Refusal::new(Code::Conflict, why()))
        };
        {
            let state = self.engine.state();
            job_of(&state, &self.scheduler())?;
        }
        admission::enter(&self.engine, account, socket, id, Default::default()).await?;
        {
            let mut state = self.engine.state();
            let mut scheduler = self.scheduler();
            let mut job = job_of(&state, &scheduler)?;
            if job.state == JobState::Waiting {
                job.attempts += 1;
                job.started = Some(boot::wall_clock());
            }
            (job.state, job.pid) = (JobState::Running, Some(start.pid));
            job.reason = None;
            job.error = start.error.as_ref().map(|error| excerpt(error, LONGEST_ERROR));
            scheduler.save(&mut state, vec![(job, true)])?;
        }
        self.engine.sync().await
    }

    pub fn report(&self, uid: u32, report: &RunnerReport) -> Result<(), Refusal> {
        self.change(|state, scheduler| {
            for exit in &report.exits {
                scheduler.note_exit(state, uid, exit)?;
            }
            let is_closable = |it: &&Group| it.runner.0 == uid && it.jobs.is_empty();
            let groups = report.closed.iter().filter_map(|&id| scheduler.queue.group(id));
            let ids = Vec::from_iter(groups.filter(is_closable).map(|group| group.submission.id));
            scheduler.close(state, &ids)
        })
    }
}

impl Scheduler {
    fn work(
        &mut self,
        state: &NodeState,
        runner: &RunnerId,
        caller: Option<i32>,
        request: &WorkRequest,
    ) -> Result<Work, Refusal> {
        if !self.queue.needs(runner) {
            // From here on, a submission finds no runner and starts one.
            self.runners.remove(runner);
        }
        let Some(process) = self.runners.get_mut(runner).filter(|it| Some(it.pid) == caller) else {
            return Ok(Work { done: true, ..Work::default() });
        };
        process.launched.clone_from(&request.launched);
        let launch = |(group, job): (&Group, &BatchJob)| {
            let lease = state.ledger().get(job.lease?)?;
            let is_due = job.state == JobState::Waiting
                && lease.state() == LeaseState::Active
                && !lease.has_job()
                && group.runner == *runner
                && !request.launched.contains(&lease.id);
            is_due.then(|| Launch {
                lease: lease.id,
                job: job.id,
                submission: job.submission,
                key: group.submission.plan.key.clone(),
                array_index: job.array_index,
                attempt: job.attempts + 1,
                first: !group.has_started,
            })
        };
        let finished = self.queue.finished().map(|(group, _)| (&group.runner, &group.submission));
        let finished =
            finished.filter(|(its, it)| *its == runner && !request.closing.contains(&it.id));
        let finished = finished.take(MOST_CLOSING.saturating_sub(request.closing.len()));
        let finished = finished.map(|(_, it)| {
            let progress = Progress::of(&state.read(|store| store.job_states(it.id))?);
            Ok(FinishedSubmission { id: it.id, key: it.plan.key.clone(), progress })
        });
        Ok(Work {
            launches: self.queue.leased().filter_map(launch).collect(),
            finished: finished.collect::<Result<_, Refusal>>()?,
            done: false,
        })
    }

    fn note_exit(
        &mut self,
        state: &mut NodeState,
        uid: u32,
        report: &LaunchExit,
    ) -> Result<(), Refusal> {
        let job = self.queue.job(report.job).filter(|(group, _)| group.runner.0 == uid);
        let Some((_, job)) = job.filter(|(_, job)| job.lease == Some(report.lease)) else {
            return Ok(());
        };
        let lease = state.ledger().get(report.lease);
        if job.state == JobState::Running {
            // After a runner's restart, two processes may have tried to enter the lease.
            if job.pid != Some(report.pid) {
                return Ok(());
            }
            let reason = report.shutdown.then(|| "was ended by a shutdown or a logout".into());
            let is_stored = reason.is_none() && lease.is_some_and(|it| it.exit == report.exit);
            let job = BatchJob { exit: report.exit, reason, ..job.clone() };
            if is_stored {
                self.queue.put(job, true);
            } else {
                self.save(state, vec![(job, true)])?;
            }
        } else if lease.is_some_and(|it| !it.has_job() && !state.is_being_entered(it.id)) {
            let why =
                report.error.as_deref().unwrap_or("its process ended before it became the job");
            let why = Some(excerpt(why, LONGEST_ERROR));
            state.handle(Input::End(report.lease, Outcome::Failed, why))?;
        }
        Ok(())
    }
}
