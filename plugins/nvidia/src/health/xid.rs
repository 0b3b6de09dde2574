//! The driver's numbered errors: how it reports them, and what each means.

use hostler_sdk::{Attribute, Attributes};

use super::Action::{self, Degrade, DegradeUntilReset, Ignore, Repair, Reset, Withhold};
use crate::mig::Part;

const OFF_THE_BUS: u32 = 79;
pub const RECOVERY_ACTION_CHANGED: u32 = 154;

#[derive(Debug, PartialEq)]
pub struct Xid {
    pub code: u32,
    pub part: Part,
    /// What the log line asks for, for the codes that leave it to the line.
    pub stated: Option<Action>,
    pub pid: Option<u32>,
}

impl Xid {
    pub fn from_event(attributes: &[Attribute]) -> Option<Self> {
        let code = attributes.integer("xid")?.try_into().ok()?;
        Some(Self { code, part: Part::of(attributes), stated: None, pid: None })
    }

    /// With the address that the line is about, which has no function.
    pub fn from_line(line: &str) -> Option<(&str, Self)> {
        // Only the driver's first words count: a job chooses the name that follows them.
        let (_, message) = line.split_once("NVRM: ")?;
        let Some(rest) = message.strip_prefix("Xid (") else { return Self::off_the_bus(message) };
        let (place, rest) = rest.split_once("): ")?;
        let address = place.trim_start_matches("PCI:").split([' ', '.']).next()?;
        let id = |label| number(place.split_once(label)?.1).map(i64::from);
        let part = Part { gpu_instance: id("GPU-I:"), compute_instance: id("GPU-CI:") };
        let code = number(rest)?;
        let stated = match code {
            144..=150 => rest.split_whitespace().rev().find_map(|word| match word {
                "Fatal" => Some(Reset),
                "Nonfatal" => Some(Degrade),
                _ => None,
            }),
            RECOVERY_ACTION_CHANGED => {
                let new = rest.rsplit_once(" to 0x").and_then(|(_, new)| number(new));
                new.map(|new| recovery(new.into()).0)
            }
            _ => None,
        };
        let pid = rest.split_once("pid=").and_then(|(_, pid)| number(pid));
        Some((address, Self { code, part, stated, pid }))
    }

    fn off_the_bus(message: &str) -> Option<(&str, Self)> {
        let rest = message.trim_start_matches("The NVIDIA ").strip_prefix("GPU ")?;
        let (address, _) = rest.trim_start_matches("at ").split_once('.')?;
        let xid = Self { code: OFF_THE_BUS, part: Part::default(), stated: None, pid: None };
        rest.contains("fallen off the bus").then_some((address, xid))
    }

    pub fn default_action(&self) -> Action {
        self.stated.unwrap_or(catalogue(self.code).0)
    }
}

fn number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub fn reason(code: u32) -> String {
    format!("XID {code}, {}", catalogue(code).1)
}

/// What the driver asks for, by NVML's number for it.
pub fn recovery(action: i64) -> (Action, &'static str) {
    match action {
        0 => (Ignore, "nothing"),
        1 => (Reset, "a reset"),
        2 => (Reset, "a reboot of the node"),
        3 => (Withhold, "its peer-to-peer traffic to be drained"),
        4 => (Reset, "a drain and a reset"),
        5 => (Withhold, "its IMEX domain to be recovered"),
        _ => (Withhold, "a recovery that `nvidia-smi -q` names"),
    }
}

fn catalogue(code: u32) -> (Action, &'static str) {
    match code {
        8 => (Ignore, "a channel timed out"),
        13 => (Ignore, "an engine exception"),
        31 => (Ignore, "a bad memory address"),
        32 => (Ignore, "a bad push buffer"),
        43 => (Ignore, "a channel stopped"),
        45 => (Ignore, "a channel was torn down"),
        46 => (Reset, "the GPU timed out"),
        48 | 171 | 172 => (Reset, "a double-bit memory error"),
        54 => (Repair, "auxiliary power is missing"),
        62 => (Reset, "a microcontroller halted"),
        63 => (DegradeUntilReset, "bad memory is set aside at the next reset"),
        64 => (Repair, "bad memory could not be set aside"),
        68 => (Ignore, "a decoder exception"),
        69 => (Ignore, "an engine class error"),
        74 => (Reset, "an NVLink error"),
        OFF_THE_BUS => (Repair, "fell off the bus"),
        92 => (Degrade, "many single-bit memory errors"),
        94 => (Degrade, "a contained memory error"),
        95 => (Reset, "an uncontained memory error"),
        109 => (Degrade, "a context switch timed out"),
        110 => (Reset, "a security fault"),
        119 => (Reset, "a call to the GSP firmware timed out"),
        120 => (Reset, "a GSP firmware error"),
        121 => (Ignore, "a corrected chip-to-chip link error"),
        136 => (Reset, "link training failed"),
        140 => (Reset, "a memory error was not recovered"),
        143 => (Reset, "initialisation failed"),
        144..=150 => (Degrade, "an NVLink error"),
        RECOVERY_ACTION_CHANGED => (Ignore, "the driver's recovery action changed"),
        155 => (Reset, "a software-defined NVLink error"),
        156 => (Reset, "part of the chip was retired"),
        158 => (Reset, "a fatal timeout"),
        _ => (Degrade, "see NVIDIA's XID catalogue"),
    }
}
