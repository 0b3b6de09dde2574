//! The requests of `hostler slurm`: Slurm's configuration, and its prologs and epilog.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hostler_core::{DeviceId, LeaseId};
use hyper::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Client, Error, Problem};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmQuery {
    /// Ask slurmctld first, which takes a while if it is down.
    pub ask: bool,
}

/// What Slurm's configuration should say about the node as it is now.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SlurmSetup {
    pub node: String,
    pub conf_dir: PathBuf,
    pub bin_dir: PathBuf,
    /// The text of `gres.conf`.
    pub gres_conf: String,
    /// The node's line in `slurm.conf`.
    pub node_line: String,
    /// What the operator should know, such as why a device is left out.
    pub notes: Vec<String>,
    /// Where Slurm's configuration and the node differ.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSlurmJob {
    pub job: u32,
    pub uid: u32,
    /// The indexes in `SLURM_JOB_GPUS`.
    pub gpus: Vec<u32>,
    /// Names this run of the job. A request with the same key returns the same lease.
    pub key: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SlurmJob {
    /// Null if the job has no lease.
    pub lease: Option<LeaseId>,
    /// Whether Slurm keeps the job to its devices.
    pub confined: bool,
    pub devices: Vec<SlurmDevice>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SlurmDevice {
    pub id: DeviceId,
    /// Slurm's index for it. Null if `gres.conf` no longer lists it.
    pub index: Option<u32>,
    /// A device node that only this device has.
    pub node: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SlurmStep {
    /// Those of the job's devices that the task has.
    pub devices: Vec<DeviceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SlurmVariables {
    /// Null removes a variable.
    pub variables: BTreeMap<String, Option<String>>,
    pub warnings: Vec<String>,
}

impl Client {
    pub async fn slurm_setup(&mut self, ask: bool) -> Result<SlurmSetup, Error> {
        self.without_body(Method::GET, &format!("/v1/slurm?ask={ask}")).await
    }

    pub async fn slurm_start(&mut self, new: &NewSlurmJob) -> Result<SlurmJob, Error> {
        self.post("/v1/slurm/jobs", new).await
    }

    pub async fn slurm_job(&mut self, job: u32) -> Result<SlurmJob, Error> {
        self.without_body(Method::GET, &format!("/v1/slurm/jobs/{job}")).await
    }

    pub async fn slurm_variables(
        &mut self,
        job: u32,
        step: &SlurmStep,
    ) -> Result<SlurmVariables, Error> {
        self.post(&format!("/v1/slurm/jobs/{job}/variables"), step).await
    }

    pub async fn slurm_end(&mut self, job: u32) -> Result<SlurmJob, Error> {
        self.without_body(Method::DELETE, &format!("/v1/slurm/jobs/{job}")).await
    }
}
