//! Finds out whether the kernel lets this process open device nodes, by trying.

use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;

use crate::output::print;

/// The subcommand by which a job does so.
pub const TRY_OPEN: &str = "try-open";
pub const ALLOWED: &str = "allowed";
pub const DENIED: &str = "denied by the kernel (EPERM)";

/// Says for each node, on a line, what `open` answered.
pub fn try_open(nodes: &[PathBuf]) -> anyhow::Result<()> {
    nodes.iter().try_for_each(|node| print(&format!("{}\n", answer(node))))
}

fn answer(node: &Path) -> String {
    match open(node, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty()) {
        Err(Errno::PERM) => DENIED.into(),
        // These come from a driver, or for want of one, and so from beyond the filter.
        Ok(_) | Err(Errno::NXIO | Errno::NODEV | Errno::BUSY | Errno::IO) => ALLOWED.into(),
        Err(error) => error.to_string(),
    }
}
