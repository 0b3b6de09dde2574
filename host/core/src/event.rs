//! The entries of the event log.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::words::words;
use crate::{Condition, DeviceId, Drain, Ending, Lease, LeaseId, Occupant, Outcome, Request};

words! {
    EventKind {
        /// A device's condition changed, or its plugin has something to tell.
        Health = "health",
        /// A device appeared or vanished.
        Device = "device",
        Lease = "lease",
        Plugin = "plugin",
        /// The configuration was reloaded, or refused.
        Config = "config",
        /// A drain, a cleared fault, or maintenance.
        Operator = "operator",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// What it is about, as the subject of a sentence: `lease 5 (alice)`, or `gpu 3`.
    pub subject: String,
    pub details: EventDetails,
    /// The request of its `details` in words, with the labels that its devices had at the time.
    pub wants: Option<String>,
    pub devices: Vec<DeviceId>,
    pub lease: Option<LeaseId>,
    pub plugin: Option<String>,
}

/// What happened. A later daemon may have more types.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum EventDetails {
    LeaseQueued {
        request: Request,
    },
    /// With the labels of the devices that are being prepared.
    LeasePreparing {
        prepared: Vec<String>,
    },
    LeaseGranted {
        request: Request,
        reason: String,
        reservation: bool,
    },
    /// `period` is in words, in the node's time zone.
    LeaseBooked {
        request: Request,
        period: String,
    },
    /// A waiter has preempted these leases, and gets their devices once they are gone.
    LeasePreempts {
        victims: Vec<LeaseId>,
    },
    LeaseReordered {
        priority: i32,
        front: bool,
        user: String,
    },
    LeaseExtended {
        added_ms: u64,
        time_ms: u64,
        user: String,
    },
    /// A reservation has given back the idle devices with these labels. The lease `releasing` has
    /// them until they are free.
    LeaseShrunk {
        given: Vec<String>,
        releasing: LeaseId,
    },
    /// A cluster manager has said which workload an external lease is for.
    LeaseNamed {
        workload: String,
    },
    /// Something that its user should know, such as that it is idle.
    LeaseWarning {
        warning: String,
        /// `idle` or `overran` if it is about how the lease uses its devices.
        #[serde(default)]
        cause: Option<Outcome>,
    },
    LeaseEnded {
        #[serde(flatten)]
        ending: Ending,
    },
    DevicesFound {
        count: usize,
    },
    DeviceAppeared,
    DeviceVanished,
    /// Without a reason, it is no longer withheld.
    DeviceWithheld {
        reason: Option<String>,
    },
    DeviceRenamed {
        ids: Vec<DeviceId>,
    },
    /// Without occupants, it is no longer occupied.
    DeviceOccupied {
        occupants: Vec<Occupant>,
    },
    /// A plugin has written to an attribute of the device, or made an ioctl on it, during a step.
    /// `action` is in words.
    DeviceControlled {
        step: String,
        action: String,
        error: Option<String>,
    },
    /// A card's mode was changed, or a part was made or removed. `step` is in words, like `make
    /// 1g.10gb at slot 6`. Without a `waiter`, it was for the card's layout or to tidy up.
    DeviceRepartitioned {
        step: String,
        waiter: Option<LeaseId>,
        error: Option<String>,
    },
    /// Without a layout, the card's layout is no longer kept.
    LayoutSet {
        layout: Option<String>,
        user: String,
    },
    HealthChanged {
        health: Condition,
        reason: Option<String>,
    },
    /// A plugin's own words about a device.
    HealthNote {
        note: String,
    },
    Drained {
        #[serde(flatten)]
        drain: Drain,
    },
    Undrained {
        user: String,
    },
    FaultsCleared {
        user: String,
    },
    ResetReported {
        user: String,
    },
    /// Without a user, the daemon ordered it. `companions` are the labels of the devices that are
    /// reset with it.
    ResetOrdered {
        user: Option<String>,
        companions: Vec<String>,
    },
    ResetBegun,
    /// Without an error, the checks after it found no lasting fault.
    ResetEnded {
        error: Option<String>,
    },
    /// Without a user, its reason has gone.
    ResetCancelled {
        user: Option<String>,
    },
    /// `period` is in words, in the node's time zone.
    MaintenanceScheduled {
        user: String,
        period: String,
    },
    MaintenanceCancelled {
        user: String,
    },
    MaintenanceBegun {
        user: String,
    },
    MaintenanceEnded {
        user: String,
    },
    PluginLoaded {
        name: String,
        version: String,
        digest: String,
    },
    PluginRefused {
        reason: String,
    },
    PluginRemoved,
    /// With the keys that have changed, and those that wait for a restart.
    ConfigReloaded {
        changed: Vec<String>,
        needs_restart: Vec<String>,
    },
    ConfigRefused {
        reason: String,
    },
}

impl Event {
    pub fn new(subject: impl Into<String>, details: EventDetails) -> Self {
        let subject = subject.into();
        Self { subject, details, wants: None, devices: Vec::new(), lease: None, plugin: None }
    }

    pub fn of_lease(lease: &Lease, details: EventDetails) -> Self {
        let event = Self::new(lease.label(), details).on(lease.devices().iter().map(|it| &it.id));
        Self { lease: Some(lease.id), ..event }
    }

    pub fn on<'a>(self, devices: impl IntoIterator<Item = &'a DeviceId>) -> Self {
        Self { devices: devices.into_iter().cloned().collect(), ..self }
    }

    pub fn by<'a>(self, plugin: impl Into<Option<&'a str>>) -> Self {
        Self { plugin: plugin.into().map(Into::into), ..self }
    }

    pub fn kind(&self) -> EventKind {
        use EventDetails::*;
        match self.details {
            LeaseQueued { .. }
            | LeasePreparing { .. }
            | LeaseGranted { .. }
            | LeaseBooked { .. }
            | LeasePreempts { .. }
            | LeaseReordered { .. }
            | LeaseExtended { .. }
            | LeaseShrunk { .. }
            | LeaseNamed { .. }
            | LeaseWarning { .. }
            | LeaseEnded { .. } => EventKind::Lease,
            DevicesFound { .. }
            | DeviceAppeared
            | DeviceVanished
            | DeviceWithheld { .. }
            | DeviceRenamed { .. }
            | DeviceControlled { .. }
            | DeviceRepartitioned { .. }
            | DeviceOccupied { .. } => EventKind::Device,
            HealthChanged { .. } | HealthNote { .. } => EventKind::Health,
            ResetOrdered { user: Some(_), .. } | ResetCancelled { user: Some(_) } => {
                EventKind::Operator
            }
            ResetOrdered { .. } | ResetBegun | ResetEnded { .. } | ResetCancelled { .. } => {
                EventKind::Health
            }
            Drained { .. }
            | LayoutSet { .. }
            | Undrained { .. }
            | FaultsCleared { .. }
            | ResetReported { .. }
            | MaintenanceScheduled { .. }
            | MaintenanceCancelled { .. }
            | MaintenanceBegun { .. }
            | MaintenanceEnded { .. } => EventKind::Operator,
            PluginLoaded { .. } | PluginRefused { .. } | PluginRemoved => EventKind::Plugin,
            ConfigReloaded { .. } | ConfigRefused { .. } => EventKind::Config,
        }
    }
}
