//! The clock on the wall, by which people book devices.

use std::time::{Duration, SystemTime};

use jiff::tz::TimeZone;

use crate::span;

/// Relates the wall clock, which can be set, to the clock of leases, which never steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WallClock {
    /// How far the wall clock is ahead, in milliseconds.
    pub ahead_ms: i64,
    pub zone: TimeZone,
}

impl Default for WallClock {
    fn default() -> Self {
        Self { ahead_ms: 0, zone: TimeZone::UTC }
    }
}

impl WallClock {
    /// The time of the leases' clock at which the wall clock shows `time`.
    pub fn to_lease_time(&self, time: SystemTime) -> SystemTime {
        moved(time, -self.ahead_ms)
    }

    pub fn from_lease_time(&self, time: SystemTime) -> SystemTime {
        moved(time, self.ahead_ms)
    }

    /// A time of the wall clock, in words.
    pub fn show(&self, time: SystemTime) -> String {
        local_time(time, &self.zone)
    }

    /// Like `from Fri 2027-01-01 09:00 CET for 4h`.
    pub fn show_period(&self, start: SystemTime, end: Option<SystemTime>) -> String {
        let length = end.and_then(|end| end.duration_since(start).ok());
        let length = length.map(|length| format!(" for {}", span(length)));
        format!("from {}{}", self.show(start), length.unwrap_or_default())
    }
}

/// Like `Fri 2027-01-01 09:00 CET`. It has seconds only if they are not zero.
pub fn local_time(time: SystemTime, zone: &TimeZone) -> String {
    let time = jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX);
    let time = time.to_zoned_datetime(zone.clone());
    let format = if time.second() == 0 { "%a %F %R %Z" } else { "%a %F %T %Z" };
    time.strftime(format).to_string()
}

/// Shifts a time by some milliseconds, but never to before 1970.
pub fn moved(time: SystemTime, millis: i64) -> SystemTime {
    let by = Duration::from_millis(millis.unsigned_abs());
    let moved = if millis < 0 { time.checked_sub(by) } else { time.checked_add(by) };
    moved.unwrap_or(time).max(SystemTime::UNIX_EPOCH)
}
