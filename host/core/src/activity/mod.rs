//! How much of a device a lease really uses.

mod finding;
mod idleness;
mod report;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;
use std::time::Duration;

pub use finding::IdleFinding;
pub use idleness::{IdleRule, Window};
pub use report::{DeviceUse, Idle, UsageBy, UsageRow};
pub use watch::{IdleResponse, IdleWatch, Reclaim, SpareDevices};

use crate::{Reading, Uptime};

const UTILISATION: &str = "utilisation";
const MEMORY: &str = "memory-used";

/// What is known of one device at one moment.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSample<'a> {
    pub readings: &'a [Reading],
    /// The processes that compute on it, if its driver says.
    pub listed: Option<&'a BTreeSet<u32>>,
    /// Whether one of its processes could not be looked at, and so may be anybody's.
    pub unseen: bool,
}

/// One lease's part of a device at one moment. What is not known is absent, never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LeaseShare {
    /// The utilisation by the lease's own processes, from 0 to 1.
    pub utilisation: Option<f64>,
    /// The memory of the lease's own processes, in bytes.
    pub memory: Option<u64>,
    /// The utilisation that is charged to the lease. It is the whole device's if the lease is
    /// alone.
    pub load: Option<f64>,
}

/// What the kernel's own counters say that some processes use of a device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CountedUse {
    /// From 0 to 1.
    pub utilisation: Option<f64>,
    /// In bytes.
    pub memory: Option<u64>,
}

impl CountedUse {
    /// The figures that are known, under the names of a device's readings.
    pub fn readings(self) -> impl Iterator<Item = (String, f64)> {
        let all = [(UTILISATION, self.utilisation), (MEMORY, self.memory.map(|it| it as f64))];
        all.into_iter().filter_map(|(name, value)| Some((name.into(), value?)))
    }
}

impl DeviceSample<'_> {
    /// The processes that the driver lists, or that have a reading.
    pub fn processes(&self) -> BTreeSet<u32> {
        let read = self.readings.iter().filter_map(|reading| reading.process);
        self.listed.into_iter().flatten().copied().chain(read).collect()
    }

    /// The memory in use, if that is known and nothing shows a process at work.
    pub fn resting(&self) -> Option<u64> {
        let busy = self.reading(UTILISATION, None).is_some_and(|ratio| ratio > 0.0);
        let is_at_rest = !busy && self.processes().is_empty();
        if is_at_rest { self.reading(MEMORY, None).map(|bytes| bytes as u64) } else { None }
    }

    /// Whether the readings put some of the device's load down to this process.
    pub fn is_working(&self, pid: u32) -> bool {
        self.reading(UTILISATION, Some(pid)).is_some_and(|ratio| ratio > 0.0)
    }

    /// Whether the plugin gives a utilisation for processes.
    pub fn measures_processes(&self) -> bool {
        self.readings.iter().any(|it| it.process.is_some() && it.name == UTILISATION)
    }

    /// The part of a lease whose processes on the device are `own`. What the kernel has
    /// `counted` for the lease fills in for the figures that the plugin does not give.
    pub fn part(&self, own: &BTreeSet<u32>, alone: bool, counted: CountedUse) -> LeaseShare {
        let whole = self.reading(UTILISATION, None).map(|ratio| ratio.clamp(0.0, 1.0));
        // If a device is busy and the driver lists no process, the list is incomplete.
        let unexplained = whole.is_some_and(|ratio| ratio > 0.0) && self.processes().is_empty();
        let is_complete = self.listed.is_some() && !self.unseen && !unexplained;
        let figure = |name, counted: Option<f64>| match own.is_empty() {
            true => counted.or(is_complete.then_some(0.0)),
            false => {
                let reported: Option<f64> =
                    own.iter().map(|&it| self.reading(name, Some(it))).sum();
                reported.or(counted)
            }
        };
        let utilisation = figure(UTILISATION, counted.utilisation).map(|it| it.clamp(0.0, 1.0));
        let memory = figure(MEMORY, counted.memory.map(|bytes| bytes as f64));
        let load = match alone {
            // The device's reading is of one moment, and the counters cover the whole round.
            true if whole == Some(0.0) => counted.utilisation.or(whole),
            true => whole.or(utilisation),
            false => utilisation.or(whole.filter(|&ratio| ratio == 0.0)),
        };
        LeaseShare { utilisation, memory: memory.map(|bytes| bytes as u64), load }
    }

    fn reading(&self, name: &str, process: Option<u32>) -> Option<f64> {
        let wanted = |reading: &&Reading| reading.process == process && reading.name == name;
        self.readings.iter().find(wanted).map(|reading| reading.value)
    }
}

/// What a lease has used of one device so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    /// Its load over time: a minute at 50% is 30 seconds.
    pub used_seconds: f64,
    /// For how long its load was known.
    pub measured_seconds: f64,
    /// The most memory that any reading showed, in bytes.
    pub peak_memory: Option<u64>,
}

/// Follows one lease on one device.
#[derive(Clone, Debug, Default)]
pub struct Meter {
    pub latest: LeaseShare,
    pub tally: Tally,
    pub window: Window,
    /// The process groups of a reservation's processes on the device. A shell gives each command
    /// a group, which the command's workers share.
    pub commands: BTreeSet<u32>,
    read_at: Option<Uptime>,
}

impl Meter {
    /// Continues after a restart. The window starts empty, since nothing was measured meanwhile.
    pub fn resume(tally: Tally) -> Self {
        Self { tally, ..Self::default() }
    }

    /// A reading stands for the time since the one before, unless that is over `longest_gap`.
    pub fn record(&mut self, now: Uptime, part: LeaseShare, longest_gap: Duration, rule: IdleRule) {
        let span = self.age(now).filter(|&span| span <= longest_gap);
        (self.latest, self.read_at) = (part, Some(now));
        self.tally.peak_memory = self.tally.peak_memory.max(part.memory);
        let Some((span, load)) = span.zip(part.load) else {
            self.window = Window::default();
            return;
        };
        self.tally.used_seconds += load * span.as_secs_f64();
        self.tally.measured_seconds += span.as_secs_f64();
        self.window.add(span, load, rule);
    }

    /// The age of the latest reading.
    pub fn age(&self, now: Uptime) -> Option<Duration> {
        self.read_at.map(|read_at| now.0.saturating_sub(read_at.0))
    }
}
