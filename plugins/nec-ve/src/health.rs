//! A card is healthy while both it and its operating system, VEOS, are online.

use hostler_sdk::health::{Check, Examine};
use hostler_sdk::{Result, files};

use crate::{NecVe, entry_of};

impl Examine for NecVe {
    fn examine(check: &mut Check) -> Result<()> {
        let entry = entry_of(check.device);
        let state = |file: &str| files::parse::<u32>(&entry.file(file));
        // A log line about the card is only a reason to look now.
        let fault = match state("ve_state")? {
            1 => os_fault(state("os_state")?),
            other => Some(card_fault(other)),
        };
        // The driver shows each state for as long as it lasts, so no fault needs keeping.
        if let Some(reason) = fault {
            check.unhealthy(reason);
        }
        check.report.measure("throttling-level", state("throttling_level").ok().map(f64::from));
        Ok(())
    }
}

fn card_fault(state: u32) -> String {
    let word = match state {
        0 => "uninitialised",
        2 => "offline",
        3 => "in maintenance",
        4 => "unavailable",
        _ => "not online",
    };
    format!("the card is {word} (ve_state {state})")
}

fn os_fault(state: u32) -> Option<String> {
    let word = match state {
        0 => return None,
        1 => "offline",
        2 => "starting",
        3 => "stopping",
        _ => "not online",
    };
    Some(format!("VEOS is {word} on it (os_state {state})"))
}
