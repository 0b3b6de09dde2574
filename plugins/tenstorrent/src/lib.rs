//! Finds Tenstorrent's Wormhole and Blackhole chips through the driver tt-kmd, judges them by their
//! firmware's telemetry, and resets them.

mod chips;
mod health;
mod links;
mod reset;

use hostler_sdk::discovery::{Discovery, Findings, Job, Mount, Needs, Variable};
use hostler_sdk::{Attributes, Result};

// The reset's number is `_IO(0xFA, 6)`, which encodes no size.
hostler_sdk::manifest!(
    r#"
name = "tenstorrent"
version = "0.1.0"
description = "Finds, judges and resets Tenstorrent chips"
options = []
hardware = ["/sys/class/tenstorrent"]

[capabilities]
read = ["/sys/kernel/iommu_groups", "/sys/kernel/mm/hugepages"]
nodes = ["/dev/tenstorrent/*", "/dev/tenstorrent/by-id/*"]
mounts = ["/dev/hugepages-1G"]
ioctl.reset = { node = "/dev/tenstorrent/*", number = 0xfa06, size = 16 }
"#
);
hostler_sdk::export_discovery!(Tenstorrent);
hostler_sdk::export_health!(Tenstorrent);
hostler_sdk::export_recovery!(Tenstorrent);

/// The name of the driver, and of its class in sysfs.
const DRIVER: &str = "tenstorrent";
/// The only place where the user-mode driver looks for huge pages.
const HUGE_PAGES: &str = "/dev/hugepages-1G";

pub struct Tenstorrent;

impl Discovery for Tenstorrent {
    fn discover() -> Result<Findings> {
        let chips = chips::all()?;
        let (links, notes) = links::between(&chips);
        Ok(Findings { notes, ..Findings::new(chips, links) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        if !job.in_container {
            // An index would count only the chips that the job can open. An address always holds.
            return Ok(Needs::variables([Variable::list("TT_VISIBLE_DEVICES", job.addresses())]));
        }
        // A container has only its own nodes, so it needs no variable.
        let mut needs = Needs::variables([]);
        if job.devices.iter().any(|chip| chip.attributes.flag(chips::HUGE_PAGES) == Some(true)) {
            let (host_path, container_path) = (HUGE_PAGES.into(), HUGE_PAGES.into());
            needs.mounts.push(Mount {
                host_path,
                container_path,
                read_only: false,
                required: true,
            });
        }
        Ok(needs)
    }
}
