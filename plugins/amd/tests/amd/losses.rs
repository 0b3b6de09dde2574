//! Readings and links that go away, and cards that sleep.

use hostler_plugin_amd::Amd;
use hostler_sdk::fake::{Checkup, Machine};
use hostler_sdk::files::Cause;
use hostler_sdk::health::{Remedy, Verdict};

use crate::health::{logged, ticked, watched};
use crate::machine::{CARD, NODES, add_node, bare, devices, furnished};

const SENSORS: [&str; 3] =
    ["gpu_busy_percent", "hwmon/hwmon4/power1_input", "hwmon/hwmon4/temp2_input"];

fn refuse(machine: &Machine, files: &[&str]) {
    for file in files {
        let cause = Cause::Failed("Operation not permitted".into());
        machine.unreadable(&format!("{CARD}/{file}"), cause);
    }
}

/// The fault at the third check, before which there must be none.
#[track_caller]
fn third(gpu: &mut Checkup<Amd>) -> Option<Verdict> {
    assert_eq!([ticked(gpu), ticked(gpu)], [None, None]);
    ticked(gpu)
}

fn degraded(reason: &str) -> Option<Verdict> {
    Some(Verdict::degraded(reason, Remedy::Time))
}

fn silent() -> Option<Verdict> {
    Some(Verdict::unhealthy("it gives none of its readings", Remedy::Time))
}

#[test]
fn a_reading_that_stays_away_degrades_a_card_until_it_is_back() {
    let (machine, mut gpu) = watched();
    machine.remove(&format!("{CARD}/hwmon"));
    assert_eq!(third(&mut gpu), degraded("it no longer gives these readings: power, temperature"));
    let state = gpu.state.clone();
    assert_eq!(gpu.tick().unwrap().state, state);

    let machine = furnished();
    assert_eq!(ticked(&mut gpu), None);
    for block in ["umc", "gfx"] {
        machine.file(&format!("{CARD}/ras/{block}_err_count"), "Query currently inaccessible\n");
    }
    assert_eq!(third(&mut gpu), degraded("it no longer gives these readings: error counts"));
}

#[test]
fn a_card_that_refuses_every_sensor_is_unhealthy_even_at_the_first_check() {
    let (machine, mut gpu) = watched();
    refuse(&machine, &SENSORS);
    assert_eq!(third(&mut gpu), silent());
    assert_eq!(ticked(&mut Checkup::of(&devices()[0])), silent());
}

#[test]
fn readings_that_a_card_never_gave_are_no_sign() {
    refuse(&furnished(), &SENSORS[..2]);
    assert_eq!(third(&mut Checkup::of(&devices()[0])), None);
    add_node(&bare(), 1, (3, 0), 0xa1, 128);
    assert_eq!(third(&mut Checkup::of(&devices()[0])), None);
}

#[test]
fn a_reset_that_never_ends_keeps_the_card_out_while_it_refuses_reads() {
    let (machine, mut gpu) = watched();
    gpu.log(&logged("GPU reset begin!")).unwrap();
    refuse(&machine, &SENSORS);
    let resetting = Some(Verdict::unhealthy("the driver is resetting it", Remedy::Time));
    assert!((0..100).all(|_| ticked(&mut gpu) == resetting));
    furnished();
    assert_eq!(ticked(&mut gpu), None);
}

#[test]
fn a_sleeping_card_is_idle_and_not_asked_but_one_that_cannot_wake_is_unhealthy() {
    let (machine, mut gpu) = watched();
    machine.file(&format!("{CARD}/power/runtime_status"), "suspended\n");
    let report = gpu.tick().unwrap();
    let readings = ["utilisation", "power", "correctable-errors-total"];
    assert_eq!(readings.map(|name| report.reading(name)), [Some(0.0), None, None]);
    refuse(&machine, &SENSORS);
    assert_eq!(third(&mut gpu), None);

    machine.file(&format!("{CARD}/power/runtime_status"), "error\n");
    let reason = "the kernel could not suspend or wake it";
    assert_eq!(ticked(&mut gpu), Some(Verdict::unhealthy(reason, Remedy::Time)));
}

#[test]
fn an_idle_card_that_may_sleep_is_left_alone_for_longer_than_the_driver_waits() {
    let (machine, mut gpu) = watched();
    machine.file(&format!("{CARD}/gpu_busy_percent"), "0\n");
    let mut watts = |now: u32| {
        machine.file(&format!("{CARD}/hwmon/hwmon4/power1_input"), format!("{now}000000"));
        gpu.tick().unwrap().reading("power").unwrap() as u32
    };
    machine.file(&format!("{CARD}/power/control"), "auto\n");
    assert_eq!([1, 2].map(&mut watts), [1, 2], "a process computes on it");
    machine.remove("/sys/class/kfd/kfd/proc/4242");
    assert_eq!([3, 4, 5, 6, 7].map(&mut watts), [3, 3, 3, 6, 6]);
    machine.file(&format!("{CARD}/power/control"), "on\n");
    assert_eq!([8, 9].map(&mut watts), [8, 9]);
}

/// `gpu_metrics` in version 1.7, 1.8 or 1.9. A link that the card lacks is all ones.
fn metrics(revision: u8, states: [u16; 8]) -> Vec<u8> {
    let field = |kind: u64, id: u64, length: u64| (kind << 20 | id << 10 | length).to_le_bytes();
    let before = match revision {
        9 => [
            &[3, 0, 0, 0][..],
            &field(2, 0, 1),
            &[1, 0],
            &field(6, 30, 8),
            &[1; 64],
            &field(2, 31, 8),
        ]
        .concat(),
        _ => [1, 0].repeat(130),
    };
    let states = states.map(u16::to_le_bytes);
    [&[0, 0, 1, revision], &before[..], states.as_flattened(), &[1, 0].repeat(20)].concat()
}

#[test]
fn an_xgmi_link_that_goes_down_degrades_a_card_and_one_that_was_never_up_does_not() {
    for revision in [7, 8, 9] {
        let (machine, mut gpu) = watched();
        let path = format!("{CARD}/gpu_metrics");
        machine.file(&path, metrics(revision, [0xffff, 0, 1, 1, 1, 1, 1, 1]));
        assert_eq!(third(&mut gpu), None);
        machine.file(&path, metrics(revision, [0xffff, 0, 1, 1, 0, 1, 1, 1]));
        assert_eq!(third(&mut gpu), degraded("it has 5 of the 6 XGMI links that it had"));
        machine.file(&path, metrics(revision, [0xffff, 0, 1, 1, 1, 1, 1, 1]));
        assert_eq!(ticked(&mut gpu), None);
    }
}

#[test]
fn xgmi_bandwidth_follows_the_active_links_and_their_rate_but_not_a_passing_width() {
    let (machine, mut gpu) = watched();
    let mut gigabytes = |down: u16, width: u8, rate: u8| {
        let mut bytes = metrics(8, [0xffff, 1 - down, 1, 1, 1, 1, 1, 1]);
        bytes[72..76].copy_from_slice(&[width, 0, rate, 0]);
        machine.file(&format!("{CARD}/gpu_metrics"), bytes);
        gpu.tick().unwrap().reading("fabric-bandwidth").unwrap() / 1e9
    };
    assert_eq!(gigabytes(0, 0, 0), 7.0 * 64.0);
    assert_eq!(gigabytes(0, 8, 32), 7.0 * 32.0);
    assert_eq!(gigabytes(0, 16, 32), 7.0 * 64.0);
    assert_eq!(gigabytes(0, 2, 32), 7.0 * 64.0);
    assert_eq!(gigabytes(1, 16, 25), 6.0 * 50.0);
}

#[test]
fn fewer_trained_xgmi_links_or_fewer_peers_degrade_a_card() {
    let (machine, mut gpu) = watched();
    machine.file(&format!("{CARD}/xgmi_num_links"), "00 02 01 \n");
    assert_eq!(ticked(&mut gpu), None);
    machine.file(&format!("{CARD}/xgmi_num_links"), "00 01 01 \n");
    assert_eq!(third(&mut gpu), degraded("it has 2 of the 3 XGMI links that it had"));

    let (machine, mut gpu) = watched();
    // The peer is made whole again, which is no loss.
    machine.remove(&format!("{NODES}/3")).remove(&format!("{NODES}/1/io_links/2"));
    gpu.device = devices().remove(0);
    assert_eq!(third(&mut gpu), None);
    machine.remove(&format!("{NODES}/1/io_links/1"));
    gpu.device = devices().remove(0);
    assert_eq!(third(&mut gpu), degraded("it has 0 of the 1 XGMI peers that it had"));
}
