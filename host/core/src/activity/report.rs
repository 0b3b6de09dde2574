//! What is reported of how devices are used.

use std::time::SystemTime;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::words::words;
use crate::{DeviceId, Timestamp};

/// What a lease uses of one device. A figure that is not known is absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeviceUse {
    pub device: DeviceId,
    /// The utilisation by the lease's own processes, from 0 to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub utilisation: Option<f64>,
    /// The memory that the lease's own processes use, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// The highest `memory` of any reading so far.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_memory: Option<u64>,
    /// The time weighted by utilisation: a minute at 50% counts as 30 seconds.
    pub used_seconds: f64,
    /// For how long its utilisation was known.
    pub measured_seconds: f64,
    /// True if the lease's mean utilisation over the idle window is below the threshold.
    pub idle: bool,
    /// True if the lease uses more memory than its share allows.
    pub overrun: bool,
}

/// A lease that leaves all its devices idle, or one idle device of a lease.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Idle {
    /// When it was found to be idle, which is one idle window after it stopped working.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub warned: SystemTime,
    /// When it will be reclaimed, if it stays idle.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub reclaim: Option<SystemTime>,
}

words! {
    #[derive(Default)]
    UsageBy {
        #[default]
        User = "user",
        Queue = "queue",
        Device = "device",
        /// A container of Kubernetes, YARN, podman or Docker. Other leases are left out.
        Workload = "workload",
        /// The Kubernetes namespace of a pod.
        Namespace = "namespace",
        /// The YARN application of a container.
        Application = "application",
    }
}

/// The usage of one resource by one user, queue, device or workload. Hours of different resources
/// are never added up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    /// For a device, its id.
    pub name: String,
    /// For a device that still exists, its short name, like `gpu 3`.
    pub label: Option<String>,
    pub resource: String,
    pub leases: u64,
    /// A share counts as its fraction.
    pub held_hours: f64,
    /// The part of `held_hours` in which utilisation was known.
    pub measured_hours: f64,
    /// The hours weighted by utilisation. Null if utilisation was never known.
    pub used_hours: Option<f64>,
}
