//! The front end for podman and Docker.
//!
//! CDI specs give each device a name, with a hook. The runtime calls that hook before it starts a
//! container, and the container then becomes the job of a lease.

mod config;
mod leases;
mod specs;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use config::{Config, NAME};
use hostler_api::{NewContainer, Refusal};
use hostler_cdi::{LEASE, SpecWriter, qualified};
use hostler_core::LeaseId;
use hostler_engine::accounts::Account;
use hostler_engine::{Engine, Error};
pub use leases::warning;
use specs::Specs;

/// Holds the CDI name of a job's own devices.
const VARIABLE: &str = "HOSTLER_CDI_DEVICE";

pub struct Containers {
    engine: Arc<Engine>,
    pub specs: Arc<SpecWriter<Specs>>,
}

impl Containers {
    pub fn new(engine: &Arc<Engine>) -> Result<Self, Error> {
        Ok(Self { engine: engine.clone(), specs: SpecWriter::new(engine, Specs::new(engine))? })
    }

    /// `None` turns the front end off.
    pub fn configure(&self, config: Option<Config>) {
        self.specs.source.config.send_replace(config);
    }

    /// Returns once the specs are on the disk.
    pub async fn start(&self) {
        self.specs.settle().await;
        tokio::spawn(self.specs.clone().run());
    }

    /// Gives a container its lease. The hook of each device asks, and all get the same lease.
    pub async fn lease(
        &self,
        account: Account,
        socket: Arc<OwnedFd>,
        new: NewContainer,
    ) -> Result<LeaseId, Refusal> {
        leases::lease(&self.engine, self.specs.source.config.subscribe(), account, socket, new)
            .await
    }

    /// Puts the name of lease `id` among the variables that are about to be handed out, once a
    /// runtime can look it up.
    pub async fn add_variable(&self, id: LeaseId, shown: &mut hostler_api::Lease) {
        let Some(variables) = &mut shown.environment else { return };
        let mut name = None;
        if self.specs.source.lease_ids().contains(&id) {
            if self.specs.has_written(id).await {
                name = Some(qualified(LEASE, &id.to_string()));
            } else {
                let why = format!("{VARIABLE} is not set, since lease {id} has no CDI spec");
                shown.warnings.push(format!("{why}; `hostler doctor` says why"));
            }
        }
        variables.insert(VARIABLE.into(), name);
    }
}
