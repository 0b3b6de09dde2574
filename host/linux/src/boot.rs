//! The id of this boot, which no job outlasts, and the clocks.

use std::time::{Duration, SystemTime};

use hostler_core::Uptime;
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Result};

pub fn id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    Ok(std::fs::read_to_string(path).context(|| format!("read {path}"))?.trim().to_owned())
}

/// Truncated to the millisecond, as it is stored, so that a restart changes no time that was shown.
pub fn wall_clock() -> SystemTime {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    SystemTime::UNIX_EPOCH + Duration::new(since.as_secs(), since.subsec_millis() * 1_000_000)
}

/// The clock of the kernel's log, which stands still while the machine sleeps.
pub fn monotonic() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// The processor time that this thread has used.
pub fn thread_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// The processor time that all threads of this process have used.
pub fn process_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

pub fn uptime() -> Uptime {
    Uptime(Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default())
}
