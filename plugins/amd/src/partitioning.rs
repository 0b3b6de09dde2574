//! Sets a card's compute partition mode. A mode splits all of the card at once, so it is one part
//! that becomes several devices. SPX is the whole card.

use std::thread::sleep;
use std::time::Duration;

use hostler_sdk::control::{self, Cause};
use hostler_sdk::partitioning::{Card, Part, Partitioning, Profile};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Attributes, Device, Result, pci};

use crate::{Amd, gpus, kfd, settings};

const WHOLE: &str = "spx";
const BUSY: i32 = 16;
const INVALID: i32 = 22;
/// The driver lets go of a process a moment after it has ended.
const TRIES: u32 = 3;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

impl Partitioning for Amd {
    fn describe(card: &Device) -> Result<Option<Card>> {
        // Older cards and virtual functions lack this file.
        let Some(mut modes) = available(card) else { return Ok(None) };
        let mode = current(card)?;
        if !modes.contains(&mode) {
            modes.push(mode.clone());
        }
        let devices = gpus::list(&kfd::gpu_nodes()?.0, settings::integrated_as_gpu()?);
        let is_own = |it: &&Device| it.id == card.id || it.parent.as_ref() == Some(&card.id);
        let own = Vec::from_iter(devices.iter().filter(is_own));
        let total = |name| -> Option<u64> {
            let each = own.iter().map(|it| u64::try_from(it.attributes.integer(name)?).ok());
            each.sum::<Option<u64>>().filter(|&total| total > 0)
        };
        let dies = total("compute-dies").and_then(|dies| u32::try_from(dies).ok());
        let dies = dies.ok_or("KFD does not say how many compute dies the card has")?;
        let profile = |name: &String| {
            let devices = partitions(name, dies)?;
            Some(Profile {
                name: name.clone(),
                resource: card.resource.clone(),
                class: card.class.clone(),
                devices,
                memory: total("memory").map(|bytes| bytes / u64::from(devices)),
                size: 1,
                starts: vec![0],
                most: 1,
                attributes: Vec::new(),
            })
        };
        let profiles = Vec::from_iter(modes.iter().filter_map(profile));
        if profiles.is_empty() {
            return Ok(None);
        }
        let devices = own.iter().map(|device| device.id.clone()).collect();
        let parts =
            Vec::from_iter((mode != WHOLE).then_some(Part { profile: mode, start: 0, devices }));
        Ok(Some(Card { slots: 1, profiles, split: None, parts, attributes: Vec::new() }))
    }

    /// One mode replaces another directly, because SPX is impossible while the memory is split.
    fn create(card: &Device, profile: &str, _: u32) -> Result<()> {
        if current(card)? == profile { Ok(()) } else { switch(card, profile) }
    }

    fn remove(card: &Device, profile: &str, _: u32) -> Result<()> {
        if current(card)? == profile { switch(card, WHOLE) } else { Ok(()) }
    }
}

/// `None` for the whole card, and for a mode that is newer than this plugin.
fn partitions(mode: &str, dies: u32) -> Option<u32> {
    match mode {
        "dpx" => Some(2),
        "tpx" => Some(3),
        "qpx" => Some(4),
        "cpx" => Some(dies),
        _ => None,
    }
}

fn folder(card: &Device) -> Option<Entry> {
    Some(pci::Function::at(card.pci.clone()?).entry())
}

fn available(card: &Device) -> Option<Vec<String>> {
    let list = folder(card)?.line("available_compute_partition")?;
    Some(list.split(',').map(|mode| mode.trim().to_ascii_lowercase()).collect())
}

fn current(card: &Device) -> Result<String> {
    let mode = folder(card).and_then(|folder| folder.line("current_compute_partition"));
    let mode = mode.map(|mode| mode.to_ascii_lowercase());
    let known = mode.filter(|mode| mode == WHOLE || partitions(mode, 1).is_some());
    Ok(known.ok_or("the driver does not give the card's compute partition mode")?)
}

fn switch(card: &Device, mode: &str) -> Result<()> {
    let mode = mode.to_ascii_uppercase();
    for tried in 0..TRIES {
        if tried > 0 {
            sleep(BETWEEN_TRIES);
        }
        let Err(error) = control::write(card, "partition", &mode) else { return Ok(()) };
        let memory = folder(card).and_then(|folder| folder.line("current_memory_partition"));
        match (&error.cause, memory) {
            (Cause::Failed((BUSY, _)), _) => {}
            (Cause::Failed((INVALID, _)), Some(memory)) if memory != "NPS1" => {
                return Err(format!(
                    "the driver refuses {mode} while the card's memory is split as {memory}; set \
                     the memory partition to NPS1 with amd-smi, between `hostler maintenance \
                     begin` and `end`"
                ));
            }
            _ => return Err(error.into()),
        }
    }
    Err("the driver refuses while a ROCm process uses the card, and older drivers while one uses \
         any card; /sys/class/kfd/kfd/proc lists those processes"
        .into())
}
