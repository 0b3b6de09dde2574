//! What has happened since the daemon started, which no snapshot could tell.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hostler_core::{Amount, DeviceId, Lease, Ledger, Outcome, Reset, Tally};
use hostler_linux::boot;
use prometheus_client::metrics::histogram::Histogram;

use crate::clock;

/// The histograms' buckets are in seconds. Waits range from an immediate grant to a week.
const WAITS: [f64; 14] = [
    0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 900.0, 1800.0, 3600.0, 7200.0, 14400.0, 28800.0, 86400.0,
    604800.0,
];
const ALLOCATIONS: [f64; 12] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0];
const PREPARATIONS: [f64; 8] = [0.01, 0.1, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0];

/// Leases within others are not counted: they come out of what is counted already.
pub struct Counters {
    pub started: SystemTime,
    pub allocations: Histogram,
    pub preparations: Histogram,
    pub queues: BTreeMap<Arc<str>, QueueCounters>,
    /// By device, and then by whether they were automatic and how they ended.
    pub resets: BTreeMap<DeviceId, BTreeMap<(bool, &'static str), u64>>,
}

pub struct QueueCounters {
    pub waits: Histogram,
    pub ended: BTreeMap<&'static str, u64>,
    /// By resource.
    pub uses: BTreeMap<String, Tally>,
    /// By resource: the device-seconds that preempted leases had held, from their grant to their end.
    pub preempted: BTreeMap<String, f64>,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            started: boot::wall_clock(),
            allocations: Histogram::new(ALLOCATIONS),
            preparations: Histogram::new(PREPARATIONS),
            queues: BTreeMap::new(),
            resets: BTreeMap::new(),
        }
    }
}

impl Default for QueueCounters {
    fn default() -> Self {
        Self {
            waits: Histogram::new(WAITS),
            ended: BTreeMap::new(),
            uses: BTreeMap::new(),
            preempted: BTreeMap::new(),
        }
    }
}

/// Returns zero if the clock has been set back.
fn seconds(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64()
}

impl Counters {
    fn of(&mut self, ledger: &Ledger, lease: &Lease) -> Option<&mut QueueCounters> {
        if lease.within.is_some() {
            return None;
        }
        Some(self.queues.entry(ledger.account(lease).queue).or_default())
    }

    /// Counts a lease that has just had its turn, if that got it a grant.
    pub(crate) fn granted(&mut self, ledger: &Ledger, lease: &Lease, took: Duration) {
        if let Some((grant, queue)) = lease.grant.as_ref().zip(self.of(ledger, lease)) {
            queue.waits.observe(seconds(lease.created, grant.time));
            self.allocations.observe(took.as_secs_f64());
        }
    }

    pub(crate) fn prepared(&mut self, lease: &Lease) {
        if let Some(grant) = &lease.grant {
            self.preparations.observe(seconds(grant.time, clock::now()));
        }
    }

    pub(crate) fn ended(&mut self, ledger: &Ledger, lease: &Lease) {
        let Some(queue) = self.of(ledger, lease) else { return };
        *queue.ended.entry(lease.outcome.unwrap_or(Outcome::Exited).word()).or_default() += 1;
        if let (Some(Outcome::Preempted), Some(grant)) = (lease.outcome, &lease.grant) {
            let ran = seconds(grant.time, clock::now());
            for held in &grant.devices {
                let sum = queue.preempted.entry(held.resource.clone()).or_default();
                *sum += ran * Amount(held.share.into()).devices();
            }
        }
    }

    pub(crate) fn reset_ended(&mut self, reset: &Reset) {
        let counts = self.resets.entry(reset.method.card.id.clone()).or_default();
        *counts.entry((reset.user.is_none(), reset.stage.word())).or_default() += 1;
    }

    /// Adds what a lease's tally for a device has gained.
    pub(crate) fn used(
        &mut self,
        ledger: &Ledger,
        lease: &Lease,
        device: &DeviceId,
        before: Tally,
        after: Tally,
    ) {
        let held = lease.devices().iter().find(|held| held.id == *device);
        if after.measured_seconds > before.measured_seconds
            && let Some((held, queue)) = held.zip(self.of(ledger, lease))
        {
            let share = Amount(held.share.into()).devices();
            let sum = queue.uses.entry(held.resource.clone()).or_default();
            sum.used_seconds += after.used_seconds - before.used_seconds;
            sum.measured_seconds += (after.measured_seconds - before.measured_seconds) * share;
        }
    }
}
