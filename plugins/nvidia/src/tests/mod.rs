//! The plugin on a fake machine.

mod checks;
mod fuzzing;
mod jobs;
mod partitions;
mod resets;
mod splitting;
mod xids;

use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::Machine;
use hostler_sdk::health::{Condition, Health, Occasion, Remedy, Report, Trigger};
use hostler_sdk::nvml::{Gpu, Nvlink, Snapshot};
use hostler_sdk::{Attribute, Device, Value};

use crate::Nvidia;

type Outcome = Option<(Condition, Remedy)>;

const HEALTHY: Outcome = Some((Condition::Healthy, Remedy::Time));
const DEGRADED: Outcome = Some((Condition::Degraded, Remedy::Time));
const DEGRADED_UNTIL_RESET: Outcome = Some((Condition::Degraded, Remedy::Reset));
const WITHHELD: Outcome = Some((Condition::Unhealthy, Remedy::Time));
const RESET: Outcome = Some((Condition::Unhealthy, Remedy::Reset));
const REPAIR: Outcome = Some((Condition::Unhealthy, Remedy::Repair));
const PERSISTENCE: &str = "persistence-mode";
const SECOND: u64 = 1_000_000;

fn outcome(report: &Report) -> Outcome {
    report.verdict.as_ref().map(|verdict| (verdict.condition, verdict.remedy))
}

fn reason(report: &Report) -> &str {
    report.verdict.as_ref().map_or("", |verdict| &verdict.reason)
}

fn integers(facts: &[(&str, i64)]) -> Vec<Attribute> {
    facts.iter().map(|&(name, number)| Attribute::new(name, number)).collect()
}

fn gpu() -> Gpu {
    Gpu {
        index: 0,
        uuid: "GPU-a".into(),
        name: "A100".into(),
        pci: "0000:3b:00.0".into(),
        minor: 2,
        nvlinks: Vec::new(),
        peers: Vec::new(),
        instances: Vec::new(),
        processes: None,
        attributes: Vec::new(),
    }
}

fn address(index: u32) -> String {
    format!("0000:1{index}:00.0")
}

/// One of a node's several GPUs.
fn numbered(index: u32) -> Gpu {
    Gpu { index, uuid: format!("GPU-{index}"), pci: address(index), minor: index, ..gpu() }
}

fn link(remote: &str, to_switch: bool) -> Nvlink {
    Nvlink { remote: Some(remote.into()), to_switch, version: None }
}

fn show(machine: &Machine, gpus: Vec<Gpu>) {
    machine.nvml(Ok(Snapshot { driver_version: "580.1".into(), gpus, failures: Vec::new() }));
}

fn answer(machine: &Machine, gpu: Gpu) {
    show(machine, vec![gpu]);
}

fn node(machine: &Machine, gpus: Vec<Gpu>) -> Vec<Patient> {
    show(machine, gpus);
    Patient::all()
}

/// One device, with what the host keeps for it.
struct Patient {
    device: Device,
    occasion: Occasion,
    state: Vec<u8>,
    /// Whether `shows` has the card in persistence mode.
    persistent: bool,
}

impl Patient {
    fn all() -> Vec<Self> {
        let occasion =
            Occasion { trigger: Trigger::Timer, time: 0, boot: "first".into(), maintenances: 0 };
        let devices = Nvidia::discover().unwrap().topology.devices.into_iter();
        devices
            .map(|device| Self {
                device,
                occasion: occasion.clone(),
                state: Vec::new(),
                persistent: true,
            })
            .collect()
    }

    fn on(machine: &Machine) -> Self {
        answer(machine, Gpu { attributes: vec![Attribute::new(PERSISTENCE, true)], ..gpu() });
        Self::all().remove(0)
    }

    fn check(&mut self, trigger: Trigger) -> Report {
        self.occasion.trigger = trigger;
        let report = Nvidia::check(&self.device, &self.occasion, None, &self.state).unwrap();
        self.state.clone_from(&report.state);
        report
    }

    fn log(&mut self, rest: &str) -> Report {
        self.check(Trigger::KernelLog(format!("NVRM: Xid (PCI:0000:3b:00): {rest}")))
    }

    fn event(&mut self, xid: i64) -> Report {
        self.check(Trigger::DriverEvent(integers(&[("xid", xid)])))
    }

    /// The verdict of a timer check, and whether it says `fixed`.
    fn timer(&mut self) -> (Outcome, bool) {
        let report = self.check(Trigger::Timer);
        (outcome(&report), report.fixed)
    }

    /// The same, once the card has this one attribute.
    fn shows(&mut self, machine: &Machine, name: &str, value: impl Into<Value>) -> (Outcome, bool) {
        let attributes =
            vec![Attribute::new(name, value), Attribute::new(PERSISTENCE, self.persistent)];
        answer(machine, Gpu { attributes, ..gpu() });
        self.timer()
    }
}
