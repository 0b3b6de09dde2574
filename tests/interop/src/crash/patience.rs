//! How long users and operators wait. While the kills go on, they may hold anything up for any time on
//! a busy machine, so patience runs only from a round's last kill.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::evidence::{SECOND, Time, now};

const PATIENCE: Time = 180 * SECOND;
/// Asking more often would take CPU time from the daemon that is starting.
const RETRY: Duration = Duration::from_millis(100);

static DEADLINE: AtomicI64 = AtomicI64::new(Time::MAX);

pub fn begin_kills() {
    DEADLINE.store(Time::MAX, Relaxed);
}

pub fn end_kills() {
    DEADLINE.store(now() + PATIENCE, Relaxed);
}

pub fn kills_go_on() -> bool {
    DEADLINE.load(Relaxed) == Time::MAX
}

pub fn is_exhausted() -> bool {
    DEADLINE.load(Relaxed) < now()
}

/// Tries until it succeeds, or returns its last error.
pub fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(_) if !is_exhausted() => sleep(RETRY),
            result => return result,
        }
    }
}
