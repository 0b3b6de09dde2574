//! Finds the cards that the driver lists in `/sys/class/acme`. `healing.rs` judges and resets them.

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::{Result, sysfs};

mod healing;
#[cfg(test)]
mod tests;

hostler_sdk::manifest!(
    r#"
name = "acme"
version = "0.1.0"
description = "Finds, checks and resets acme cards"
options = []

[capabilities.write]
reset = "{node}/reset"
"#
);
hostler_sdk::export_discovery!(Cards);
hostler_sdk::export_health!(Cards);
hostler_sdk::export_recovery!(Cards);

struct Cards;

impl Discovery for Cards {
    fn discover() -> Result<Findings> {
        let mut devices = Vec::new();
        for (index, card) in sysfs::numbered("acme", "acme")? {
            // This fills in its node in /dev, its PCI address and its NUMA node.
            let mut device = card.device(index, "example.com/acme", "accelerator");
            if let Some(serial) = card.text("serial") {
                device.id = format!("acme-{serial}");
            }
            device.model = card.text("model").unwrap_or_default();
            devices.push(device);
        }
        Ok(Findings::new(devices, Vec::new()).or_note("the acme driver lists no cards"))
    }

    fn environment(job: &Job) -> Result<Needs> {
        let indexes = job.devices.iter().map(|device| device.index);
        Ok(Needs::variables([Variable::list("ACME_VISIBLE_DEVICES", indexes)]))
    }
}
