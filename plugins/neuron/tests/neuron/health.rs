//! Readings, the newer driver's files, and lines that must not count.

use hostler_plugin_neuron::Neuron;
use hostler_sdk::fake::Checkup;
use hostler_sdk::health::{Condition, Remedy, Verdict};

use crate::machine::*;

fn checkup(index: usize) -> Checkup<Neuron> {
    Checkup::of(&devices()[index])
}

#[test]
fn readings_and_errors_are_found_in_both_layouts() {
    for layout in [OLD, NEW] {
        let (machine, mut first) = (layout.machine(), checkup(0));
        let report = first.tick().unwrap();
        assert_eq!(report.verdict, Some(Verdict::healthy()));
        assert_eq!(report.reading("memory-used"), Some(8000.0));
        assert_eq!(report.reading("power-share"), Some(0.25));
        assert_eq!(report.reading("timeouts-total"), None, "no core has that counter");

        machine.file(&layout.counter(0, 0, "other_info/reset_fail_count"), "1\n");
        assert_eq!(first.tick().unwrap().verdict.unwrap().remedy, Remedy::Reset);
        machine.file(&file(1, &format!("{}/mem_ecc_uncorrected", layout.ecc)), "3\n");
        assert_eq!(checkup(1).tick().unwrap().verdict.unwrap().remedy, Remedy::Repair);
    }
}

#[test]
fn firmwares_own_verdict_counts_for_as_long_as_it_stands() {
    let (machine, mut checkup) = (NEW.machine(), checkup(0));
    for (components, condition) in [
        ("link_efa", Condition::Degraded),
        ("link_efa,hbm", Condition::Unhealthy),
        ("device_unreachable", Condition::Unhealthy),
        ("", Condition::Healthy),
    ] {
        machine.file(&file(0, "health_status/unhealthy_components"), format!("{components}\n"));
        let verdict = checkup.tick().unwrap().verdict.unwrap();
        assert_eq!((verdict.condition, verdict.remedy), (condition, Remedy::Time), "{components}");
    }
}

#[test]
fn heartbeat_may_wrap_but_not_stop() {
    let (machine, mut checkup) = (NEW.machine(), checkup(0));
    machine.file(&file(0, "health_status/unhealthy_components"), "\n");
    for (count, is_well) in [(250, true), (4, true), (4, false), (14, true)] {
        machine.file(&file(0, "health_status/healthcheck_heartbeat"), format!("{count}\n"));
        checkup.tick().unwrap();
        assert_eq!(checkup.fault().is_none(), is_well, "{count}");
    }
}

#[test]
fn device_whose_state_cannot_be_read_is_unknown() {
    OLD.machine().remove(&file(0, "reset"));
    checkup(0).tick().unwrap_err();
}

#[test]
fn line_counts_only_for_its_own_device_and_from_its_start() {
    OLD.machine();
    let error = "NEURON_HW_ERR=SRAM_UNCORRECTABLE_ERROR nd-id=0 nc-id=0 serial-num=a01 action=X";
    for (line, counts) in [
        ("neuron:nr_reset_thread_fn: nd1: reset request 7 failed".into(), true),
        ("neuron:nr_reset_thread_fn: nd1: failed to initialize dma after reset".into(), true),
        ("neuron:nr_reset_thread_fn: nd11: reset request 7 failed".into(), false),
        (error.into(), true),
        (format!("2027-01-08T23:00:00Z {error}"), true),
        (error.replace("a01", "a00"), false),
        (format!("a.out[7]: segfault at 0 in {error}"), false),
    ] {
        assert_eq!(checkup(1).log(&line).unwrap().verdict.is_some(), counts, "{line}");
    }
}

#[test]
fn fuzzing_a_log_line_counts_only_against_the_device_that_it_names() {
    let _machine = hostler_sdk::fake::Machine::from_folder("tests/node");
    let lines = [
        "NEURON_HW_ERR=DMA_ERROR nd-id=0 serial-num=00000000000000a3 action=TERMINATE_INSTANCE",
        "neuron:nr_reset_thread_fn: nd3: reset request 4243 was initiated, but failed to complete",
    ];
    hostler_test_support::fuzz::each_line::<Neuron>(&devices()[3], &["a3", "nd3:"], &lines);
}
