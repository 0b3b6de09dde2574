//! Builds a machine with Tenstorrent chips.

use hostler_plugin_tenstorrent::Tenstorrent;
use hostler_sdk::Device;
use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::Machine;
use hostler_sdk::files::Cause;

pub const FIRST: &str = "0000:01:00.0";
pub const SECOND: &str = "0000:41:00.0";
const IDENTITY: [&str; 4] = ["tt_serial", "tt_asic_id", "tt_card_type", "tt_heartbeat"];

pub fn file(number: u32, name: &str) -> String {
    format!("/sys/class/tenstorrent/tenstorrent!{number}/{name}")
}

pub fn plug(machine: &Machine, number: u32, address: &str, card: &str, board: u64, asic: u64) {
    let is_wormhole = card.starts_with('n') || card.ends_with("wormhole");
    let function = machine.pci(address, 0x1e52, 0x1200);
    machine.file(&function.file("device"), if is_wormhole { "0x401e\n" } else { "0xb140\n" });
    let (name, node) = (format!("tenstorrent!{number}"), format!("/dev/tenstorrent/{number}"));
    machine.entry("tenstorrent", &name, address, Some(&node));
    let texts = [format!("{board:016X}"), format!("{asic:016X}"), card.into(), "7".into()];
    for (name, text) in IDENTITY.iter().zip(texts) {
        machine.file(&file(number, name), text + "\n");
    }
}

pub fn unplug(machine: &Machine, number: u32, address: &str) {
    machine
        .remove(&format!("/sys/class/tenstorrent/tenstorrent!{number}"))
        .remove(&format!("/sys/bus/pci/devices/{address}/tenstorrent"))
        .remove(&format!("/dev/tenstorrent/{number}"));
}

/// The driver answers so between a reset's last two stages.
pub fn silence(machine: &Machine, number: u32) {
    for name in IDENTITY {
        machine.unreadable(&file(number, name), Cause::Failed("No data available".into()));
    }
}

/// Two chips with the ids `TT-…A` and `TT-…B`, on one board if the card is a p300.
pub fn two(card: &str) -> Machine {
    let machine = Machine::new();
    plug(&machine, 0, FIRST, card, 1, 0xa);
    plug(&machine, 1, SECOND, card, if card.starts_with("p300") { 1 } else { 2 }, 0xb);
    machine
}

pub fn chips() -> Vec<Device> {
    Tenstorrent::discover().unwrap().topology.devices
}
