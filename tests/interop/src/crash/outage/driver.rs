//! The fake `nvidia-smi`, and the notes that it and the fake library take.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use hostler_test_support::fake_nvml::{GPUS, address};

use super::evidence::{Change, ResetRun};
use crate::crash::evidence::{Time, now};
use crate::crash::node::nvml;
use crate::crash::units::{SPLITTABLE, part};
use crate::crash::witness;

pub const SCRIPT: &str = "#!/bin/sh\nexec /usr/local/bin/harness crash reset-card \"$3\"\n";
const NOTES: &str = "resets";
/// This is long enough for a kill to fall into.
const RESET_TIME: Duration = Duration::from_millis(40);

pub fn reset_card(pci: &str) -> Result<()> {
    let card = (0..GPUS).find(|&minor| address(minor) == pci).context("no such card")?;
    let run = ResetRun { card, began: now(), finished: None };
    witness::append(NOTES, &run)?;
    nvml().reset(card)?;
    sleep(RESET_TIME);
    witness::append(NOTES, &ResetRun { finished: Some(now()), ..run })
}

pub fn resets() -> Result<Vec<ResetRun>> {
    // A run's second note replaces its first.
    let runs = witness::read::<ResetRun>(NOTES)?.into_iter().map(|it| ((it.began, it.card), it));
    Ok(BTreeMap::from_iter(runs).into_values().collect())
}

pub fn changes() -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for card in SPLITTABLE {
        for line in fs::read_to_string(nvml().mig_changes(card))?.lines() {
            let (time, place): (Time, u32) = serde_json::from_str(line)?;
            changes.push(Change { unit: part(card, place), time });
        }
    }
    Ok(changes)
}

/// A number that rises whenever a reset begins or ends, or a card changes.
pub fn progress() -> u64 {
    let files = SPLITTABLE.map(|card| nvml().mig_changes(card)).into_iter();
    files.chain([witness::notes(NOTES)]).flat_map(fs::metadata).map(|it| it.len()).sum()
}
