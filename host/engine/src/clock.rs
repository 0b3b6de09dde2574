//! The clock of leases, which never steps.
//!
//! It is the wall clock as this boot's first daemon found it, carried on by the uptime. The queue,
//! past use and the history of leases go by it, so setting the machine's clock changes no order and
//! no duration. Its times are moved by the steps since then only when they are shown.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::SystemTime;

use hostler_core::{Now, WallClock, moved};
use hostler_linux::boot;

/// Smaller steps are noise from reading two clocks in turn, and would make shown times jitter.
const MIN_STEP_MS: i64 = 100;
const MAX_READ_MS: i64 = 5;

/// When the machine booted by this clock, in milliseconds since 1970.
static ORIGIN: OnceLock<i64> = OnceLock::new();
static STEPPED: AtomicI64 = AtomicI64::new(0);

pub fn start(origin: i64) {
    ORIGIN.get_or_init(|| origin);
}

/// The time now, with the store's precision of one millisecond.
pub fn now() -> SystemTime {
    let at = |origin| moved(SystemTime::UNIX_EPOCH, origin + uptime());
    ORIGIN.get().map_or_else(boot::wall_clock, at)
}

/// The present, as the state machine takes it.
pub fn read() -> Now {
    Now { uptime: boot::uptime(), time: now() }
}

/// Converts a time of this clock to the wall clock, for display.
pub fn shown(time: SystemTime) -> SystemTime {
    moved(time, STEPPED.load(Ordering::Relaxed))
}

/// The wall clock as it is now, in the machine's time zone.
pub fn wall() -> WallClock {
    WallClock { ahead_ms: measure_steps(), zone: jiff::tz::TimeZone::system() }
}

/// Measures by how many milliseconds the wall clock is ahead of this clock.
pub fn measure_steps() -> i64 {
    let known = STEPPED.load(Ordering::Relaxed);
    match ORIGIN.get().map(|origin| wall_origin() - origin) {
        Some(stepped) if (stepped - known).abs() >= MIN_STEP_MS => {
            STEPPED.store(stepped, Ordering::Relaxed);
            stepped
        }
        _ => known,
    }
}

/// When the machine booted by the wall clock, in milliseconds since 1970.
pub fn wall_origin() -> i64 {
    let read = || {
        let (before, wall) = (uptime(), boot::wall_clock());
        let wall = wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        (uptime() - before, wall.as_millis() as i64 - before)
    };
    // The thread may be preempted between the two clocks, so a slow reading is repeated.
    let mut best = read();
    for _ in 0..10 {
        if best.0 > MAX_READ_MS {
            best = best.min(read());
        }
    }
    best.1
}

fn uptime() -> i64 {
    boot::uptime().0.as_millis() as i64
}
