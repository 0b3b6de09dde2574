//! Gives back the memory that the start, a long queue or a large answer has left behind.

use std::time::{Duration, Instant};

use hostler_engine::polling::sleep_to_tick;
use hostler_engine::runtime::{lock, off_thread};
use hostler_linux::boot::process_time;
use hostler_linux::memory::{trim_heap, unmap_program};

use crate::daemon::Daemon;

const INTERVAL: Duration = Duration::from_millis(1900);
/// Less processor time than this cannot have left much memory behind.
const MUCH_WORK: Duration = Duration::from_millis(100);
/// The daemon is at rest if it has used less processor time than this in an interval.
const AT_REST: Duration = Duration::from_millis(50);
/// A request may have to wait for a trim, so a busy daemon puts it off for this long.
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// When the heap was last trimmed, and the processor time that had been used by then.
struct LastTrim {
    time: Instant,
    used: Duration,
}

impl LastTrim {
    /// `used` is the processor time so far, of which `lately` was in the last interval.
    fn is_outdated(&self, now: Instant, used: Duration, lately: Duration) -> bool {
        used >= self.used + MUCH_WORK && (lately < AT_REST || now >= self.time + LONGEST_DELAY)
    }
}

pub async fn give_back(daemon: Daemon) {
    daemon.engine.discovered().await;
    sleep_to_tick(INTERVAL).await;
    trim(&daemon).await;
    // This is done only once, because each request would otherwise have to map its code again.
    off_thread(unmap_program).await;

    let mut last = LastTrim { time: Instant::now(), used: process_time() };
    loop {
        let before = process_time();
        sleep_to_tick(INTERVAL).await;
        let used = process_time();
        if last.is_outdated(Instant::now(), used, used.saturating_sub(before)) {
            trim(&daemon).await;
            last = LastTrim { time: Instant::now(), used: process_time() };
        }
    }
}

async fn trim(daemon: &Daemon) {
    if !daemon.engine.state().ledger().has_waiters() {
        *lock(&daemon.estimates) = None;
    }
    lock(&daemon.overview).take_if(|(_, expiry)| *expiry <= Instant::now());
    daemon.engine.state().shrink();
    off_thread(trim_heap).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heap_is_trimmed_after_much_work_once_the_daemon_rests_or_has_long_been_busy() {
        let last = LastTrim { time: Instant::now(), used: Duration::from_secs(1) };
        let (little, much) = (last.used + MUCH_WORK / 2, last.used + MUCH_WORK);
        let (soon, late) = (last.time + INTERVAL, last.time + LONGEST_DELAY);
        assert!(!last.is_outdated(late, little, Duration::ZERO));
        assert!(last.is_outdated(soon, much, Duration::ZERO));
        assert!(!last.is_outdated(soon, much, AT_REST) && last.is_outdated(late, much, AT_REST));
    }
}
