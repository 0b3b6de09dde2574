//! The cases. Each gets a guest of its own, in which the daemon is ready and every card is healthy.

mod discovery;
mod hotplug;
mod isolation;
mod kernel_log;
mod pcie;
mod rdma;
mod reset;
mod restarts;
mod selftest;
mod submitted;
mod upgrade;
mod vfio;

use anyhow::Result;

use super::machine::Vm;
use crate::checks::Checks;

pub type Case = fn(&mut Vm, &mut Checks) -> Result<()>;

/// This case needs the last release on the disk.
pub const UPGRADE: &str = "upgrade";

/// The slowest come first, so that the guests finish at about the same time.
pub const CASES: &[(&str, Case)] = &[
    (UPGRADE, upgrade::from_last_release),
    ("reboot", restarts::reboot),
    ("power-cut", restarts::power_cut),
    ("logout", restarts::logout),
    ("vfio", vfio::leases),
    ("vfio-groups", vfio::groups),
    ("selftest", selftest::passes),
    ("discovery", discovery::first_start),
    ("jobs", isolation::two_users),
    ("private", isolation::private),
    ("fence", isolation::fence),
    ("rdma", rdma::soft_roce),
    ("kernel-log", kernel_log::earlier_lines),
    ("fatal-unrecovered", pcie::fatal_unrecovered),
    ("non-fatal-unrecovered", pcie::non_fatal_unrecovered),
    ("fatal-recovered", pcie::fatal_recovered),
    ("non-fatal-recovered", pcie::non_fatal_recovered),
    ("auto-reset", reset::after_fatal_error),
    ("remove", hotplug::remove),
    ("unbind", hotplug::unbind),
    ("unplug", hotplug::unplug),
    ("kill", restarts::kill),
];

const FENCE: &str = "[fence]\nmode = 'enforce'";
