//! This boot of the machine, which is as long as a lease can last.

use std::time::Duration;

use hostler_core::Uptime;
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Doing, Result};

pub fn id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    Ok(std::fs::read_to_string(path).doing(|| format!("read {path}"))?.trim().to_owned())
}

pub fn uptime() -> Uptime {
    Uptime(Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default())
}
