//! Which GPUs are reset together, and what `nvidia-smi` is asked.

use hostler_sdk::programs::Output;
use hostler_sdk::recovery::{Plan, Recovery};

use super::*;

const SWITCH: &str = "0000:05:00.0";

/// Three GPUs in persistence mode. With a fabric manager they are on a switch, and without one the
/// first two are linked directly.
fn cards(machine: &Machine, capability: &str, fabric_manager: Option<&str>) -> Vec<Device> {
    let card = |index| {
        let mut gpu = numbered(index);
        gpu.attributes.push(Attribute::new("compute-capability", capability));
        gpu.attributes.push(Attribute::new(PERSISTENCE, true));
        gpu.attributes.extend(fabric_manager.map(|it| Attribute::new("fabric-manager", it)));
        gpu.nvlinks = match (fabric_manager, index) {
            (Some(_), _) => vec![link(SWITCH, true)],
            (None, 0 | 1) => vec![link(&address(1 - index), false)],
            (None, _) => Vec::new(),
        };
        gpu
    };
    node(machine, (0..3).map(card).collect()).into_iter().map(|it| it.device).collect()
}

fn plan(devices: &[Device], at: usize) -> Result<Plan, String> {
    let others = [&devices[..at], &devices[at + 1..]].concat();
    Nvidia::plan(&devices[at], &others).map(Option::unwrap)
}

fn allow_persistence(machine: &Machine) {
    for (gpu, mode) in (0..3).flat_map(|gpu| [(gpu, "0"), (gpu, "1")]) {
        machine.program("persistence", &[&address(gpu), mode], "All done.\n");
    }
}

#[test]
fn a_gpu_is_reset_alone_unless_its_generation_ties_it_to_its_nvlink_peers() {
    for (capability, fabric_manager, at, is_alone) in [
        ("7.0", None, 0, false),
        ("7.0", None, 2, true),
        ("7.0", Some("stopped"), 0, false),
        ("8.0", None, 0, true),
        ("8.0", Some("running"), 0, true),
        ("8.0", Some("stopped"), 0, false),
        ("9.0", Some("stopped"), 0, true),
        ("10.0", Some("running"), 0, true),
    ] {
        let devices = cards(&Machine::new(), capability, fabric_manager);
        let expected: &[&str] = if is_alone { &[] } else { &["GPU-1", "GPU-2"] };
        let companions = plan(&devices, at).unwrap().companions;
        assert_eq!(companions, expected, "{capability} {fabric_manager:?} {at}");
    }
}

#[test]
fn a_reset_that_needs_the_fabric_manager_stopped_is_left_to_the_operator() {
    let devices = cards(&Machine::new(), "7.0", Some("running"));
    assert!(plan(&devices, 0).unwrap_err().contains("stop nvidia-fabricmanager"));
}

#[test]
fn a_switchs_fault_is_not_ended_by_a_reset_of_one_gpu() {
    let machine = Machine::new();
    cards(&machine, "8.0", Some("running"));
    let mut patient = Patient::all().remove(0);
    let line = format!("nvidia-nvswitch0: SXid (PCI:{SWITCH}): 23001, Fatal, Link 32 egress error");
    let verdict = patient.check(Trigger::KernelLog(line)).verdict.unwrap();
    let named = |it: Attribute| Attribute { name: format!("fault.{}", it.name), ..it };
    patient.device.attributes.extend(verdict.attributes.into_iter().map(named));
    assert!(Nvidia::plan(&patient.device, &[]).unwrap_err().contains("mends no NVSwitch"));
}

#[test]
fn persistence_mode_is_off_for_the_reset_and_on_again_after_it() {
    let machine = Machine::new();
    let devices = cards(&machine, "9.0", None);
    allow_persistence(&machine);
    machine.program("reset", &["0000:11:00.0"], "All done.\n");
    assert_eq!(Nvidia::reset(&devices[1..2], &plan(&devices, 1).unwrap().attributes), Ok(()));
    let ran = ["persistence 0000:11:00.0 0", "reset 0000:11:00.0", "persistence 0000:11:00.0 1"];
    assert_eq!(machine.ran(), ran);
}

#[test]
fn a_failed_reset_of_all_says_why_and_restores_persistence_mode() {
    let machine = Machine::new();
    let devices = cards(&machine, "7.0", None);
    allow_persistence(&machine);
    let stdout = b"The following GPUs could not be reset:\n  GPU 1: In use\n\nKill them.\n".into();
    machine.program_outcome("reset-all", &[], Ok(Output { status: 255, stdout, stderr: vec![] }));
    let failure = Nvidia::reset(&devices, &plan(&devices, 0).unwrap().attributes).unwrap_err();
    assert!(failure.contains("status 255: The following GPUs could not be reset: GPU 1: In use"));
    let restored = (0..3).map(|gpu| format!("persistence {} 1", address(gpu)));
    assert_eq!(machine.ran()[4..], Vec::from_iter(restored));
}
