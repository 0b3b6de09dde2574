//! A vendor plugin with three cards that fail when the kernel's log says so. Its settings say how it
//! resets and cleans them, and which mistake it makes. It logs each step.

use std::time::Duration;

use hostler_sdk::discovery::{Discovery, Findings, Steps};
use hostler_sdk::health::{Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::lease_clean_up::LeaseCleanUp;
use hostler_sdk::recovery::{Plan, Recovery};
use hostler_sdk::{Attribute, Attributes, Device, DeviceNode, Result, Scope, files, log, settings};

hostler_sdk::manifest!(
    r#"
name = "mender"
version = "0.1.0"
description = "Finds made-up cards, and resets them"

[capabilities]
nodes = ["/dev/mender*"]
kernel-log = ["mender: "]
"#
);
hostler_sdk::export_discovery!(Mender);
hostler_sdk::export_health!(Mender);
hostler_sdk::export_recovery!(Mender);
hostler_sdk::export_lease_clean_up!(Mender);

/// A reset goes on for as long as this file exists.
const HOLD: &str = "/sys/class/mender/hold";

pub struct Mender;

fn setting(name: &str) -> String {
    settings::all().text(name).unwrap_or_default().into()
}

/// Does what the setting for `function` says. Returns the word, for the caller's own cases.
fn misbehave(function: &str) -> Result<String> {
    let word = setting(function);
    match word.as_str() {
        "spin" => loop {
            std::hint::black_box(());
        },
        "panic" => panic!("asked to panic in {function}"),
        "fail" => Err(format!("asked to fail in {function}\x1b[2J")),
        "huge" => Err("x".repeat(16 << 20)),
        "pry" => Ok(files::text("/etc/hostname")?),
        _ => Ok(word),
    }
}

fn ids(devices: &[Device]) -> String {
    Vec::from_iter(devices.iter().map(|device| device.id.as_str())).join("+")
}

impl Discovery for Mender {
    fn discover() -> Result<Findings> {
        let card = |index| Device {
            nodes: vec![DeviceNode::new(format!("/dev/mender{index}"), Scope::Exclusive)],
            ..Device::new(format!("card-{index}"), index, "example.com/card", "card")
        };
        let steps = if setting("clean-up").is_empty() { Steps::empty() } else { Steps::CLEAN_UP };
        Ok(Findings { steps, ..Findings::new((0..3).map(card).collect(), Vec::new()) })
    }
}

impl Health for Mender {
    /// The state is the count of maintenances at the time of the fault.
    fn check(
        device: &Device,
        occasion: &Occasion,
        _: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        let now = occasion.maintenances.to_le_bytes().to_vec();
        let is_cured = !state.is_empty() && state != now && setting("reset") != "in-vain";
        Ok(match &occasion.trigger {
            Trigger::KernelLog(line) if line.ends_with(&format!("{} has hung", device.id)) => {
                Report { state: now, ..Report::new(Verdict::unhealthy("it hung", Remedy::Reset)) }
            }
            Trigger::Timer if is_cured => Report { fixed: true, ..Report::new(Verdict::healthy()) },
            Trigger::Timer if files::text(HOLD).is_ok_and(|held| held == device.id) => {
                Report::new(Verdict::unhealthy("it was checked in mid-reset", Remedy::Repair))
            }
            _ => Report { state: state.into(), ..Report::new(None) },
        })
    }
}

impl Recovery for Mender {
    fn plan(device: &Device, others: &[Device]) -> Result<Option<Plan>> {
        let naming = |companions| Plan { companions, ..Plan::alone() };
        let plan = match misbehave("plan")?.as_str() {
            "none" => return Ok(None),
            "pair" if device.index < 2 => Plan::with(others.iter().filter(|it| it.index < 2)),
            "stranger" => naming(vec![setting("stranger")]),
            "crowd" => naming(vec![others[0].id.clone(); 10_000]),
            _ => Plan::alone(),
        };
        let services = setting("services").split_whitespace().map(Into::into).collect();
        Ok(Some(Plan { services, attributes: vec![Attribute::new("way", "gently")], ..plan }))
    }

    fn reset(devices: &[Device], attributes: &[Attribute]) -> Result<()> {
        log::info(format!("resets {} {}", ids(devices), attributes.text("way").unwrap_or("?")));
        while files::text(HOLD).is_ok() {
            std::thread::sleep(Duration::from_millis(20));
        }
        misbehave("reset").map(drop)
    }
}

impl LeaseCleanUp for Mender {
    fn clean_up(devices: &[Device]) -> Result<()> {
        log::info(format!("cleans {}.", ids(devices)));
        misbehave("clean-up").map(drop)
    }
}
