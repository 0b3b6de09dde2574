//! Containers of YARN's Docker runtime, which are children of Docker and not of the NodeManager.
//!
//! Each lease has a CDI spec under its container's name. Docker takes the nodes, files and variables
//! from that, and calls its hook before anything of the user's runs. The hook makes the container
//! the lease's job, or fails the start if the lease has ended. So the devices are free only when the
//! kernel says that the container is gone, whatever YARN or Docker believe.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use hostler_api::{Code, DockerContainer, Problem, Refusal};
use hostler_cdi::{Draft, Entry, Hooks, Needs, SpecSource};
use hostler_core::{Input, Lease, LeaseId, LeaseState, Rejection};
use hostler_engine::accounts::Account;
use hostler_engine::error::{failed, failed_on};
use hostler_engine::runtime::off_thread;
use hostler_engine::{Engine, NodeState, admission};
use hostler_linux::boot;
use serde_json::Value;
use tokio::sync::watch;

use crate::{Config, MANAGER, Yarn, container_of};

pub struct Specs {
    engine: Arc<Engine>,
    config: watch::Receiver<Option<Config>>,
    hooks: Hooks,
}

impl SpecSource for Specs {
    const NAME: &'static str = MANAGER.name;
    const MODE: u32 = 0o644;

    fn folder(&self) -> Option<PathBuf> {
        let config = self.config.borrow();
        config.as_ref().filter(|it| it.docker).map(|it| it.spec_dir.clone())
    }

    async fn device_specs(&self) -> Vec<Draft> {
        Vec::new()
    }

    fn follow_leases(&self, specs: &mut BTreeMap<LeaseId, Draft>) -> bool {
        let mut state = self.engine.state();
        let gets_spec = |lease: &&Lease| is_dockers(lease) && lease.state() == LeaseState::Active;
        let leases = state.ledger().holding().filter(gets_spec);
        let names: BTreeMap<LeaseId, String> =
            leases.filter_map(|it| Some((it.id, container_of(it)?.clone()))).collect();
        let changed = !names.keys().eq(specs.keys());
        specs.retain(|id, _| names.contains_key(id));
        for (id, name) in names {
            specs.entry(id).or_insert_with(|| self.draft(&mut state, id, name));
        }
        changed
    }

    fn check_hooks(&self) -> (Vec<Value>, Option<Problem>) {
        (Vec::new(), if self.folder().is_some() { self.hooks.problem() } else { None })
    }
}

impl Specs {
    pub(crate) fn new(engine: &Arc<Engine>, config: watch::Receiver<Option<Config>>) -> Self {
        Self { engine: engine.clone(), config, hooks: Hooks::new(engine) }
    }

    /// The name is the container's and not the lease's, because YARN relaunches a container with
    /// `docker start`. Docker then looks the same name up again, and finds the new lease's devices.
    fn draft(&self, state: &mut NodeState, id: LeaseId, container: String) -> Draft {
        let entry = Entry {
            label: format!("lease {id}"),
            names: vec![container],
            needs: Needs::of_lease(state, id),
            hooks: vec![self.hooks.call("createRuntime", &["yarn", "attach"], &[&id.to_string()])],
        };
        Draft::new(&id.to_string(), MANAGER.name, vec![entry])
    }
}

impl Yarn {
    /// Returns an active lease's variables, once Docker can find its spec.
    pub async fn docker_variables(&self, id: LeaseId) -> Result<BTreeMap<String, String>, Refusal> {
        let needs = {
            let mut state = self.engine.state();
            require_startable(&state, id)?;
            Needs::of_lease(&mut state, id)
        };
        let needs = needs.map_err(|why| failed(format!("cannot start lease {id}: {why}")))?;
        if !self.specs.has_written(id).await {
            // The problems of a lease's spec are forgotten when the lease ends, as it is about to.
            let problems = self.specs.problems().into_iter().map(|it| format!(": {it}"));
            let why =
                format!("lease {id} has no CDI spec for Docker{}", String::from_iter(problems));
            return Err(Refusal::new(Code::Conflict, why));
        }
        Ok(needs.variables)
    }

    /// Makes a container that Docker is about to start the job of its lease.
    pub async fn attach(
        &self,
        account: &Account,
        socket: Arc<OwnedFd>,
        id: LeaseId,
        container: DockerContainer,
    ) -> Result<(), Refusal> {
        // Everybody can read the spec, and name it to a rootless engine of their own.
        if !account.admin {
            let why = format!("only the Docker daemon that YARN uses may start lease {id}");
            return Err(Refusal::new(Code::Forbidden, why));
        }
        let (isolator, uid, pid) = (self.engine.isolator.clone(), account.user.uid, container.pid);
        let found = off_thread(move || isolator.container(socket.as_fd(), uid, &container.id, pid));
        let caller = found.await.map_err(|error| failed_on(Some(pid), error))?;
        {
            let state = self.engine.state();
            require_startable(&state, id)?;
            // The hook asks again if the daemon restarted before it had answered.
            let process = caller.process().id();
            if state.isolation.job(id).is_some_and(|job| job.record().process == process) {
                return Ok(());
            }
            admission::require_vacant(&state, id)?;
        }
        admission::confine(&self.engine, id, caller, move |_| Ok(Input::Attach(id))).await
    }
}

/// Keeps the leases whose containers Docker has yet to start, since it may pull an image for longer
/// than `leases.enter-within`. Call it when the NodeManager, which ends such leases, is heard from.
pub(crate) fn renew_unstarted(state: &mut NodeState) {
    let (now, period) = (boot::uptime(), state.settings.leases.enter_within);
    let is_due = |lease: &&Lease| {
        is_dockers(lease)
            && !lease.has_job()
            && lease.outcome.is_none()
            && lease.expires.is_some_and(|expires| expires < now.after(period / 2))
    };
    for lease in Vec::from_iter(state.ledger().leases().filter(is_due).cloned()) {
        let renewed = Lease { expires: Some(now.after(period)), ..lease };
        // If the store fails, the next round tries again.
        let _ = state.handle(Input::Update(renewed, None));
    }
}

/// Refuses a container that could not be given its devices.
pub(crate) fn check(config: &Config, container: &str) -> Result<(), Refusal> {
    if !config.docker {
        let why = "containers of YARN's Docker runtime get devices only with yarn.docker = true";
        return Err(Refusal::new(Code::Impossible, why));
    }
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric());
    if !container.split('_').all(is_word) {
        let why = "a Docker container's name is letters and digits, joined by underscores";
        return Err(Refusal::new(Code::Invalid, why));
    }
    Ok(())
}

fn is_dockers(lease: &Lease) -> bool {
    lease.is_container() && container_of(lease).is_some()
}

fn require_startable(state: &NodeState, id: LeaseId) -> Result<(), Refusal> {
    let lease = state.lease(id)?;
    let why = match lease.state() {
        _ if !is_dockers(lease) => format!("lease {id} is not for YARN's Docker runtime"),
        LeaseState::Active => return Ok(()),
        LeaseState::Releasing => return Err(Rejection::Ended(id, lease.ending()).into()),
        other => format!("lease {id} is still {other}"),
    };
    Err(Refusal::new(Code::Conflict, why))
}
