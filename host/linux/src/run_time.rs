//! Tells which processes have run, by their processor time.
//!
//! The scheduler counts that time in nanoseconds, and anybody may ask for it with one cheap call.
//! What a process has opened, and the environment that it has, change only while it runs.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_getres};

use crate::error::{Context, Result};

const FIRST_POLL: Duration = Duration::from_micros(50);
const LONGEST_POLL: Duration = Duration::from_micros(500);
/// With more new pids than this, it is cheaper to list `/proc` than to try each.
const MAX_BIRTHS: i32 = 1024;

/// The processor time of all of a process's threads, including those that have ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunTime(Duration);

impl RunTime {
    /// Zero for a process that has gone.
    pub fn of(pid: i32) -> Self {
        Self::read(pid).unwrap_or(Self(Duration::ZERO))
    }

    /// `None` if no process has this pid, as when it is the id of a further thread.
    #[allow(unsafe_code)]
    fn read(pid: i32) -> Option<Self> {
        /// The low bits of a clock's id: a whole process, as the scheduler counts it.
        const CPUCLOCK_SCHED: i32 = 2;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for the write.
        let result = unsafe { libc::clock_gettime(!pid << 3 | CPUCLOCK_SCHED, &mut time) };
        (result == 0).then(|| Self(Duration::new(time.tv_sec as u64, time.tv_nsec as u32)))
    }

    /// Whether this is the process that had the `earlier` time, and it has not run since. Zero
    /// proves nothing, because every process starts with it.
    pub fn is_unchanged_from(self, earlier: Self) -> bool {
        self.0 == earlier.0 && !self.0.is_zero()
    }
}

/// Every process that `/proc` shows.
pub(crate) fn pids() -> Result<Vec<i32>> {
    let entries = std::fs::read_dir("/proc").context(|| "list /proc".into())?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// Tells which processes have begun since it was made.
///
/// A process may fork and end between the listing of `/proc` and its own reading. Its child is in
/// no listing then, so a search ends by reading the newborn.
#[derive(Clone, Copy)]
pub(crate) struct Births {
    last_pid: Option<i32>,
}

impl Births {
    pub fn watch() -> Self {
        Self { last_pid: Load::now().map(|load| load.last_pid) }
    }

    /// The ids of the new processes and threads. `None` if they are many, or not known.
    pub fn ids(self) -> Option<RangeInclusive<i32>> {
        let (before, now) = (self.last_pid?, Load::now()?.last_pid);
        (0..=MAX_BIRTHS).contains(&(now - before)).then(|| before + 1..=now)
    }

    /// Includes every new process, and may include older ones.
    pub fn processes(self) -> Result<Vec<i32>> {
        match self.ids() {
            Some(ids) => Ok(ids.filter(|&pid| RunTime::read(pid).is_some()).collect()),
            None => pids(),
        }
    }
}

/// Waits until the times show every process that ran before this call, or returns false.
///
/// The kernel adds to a thread's time when the thread leaves its processor, and at each tick. So
/// this ends after a tick, or as soon as no other thread is running.
pub(crate) fn catch_up() -> bool {
    let Ok(tick) = Duration::try_from(clock_getres(ClockId::MonotonicCoarse)) else { return false };
    let (began, mut pause) = (Instant::now(), FIRST_POLL);
    while Load::now().is_none_or(|load| load.running != 1) {
        let Some(left) = (tick + tick / 8).checked_sub(began.elapsed()) else {
            return every_processor_ticks();
        };
        std::thread::sleep(pause.min(left));
        pause = LONGEST_POLL.min(pause * 2);
    }
    true
}

/// The boot option `nohz_full` stops the ticks on some processors.
fn every_processor_ticks() -> bool {
    match std::fs::read_to_string("/sys/devices/system/cpu/nohz_full") {
        Ok(list) => !list.contains(|it: char| it.is_ascii_digit()),
        Err(_) => std::path::Path::new("/sys/devices/system/cpu/online").exists(),
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Load {
    /// The threads that run or wait for a processor, including the caller.
    running: u32,
    /// The pid of the newest process or thread.
    last_pid: i32,
}

impl Load {
    fn now() -> Option<Self> {
        Self::parse(&std::fs::read_to_string("/proc/loadavg").ok()?)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split_whitespace().skip(3);
        let running = fields.next()?.split_once('/')?.0.parse().ok()?;
        Some(Self { running, last_pid: fields.next()?.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_has_the_running_threads_and_the_last_pid() {
        let load = Load::parse("9.04 4.49 3.17 16/245 10020\n");
        assert_eq!(load, Some(Load { running: 16, last_pid: 10020 }));
        assert_eq!(Load::parse("9.04 4.49 3.17\n"), None);
    }

    #[test]
    fn new_process_is_among_the_births_and_new_thread_is_not() {
        let births = Births::watch();
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let (thread, found) = std::thread::spawn(move || {
            let link = std::fs::read_link("/proc/thread-self").unwrap();
            let id: i32 = link.file_name().unwrap().to_str().unwrap().parse().unwrap();
            // The kernel takes a caller's own id for that of its process, so another thread asks.
            (id, std::thread::spawn(move || births.processes().unwrap()).join().unwrap())
        })
        .join()
        .unwrap();
        child.wait().unwrap();
        assert!(found.contains(&child.id().cast_signed()) && !found.contains(&thread));
    }

    #[test]
    fn neither_a_running_process_nor_a_missing_one_is_unchanged() {
        for pid in [std::process::id().cast_signed(), 1 << 23] {
            let earlier = RunTime::of(pid);
            catch_up();
            assert!(!RunTime::of(pid).is_unchanged_from(earlier));
        }
    }
}
