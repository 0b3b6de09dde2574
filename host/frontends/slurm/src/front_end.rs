//! What the front end knows of Slurm, and the files and cgroups that it looks at on this node.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Arc, Mutex};

use hostler_core::{Code, DeviceNumber, Lease, Refusal};
use hostler_engine::Engine;
use hostler_engine::runtime::{lock, off_thread};
use hostler_linux::deny_below;
use tokio::sync::Notify;

use crate::commands::{Node, Settings};
use crate::config::Config;
use crate::cores::Sockets;
use crate::drain::Wanted;
use crate::edition::Edition;
use crate::gres_conf::{self, Gres};
use crate::leases::job_of;
use crate::numbering::listed_nodes;

pub struct Slurm {
    pub(crate) engine: Arc<Engine>,
    config: Mutex<Option<Arc<Config>>>,
    /// `None` until the files have been read, and while the front end is off.
    pub(crate) local: Mutex<Option<Arc<Local>>>,
    pub(crate) controller: Mutex<Controller>,
    /// The cgroups that have our filter. Whoever reads the files holds this lock.
    filtered: Mutex<Vec<String>>,
    /// What slurmctld was last told. Whoever tells it holds this lock.
    pub(crate) applied: tokio::sync::Mutex<Option<Wanted>>,
    /// Has slurmctld asked at once, since the table or `gres.conf` has changed.
    pub(crate) configured: Notify,
}

/// What was last found on this node.
pub struct Local {
    /// The devices in `gres.conf`, or why that cannot be used.
    pub listed: Result<Vec<Gres>, String>,
    /// That of the last file that could be used.
    pub edition: Edition,
    pub sockets: Sockets,
    /// Why jobs can open devices that `gres.conf` does not list.
    pub unfiltered: Option<String>,
}

/// What slurmctld last said.
#[derive(Default)]
pub struct Controller {
    pub node: Option<Node>,
    pub settings: Option<Settings>,
    /// Why it could not be asked or told the last time.
    pub error: Option<String>,
}

impl Slurm {
    pub fn new(engine: &Arc<Engine>) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            config: Mutex::default(),
            local: Mutex::default(),
            controller: Mutex::default(),
            filtered: Mutex::default(),
            applied: tokio::sync::Mutex::default(),
            configured: Notify::new(),
        })
    }

    /// `None` turns the front end off.
    pub fn configure(&self, config: Option<Config>) {
        let mut current = lock(&self.config);
        if current.as_deref() != config.as_ref() {
            *current = config.map(Arc::new);
            self.configured.notify_one();
        }
    }

    pub(crate) fn config(&self) -> Result<Arc<Config>, Refusal> {
        lock(&self.config).clone().ok_or_else(|| {
            let why = "the daemon does not serve Slurm: add a [slurm] table to its configuration";
            Refusal::new(Code::Conflict, why)
        })
    }

    /// Refuses to release a lease whose job would keep its devices.
    pub fn check_release(&self, lease: &Lease) -> Result<(), Refusal> {
        match job_of(lease) {
            Some(job) if lease.outcome.is_none() && self.config().is_ok() => {
                let why = format!("lease {} ends with its Slurm job: scancel {job}", lease.id);
                Err(Refusal::new(Code::Conflict, why))
            }
            _ => Ok(()),
        }
    }

    /// Reads `gres.conf` and the CPUs, and denies Slurm's jobs every device that is not listed.
    pub(crate) async fn look(self: &Arc<Self>, config: &Arc<Config>) -> Arc<Local> {
        let (slurm, config) = (self.clone(), config.clone());
        off_thread(move || {
            let mut filtered = lock(&slurm.filtered);
            let before = lock(&slurm.local).as_ref().map(|it| it.edition.clone());
            let (listed, edition) = match read_gres_conf(&config, before.as_ref()) {
                Ok((listed, edition)) => (Ok(listed), edition),
                Err(why) => (Err(why), before.clone().unwrap_or_default()),
            };
            // Not the inventory's nodes alone, which are none just after the daemon's start.
            let denied = {
                let (state, listed) = (slurm.engine.state(), listed.as_deref().unwrap_or_default());
                let inventory = state.ledger().inventory();
                &(state.isolation.guarded() | inventory.guarded())
                    - &listed_nodes(inventory, listed)
            };
            // A running job keeps its devices, whatever happens to the file or to their owner.
            let denied = &denied - &slurm.leased_nodes();
            let unfiltered = filter(&mut filtered, &config.all_cgroups(), &denied).err();
            let sockets = Sockets::read(&slurm.engine.settings().discovery.root);
            let local = Arc::new(Local { listed, edition, sockets, unfiltered });
            *lock(&slurm.local) = Some(local.clone());
            if before.is_some_and(|before| before != local.edition) {
                slurm.configured.notify_one();
            }
            local
        })
        .await
    }

    /// Whether slurmd has an older `gres.conf`, by what slurmctld last said.
    pub(crate) fn is_unread(&self, local: &Local) -> bool {
        lock(&self.controller).node.as_ref().is_some_and(|node| local.edition.is_unread_on(node))
    }

    fn leased_nodes(&self) -> BTreeSet<DeviceNumber> {
        let state = self.engine.state();
        let own = state.ledger().external_leases().filter(|lease| job_of(lease).is_some());
        own.flat_map(Lease::nodes).filter_map(|node| node.number).collect()
    }

    /// Takes our filter off Slurm's cgroups, once the front end is off.
    pub(crate) async fn forget(self: &Arc<Self>) {
        *lock(&self.controller) = Controller::default();
        if lock(&self.local).take().is_some() {
            let slurm = self.clone();
            drop(
                off_thread(move || filter(&mut lock(&slurm.filtered), &[], &BTreeSet::new())).await,
            );
        }
    }
}

fn read_gres_conf(
    config: &Config,
    before: Option<&Edition>,
) -> Result<(Vec<Gres>, Edition), String> {
    let (file, node) = (config.conf_dir.join("gres.conf"), config.node_name());
    let read = fs::read(&file).and_then(|bytes| Ok((bytes, fs::metadata(&file)?)));
    let (bytes, times) = read.map_err(|why| format!("cannot read {}: {why}", file.display()))?;
    let text = String::from_utf8_lossy(&bytes);
    let listed = gres_conf::parse(&text, &node)
        .map_err(|why| format!("cannot use {}: {why}", file.display()))?;
    let edition = Edition::new(before, &listed, &times, gres_conf::is_ours(&text, &node));
    Ok((listed, edition))
}

/// Slurm allows every device that it does not know. Our filter is on an ancestor of its jobs'
/// cgroups, where it applies beside Slurm's own.
fn filter(
    filtered: &mut Vec<String>,
    cgroups: &[String],
    denied: &BTreeSet<DeviceNumber>,
) -> Result<(), String> {
    for earlier in std::mem::replace(filtered, cgroups.to_vec()) {
        if !cgroups.contains(&earlier)
            && let Err(error) = deny_below(&earlier, &BTreeSet::new())
        {
            tracing::warn!("{error}");
        }
    }
    let outcomes = Vec::from_iter(cgroups.iter().map(|cgroup| deny_below(cgroup, denied)));
    if denied.is_empty() || cgroups.is_empty() {
        return Ok(());
    }
    match outcomes.into_iter().collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.contains(&true) => Ok(()),
        Ok(_) => Err("no cgroup in slurm.cgroups exists".into()),
        Err(error) => Err(error.to_string()),
    }
}
