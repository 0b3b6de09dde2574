//! What the scheduler is told of a device.

use k8s_openapi::api::resource::v1::{CounterSet, Device};

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Fit,
    /// It is listed last, so that the scheduler takes it last.
    Degraded,
    Unavailable,
    Occupied,
    Drained,
    Maintenance,
    Unhealthy,
}

impl Standing {
    /// The name of its taint, if no claim may have the device.
    pub fn taint(self) -> Option<&'static str> {
        match self {
            Self::Fit | Self::Degraded => None,
            Self::Unavailable => Some("unavailable"),
            Self::Occupied => Some("occupied"),
            Self::Drained => Some("drained"),
            Self::Maintenance => Some("maintenance"),
            Self::Unhealthy => Some("unhealthy"),
        }
    }
}

#[derive(Clone)]
pub struct Offer {
    pub device: Device,
    /// `None` while a check is under way.
    pub standing: Option<Standing>,
}

#[derive(Clone, Default)]
pub struct Pool {
    /// What the devices consume, if they are a card and its possible partitions.
    pub counters: Option<CounterSet>,
    pub offers: Vec<Offer>,
}
