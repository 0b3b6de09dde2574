//! What a policy learns from the fake machine, and the records for an admission plugin's tests.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Machine, STATE};
use crate::Device;
use crate::admission::{Request, Want};
use crate::context::{Holding, LocalTime, Requester};

/// Monday 2024-01-01 00:00 in UTC.
const MONDAY: i64 = 1_704_067_200;

#[derive(Default)]
pub(super) struct Facts {
    requesters: Vec<Requester>,
    now: Option<LocalTime>,
    devices: Vec<Device>,
    version: u64,
    holdings: Vec<Holding>,
    readings: BTreeMap<String, Vec<Option<f64>>>,
}

impl Machine {
    /// Who asks: one for `place`, and one for each waiter for `order`.
    pub fn requesters(&self, requesters: &[Requester]) -> &Self {
        self.change_facts(|facts| facts.requesters = requesters.into())
    }

    /// The time from now on. Until then it is noon.
    pub fn now(&self, now: LocalTime) -> &Self {
        self.change_facts(|facts| facts.now = Some(now))
    }

    /// The devices that `context::devices` gives.
    pub fn devices(&self, devices: Vec<Device>) -> &Self {
        // The SDK's copy of the devices outlives a machine, so no two may have the same version.
        static VERSIONS: AtomicU64 = AtomicU64::new(1);
        let version = VERSIONS.fetch_add(1, Ordering::Relaxed);
        let devices = super::topology(devices, []).devices;
        self.change_facts(|facts| (facts.devices, facts.version) = (devices, version))
    }

    /// Adds a lease of the whole device at a position, in the queue `default`.
    pub fn holding(&self, device: u32, user: &str) -> &Self {
        self.change_facts(|facts| {
            facts.holdings.push(Holding {
                device,
                lease: facts.holdings.len() as u64 + 1,
                user: user.into(),
                queue: "default".into(),
                share: 1000,
                time_left_ms: None,
                preemptible: false,
            });
            facts.holdings.sort_by_key(|holding| holding.device);
        })
    }

    /// Each device's reading of this name, by position.
    pub fn readings(&self, name: &str, values: &[Option<f64>]) -> &Self {
        self.change_facts(|facts| drop(facts.readings.insert(name.into(), values.into())))
    }

    fn change_facts(&self, change: impl FnOnce(&mut Facts)) -> &Self {
        STATE.with_borrow_mut(|state| change(&mut state.facts));
        self
    }
}

/// A user in the queue `default`, whose job has no name, time limit or options.
pub fn requester(user: &str, groups: &[&str]) -> Requester {
    Requester {
        user: user.into(),
        uid: 1000,
        groups: groups.iter().map(|&group| group.into()).collect(),
        queue: "default".into(),
        job_name: None,
        time_limit_ms: None,
        options: Vec::new(),
        attributes: Vec::new(),
    }
}

/// A time on Monday 2024-01-01, in UTC.
pub fn local_time(hour: u8, minute: u8) -> LocalTime {
    let unix_seconds = MONDAY + i64::from(hour) * 3600 + i64::from(minute) * 60;
    LocalTime { year: 2024, month: 1, day: 1, weekday: 1, hour, minute, second: 0, unix_seconds }
}

/// What `admit` gets for a job that wants this many GPUs, at the machine's time.
pub fn admission_request(requester: Requester, gpus: u32) -> Request {
    Request {
        kind: "job".into(),
        requester,
        admin: false,
        starts: now(),
        wants: vec![Want { resource: "gpu".into(), count: gpus }],
        devices: Vec::new(),
        ruled_out: Vec::new(),
        attributes: Vec::new(),
    }
}

// The host's import, with the signatures of the generated one.

pub fn requesters() -> Vec<Requester> {
    STATE.with_borrow(|state| state.facts.requesters.clone())
}

pub fn now() -> LocalTime {
    STATE.with_borrow(|state| state.facts.now).unwrap_or(local_time(12, 0))
}

pub fn devices() -> Vec<Device> {
    STATE.with_borrow(|state| state.facts.devices.clone())
}

pub fn devices_version() -> u64 {
    STATE.with_borrow(|state| state.facts.version)
}

pub fn holdings() -> Vec<Holding> {
    STATE.with_borrow(|state| state.facts.holdings.clone())
}

pub fn readings(name: &str) -> Vec<Option<f64>> {
    STATE.with_borrow(|state| {
        let mut values = state.facts.readings.get(name).cloned().unwrap_or_default();
        values.resize(values.len().max(state.facts.devices.len()), None);
        values
    })
}
