//! Whether a device may go to a new lease.

use std::time::SystemTime;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Occupant, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Availability {
    Ready,
    /// Its health is in doubt, so it is leased only if the others are too few.
    Degraded,
    /// Its first health check is under way.
    Checking,
    /// Its plugin is cleaning it after its last lease.
    Cleaning,
    /// It is being reset, or is kept free for that. The words follow "it is".
    Resetting(String),
    /// Processes without a lease compute on it.
    Occupied(Vec<Occupant>),
    /// With its plugin's reason.
    Unhealthy(String),
    /// With the reason that its plugin or the inventory gives.
    Withheld(String),
    Drained(Drain),
    /// `devices.exclude` names it.
    Excluded,
    /// `devices.allow` does not name it.
    NotAllowed,
}

impl Availability {
    pub fn is_leasable(&self) -> bool {
        matches!(self, Self::Ready | Self::Degraded)
    }

    /// Whether it stays out of use until somebody acts, so that no request should wait for it.
    pub fn is_out(&self) -> bool {
        use Availability::{Checking, Cleaning, Occupied, Resetting};
        !self.is_leasable() && !matches!(self, Checking | Cleaning | Resetting(_) | Occupied(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Drain {
    pub user: String,
    pub note: Option<String>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub since: SystemTime,
}

/// A drain of the whole node.
pub type Maintenance = Drain;

/// Maintenance that is scheduled ahead. Its times are by the wall clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MaintenanceWindow {
    pub user: String,
    pub note: Option<String>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub start: SystemTime,
    /// Null if it lasts until an admin ends it.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub end: Option<SystemTime>,
}
