//! Cancels, holds, resumes and reorders jobs. Each acts on its whole selection under one lock, so that no
//! selected job starts in between.

use std::collections::BTreeSet;

use hostler_api::{JobSelection, Reordering};
use hostler_core::{
    Code, EventDetails, Input, JobId, JobState, Lease, LeaseKind, LeaseState, Outcome, Refusal,
    User,
};
use hostler_engine::NodeState;
use hostler_engine::accounts::Account;
use hostler_engine::admission::authorize;
use hostler_engine::store::BatchJob;

use crate::Batch;
use crate::dependencies::cancelled;
use crate::queue::{Group, Queue};

#[derive(Default)]
struct Selected {
    submitted: BTreeSet<JobId>,
    /// The jobs that are one lease.
    leases: BTreeSet<JobId>,
}

impl Batch {
    pub async fn cancel(
        &self,
        account: &Account,
        selection: &JobSelection,
    ) -> Result<Vec<JobId>, Refusal> {
        let reason = format!("{} cancelled it", account.user.name);
        let ids = self.change(|state, scheduler| {
            let Selected { submitted, leases } =
                select(state, &scheduler.queue, account, selection)?;
            let jobs = submitted.iter().filter_map(|&id| scheduler.queue.job(id));
            let jobs = jobs.map(|(group, job)| match group.leased.contains(&job.id) {
                true => (BatchJob { cancelled: true, ..job.clone() }, true),
                false => (cancelled(job, &reason), false),
            });
            scheduler.save(state, jobs.collect())?;
            let mut ends = scheduler.unwanted_leases(state, Some(&reason));
            let end = |&id| Input::End(id, Outcome::Released, Some(reason.clone()));
            ends.extend(leases.iter().map(end));
            state.handle_all(ends).map(|()| submitted.union(&leases).copied().collect())
        })?;
        self.engine.sync().await.map(|()| ids)
    }

    /// Holds waiting jobs, or resumes held ones.
    pub async fn set_held(
        &self,
        account: &Account,
        selection: &JobSelection,
        held: bool,
    ) -> Result<Vec<JobId>, Refusal> {
        use JobState::{Held, Waiting};
        let (from, to) = if held { (Waiting, Held) } else { (Held, Waiting) };
        let reason = held.then(|| format!("{} held it", account.user.name));
        let ids = self.change(|state, scheduler| {
            let Selected { submitted, leases } =
                select(state, &scheduler.queue, account, selection)?;
            if let Some(id) = selection.ids.iter().find(|id| leases.contains(id)) {
                let why = format!(
                    "job {id} was not submitted with `hostler submit`, so it cannot be held or \
                     resumed; to let others pass a waiting `hostler run`, stop it with Ctrl-Z"
                );
                return Err(Refusal::new(Code::Conflict, why));
            }
            let jobs = submitted.iter().filter_map(|&id| scheduler.queue.job(id));
            let jobs = jobs.filter(|(_, job)| job.state == from).map(|(group, job)| {
                let changed = BatchJob { state: to, reason: reason.clone(), ..job.clone() };
                (changed, group.leased.contains(&job.id))
            });
            let jobs = Vec::from_iter(jobs);
            let ids = jobs.iter().map(|(job, _)| job.id).collect();
            scheduler.save(state, jobs).map(|()| ids)
        })?;
        self.engine.sync().await.map(|()| ids)
    }

    /// Gives the selected jobs that are not running a priority, or moves them to the front.
    pub async fn reorder(
        &self,
        account: &Account,
        Reordering { jobs: selection, priority, front }: &Reordering,
    ) -> Result<Vec<JobId>, Refusal> {
        if priority.is_some() == *front {
            return Err(Refusal::new(Code::Invalid, "give either `priority` or `front`"));
        }
        if *front && !account.admin {
            let why = "only an admin may move a job to the front; to order your own jobs, give them a priority";
            return Err(Refusal::new(Code::Forbidden, why));
        }
        let ids = self.change(|state, scheduler| {
            let Selected { submitted, leases } =
                select(state, &scheduler.queue, account, selection)?;
            let jobs = submitted.iter().filter_map(|&id| scheduler.queue.job(id));
            let jobs = Vec::from_iter(jobs.filter(|(_, job)| job.state != JobState::Running).map(
                |(group, job)| {
                    let changed = BatchJob {
                        priority: priority.unwrap_or(job.priority),
                        front: *front,
                        ..job.clone()
                    };
                    (changed, group.leased.contains(&job.id))
                },
            ));
            let waiter =
                |&id| state.ledger().get(id).filter(|it| it.state() == LeaseState::Waiting);
            let mut ids = BTreeSet::from_iter(leases.iter().filter_map(waiter).map(|it| it.id));
            ids.extend(jobs.iter().map(|(job, _)| job.id));
            let update = |lease: &Lease| {
                let (mut lease, user) = (lease.clone(), account.user.name.clone());
                let priority = priority.unwrap_or(lease.terms.priority);
                (lease.terms.priority, lease.terms.front) = (priority, *front);
                Input::Update(
                    lease,
                    Some(EventDetails::LeaseReordered { priority, front: *front, user }),
                )
            };
            let leases = leases.iter().chain(jobs.iter().filter_map(|(job, _)| job.lease.as_ref()));
            let updates = leases.filter_map(waiter).map(update).collect();
            scheduler.save(state, jobs)?;
            state.handle_all(updates).map(|()| Vec::from_iter(ids))
        })?;
        self.engine.sync().await.map(|()| ids)
    }
}

fn select(
    state: &NodeState,
    queue: &Queue,
    account: &Account,
    selection: &JobSelection,
) -> Result<Selected, Refusal> {
    let JobSelection { ids, name, waiting, all, user } = selection;
    if ids.is_empty() && name.is_none() && !waiting && !all {
        let why = "say which jobs, with `ids`, `name`, `waiting` or `all`";
        return Err(Refusal::new(Code::Invalid, why));
    }
    let is_user = |it: &User| match user {
        Some(user) => *user == it.name || *user == it.uid.to_string(),
        None => !ids.is_empty() || it.uid == account.user.uid,
    };
    if !account.admin && !is_user(&account.user) {
        return Err(Refusal::new(Code::Forbidden, "only an admin may act on another user's jobs"));
    }
    let matches = |user: &User, own_name: Option<&String>, state: JobState| {
        is_user(user)
            && (name.is_none() || name.as_ref() == own_name)
            && (!waiting || state != JobState::Running)
    };
    let batch_job = |(group, job): (&Group, &BatchJob)| {
        let submission = &group.submission;
        matches(&submission.user, Some(&submission.plan.name), job.state).then_some(job.id)
    };
    let lease_job = |lease: &Lease| {
        let state = JobState::of(lease, false);
        let is_match = matches(&lease.user, lease.terms.name.as_ref(), state);
        (is_match && lease.outcome.is_none()).then_some(lease.id)
    };
    let is_job = |it: &&Lease| matches!(it.kind, LeaseKind::Job { .. }) && it.terms.job.is_none();

    let mut selected = Selected::default();
    if ids.is_empty() {
        let jobs = queue.groups().flat_map(|it| it.jobs.values().map(move |job| (it, job)));
        selected.submitted.extend(jobs.filter_map(batch_job));
        // A container is ended only if its id is given.
        let leases = state.ledger().leases().filter(is_job);
        selected
            .leases
            .extend(leases.filter(|it| it.terms.workload.is_none()).filter_map(lease_job));
    }
    for &id in &BTreeSet::from_iter(ids.iter().copied()) {
        let lease = state.ledger().get(id);
        // `hostler status` shows a retried job under the id of its present lease.
        let id = lease.and_then(|lease| lease.terms.job).unwrap_or(id);
        if let Some((group, _)) = queue.jobs_of(id).next() {
            let owner = &group.submission.user;
            if !account.admin && owner.uid != account.user.uid {
                let why = format!(
                    "job {id} belongs to {}; only they or an admin may act on it",
                    owner.name
                );
                return Err(Refusal::new(Code::Forbidden, why));
            }
            selected.submitted.extend(queue.jobs_of(id).filter_map(batch_job));
        } else if let Some(lease) = lease.filter(is_job) {
            authorize(account, lease)?;
            selected.leases.extend(lease_job(lease));
        } else if !state.read(|store| store.has_job(id))? {
            let hint = lease.map(|_| format!("; end lease {id} with `hostler release {id}`"));
            let why = format!("there is no job {id}{}", hint.unwrap_or_default());
            return Err(Refusal::new(Code::NotFound, why));
        }
    }
    Ok(selected)
}
