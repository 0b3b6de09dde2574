//! A fault for each check, which must then fail.

use std::fs;

use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::*;
use crate::nvidia::{TWO_INSTANCES, make_capabilities};

/// Leaves no GPU to lease, for the checks that need none.
const NO_LEASE: &str = "env CUDA_VISIBLE_DEVICES=";

fn with_fault(fault: &str, flags: &str, failures: &[(&str, &str)]) {
    on(NEW_V2, |rig| {
        with_gpus(rig, &gpus(["", ""]));
        selftest(rig, &format!("env FAKE_FAULT={fault}"), flags).fails(failures);
        assert_nothing_is_left(rig);
    });
}

/// Has `nvidia-smi` describe these GPUs, and NVML those that are plugged in.
fn with_smi_showing(rig: &mut Rig, shown: &[FakeGpu]) -> Report {
    let real = fs::read_to_string(rig.path("fake-nvml")).unwrap();
    fs::rename(rig.plug_in(shown).path("fake-nvml"), rig.path("fake-smi")).unwrap();
    selftest(rig.tell_nvml(&real), &format!("{NO_LEASE} FAKE_SMI=fake-smi"), "")
}

#[test]
fn each_difference_from_nvidia_smi_fails_its_comparison() {
    on(NEW_V2, |rig| {
        with_gpus(rig, &gpus(["", ""]));
        let first = "reserved 0\ntemperature 60\nfield 230 1\nnvlink 0000:02:00.0 6";
        with_smi_showing(rig, &gpus([first, "nvlink 0000:01:00.0 6"])).fails(&[
            ("nvidia discovery", "usable MiB of gpu 0 is 81079 in Hostler and 81559 in nvidia-smi"),
            ("nvidia topology", "gpu 0 to gpu 1 is NV12 in Hostler and NV6 in nvidia-smi"),
            ("nvidia readings", "temperature of gpu 0 is 30 in Hostler and 60 in nvidia-smi"),
            ("nvidia health", "shows recovery-action on gpu 0, which Hostler calls healthy"),
        ]);
    });
}

#[test]
fn a_gpu_that_only_one_side_lists_and_a_false_alarm_fail() {
    on(NEW_V2, |rig| {
        let idle = |at: usize, bus, minor| gpu(UUIDS[at], bus, minor).with(IDLE_H100);
        let ill = idle(0, 1, 0).with(&format!("{IDLE_H100}\nfield 230 1"));
        with_gpus(rig, &[ill, idle(1, 2, 1)]);
        let report = with_smi_showing(rig, &[idle(0, 1, 0), idle(1, 3, 2)]);
        report
            .has("nvidia discovery", "failed", "Hostler offers gpu 1, and nvidia-smi does not")
            .has("nvidia health", "failed", "Hostler calls gpu 0 unhealthy");
    });
}

#[test]
fn a_fault_reading_that_never_arrives_and_links_that_are_down_fail() {
    on(NEW_V2, |rig| {
        let blackwell = "capability 10.0\nnvlink-asleep 0000:09:00.0 2";
        with_gpus(rig, &gpus([blackwell, blackwell]));
        selftest(rig, NO_LEASE, "").has("nvidia idle-nvlinks", "passed", "all 28 NVLinks");

        rig.plug_in(&gpus(["field-fail 145 3", "capability 10.0\nnvlink-down 2"]));
        selftest(rig, NO_LEASE, "")
            .has("nvidia fault-readings", "failed", "does not get rows-failed of gpu 0")
            .has("nvidia idle-nvlinks", "failed", "2 of gpu 1");
    });
}

#[test]
fn mig_instances_without_nodes_or_out_of_service_for_their_fabric_fail() {
    on(NEW_V2, |rig| {
        let card =
            |more| [gpu(UUIDS[0], 1, 0).with(&format!("{IDLE_H100}\n{TWO_INSTANCES}\n{more}"))];
        let nodes = make_capabilities(with_gpus(rig, &card("fabric 3")), 0);
        selftest(rig, NO_LEASE, "")
            .has("nvidia mig-nodes", "passed", "2 instances")
            .has("nvidia mig-fabric", "passed", "does not affect the instances")
            .has("nvidia fault-readings", "passed", "also in MIG mode");

        fs::remove_file(&nodes[3]).unwrap();
        selftest(rig.plug_in(&card("fabric 2")), NO_LEASE, "")
            .has("nvidia mig-nodes", "failed", "lacks the nodes of mig 1")
            .has("nvidia mig-fabric", "failed", "\"In Progress\" in MIG mode");
    });
}

#[test]
fn cuda_on_another_device_fails_and_nothing_is_computed_there() {
    on(NEW_V2, |rig| {
        selftest(with_gpus(rig, &gpus(["", ""])), "env FAKE_FAULT=wrong-device", "")
            .fails(&[("nvidia cuda-device", "a device other than gpu 1")])
            .has("nvidia computation", "skipped", "it needs CUDA on the leased device");
    });
}

#[test]
fn cuda_that_does_not_start_fails() {
    let failure = ("nvidia cuda-device", "cuInit gave CUDA_ERROR_SYSTEM_NOT_READY (802)");
    with_fault("not-ready", "", &[failure]);
}

#[test]
fn a_driver_that_gets_past_the_filter_fails() {
    on(NEW_V2, |rig| {
        // The first GPU, which CUDA's number 0 means either way.
        selftest(with_gpus(rig, &gpus(["", ""])), "env FAKE_FAULT=sees-all", "--device 0").fails(
            &[
                ("nvidia cuda-denied", "CUDA sees 2 devices and not just gpu 0"),
                ("nvidia smi-in-job", "shows 1 other GPU"),
            ],
        );
    });
}

#[test]
fn one_wrong_bit_or_a_crash_fails_the_computation() {
    with_fault("wrong-result", "", &[("nvidia computation", "1 of 4096 results are wrong")]);
    with_fault("crash", "", &[("nvidia computation", "crashed")]);
}

#[test]
fn a_driver_that_cannot_compile_is_skipped() {
    on(NEW_V2, |rig| {
        selftest(with_gpus(rig, &gpus(["", ""])), "env FAKE_FAULT=no-compiler", "")
            .fails(&[])
            .has("nvidia computation", "skipped", "CUDA_ERROR_JIT_COMPILER_NOT_FOUND")
            .has("nvidia memory-use", "skipped", "it needs the computation");
    });
}

#[test]
fn work_that_is_not_put_down_to_the_lease_fails() {
    if !has_the_machines_pids() {
        return;
    }
    with_fault("little-memory", "", &[("nvidia memory-use", "its lease shows 1")]);
    with_fault("never-busy", "", &[("nvidia utilisation", "its lease shows 0%")]);
    let stranger = "a process without a lease";
    with_fault(
        "other-pid",
        "",
        &[("nvidia memory-use", stranger), ("nvidia utilisation", stranger)],
    );
}

#[test]
fn readings_that_differ_only_at_work_fail() {
    let failure = "utilisation of gpu 1 is 100 in Hostler and 0 in nvidia-smi";
    with_fault("smi-idle", "", &[("nvidia readings-at-work", failure)]);
}

#[test]
fn a_link_that_is_narrower_when_idle_fails() {
    with_fault("widens-link", "", &[("nvidia idle-link", "x8 when idle and x16 at work")]);
}

#[test]
fn a_gpu_that_does_not_come_back_fails() {
    with_fault("never-leaves", "--timeout 10s", &[("nvidia return", "still lists a process")]);
}

#[test]
fn a_kernel_or_a_tool_that_hangs_is_given_up() {
    on(NEW_V2, |rig| {
        let hung = selftest(with_gpus(rig, &gpus(["", ""])), "env FAKE_FAULT=hang", "--timeout 8s");
        hung.has("nvidia computation", "failed", "did not answer within 8s");
        assert_nothing_is_left(rig);

        let before = format!("{NO_LEASE} FAKE_FAULT=smi-hangs");
        let hung = selftest(rig.plug_in(&gpus(["", ""])), &before, "--timeout 8s");
        hung.fails(&[]).has("nvidia discovery", "skipped", "did not end within 8s");
        assert_eq!(hung.0["verdict"], "inconclusive");
    });
}

#[test]
fn a_driver_that_never_starts_fails_in_time() {
    on(ANY, |rig| {
        selftest(bare(rig).tell_nvml("init-delay 600"), "", "--timeout 3s")
            .has("nvidia start-time", "failed", "did not end within 18s")
            .has("devices", "skipped", "the driver does not start");
        assert_nothing_is_left(rig);
    });
}

#[test]
fn a_driver_that_crashes_and_a_capture_that_cannot_be_made_fail() {
    on(ANY, |rig| {
        selftest(bare(rig).tell_nvml("crash"), "", "--timeout 8s")
            .has("nvidia start-time", "failed", "SIGSEGV")
            .has("daemon", "failed", "nvidia: ");
        selftest(rig, "", "--simulate nowhere")
            .fails(&[("daemon", "the daemon has ended"), ("capture", "nowhere")]);
        assert_nothing_is_left(rig);
    });
}

#[test]
fn nodes_that_the_filter_does_not_know_fail_both_denials() {
    on(NEW_V2, |rig| {
        with_gpus(rig, &gpus(["", ""])).configure("health.interval = '200ms'");
        rig.configure("discovery.interval = '1h'").start();
        // The nodes get other numbers, in a way that the daemon does not hear of.
        let nodes = [0, 1].map(|minor| rig.nvidia(minor));
        for (minor, node) in (100..).zip(&nodes) {
            make_node(&rig.path(&minor.to_string()), 63, minor);
            mount_bind(rig.path(&minor.to_string()), node).unwrap();
        }
        let report = selftest(rig, "", "");
        nodes.iter().for_each(|node| unmount(node, UnmountFlags::DETACH).unwrap());
        report.has("nvidia others-denied", "failed", "dev/nvidia0").has(
            "nvidia denied-to-others",
            "failed",
            "dev/nvidia1",
        );
    });
}

#[test]
fn a_plugin_that_fails_during_the_job_is_named() {
    with_fault("no-pid", "--timeout 10s", &[("plugins", "plugin nvidia failed in")]);
}

#[test]
fn pcie_paths_are_compared_where_there_is_no_nvlink() {
    on(NEW_V2, |rig| {
        let cards = |level: u32| {
            let second = gpu(UUIDS[1], 2, 1).with(&format!("{IDLE_H100}\nancestor 0 {level}"));
            [gpu(UUIDS[0], 1, 0).with(IDLE_H100), second]
        };
        with_smi_showing(with_gpus(rig, &cards(20)), &cards(40))
            .fails(&[("nvidia topology", "is PXB in Hostler and NODE in nvidia-smi")]);
    });
}

#[test]
fn a_job_that_is_denied_its_own_device_fails_the_lease() {
    on(NEW_V2, |rig| {
        with_gpus(rig, &gpus(["", ""])).configure("health.interval = '200ms'");
        rig.configure("discovery.interval = '1h'").start();
        // The node gets the other GPU's number, in a way that the daemon does not hear of.
        mount_bind(rig.nvidia(0), rig.nvidia(1)).unwrap();
        let report = selftest(rig, "", "");
        unmount(rig.nvidia(1), UnmountFlags::DETACH).unwrap();
        report.has("nvidia lease", "failed", "the job that has gpu 1 is denied");
    });
}

#[test]
fn a_node_that_is_denied_even_without_hostler_does_not_fail_the_lease() {
    on(&[Kernel::V1], |rig| {
        with_gpus(rig, &gpus(["", ""])).configure("health.interval = '200ms'").start();
        rig.client_cgroup().write("devices.deny", "c 63:1 rw");
        selftest(rig, "", "").has("nvidia lease", "skipped", "denied even without Hostler");
    });
}

#[test]
fn a_daemon_that_cannot_be_stopped_fails_the_clean_up_and_is_killed() {
    on(ANY, |rig| {
        let suspend_the_daemon = "#!/bin/sh\nfor it in $(cat /proc/$PPID/task/*/children); do\n\
            grep -qa daemon /proc/$it/cmdline && kill -STOP $it && echo $it > suspended\ndone\nexit 1";
        bare(rig).put("nvidia-smi", suspend_the_daemon, 0o755);
        selftest(rig, "", "--timeout 6s").has("clean-up", "failed", "the daemon did not stop");
        let daemon = fs::read_to_string(rig.path("suspended")).unwrap().trim().parse().unwrap();
        until("the daemon is gone", || !is_alive(daemon));
    });
}

#[test]
fn a_capture_whose_replay_differs_fails_and_is_still_written() {
    on(NEW_V2, |rig| {
        // The capture takes this part of the model for a network address.
        with_gpus(rig, &gpus(["", ""]));
        let node = fs::read_to_string(rig.path("fake-nvml")).unwrap();
        rig.tell_nvml(&node.replace("Fake", "Fake 10.1.2.3"));
        selftest(rig, NO_LEASE, "--output out").fails(&[("capture", "the replay is not faithful")]);
        assert_eq!(fs::read_dir(rig.path("out")).unwrap().count(), 2);
    });
}

#[test]
fn a_plugin_that_has_failed_since_before_the_job_is_named() {
    on(ANY, |rig| {
        bare(rig).configure("plugins.unruly.settings = { discover = 'fail' }").add_unruly();
        selftest(rig, "", "").fails(&[("plugins", "plugin unruly")]);
    });
}

#[test]
fn memory_cap_must_allow_what_is_under_it_and_refuse_what_is_over_it() {
    for (fault, outcome, words) in [
        ("none", "passed", "capped at 19.8 GiB of gpu 1 can allocate 256.0 MiB, and not 20.0 GiB"),
        ("ignores-cap", "failed", "can allocate 20.0 GiB"),
        ("cap-refuses", "failed", "cannot allocate 256.0 MiB"),
    ] {
        on(NEW_V2, |rig| {
            rig.client_cgroup = Some(rig.offer_misc("session-1.scope"));
            let limits = rig.driver_limits();
            with_gpus(rig, &gpus(["graphics 1 4", &limits]));
            let report = selftest(rig, &format!("env FAKE_FAULT={fault}"), "");
            report.has("nvidia memory-cap", outcome, words);
            assert_nothing_is_left(rig);
        });
    }
}
