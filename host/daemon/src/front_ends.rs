//! Wires the front ends to the engine. Each also has a table in `config`, and may have routes.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostler_api::{Code, Problem, Refusal};
use hostler_batch::Batch;
use hostler_containers::Containers;
use hostler_core::Lease;
use hostler_dra::Dra;
use hostler_engine::{Engine, Error};
use hostler_kubernetes::DevicePlugin;
use hostler_linux::Job;
use hostler_slurm::Slurm;
use hostler_yarn::Yarn;

use crate::config::Config;

pub struct FrontEnds {
    pub batch: Arc<Batch>,
    pub containers: Containers,
    pub dra: Dra,
    kubernetes: Arc<DevicePlugin>,
    pub slurm: Arc<Slurm>,
    pub yarn: Arc<Yarn>,
}

impl FrontEnds {
    pub fn new(engine: &Arc<Engine>) -> Result<Self, Error> {
        let kubernetes = DevicePlugin::new(engine)?;
        Ok(Self {
            batch: Batch::new(engine)?,
            containers: Containers::new(engine)?,
            dra: Dra::new(engine, &kubernetes)?,
            kubernetes,
            slurm: Slurm::new(engine),
            yarn: Yarn::new(engine)?,
        })
    }

    /// The front ends apply the change when the engine is next configured.
    pub fn configure(&self, config: &Config) {
        self.containers.configure(config.containers.clone());
        self.dra.configure(config.kubernetes.clone());
        self.kubernetes.configure(config.kubernetes.clone());
        self.slurm.configure(config.slurm.clone());
        self.yarn.configure(config.yarn.clone());
    }

    /// Returns once the engine may grant devices.
    pub async fn start(&self) {
        self.batch.start_tasks();
        self.containers.start().await;
        hostler_kubernetes::start(&self.kubernetes).await;
        self.dra.start().await;
        tokio::spawn(self.slurm.clone().watch());
        self.yarn.start_tasks();
    }

    /// Two front ends may report the same problem with the driver's files, so this is a set.
    pub fn problems(&self) -> BTreeSet<Problem> {
        let of_specs =
            self.containers.specs.problems().into_iter().chain(self.yarn.specs.problems());
        of_specs.chain(self.kubernetes.problems()).chain(self.dra.problems()).collect()
    }

    /// Refuses to let a process enter a lease that has to be entered through its front end.
    pub fn check_enter(&self, lease: &Lease) -> Result<(), Refusal> {
        hostler_batch::require_not_submitted(lease)?;
        hostler_yarn::require_not_container(lease)
    }

    /// Refuses to release a lease that a front end will end by itself.
    pub fn check_release(&self, lease: &Lease) -> Result<(), Refusal> {
        self.slurm.check_release(lease)?;
        if self.kubernetes.is_listed(lease.id) || self.dra.holds(lease) {
            let why =
                format!("lease {} ends with its pod, {}; delete that", lease.id, lease.holder());
            return Err(Refusal::new(Code::Conflict, why));
        }
        Ok(())
    }
}

/// Returns a front end's warning for the user of a job.
pub fn warning(lease: &Lease, job: &Job) -> Option<String> {
    hostler_containers::warning(lease, job)
}
