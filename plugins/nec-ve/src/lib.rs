//! Finds NEC Vector Engines in sysfs, and judges them by the driver's states.

mod health;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::sysfs::{self, Entry};
use hostler_sdk::{Attributes, Device, Result, Scope, files};

// The default grant would do for the nodes, but one damaged entry would then fail every card.
hostler_sdk::manifest!(
    r#"
name = "nec-ve"
version = "0.1.0"
description = "Finds and judges NEC Vector Engines"
options = []
hardware = ["/sys/class/ve"]

[capabilities]
nodes = ["/dev/ve*"]
variables = ["VE_NODE_NUMBER"]
"#
);
hostler_sdk::export_discovery!(NecVe);
hostler_sdk::export_health!(NecVe);

/// The attribute that holds a card's number for `VE_NODE_NUMBER`.
const SLOT: &str = "slot";
const MOST_SLOTS: u32 = 16;

pub struct NecVe;

impl Discovery for NecVe {
    fn discover() -> Result<Findings> {
        let entries = sysfs::numbered("ve", "ve")?;
        let serials: Vec<_> = entries.iter().map(|(_, entry)| serial(entry)).collect();
        let devices = entries.iter().zip(&serials).map(|((number, entry), serial)| {
            let mut device = describe(*number, entry);
            let alone = serials.iter().filter(|other| *other == serial).count() == 1;
            if alone && let Some(serial) = serial {
                device.id = format!("VE-{serial}");
            }
            device
        });
        Ok(Findings::new(devices.collect(), Vec::new()))
    }

    fn environment(job: &Job) -> Result<Needs> {
        // It holds one number: the card on which a program starts unless it is told another.
        let slot = job.devices.first().and_then(|device| device.attributes.integer(SLOT));
        let value = slot.map(|slot| slot.to_string());
        Ok(Needs::variables([Variable { name: "VE_NODE_NUMBER".into(), value }]))
    }

    /// VEOS always holds a card open, so only the driver's list tells who computes on it.
    fn processes(device: &Device) -> Result<Option<Vec<u32>>> {
        let tasks = files::text(&entry_of(device).file("task_id_all")).ok();
        Ok(tasks.and_then(|tasks| tasks.split_whitespace().map(|task| task.parse().ok()).collect()))
    }
}

fn entry_of(device: &Device) -> Entry {
    Entry::at(format!("/sys/class/ve/ve{}", device.index))
}

fn serial(entry: &Entry) -> Option<String> {
    let serial = entry.line("serial")?;
    let digits = serial.bytes().all(|byte| byte.is_ascii_hexdigit());
    (digits && serial.bytes().any(|byte| byte != b'0')).then_some(serial)
}

fn describe(number: u32, entry: &Entry) -> Device {
    let mut device = entry.device(number, "nec.com/ve", "vector-engine");
    let node = format!("/dev/ve{number}");
    device.model = match entry.parse::<u8>("model") {
        Some(generation) => format!("NEC Vector Engine {generation}"),
        None => "NEC Vector Engine".into(),
    };
    device.set(SLOT, Some(i64::from(slot(&node).unwrap_or(number))));
    device.set("memory", entry.parse::<u16>("memory_size").map(|gib| i64::from(gib) << 30));
    device.set("cores", entry.parse::<u16>("num_of_core").map(i64::from));
    device.set("firmware-version", entry.line("fw_version"));
    device.set_node(node);
    device.claim(entry.function().map(|it| it.nodes()).unwrap_or_default(), Scope::Exclusive);
    device
}

/// NEC's tools number cards by their `/dev/veslot` links, which need not follow the driver's order.
fn slot(node: &str) -> Option<u32> {
    let number = files::stat(node).ok()?;
    (0..MOST_SLOTS).find(|slot| files::stat(&format!("/dev/veslot{slot}")) == Ok(number))
}
