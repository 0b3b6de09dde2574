//! Takes in a submission.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hostler_api::{MOST_JOBS_PER_USER, NewJobs, Submitted};
use hostler_core::{
    Applicant, ApplicationKind, Code, JobId, JobState, LeaseId, Refusal, Request, RequestSpec,
    shortened_command,
};
use hostler_engine::NodeState;
use hostler_engine::accounts::Account;
use hostler_engine::admission::{self, spec};
use hostler_engine::store::{BatchJob, Plan, Submission};
use hostler_linux::boot;

use crate::Batch;
use crate::scheduler::Scheduler;

const MOST_RETRIES: u32 = 100;
const MOST_DEPENDENCIES: usize = 1000;
const MOST_SUBMISSIONS_PER_USER: usize = 10_000;
const MOST_RUNNERS_PER_USER: usize = 32;
const LONGEST_PATH: usize = 4096;

impl Batch {
    /// Returns once the jobs are safe on the disk. `socket` is the caller's connection.
    pub async fn submit(
        &self,
        account: &Account,
        socket: Arc<OwnedFd>,
        new: NewJobs,
    ) -> Result<Submitted, Refusal> {
        check(&new)?;
        let (engine, spec) = (&self.engine, new.spec()?);
        let account = &admission::introduce(engine, account.clone()).await?;
        let request = spec::resolve(engine, &spec).await?;
        admission::await_checks(engine, &request).await;
        let caller = admission::identify(engine, socket).await?;
        let jobs = new.array.len().max(1) as u32;
        let (id, plan) = self.change(|state, scheduler| {
            let runner = (account.user.uid, new.runner.clone());
            let mut groups = scheduler.queue.groups().filter(|group| group.runner == runner);
            if let Some(group) = groups.find(|group| group.submission.plan.key == new.key) {
                return Ok((group.submission.id, group.submission.plan.clone()));
            }
            drop(groups);
            if let Some(outer) = admission::enclosing(state, &caller, &account.user)
                && !scheduler.runners.contains_key(&runner)
            {
                let why = format!(
                    "cannot submit from within lease {outer}, because the runner that would start \
                     the job would end with that lease; submit from a shell outside it"
                );
                return Err(Refusal::new(Code::Conflict, why));
            }
            scheduler.add(state, account, &spec, request, &new)
        })?;
        engine.sync().await?;
        let time_ms = plan.time.map(|time| time.as_millis() as u64);
        let (admission, simulated) = (plan.admission, engine.simulation.is_some());
        Ok(Submitted { id, jobs, time_ms, admission, simulated })
    }
}

impl Scheduler {
    fn add(
        &mut self,
        state: &mut NodeState,
        account: &Account,
        spec: &RequestSpec,
        request: Request,
        new: &NewJobs,
    ) -> Result<(JobId, Plan), Refusal> {
        self.require_room(account, new)?;
        let [after, after_any] = [&new.after, &new.after_any]
            .map(|ids| Vec::from_iter(BTreeSet::from_iter(ids.iter().copied())));
        for &other in after.iter().chain(&after_any) {
            if !state.read(|store| store.has_job(other))? {
                let why = format!("cannot wait for job {other}, because there is no such job");
                return Err(Refusal::new(Code::NotFound, why));
            }
        }
        let time = new.time_ms.map(Duration::from_millis);
        let mut draft = spec::draft(state, account, spec, &request, time, None)?;
        draft.terms.name = Some(new.name.clone());
        let (kind, jobs) = (ApplicationKind::Submission, new.array.len().max(1) as u32);
        state.judge(&mut draft, Applicant { kind, admin: account.admin, jobs })?;
        state.check(&draft, true)?;
        let plan = Plan {
            name: new.name.clone(),
            command: shortened_command(&new.command),
            output: new.output.clone(),
            queue: draft.terms.queue,
            time: draft.terms.time,
            placement: draft.terms.placement,
            preemptible: new.preemptible,
            signal: new.signal,
            groups: draft.terms.groups,
            admin: account.admin,
            admission: draft.terms.admission,
            runner: new.runner.clone(),
            key: new.key.clone(),
            max_running: new.max_running,
            retries: new.retries,
            after,
            after_any,
        };
        let (id, user, request, created) =
            (draft.id, draft.user, draft.request, boot::wall_clock());
        let submission = Submission { id, user, created, request, plan: plan.clone() };
        let first_state = if new.hold { JobState::Held } else { JobState::Waiting };
        let job = |job, index| BatchJob {
            priority: new.priority,
            ..BatchJob::new(LeaseId(job), id, index, first_state)
        };
        let jobs = match new.array[..] {
            [] => vec![job(id.0, None)],
            _ => (id.0 + 1..).zip(&new.array).map(|(id, &index)| job(id, Some(index))).collect(),
        };
        let last = LeaseId(id.0 + new.array.len() as u64);
        let lines = Vec::from_iter(new.lines.iter().map(|line| shortened_command([line]).concat()));
        state.write(|store| {
            store.add_submission(&submission, &jobs, &lines)?;
            store.skip_ids_through(last)
        })?;
        state.reserve_ids_through(last);
        self.queue.open(submission, false);
        jobs.into_iter().for_each(|job| self.queue.put(job, false));
        Ok((id, plan))
    }

    fn require_room(&self, account: &Account, new: &NewJobs) -> Result<(), Refusal> {
        let (uid, name) = (account.user.uid, &account.user.name);
        let own = Vec::from_iter(self.queue.groups().filter(|it| it.submission.user.uid == uid));
        let has: usize = own.iter().map(|group| group.jobs.len()).sum();
        let unfinished = own.iter().filter(|group| !group.jobs.is_empty());
        let runners = BTreeSet::from_iter(unfinished.map(|it| &it.runner.1).chain([&new.runner]));
        let why = if has + new.array.len().max(1) > MOST_JOBS_PER_USER {
            format!(
                "{name} has {has} submitted jobs that have not ended, and the limit is \
                 {MOST_JOBS_PER_USER}"
            )
        } else if own.len() >= MOST_SUBMISSIONS_PER_USER {
            format!(
                "{name} has {MOST_SUBMISSIONS_PER_USER} submissions, which is the limit; \
                 an array counts as one, so submit many jobs with --array or --lines"
            )
        } else if runners.len() > MOST_RUNNERS_PER_USER {
            format!(
                "{name} has jobs for {MOST_RUNNERS_PER_USER} runners, which is the limit; \
                 cancel those that `hostler jobs` shows without a runner"
            )
        } else {
            return Ok(());
        };
        Err(Refusal::new(Code::TooMany, why))
    }
}

fn check(new: &NewJobs) -> Result<(), Refusal> {
    spec::check_job_name(&new.name)?;
    let why = if !spec::is_line(&new.runner) || !spec::is_line(&new.key) {
        format!("`runner` and `key` are each one line of 1 to {} bytes", spec::MAX_NAME)
    } else if new.output.len() > LONGEST_PATH {
        format!("the path of a job's output has at most {LONGEST_PATH} bytes")
    } else if !new.array.is_sorted_by(|a, b| a < b) {
        "an array's indexes must be in rising order, each only once".into()
    } else if !new.lines.is_empty() && new.lines.len() != new.array.len() {
        "`lines` must have one line for each index in `array`".into()
    } else if new.max_running == Some(0) {
        "at least one job must be allowed to run at a time".into()
    } else if new.retries > MOST_RETRIES {
        format!("a job may have at most {MOST_RETRIES} retries")
    } else if new.after.len() + new.after_any.len() > MOST_DEPENDENCIES {
        format!("a job may wait for at most {MOST_DEPENDENCIES} others; an array counts as one")
    } else {
        return Ok(());
    };
    Err(Refusal::new(Code::Invalid, why))
}
