//! One bad device costs one device, and it comes back when it is well.

use std::fs;

use hostler_api::{Device, Event, Health, Plugin, PluginState};
use hostler_core::{LeaseId, LeaseState, Remedy};
use rustix::process::Signal;

use crate::rig::*;

pub fn check_often(rig: &mut Rig) -> &mut Rig {
    rig.configure("health.interval = '50ms'")
}

pub fn device(rig: &Rig, index: usize) -> Device {
    rig.status().devices.remove(index)
}

#[track_caller]
pub fn becomes(rig: &Rig, index: usize, health: Health) -> Device {
    rig.until("the device's health is as expected", |s| s.devices[index].health == health)
        .devices
        .remove(index)
}

/// The indexes of the devices that cannot be leased.
pub fn withheld(rig: &Rig) -> Vec<usize> {
    let devices = rig.status().devices;
    (0..devices.len()).filter(|&at| devices[at].withheld.is_some()).collect()
}

pub fn xid(rig: &Rig, index: usize, code: u32) -> Ran {
    let slot = device(rig, index).pci.unwrap().replace(".0", "");
    rig.hostler(&format!(
        "sim log '[ 12.5] NVRM: Xid (PCI:{slot}): {code}, pid=1, name=app, it broke'"
    ))
    .succeeded()
}

pub fn events(rig: &Rig, flags: &str) -> Vec<Event> {
    serde_json::from_str(&rig.hostler(&format!("events --json -n 1000 {flags}")).succeeded().stdout)
        .unwrap()
}

/// Returns once each device has had several more checks than clear a passing fault.
pub fn after_many_checks(rig: &Rig) {
    let checks = || {
        let nvidia = rig.plugins().into_iter().find(|plugin| plugin.name == "nvidia").unwrap();
        nvidia.calls.iter().find(|calls| calls.function == "check").map_or(0, |calls| calls.count)
    };
    let enough = checks() + 8 * rig.status().devices.len() as u64;
    until("the devices have been checked", || checks() >= enough);
}

#[test]
fn logged_fault_withholds_one_device_and_is_explained() {
    on(ANY, |rig| {
        assert!(xid(rig.start(), 3, 79).stderr.contains("gpu 3 is unhealthy (XID 79"));
        let sick = device(rig, 3);
        assert_eq!(
            (sick.health_source.as_deref(), sick.remedy),
            (Some("nvidia"), Some(Remedy::Repair))
        );
        assert!(sick.health_since.is_some() && withheld(rig) == [3]);
        rig.hostler("run --gpus 8 -- true")
            .failed(125, "this node has 8, and gpu 3 is unhealthy (XID 79");
        assert!(!rig.lease_of(&rig.run("--gpus 7")).devices.contains(&sick.id));
        assert!(rig.status_text().contains("\ngpu 3 is unhealthy (XID 79"));
    });
}

#[test]
fn applications_fault_is_history_and_counts_for_nothing() {
    on(ANY, |rig| {
        xid(rig.start(), 0, 13);
        assert_eq!(device(rig, 0).health, Health::Healthy);
        assert!(events(rig, "--kind health --device 0")[0].text.contains("XID 13"));
    });
}

#[test]
fn passing_fault_clears_itself_and_a_memory_fault_waits_for_a_reset() {
    on(ANY, |rig| {
        check_often(rig).start().hostler("sim fault 0 hang").succeeded();
        rig.hostler("sim fault 1 ecc").succeeded();
        assert_eq!(withheld(rig), [0, 1]);
        rig.hostler("sim fault 0 clear").succeeded();
        becomes(rig, 0, Health::Healthy);

        rig.crash_and_restart();
        after_many_checks(rig);
        assert_eq!(withheld(rig), [1]);
        rig.hostler("sim fault 1 clear").succeeded();
        becomes(rig, 1, Health::Healthy);
        rig.hostler("run --gpus 8 --no-wait -- true").succeeded();
    });
}

#[test]
fn only_a_fault_of_this_boot_withholds_a_device_and_a_restart_repeats_no_event() {
    on(NEW_V2, |rig| {
        let log = |rig: &Rig, bus| {
            fs::write(
                rig.path("root/dev/kmsg"),
                format!("3,7,5000,-;NVRM: Xid (PCI:0000:0{bus}:00): 79, gone\n"),
            )
            .unwrap();
        };
        log(check_often(rig).use_fake_nvml().plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1)]), 2);
        assert_eq!(withheld(rig.start()), [1]);
        rig.stop(Signal::KILL);

        log(rig.reboot(), 1);
        assert_eq!(withheld(rig.start()), [0]);
        let history = events(rig, "").len();
        rig.crash_and_restart();
        after_many_checks(rig);
        assert_eq!((withheld(rig), events(rig, "").len()), (vec![0], history));
    });
}

#[test]
fn operator_can_clear_a_lasting_fault_but_one_that_is_still_there_returns() {
    on(ANY, |rig| {
        xid(check_often(rig).start(), 2, 119);
        rig.hostler("sim fault 5 lost").succeeded();
        after_many_checks(rig);
        assert_eq!(withheld(rig), [2, 5]);
        assert!(rig.hostler("clear 2").succeeded().stderr.contains("gpu 2 is healthy"));
        assert!(rig.hostler("clear 5").succeeded().stderr.contains("gpu 5 is unhealthy"));
        rig.crash_and_restart();
        assert_eq!(withheld(rig), [5]);
    });
}

#[test]
fn degraded_device_is_leased_last() {
    on(ANY, |rig| {
        xid(rig.configure("health.clean-checks = 1000").start(), 3, 92);
        let doubtful = device(rig, 3);
        assert_eq!((doubtful.health, &doubtful.withheld), (Health::Degraded, &None));
        let seven = rig.run("--gpus 7");
        assert!(!rig.lease_of(&seven).devices.contains(&doubtful.id));
        rig.run("--gpus 1").await_stderr("gpu 3 is degraded: XID 92");
    });
}

#[test]
fn job_on_a_failed_device_runs_on_and_its_waiters_are_told() {
    on(ANY, |rig| {
        let (job, stranded, next) =
            (rig.start().run("--gpus 8"), rig.submit("--gpus 8"), rig.submit("--gpus 7"));
        xid(rig, 0, 79);
        stranded.await_stderr(
            "which this node cannot provide for now: this node has 8, and gpu 0 is unhealthy",
        );
        assert!(
            rig.lease_of(&job)
                .warnings
                .iter()
                .any(|warning| warning.starts_with("gpu 0 is unhealthy: XID 79"))
        );
        assert_eq!(job.ask("echo alive"), "alive");

        drop(job);
        drop(next.started());
        rig.hostler("clear 0").succeeded();
        stranded.started();
    });
}

#[test]
fn operator_can_choose_to_evict() {
    on(ANY, |rig| {
        let (mut job, other) = (
            rig.configure("health.evict = true").start().run("--device 0,1"),
            rig.run("--device 2"),
        );
        xid(rig, 1, 79);
        job.ended();
        assert!(rig.outcome(LeaseId(1)).contains("it was evicted: gpu 1 is unhealthy: XID 79"));
        assert_eq!(rig.lease_of(&other).state, LeaseState::Active);
    });
}

#[test]
fn plugin_for_every_vendor_judges_beside_the_devices_own_and_the_worst_wins() {
    on(ANY, |rig| {
        let pci = device(check_often(rig).start(), 4).pci.unwrap();
        let width = |rig: &Rig, lanes| {
            rig.hostler(&format!("sim write /sys/bus/pci/devices/{pci}/current_link_width {lanes}"))
                .succeeded()
        };
        width(rig, 4);
        rig.crash_and_restart();
        assert_eq!(becomes(rig, 4, Health::Degraded).health_source.as_deref(), Some("pcie"));
        xid(rig, 4, 79);
        assert_eq!(becomes(rig, 4, Health::Unhealthy).health_source.as_deref(), Some("nvidia"));
        rig.hostler("sim write /sys/../../x 1").failed(1, "cannot write /sys/../../x");
        rig.hostler("sim write /etc/passwd 1").failed(1, "not under /sys or /proc");
    });
}

#[test]
fn verdict_on_another_vendors_device_needs_the_grant() {
    on(ANY, |rig| {
        check_often(rig).add_unruly_device("check = 'condemn'").start();
        after_many_checks(rig);
        assert_eq!(withheld(rig), [8]);

        rig.add_plugin("unruly.wasm", &unruly_as("unruly", "2", "capabilities.judge = true"));
        until("it is refused", || {
            rig.hostler("plugin list").stdout.find("asks for judge, which it has not been granted")
        });
        assert_eq!(withheld(rig), [8]);
        rig.configure("plugins.unruly.grant = ['judge']").save_config();
        until("it judges all", || withheld(rig).len() == 9);
    });
}

#[test]
fn failed_check_is_unknown_and_clears_nothing() {
    on(ANY, |rig| {
        let base = check_often(rig).add_unruly().config.clone();
        let mut check = |word: &str| {
            rig.config = format!(
                "{base}plugins.unruly.settings = {{ check = '{word}', discover = 'devices', devices = [{{ id = 'own' }}] }}"
            );
            rig.start();
            after_many_checks(rig);
            let own = device(rig, 8);
            rig.stop(Signal::TERM);
            own.health
        };
        let seen = ["fail", "condemn", "fail", "panic", "well"].map(&mut check);
        assert_eq!(
            seen,
            [
                Health::Unknown,
                Health::Unhealthy,
                Health::Unhealthy,
                Health::Unhealthy,
                Health::Healthy
            ]
        );
    });
}

#[test]
fn clean_up_runs_between_leases_and_its_failure_withholds_the_device() {
    on(ANY, |rig| {
        let job =
            rig.add_unruly_device("steps = true, clean-up = 'fail'").start().run("--device own");
        let waiter = rig.submit("--device own");
        drop(job);
        waiter.await_stderr("it was not cleaned after lease 1: plugin unruly failed in clean-up");
        rig.crash_and_restart();
        assert_eq!((withheld(rig), rig.lease_of(&waiter).state), (vec![8], LeaseState::Waiting));
        rig.hostler("maintenance begin").succeeded();
        let ended = rig.hostler("maintenance end").succeeded().stderr;
        for advice in [ended, rig.hostler("doctor --json").stdout] {
            assert!(
                advice.contains("hostler clear own") && !advice.contains("--reset"),
                "{advice}"
            );
        }
        rig.hostler("clear own").succeeded();
        waiter.started();
    });
}

#[test]
fn device_whose_job_a_reboot_ended_is_cleaned_before_its_next_lease() {
    on(NEW_V2, |rig| {
        let job =
            rig.add_unruly_device("steps = true, clean-up = 'fail'").start().run("--device own");
        rig.stop(Signal::KILL);
        drop(job);
        rig.reboot().start();
        until("the clean-up has run and failed", || withheld(rig) == [8]);
        rig.hostler("status").printed(&["it was not cleaned after lease 1"]);
    });
}

#[test]
fn history_tells_of_leases_health_and_plugins_and_can_be_followed_through_a_restart() {
    on(ANY, |rig| {
        rig.start().hostler("run --device 1 -- true").succeeded();
        rig.until_idle();
        let follower = Job::spawn(rig.shell(None, "hostler events --follow --json >&2"));
        follower.await_stderr("has ended: it ");
        rig.crash_and_restart();
        xid(rig, 1, 79);
        follower.await_stderr("gpu 1 is unhealthy");
        rig.add_unruly();
        follower.await_stderr("unruly.wasm runs as unruly 0.1.0");

        let kinds = Vec::from_iter(events(rig, "--device 1").into_iter().map(|event| event.kind));
        assert_eq!(kinds[..4], ["device", "lease", "lease", "health"]);
        assert_eq!(rig.hostler("events -n 2").stdout.lines().count(), 2);
    });
}

#[test]
fn fault_is_not_lost_in_a_flood_nor_its_device_granted_before_the_log_is_read() {
    on(NEW_V2, |rig| {
        let line = |n: u32| {
            let (bus, code) = match n {
                0 => (1, 95),
                3000 => (2, 79),
                _ => (1 + n % 2, 13),
            };
            format!("3,{n},{n},-;NVRM: Xid (PCI:0000:0{bus}:00): {code}, pid={n}, name=app\n")
        };
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1), gpu("c", 3, 2)]).start();
        let (mut holder, waiter) = (rig.run("--gpus 3"), rig.submit("--gpus 1"));
        rig.stop(Signal::KILL);
        holder.kill();
        fs::write(rig.path("root/dev/kmsg"), String::from_iter((0..=3000).map(line))).unwrap();
        rig.launch();
        assert_eq!(waiter.ask("echo $HOSTLER_DEVICES"), "GPU-c");
        until("both are withheld", || withheld(rig) == [0, 1]);
    });
}

#[test]
fn fault_that_is_logged_in_maintenance_shows_at_once_and_a_repair_outlasts_it() {
    on(ANY, |rig| {
        rig.start().hostler("maintenance begin").succeeded();
        xid(rig, 1, 119);
        xid(rig, 2, 79);
        until("both are withheld", || withheld(rig) == [1, 2]);
        let ended = rig.hostler("maintenance end --reset 1 2").succeeded().stderr;
        assert!(ended.contains("gpu 1 was reset") && withheld(rig) == [2], "{ended}");
        assert!(ended.contains("gpu 2 stays out of service until it is repaired"), "{ended}");
        let advice = rig.hostler("doctor --json").stdout;
        assert!(advice.contains("have it repaired") && !advice.contains("reset it"), "{advice}");
    });
}

#[test]
fn maintenance_returns_only_the_devices_that_show_a_reset_or_are_named() {
    on(ANY, |rig| {
        check_often(rig).start();
        for (index, code) in [(1, 95), (2, 48), (3, 119)] {
            xid(rig, index, code);
        }
        rig.hostler("sim fault 2 ecc").succeeded();
        let pci = device(rig, 4).pci.unwrap();
        let line = format!("nvidia {pci}: PCIe Bus Error: severity=Uncorrectable (Fatal)");
        rig.hostler(&format!("sim log '{line}'")).succeeded();
        after_many_checks(rig);

        rig.hostler("maintenance begin").succeeded();
        let ended = rig.hostler("maintenance end").succeeded().stderr;
        for index in 1..=4 {
            assert!(
                ended.contains(&format!("gpu {index} stays out of service, because")),
                "{ended}"
            );
        }
        assert!(ended.contains(&format!("maintenance end --reset {}", device(rig, 1).id)));
        rig.crash_and_restart();
        after_many_checks(rig);
        assert_eq!(withheld(rig), [1, 2, 3, 4]);

        rig.hostler("maintenance begin").succeeded();
        rig.hostler("sim fault 2 clear").succeeded();
        rig.hostler("maintenance end --reset 3,9").failed(1, "no device has the id");
        assert!(rig.status().maintenance.is_some());
        rig.hostler("maintenance end --reset 3").succeeded();
        assert_eq!(withheld(rig), [1, 4]);

        assert_eq!(rig.http("DELETE", &format!("/v1/maintenance?reset={pci}"), "").0, 200);
        until("the word counts afterwards too", || withheld(rig) == [1]);
        assert!(rig.hostler("events --device 4").stdout.contains("was reset, according to"));
    });
}

#[test]
fn fault_that_outlasts_a_reported_reset_gets_other_advice_than_its_neighbour() {
    on(ANY, |rig| {
        check_often(rig).start();
        rig.hostler("sim fault 1 ecc").succeeded();
        rig.hostler("sim fault 2 ecc").succeeded();
        until("both are withheld", || withheld(rig) == [1, 2]);
        rig.hostler("maintenance begin").succeeded();
        let ended = rig.hostler("maintenance end --reset gpu:1").succeeded().stderr;
        assert!(ended.contains("gpu 1 stays out of service although you reset it"), "{ended}");
        assert!(ended.contains("gpu 2 stays out of service, because nothing shows"), "{ended}");
    });
}

#[test]
fn released_plugin_that_takes_any_maintenance_for_a_reset_keeps_its_fault() {
    on(ANY, |rig| {
        rig.add_plugin("nvidia.wasm", include_bytes!("../plugins/released/1.0.0/nvidia.wasm"));
        let grant = "['nvml', 'nodes', 'variables', 'mounts', 'driver-files']";
        rig.configure(&format!("plugins.nvidia = {{ replace-bundled = true, grant = {grant} }}"));
        let runs = |it: &Plugin| it.file.is_some() && it.state == PluginState::Active;
        assert!(rig.start().plugins().iter().any(runs));
        xid(rig, 1, 95);
        xid(rig, 2, 95);
        rig.hostler("maintenance begin").succeeded();
        rig.hostler("maintenance end --reset 2").succeeded();
        assert_eq!(withheld(rig), [1]);

        // Today's plugin takes over its state, and neither ends a fault nor revives one.
        rig.stop(Signal::TERM);
        fs::remove_file(rig.path("plugins/nvidia.wasm")).unwrap();
        after_many_checks(check_often(rig).start());
        assert_eq!(withheld(rig), [1]);
        rig.hostler("maintenance end --reset 1").succeeded();
        until("it is back", || withheld(rig).is_empty());
    });
}
