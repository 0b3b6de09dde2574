//! Judges a card by its `state` file and its driver's log, and resets it.

use hostler_sdk::health::{Check, Examine};
use hostler_sdk::recovery::Recovery;
use hostler_sdk::{Attribute, Device, Result, control, files};

use crate::Cards;

impl Examine for Cards {
    fn examine(check: &mut Check) -> Result<()> {
        if let Some(said) = check.message("acme").filter(|said| said.starts_with("fatal error")) {
            // This fault stands until the card has been reset, and is ready again.
            check.needs_reset(said);
        }
        let Some(card) = check.entry("acme") else { return Ok(()) };
        check.sensors(&card);
        let state = files::text(&card.file("state"))?;
        if state != "ready" {
            check.unhealthy(format!("it is {state}"));
        }
        Ok(())
    }
}

impl Recovery for Cards {
    fn reset(cards: &[Device], _: &[Attribute]) -> Result<()> {
        // The manifest says which file `reset` is.
        Ok(cards.iter().try_for_each(|card| control::write(card, "reset", "1"))?)
    }
}
