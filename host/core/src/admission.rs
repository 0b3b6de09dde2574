//! What an admission plugin is shown, and what it may answer.
//!
//! The fields are documented in `wit/admission.wit`.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::words::words;
use crate::{Device, DeviceId, LocalTime, Request, Requester};

words! {
    /// The way in which somebody asks for a lease, or for more of one.
    ApplicationKind {
        Job = "job",
        Reservation = "reservation",
        Booking = "booking",
        Container = "container",
        Submission = "submission",
        Attempt = "attempt",
        Extension = "extension",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Application {
    pub kind: ApplicationKind,
    pub requester: Requester,
    pub admin: bool,
    pub starts: LocalTime,
    pub request: Request,
    /// The positions of the devices that the request may no longer have.
    pub ruled_out: Vec<usize>,
    pub jobs: u32,
}

impl Application {
    /// For one job, of a user who is no admin.
    pub fn new(requester: Requester, request: Request, starts: LocalTime) -> Self {
        let kind = ApplicationKind::Job;
        Self { kind, requester, admin: false, starts, request, ruled_out: Vec::new(), jobs: 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Accept,
    Refuse(String),
    Narrow(Narrowing),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Narrowing {
    pub reason: String,
    pub queue: Option<String>,
    pub time: Option<Duration>,
    pub only: Option<BTreeSet<DeviceId>>,
    pub except: BTreeSet<DeviceId>,
}

impl Request {
    /// Whether the admission plugins have left it this device.
    pub fn may_have(&self, device: &Device) -> bool {
        self.ruled_out_by(device).is_none()
    }

    /// The first admission plugin that keeps it from this device.
    pub(crate) fn ruled_out_by(&self, device: &Device) -> Option<&str> {
        let mut all = self.restrictions.iter();
        all.find(|it| !it.allows(&device.id, device.parent.as_ref())).map(|it| &*it.plugin)
    }
}
