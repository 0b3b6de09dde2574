//! Finds the cards that the driver lists in `/sys/class/acme`, and checks their health.

use hostler_sdk::discovery::{self, Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::health::{Check, Examine};
use hostler_sdk::{Result, files, sysfs};

#[cfg(test)]
mod tests;

hostler_sdk::manifest!(
    r#"
name = "acme"
version = "0.1.0"
description = "Finds and checks acme cards"
options = []
"#
);
hostler_sdk::export_discovery!(Cards);
hostler_sdk::export_health!(Cards);

struct Cards;

impl Discovery for Cards {
    fn discover() -> Result<Findings> {
        let (resource, class) = ("example.com/acme", "accelerator");
        // Each device comes with its node in /dev, its PCI address and its NUMA node.
        let mut devices = sysfs::devices("acme", "acme", resource, class, |device, card| {
            device.model = card.line("model").unwrap_or_default();
            device.set("serial", card.line("serial"));
        })?;
        discovery::identify(&mut devices, "acme-", "serial");
        Ok(Findings::new(devices, Vec::new()).or_note("the acme driver lists no cards"))
    }

    fn environment(job: &Job) -> Result<Needs> {
        Ok(Needs::variables([Variable::list("ACME_VISIBLE_DEVICES", job.indexes())]))
    }
}

impl Examine for Cards {
    fn examine(check: &mut Check) -> Result<()> {
        let Some(card) = check.entry("acme") else { return Ok(()) };
        check.sensors(&card);
        let state = files::text(&card.file("state"))?;
        if state != "ready" {
            check.unhealthy(format!("it is {state}"));
        }
        Ok(())
    }
}
