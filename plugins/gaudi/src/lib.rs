//! Finds the cards of the `habanalabs` driver, judges them by its status, and has it reset them.

mod card;
mod health;
mod reset;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::{Attributes, Device, Result, Scope, pci, settings};

use card::Card;

// A control node hangs from no PCI function, so the default grant does not cover it. The three
// writes are one file, in each of the places that `Card` knows.
hostler_sdk::manifest!(
    r#"
name = "gaudi"
version = "0.1.0"
description = "Finds, judges and resets Intel Gaudi cards"
options = []
hardware = ["/sys/module/habanalabs", "/sys/class/accel/accel_controlD*", "/sys/class/habanalabs"]

[capabilities]
nodes = ["/dev/accel/accel*", "/dev/hl*", "/dev/infiniband/uverbs*"]
variables = ["HL_VISIBLE_DEVICES"]
kernel-log = ["accel accel", "habanalabs hl"]

[capabilities.write]
reset = "{pci}/hard_reset"
reset-below-entry = "{node}/device/hard_reset"
reset-in-entry = "{node}/hard_reset"
"#
);
hostler_sdk::export_discovery!(Gaudi);
hostler_sdk::export_health!(Gaudi);
hostler_sdk::export_recovery!(Gaudi);

const VENDOR: u16 = 0x1da3;
/// The attribute that holds a card's position on its baseboard.
const MODULE: &str = "module-id";

pub struct Gaudi;

impl Discovery for Gaudi {
    fn discover() -> Result<Findings> {
        let mut devices = Vec::from_iter(Card::all()?.iter().map(describe));
        drop_repeated_modules(&mut devices);
        let mut notes = settings::unknown(&[]);
        let unbound = pci::of_vendor(VENDOR)?.into_iter().filter(|it| it.driver().is_none());
        notes.extend(unbound.map(|function| {
            format!("the card at {} has no driver; see the kernel's log", function.address)
        }));
        Ok(Findings { notes, ..Findings::new(devices, Vec::new()) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        let modules = job.devices.iter().map(|device| device.attributes.integer(MODULE));
        let mut modules = modules.collect::<Option<Vec<_>>>().unwrap_or_default();
        modules.sort_unstable();
        Ok(Needs::variables([
            Variable::list_or_remove("HABANA_VISIBLE_MODULES", modules),
            Variable::list_or_remove("HABANA_VISIBLE_DEVICES", job.indexes()),
            Variable::list_or_remove("HL_VISIBLE_DEVICES", job.first_nodes()),
        ]))
    }
}

fn describe(card: &Card) -> Device {
    let kind = card.files.line("device_type").unwrap_or_else(|| "GAUDI".into());
    let resource = if kind == "GOYA" { "habana.ai/goya" } else { "habana.ai/gaudi" };
    let mut device = card.entry.device(card.index, resource, "accelerator");
    device.model = format!("Intel {}", kind.replace("GAUDI", "Gaudi").replace("GOYA", "Goya"));
    if device.pci.is_none()
        && let Some(function) = card.function()
    {
        device.id = format!("{}-{}", resource.replace('/', "-"), function.address);
        function.locate(&mut device);
    }

    let [compute, control] = card.nodes();
    device.set_node(compute);
    // A monitor keeps this one open. Were it exclusive, the monitor would occupy the card.
    device.claim([control], Scope::Shared);
    // Intel's collective library drives the card's own network ports through this one.
    let others = device.function().map(|function| function.nodes()).unwrap_or_default();
    let verbs = others.into_iter().filter(|path| path.starts_with("/dev/infiniband/uverbs"));
    device.claim(verbs, Scope::Exclusive);

    // The firmware reports the position, so a card that never started shows 0.
    if !card.never_started() {
        device.set(MODULE, card.files.parse::<u8>("module_id").map(i64::from));
    }
    device.set("firmware-version", card.files.line("cpucp_ver"));
    device
}

/// A position that two cards report would select either of them.
fn drop_repeated_modules(devices: &mut [Device]) {
    let all = Vec::from_iter(devices.iter().map(|device| device.attributes.integer(MODULE)));
    for (device, own) in devices.iter_mut().zip(&all) {
        if all.iter().filter(|other| *other == own).count() > 1 {
            device.attributes.retain(|attribute| attribute.name != MODULE);
        }
    }
}
