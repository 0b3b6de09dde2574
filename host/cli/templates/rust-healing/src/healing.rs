//! Judges a card by its `state` file and its driver's log, and resets it.

use hostler_sdk::health::{Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::recovery::Recovery;
use hostler_sdk::{Attribute, Attributes, Device, Result, control, files, kernel_log};

use crate::Cards;

impl Health for Cards {
    fn check(card: &Device, now: &Occasion, fault: Option<&Verdict>, _: &[u8]) -> Result<Report> {
        // This count rises with each reset of the card.
        let resets = i64::from(now.maintenances);
        if let Trigger::KernelLog(line) = &now.trigger {
            let said = card.pci.as_ref().and_then(|pci| kernel_log::message(line, "acme", pci));
            let fatal = said.filter(|said| said.starts_with("fatal error")).map(|said| Verdict {
                attributes: vec![Attribute::new("resets", resets)],
                ..Verdict::unhealthy(said, Remedy::Reset)
            });
            return Ok(Report::new(fatal));
        }
        let state = files::text(&format!("/sys/class/acme/acme{}/state", card.index))?;
        if state != "ready" {
            return Ok(Report::new(Verdict::unhealthy(format!("it is {state}"), Remedy::Time)));
        }
        let resets_then = fault.and_then(|fault| fault.attributes.integer("resets"));
        let fixed = resets_then.is_some_and(|then| then < resets);
        Ok(Report { fixed, ..Report::new(Verdict::healthy()) })
    }
}

impl Recovery for Cards {
    fn reset(cards: &[Device], _: &[Attribute]) -> Result<()> {
        // The manifest says which file `reset` is.
        Ok(cards.iter().try_for_each(|card| control::write(card, "reset", "1"))?)
    }
}
