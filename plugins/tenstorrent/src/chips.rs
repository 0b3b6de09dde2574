//! Describes each chip that has a PCI function.

use hostler_sdk::discovery::{identify, last_known};
use hostler_sdk::sysfs::{self, Entry};
use hostler_sdk::{Attributes, Device, Result, Scope, files};

use crate::DRIVER;

const ASIC_ID: &str = "asic-id";
const BOARD_SERIAL: &str = "board-serial";
const CARD_TYPE: &str = "card-type";
/// Whether the chip's jobs need huge pages.
pub const HUGE_PAGES: &str = "needs-huge-pages";

pub fn all() -> Result<Vec<Device>> {
    let version = Entry::at("/sys/module/tenstorrent").line("version");
    let mut chips = Vec::new();
    for (number, entry) in sysfs::numbered(DRIVER, "tenstorrent!")? {
        let mut chip = describe(number, &entry);
        chip.set("driver-version", version.clone());
        chips.push(chip);
    }
    identify(&mut chips, "TT-", ASIC_ID);
    Ok(chips)
}

/// The serial number of the chip's board, if the chip answers now.
pub fn board_serial(entry: &Entry) -> Option<String> {
    identifier(entry, "tt_serial")
}

/// A chip that has hung reads as all ones, and one that is being reset cannot be read.
fn identifier(entry: &Entry, file: &str) -> Option<String> {
    entry.hex(file).filter(|&id| id != u64::MAX).map(|id| format!("{id:016X}"))
}

/// Whether these are the two chips of a p300. All 32 chips of a Galaxy have one serial number too.
pub fn share_a_board(a: &Device, b: &Device) -> bool {
    a.attributes.text(CARD_TYPE).is_some_and(|card| card.starts_with("p300"))
        && a.attributes.text(BOARD_SERIAL) == b.attributes.text(BOARD_SERIAL)
}

fn describe(number: u32, entry: &Entry) -> Device {
    let (family, name) = match entry.function().and_then(|function| function.device_id()) {
        Some(0x401e) => ("wormhole", "Tenstorrent Wormhole"),
        Some(0xb140) => ("blackhole", "Tenstorrent Blackhole"),
        Some(0xfaca) => ("grayskull", "Tenstorrent Grayskull"),
        _ => ("chip", "Tenstorrent"),
    };
    let mut chip = entry.device(number, &format!("tenstorrent.com/{family}"), "accelerator");
    read_telemetry(&mut chip, entry);
    let card = chip.attributes.text(CARD_TYPE).map(String::from);
    chip.model = match card.as_deref() {
        Some(card) if card.starts_with("galaxy") => format!("{name} Galaxy"),
        Some("unknown") | None => name.into(),
        Some(card) => format!("{name} {card}"),
    };
    if let Some((chips, gib)) = card.as_deref().and_then(chips_and_memory) {
        chip.set("chips", Some(chips));
        chip.set("memory", Some(gib << 30));
    }
    claim_nodes(&mut chip, family);
    note_huge_pages(&mut chip);
    if chip.pci.is_none() {
        chip.withheld = Some("sysfs does not show its PCI address".into());
    } else if chip.attributes.text(BOARD_SERIAL).is_none() {
        // Its id may still change.
        chip.withheld = Some("its firmware has not answered yet".into());
    }
    chip
}

fn read_telemetry(chip: &mut Device, entry: &Entry) {
    let serial = board_serial(entry);
    let line = |file| serial.as_ref().and_then(|_| entry.line(file));
    let facts = [
        (ASIC_ID, identifier(entry, "tt_asic_id")),
        (CARD_TYPE, line("tt_card_type")),
        ("firmware-version", line("tt_fw_bundle_ver")),
        (BOARD_SERIAL, serial),
    ];
    for (name, text) in facts {
        // The id still has the PCI address here, which outlasts a reset.
        chip.set(name, last_known(&format!("{}/{name}", chip.id), text));
    }
}

/// How many chips one PCI function leads to, and their memory in GiB.
fn chips_and_memory(card: &str) -> Option<(i64, i64)> {
    match card {
        "n150" | "galaxy-wormhole" => Some((1, 12)),
        // The second chip is reached over Ethernet, through the first.
        "n300" => Some((2, 24)),
        "p100a" => Some((1, 28)),
        "p150a" | "p150b" | "p150c" | "p300a" | "p300b" | "p300c" | "galaxy-blackhole" => {
            Some((1, 32))
        }
        _ => None,
    }
}

fn claim_nodes(chip: &mut Device, family: &str) {
    let node = format!("/dev/tenstorrent/{}", chip.index);
    // A container gets only the names that are claimed. udev may not have moved the link yet.
    let link =
        chip.attributes.text(ASIC_ID).map(|id| format!("/dev/tenstorrent/by-id/{family}-{id}"));
    let link = link.filter(|link| files::stat(link).is_ok_and(|it| files::stat(&node) == Ok(it)));
    chip.set_node(node);
    chip.claim(link, Scope::Exclusive);
}

/// Unless an IOMMU translates the chip's addresses, its buffers in host memory must be contiguous.
fn note_huge_pages(chip: &mut Device) {
    let domain = chip.function().and_then(|function| function.entry().text("iommu_group/type"));
    let are_needed = !domain.is_some_and(|domain| domain.starts_with("DMA"));
    chip.set(HUGE_PAGES, Some(are_needed));
    let pages = files::parse("/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages");
    if are_needed && pages == Ok(0_u64) {
        let advice = "no IOMMU translates for the chip, and the node has no huge pages of 1 GiB; \
                      turn the IOMMU on, or allocate such pages and mount them at /dev/hugepages-1G";
        chip.set("advice.huge-pages", Some(advice));
    }
}
