//! What a policy may ask about the node and the requests that it decides on.
//!
//! The fields are documented in `wit/context.wit`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::tz::TimeZone;

use crate::{Inventory, Lease, LeaseId, Options, Queues, User, WHOLE};

/// For each device position, the latest readings by name.
pub type Readings = Arc<[BTreeMap<String, f64>]>;

/// A fact that the policy does not want is left empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub requesters: Vec<Requester>,
    pub now: LocalTime,
    pub inventory: Option<Arc<Inventory>>,
    pub holdings: Vec<Holding>,
    pub readings: Readings,
}

/// Which facts a policy can ask for. The others are not worth gathering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FactsWanted {
    pub requesters: bool,
    pub now: bool,
    pub devices: bool,
    pub holdings: bool,
    pub readings: bool,
}

impl FactsWanted {
    pub fn any(self) -> bool {
        self != Self::default()
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            requesters: self.requesters || other.requesters,
            now: self.now || other.now,
            devices: self.devices || other.devices,
            holdings: self.holdings || other.holdings,
            readings: self.readings || other.readings,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Requester {
    pub user: User,
    pub groups: Arc<[String]>,
    pub queue: String,
    pub job_name: Option<String>,
    pub time: Option<Duration>,
    pub options: Options,
    pub priority: i32,
    pub preemptible: bool,
}

impl Requester {
    pub fn of(Lease { user, terms, request, .. }: &Lease) -> Self {
        Self {
            user: user.clone(),
            groups: terms.groups.clone(),
            queue: terms.queue.clone(),
            job_name: terms.name.clone(),
            time: terms.time,
            options: request.options.clone(),
            priority: terms.priority,
            preemptible: terms.preemptible,
        }
    }

    /// A made-up user without groups, who asks for nothing special.
    pub fn named(user: &str) -> Self {
        Self {
            user: User { uid: 1000, name: user.into() },
            groups: Arc::default(),
            queue: Queues::DEFAULT.into(),
            job_name: None,
            time: None,
            options: Options::new(),
            priority: 0,
            preemptible: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub device: usize,
    pub lease: LeaseId,
    pub user: String,
    pub queue: String,
    pub share: u32,
    pub time_left: Option<Duration>,
    pub preemptible: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalTime {
    pub civil: jiff::civil::DateTime,
    /// Since 1970 in UTC.
    pub unix_seconds: i64,
}

impl LocalTime {
    /// `time` is by the wall clock.
    pub fn new(time: SystemTime, zone: &TimeZone) -> Self {
        let time = jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX);
        Self { civil: zone.to_datetime(time), unix_seconds: time.as_second() }
    }

    /// A made-up time: this many hours after a Monday's midnight, in UTC.
    pub fn sample(hours: u64) -> Self {
        const MONDAY: Duration = Duration::from_secs(1_704_067_200);
        Self::new(SystemTime::UNIX_EPOCH + MONDAY + Duration::from_hours(hours), &TimeZone::UTC)
    }
}

impl Facts {
    /// Made-up facts, for trying a policy: `alice` of the group `lab` asks at noon, she and `bob`
    /// each hold a device, and every device but the last has readings.
    pub fn sample(inventory: &Arc<Inventory>, requesters: usize) -> Self {
        let alice = Requester {
            groups: ["lab".into()].into(),
            job_name: Some("train".into()),
            time: Some(Duration::from_hours(2)),
            ..Requester::named("alice")
        };
        let count = inventory.devices().len();
        let holding = |(device, user): (usize, &str)| Holding {
            device,
            lease: LeaseId(device as u64 + 1),
            user: user.into(),
            queue: Queues::DEFAULT.into(),
            share: WHOLE / 2,
            time_left: (device == 0).then_some(Duration::from_hours(1)),
            preemptible: false,
        };
        let readings = |at: usize| {
            let step = (at * 5 % 8) as f64;
            let all = [
                ("temperature", 35.0 + 5.0 * step),
                ("power", 60.0 + 40.0 * step),
                ("utilisation", step / 8.0),
                ("memory-used", step * 1e9),
            ];
            let known = if at + 1 < count { &all[..] } else { &[] };
            known.iter().map(|&(name, value)| (name.into(), value)).collect()
        };
        Self {
            requesters: vec![alice; requesters],
            now: LocalTime::sample(12),
            inventory: Some(inventory.clone()),
            holdings: (0..count).zip(["alice", "bob"]).map(holding).collect(),
            readings: (0..count).map(readings).collect(),
        }
    }
}
