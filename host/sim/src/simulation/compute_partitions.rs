//! What amdgpu does when a card's `current_compute_partition` is written.
//!
//! The modes are kept with the injected faults, so they outlast the daemon and end with the boot.

use std::fs;

use hostler_linux::control::Failure;
use rustix::io::Errno;

use super::Simulation;
use super::control::refused;
use crate::Error;
use crate::instinct::{self, Card, KFD_NODES, MODES};

impl Simulation {
    pub(super) fn set_compute_partition(&self, pci: &str, value: &str) -> Result<(), Failure> {
        // The driver looks only at how the value begins.
        let value = value.to_ascii_uppercase();
        let mode = MODES.into_iter().find(|(name, _)| value.starts_with(name));
        let (_, partitions) = mode.ok_or_else(|| refused(Errno::INVAL))?;
        let mut injected = self.injected();
        let mut cards = injected.instinct.clone().unwrap_or_else(Card::all);
        let at = cards.iter().position(|card| card.address() == pci);
        let at = at.ok_or_else(|| refused(Errno::NODEV))?;
        if cards[at].partitions == partitions {
            return Ok(());
        }
        if !fits(partitions, self.memory_partitions(pci)) {
            return Err(refused(Errno::INVAL));
        }
        // Like all but recent drivers, it refuses while a process uses any card.
        let processes = fs::read_dir(self.root().join("sys/class/kfd/kfd/proc"));
        if processes.is_ok_and(|mut processes| processes.next().is_some()) {
            return Err(refused(Errno::BUSY));
        }
        // KFD drops the card's nodes and adds the new ones last, which renumbers other cards.
        let card = Card { partitions, ..cards.remove(at) };
        cards.push(card);
        injected.instinct = Some(cards.clone());
        let done = self.save(&injected).and_then(|()| self.show_compute_partitions(&cards));
        done.map_err(|error| Failure::Other(error.to_string()))
    }

    pub(super) fn show_compute_partitions(&self, cards: &[Card]) -> Result<(), Error> {
        instinct::topology(cards).write_folder(self.root(), KFD_NODES)?;
        for card in cards {
            let mode = MODES.into_iter().find(|&(_, count)| count == card.partitions);
            let path = format!("/sys/bus/pci/devices/{}/current_compute_partition", card.address());
            // The card may have left the bus.
            _ = self.overwrite(&path, mode.map_or("UNKNOWN", |(name, _)| name));
        }
        Ok(())
    }

    fn memory_partitions(&self, pci: &str) -> u32 {
        let file = format!("sys/bus/pci/devices/{pci}/current_memory_partition");
        let mode = fs::read_to_string(self.root().join(file)).unwrap_or_default();
        mode.trim().strip_prefix("NPS").and_then(|count| count.parse().ok()).unwrap_or(1)
    }
}

/// The driver's rule for a card with eight dies: no compute partition spans memory partitions, and
/// QPX does not go with NPS2 either.
fn fits(compute: u32, memory: u32) -> bool {
    match compute {
        4 => matches!(memory, 1 | 4),
        _ => compute.is_multiple_of(memory),
    }
}
