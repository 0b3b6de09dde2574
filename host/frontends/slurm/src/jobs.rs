//! The requests of the prolog, the task prolog and the epilog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hostler_api::{NewSlurmJob, SlurmDevice, SlurmJob, SlurmStep, SlurmVariables};
use hostler_core::{Code, Inventory, LeaseId, LeaseState, Outcome, Refusal, User};
use hostler_engine::admission::spec;
use hostler_engine::runtime::{lock, off_thread};
use hostler_engine::{NodeState, accounts, plugin_variables};
use tokio::time::sleep;

use crate::config::Config;
use crate::edition::UNREAD;
use crate::front_end::{Local, Slurm};
use crate::gres_conf::Gres;
use crate::leases::{self, Readiness, Start};
use crate::numbering::{has_one_type, locate, numbered};
use crate::setup::confines;

const RETRY_DELAY: Duration = Duration::from_millis(10);

impl Slurm {
    /// Returns once the job's devices are clean and prepared. It is safe to repeat.
    pub async fn start_job(self: &Arc<Self>, new: NewSlurmJob) -> Result<SlurmJob, Refusal> {
        let config = self.config()?;
        if !spec::is_line(&new.key) {
            let why = format!("a key is one line of 1 to {} bytes", spec::MAX_NAME);
            return Err(Refusal::new(Code::Invalid, why));
        }
        if !new.gpus.is_empty() {
            // Until its devices are found, our filter denies them.
            self.engine.discovered().await;
        }
        // Even a job without devices needs our filter, and slurmd may have a new cgroup.
        let local = self.look(&config).await;
        if new.gpus.is_empty() {
            return Ok(SlurmJob::default());
        }
        let job = new.job;
        let started = self.lease(&config, &local, new).await;
        if started.is_err() {
            self.update_drain(&config, true).await;
        }
        started.and_then(|()| self.job(job, None))
    }

    async fn lease(&self, config: &Config, local: &Local, new: NewSlurmJob) -> Result<(), Refusal> {
        let NewSlurmJob { job, uid, mut gpus, key } = new;
        let listed = local.listed.as_ref().map_err(conflict)?;
        if !has_one_type(listed) {
            gpus = all_gpus(config, job, &gpus).await?;
        }
        // Nothing tells us when slurmd restarts, which may also change the order of the types.
        let started = lock(&self.controller).node.as_ref().and_then(|node| node.started);
        if !has_one_type(listed) || started.is_none() || self.is_unread(local) {
            self.update_drain(config, true).await;
        }
        if self.is_unread(local) {
            return Err(conflict(UNREAD));
        }
        if lock(&self.controller).settings.is_none() {
            self.read_settings(config).await;
        }
        let numbering = self.numbering(listed)?;
        let confined = lock(&self.controller).settings.as_ref().is_some_and(confines);
        let user = User { uid, name: off_thread(move || accounts::name_of(uid)).await };
        let start = Start { job, user, key, confined };
        let id = loop {
            if let Some(id) = try_lease(&mut self.engine.state(), &start, &numbering, &gpus)? {
                break id;
            }
            sleep(RETRY_DELAY).await;
        };
        self.engine.wait_while(id, LeaseState::Preparing).await;
        let state = self.engine.state();
        match state.lease(id)? {
            lease if lease.outcome.is_none() => Ok(()),
            lease => Err(conflict(format!("lease {id} {}", lease.ending()))),
        }
    }

    fn numbering(&self, listed: &[Gres]) -> Result<Vec<Gres>, Refusal> {
        match &lock(&self.controller).node {
            _ if has_one_type(listed) => Ok(listed.to_vec()),
            Some(node) => Ok(numbered(listed, &node.gres)),
            None => Err(conflict("slurmctld has not said in which order the node has its types")),
        }
    }

    /// A job's lease and devices. `caller` is the uid of a user who may ask only about their own.
    pub fn job(&self, job: u32, caller: Option<u32>) -> Result<SlurmJob, Refusal> {
        let local = lock(&self.local).clone();
        let listed = local.as_ref().and_then(|local| local.listed.as_deref().ok());
        let numbering = self.numbering(listed.unwrap_or_default()).unwrap_or_default();
        let state = self.engine.state();
        let Some(lease) = leases::of_job(&state, job) else { return Ok(SlurmJob::default()) };
        if caller.is_some_and(|uid| uid != lease.user.uid) {
            return Err(Refusal::new(Code::Forbidden, format!("job {job} is another user's")));
        }
        let devices = lease.devices().iter().map(|held| {
            let own = held.nodes.iter().find(|node| node.scope == hostler_core::Scope::Exclusive);
            let node = own.map(|node| node.path.clone()).unwrap_or_default();
            let index = (0..).zip(&numbering).find(|(_, gres)| gres.files.contains(&node));
            SlurmDevice { id: held.id.clone(), index: index.map(|(index, _)| index), node }
        });
        let confined = lease.claim().is_some_and(|claim| claim.confined);
        Ok(SlurmJob { lease: Some(lease.id), confined, devices: devices.collect() })
    }

    /// The variables for a task that has some of its job's devices.
    pub async fn variables(
        &self,
        job: u32,
        caller: Option<u32>,
        step: &SlurmStep,
    ) -> Result<SlurmVariables, Refusal> {
        let SlurmJob { lease, confined, .. } = self.job(job, caller)?;
        let id = lease.ok_or_else(|| conflict(format!("job {job} has no lease")))?;
        let mut variables: BTreeMap<_, _> =
            self.engine.state().variables_for_some(id, &step.devices, confined)?;
        let warnings = plugin_variables::resolve(&self.engine, id, &mut variables).await;
        Ok(SlurmVariables { variables, warnings })
    }

    /// Ends a job's lease, if it has one. Slurm offers the devices again when this returns, so it
    /// waits until they are clean, or the node is drained.
    pub async fn end_job(&self, job: u32) -> Result<SlurmJob, Refusal> {
        let ended = self.job(job, None)?;
        let Some(id) = ended.lease else { return Ok(ended) };
        self.engine.state().release(id, Outcome::Exited)?;
        while is_being_freed(&self.engine.state(), id) {
            sleep(RETRY_DELAY).await;
        }
        if let Ok(config) = self.config() {
            self.update_drain(&config, false).await;
        }
        Ok(ended)
    }
}

/// If a job asks for several types, slurmd tells the prolog only of the last.
async fn all_gpus(config: &Config, job: u32, told: &[u32]) -> Result<Vec<u32>, Refusal> {
    let commands = config.commands();
    match off_thread(move || commands.job_gpus(job)).await.map_err(conflict)? {
        Some(all) if told.iter().all(|index| all.contains(index)) => Ok(Vec::from_iter(all)),
        _ => {
            let why = format!("`scontrol --details show job {job}` does not tell its devices");
            Err(Refusal::new(Code::Invalid, why))
        }
    }
}

fn conflict(why: impl ToString) -> Refusal {
    Refusal::new(Code::Conflict, why.to_string())
}

fn is_being_freed(state: &NodeState, id: LeaseId) -> bool {
    let is_stuck = state.awaits_store(id) || state.notes.is_stuck(id);
    state.ledger().state(id) == Some(LeaseState::Releasing) && !is_stuck
}

fn positions(
    inventory: &Inventory,
    numbering: &[Gres],
    gpus: &[u32],
) -> Result<Vec<usize>, String> {
    let position = |&index: &u32| match numbering.get(index as usize) {
        Some(gres) => locate(inventory, gres),
        None => Err(format!("Slurm has a gpu with index {index}, and gres.conf has none")),
    };
    gpus.iter().map(position).collect()
}

/// `None` while a device is being checked or cleaned.
fn try_lease(
    state: &mut NodeState,
    start: &Start,
    numbering: &[Gres],
    gpus: &[u32],
) -> Result<Option<LeaseId>, Refusal> {
    match leases::of_job(state, start.job).map(|it| (it.id, it.key.as_ref() == Some(&start.key))) {
        Some((id, true)) => return Ok(Some(id)),
        // The job was requeued, and the epilog of its last run was lost.
        Some((id, false)) => state.release(id, Outcome::Exited)?,
        None => {}
    }
    if let Some(maintenance) = state.ledger().maintenance() {
        return Err(conflict(format!("the node is in maintenance, {maintenance}")));
    }
    let devices = positions(state.ledger().inventory(), numbering, gpus).map_err(conflict)?;
    let mut is_ready = true;
    for &at in &devices {
        match leases::readiness(state, at) {
            Readiness::Ready => continue,
            // Slurm gives a device to one job at a time, so that job's epilog was lost.
            Readiness::InUse(earlier) => state.release(earlier, Outcome::Exited)?,
            Readiness::Pending => {
                if state.ledger().holders(at).any(|id| state.awaits_store(id)) {
                    return Err(conflict("the daemon cannot write to its store"));
                }
            }
            Readiness::Blocked(why) => return Err(conflict(why)),
        }
        is_ready = false;
    }
    is_ready.then(|| leases::open(state, start, &devices)).transpose()
}
