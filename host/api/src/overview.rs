//! The answers that a live view of the node reads.

use std::collections::BTreeMap;
use std::time::SystemTime;

use hostler_core::{DeviceId, LeaseId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Backlog, Lease, Plugin, Status};

/// The node in one answer, whose size does not grow with the queue.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    /// When the overview was made. Callers share one overview, so it may be a few seconds old.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub time: SystemTime,
    /// The machine's host name.
    pub node: String,
    /// It lists every lease that has a device, the first waiting leases by position, the bookings
    /// that begin next, and the oldest of the others. Of the backlog, it lists the oldest submissions.
    pub status: Status,
    /// What each of those leases and submissions asked for, in words like `2 GPUs`.
    pub wants: BTreeMap<LeaseId, String>,
    /// How many leases are waiting, including those that are not listed.
    pub waiting: usize,
    /// Since when the request that has waited longest waits, whether or not it is listed.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub waiting_since: Option<SystemTime>,
    /// How many leases are neither waiting nor booked, including those that are not listed.
    pub granted: usize,
    /// How many bookings have yet to begin, including those that are not listed.
    #[serde(default)]
    pub booked: usize,
    pub backlog: BacklogTotals,
    /// The devices that a waiter has preempted jobs for, and those that have no holder but are held
    /// back. Each comes with the waiting lease that it is kept for.
    pub kept: BTreeMap<DeviceId, LeaseId>,
    /// What the operator can do about each device that is faulty, drained or occupied.
    pub advice: BTreeMap<DeviceId, String>,
    pub plugins: Vec<Plugin>,
}

/// The submitted jobs that have no lease yet, including those that are not listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BacklogTotals {
    pub submissions: usize,
    /// How many of their jobs are waiting.
    pub waiting: u64,
    /// How many of their jobs are held.
    pub held: u64,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WaiterFilter {
    /// Words, each of which must be a waiter's id, or part of its holder, its job's name, its queue
    /// or what it wants. Case does not matter.
    pub search: String,
}

/// The first waiters that a search found.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Waiters {
    /// In the order of their positions.
    pub leases: Vec<Lease>,
    /// The submissions that have jobs without a lease, oldest first.
    pub backlog: Vec<Backlog>,
    /// What each lease and submission asked for, in words like `2 GPUs`.
    pub wants: BTreeMap<LeaseId, String>,
    /// How many leases and submissions were found, including those that are not listed.
    pub matches: usize,
}

/// How the devices reach each other.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Topology {
    pub devices: Vec<DeviceId>,
    pub links: Vec<Link>,
    /// The devices and pairs whose links are slower than they claim, the slowest first.
    #[serde(default)]
    pub slow: Vec<SlowLink>,
    /// The figures of the configuration's `[bandwidth]` that count, one for each pair.
    #[serde(default)]
    pub measured: Vec<Measurement>,
}

/// A card whose own links are slow, or a pair that was measured to be.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SlowLink {
    /// One or two positions in `devices`.
    pub devices: Vec<usize>,
    /// What placement counts it for, as a percentage of full speed.
    pub percent: u8,
    pub reason: String,
}

/// What the operator has measured between two devices.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Measurement {
    /// The lower of their positions in `devices`.
    pub a: usize,
    /// The higher of their positions in `devices`.
    pub b: usize,
    /// In megabytes per second, in the slower direction.
    pub bandwidth: u32,
}

/// A link between two devices, which works in both directions.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Link {
    /// The position of one end in `devices`.
    pub a: usize,
    /// The position of the other end in `devices`.
    pub b: usize,
    /// A path over PCIe, like `pcie-switch`, or a vendor's fabric, like `nvlink`.
    pub kind: String,
    /// How many such links are bonded.
    pub count: u32,
    /// The bandwidth of the bonded links together, in megabytes per second in one direction.
    pub bandwidth: Option<u32>,
    /// The bandwidth that placement policies are told, which is lower if the pair is slow.
    #[serde(default)]
    pub present_bandwidth: Option<u32>,
}

/// Recent samples of utilisation, oldest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UtilisationHistory {
    /// The usual time between two samples.
    pub step_ms: u64,
    /// When each sample was taken, in milliseconds since 1970.
    pub times_ms: Vec<u64>,
    /// A ratio from 0 to 1 for each time, or null if it was not known. A partitioned card that is
    /// measured as a whole is listed under the id of its partitions' parent.
    pub devices: BTreeMap<DeviceId, Vec<Option<f32>>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UtilisationFilter {
    /// Only this many of the latest samples.
    pub last: Option<usize>,
}
