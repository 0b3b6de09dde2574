//! The path that real hardware takes: the worker, nvml-wrapper, and nodes that `stat` finds.

use std::fs;
use std::path::PathBuf;

use hostler_api::Health;
use rustix::process::Signal;

use crate::rig::*;

fn minors(rig: &Rig, minors: &[u32]) -> Vec<PathBuf> {
    minors.iter().map(|&minor| rig.nvidia(minor)).collect()
}

#[test]
fn daemon_without_a_driver_starts_and_says_why_it_has_no_gpus() {
    on(ANY, |rig| {
        rig.put("root/sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n", 0o644);
        rig.put("root/sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n", 0o644);
        rig.use_fake_nvml().tell_nvml("init-error 9").start();
        let unloaded = rig.status_text();
        assert!(
            unloaded.contains("no devices") && unloaded.contains("driver is not loaded"),
            "{unloaded}"
        );
        rig.hostler("run --gpus 1 -- true").failed(125, "driver is not loaded");
        rig.hostler("run --gpus 0 -- true").succeeded();

        rig.stop(Signal::TERM);
        rig.reconfigure("libfake-nvml.so", "libmissing.so");
        let missing = rig.start().hostler("devices --json").succeeded();
        assert_eq!(missing.stdout, "[]\n");
        assert!(
            missing.stderr.contains("libmissing.so") && missing.stderr.contains("nvml.library")
        );
    });
}

#[test]
fn job_that_asked_for_no_device_can_open_none_sick_ones_included() {
    on(ENFORCING, |rig| {
        let lost = gpu("lost", 2, 1).with("error 15");
        let partitioned = gpu("mig", 3, 2).with("mig on");
        rig.use_fake_nvml().plug_in(&[gpu("well", 1, 0), lost, partitioned]).start();
        let health = Vec::from_iter(rig.status().devices.iter().map(|device| device.health));
        assert_eq!(health, [Health::Healthy, Health::Unhealthy, Health::Unhealthy]);
        rig.hostler("run --gpus 2 -- true").failed(125, "this node has 3, and gpu 1 is ");

        let job =
            Job::spawn(rig.shell(None, "env CUDA_VISIBLE_DEVICES=0 hostler run --gpus 0 -- sh"));
        assert_eq!(job.opens(&minors(rig, &[0, 1, 2])), NONE);
        assert_eq!(job.ask("echo \"[${CUDA_VISIBLE_DEVICES-unset}] [$HOSTLER_DEVICES]\""), "[] []");
        assert_eq!(rig.run("--gpus 1").opens(&minors(rig, &[0, 1, 2])), [0]);
    });
}

#[test]
fn gpu_that_appears_is_denied_to_running_jobs_and_goes_to_the_waiter() {
    on(ENFORCING, |rig| {
        rig.use_fake_nvml()
            .plug_in(&[gpu("a", 1, 0)])
            .configure("discovery.interval = '100ms'")
            .start();
        let (job, waiter) = (rig.run("--gpus 1"), rig.submit("--gpus 1"));
        rig.plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1)]);
        assert_eq!(waiter.opens(&minors(rig, &[0, 1])), [1]);
        assert_eq!(job.opens(&minors(rig, &[0, 1])), [0]);
    });
}

#[test]
fn everything_is_answered_while_a_driver_call_hangs() {
    on(ENFORCING, |rig| {
        let gpus = [gpu("a", 1, 0), gpu("b", 2, 1)];
        rig.use_fake_nvml().plug_in(&gpus).configure("discovery.interval = '100ms'").start();
        let _job = rig.run("--device 0");
        let (node, hanging) =
            (fs::read_to_string(rig.path("fake-nvml")).unwrap(), rig.path("hanging"));
        rig.tell_nvml(&format!("delay 600 {}\n{node}", hanging.display()));
        until("the call hangs", || hanging.exists());

        // None of this could finish if it waited for the call, which has ten minutes to go.
        rig.hostler("status").succeeded();
        assert_eq!(rig.run("--gpus 1").opens(&minors(rig, &[0, 1])), [1]);
        rig.hostler("release 1").succeeded();
        rig.until_idle();

        // Nor does a daemon that starts in that state forget the devices.
        rig.stop(Signal::KILL);
        assert_eq!(rig.launch().run("--device 0").opens(&minors(rig, &[0, 1])), [0]);
        assert!(rig.stop(Signal::TERM).success());
    });
}

#[test]
fn driver_that_is_slow_to_start_holds_up_neither_requests_nor_shutdown() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0)]).configure("discovery.interval = '100ms'");
        let (node, starting) =
            (fs::read_to_string(rig.path("fake-nvml")).unwrap(), rig.path("starting"));
        rig.tell_nvml(&format!("init-delay 600 {}\n{node}", starting.display())).launch();
        until("the driver is starting", || starting.exists());
        assert!(rig.stop(Signal::TERM).success());

        rig.launch().until_noted("the driver is still starting");
        rig.hostler("run --gpus 0 -- true").succeeded();
        for wish in ["--gpus 1", "--device 0"] {
            rig.hostler(&format!("run {wish} -- true")).failed(125, "the driver is still starting");
        }
        fs::remove_file(&starting).unwrap();
        rig.until("the GPU is found", |status| status.devices.len() == 1);
        rig.hostler("run --gpus 1 -- true").succeeded();
    });
}

#[test]
fn restart_evicts_no_job_while_the_driver_is_slow_to_open_its_gpu() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0)]).configure("health.evict = true");
        let job = rig.start().run("--gpus 1");
        rig.stop(Signal::TERM);
        let node = fs::read_to_string(rig.path("fake-nvml")).unwrap();
        rig.tell_nvml(&format!("{node}\nslow nvmlDeviceGetPciInfo_v3 9")).launch();
        let is_starting = |status: &hostler_api::Status| {
            let mut reasons = status.devices.iter().flat_map(|device| &device.reason);
            reasons.any(|reason| reason.contains("still starting"))
        };
        rig.until("the driver is starting it", is_starting);
        rig.tell_nvml(&node).until("it is back", |it| {
            it.devices.first().is_some_and(|device| device.health == Health::Healthy)
        });
        assert!(rig.lease_of(&job).outcome.is_none());
    });
}

#[test]
fn plugin_test_waits_for_a_driver_that_is_slow_to_start() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0)]);
        let node = fs::read_to_string(rig.path("fake-nvml")).unwrap();
        rig.tell_nvml(&format!("init-delay 10\n{node}"));
        rig.put("nvidia.wasm", include_bytes!("../../plugins/dist/nvidia.wasm"), 0o644);
        rig.offline("plugin test nvidia.wasm --grant", "").succeeded();
    });
}

#[test]
fn gpu_that_needs_a_reset_names_maintenance_first() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0).with("error 16")]).start();
        rig.hostler("run --gpus 1 -- true").failed(125, "run `hostler reset` on it");
    });
}

#[test]
fn driver_that_crashes_costs_neither_the_daemon_nor_the_inventory() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml()
            .plug_in(&[gpu("a", 1, 0)])
            .configure("discovery.interval = '100ms'")
            .start();
        rig.tell_nvml("crash").until_noted("NVML");
        assert_eq!(rig.run("--gpus 1").opens(&minors(rig, &[0])), [0]);
        rig.plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1)])
            .until("it recovers", |s| s.devices.len() == 2);
    });
}

#[test]
fn job_gets_the_node_of_its_gpus_minor_not_of_its_index() {
    on(ENFORCING, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 2), gpu("b", 2, 1), gpu("c", 3, 0)]).start();
        let job = rig.run("--device 0");
        assert_eq!(job.opens(&minors(rig, &[0, 1, 2])), [2]);

        assert_eq!(job.ask("echo $HOSTLER_DEVICES $NVIDIA_VISIBLE_DEVICES"), "GPU-a GPU-a");
        assert_eq!(rig.lease_of(&job).devices[0].as_str(), "GPU-a");
        let held =
            rig.status().devices.into_iter().find(|device| !device.leases.is_empty()).unwrap();
        assert_eq!(
            (held.id.as_str(), held.index, held.pci.as_deref()),
            ("GPU-a", 0, Some("0000:01:00.0"))
        );
        assert!(rig.hostler("leases").stdout.contains("  gpu 0  "));
        rig.logged("devices=\"GPU-a\"");
    });
}

#[test]
fn minors_with_gaps_are_granted_exactly() {
    on(ENFORCING, |rig| {
        // Two cards have gone to virtual machines, and left their nodes behind.
        let all = [gpu("x", 9, 0), gpu("a", 1, 1), gpu("y", 8, 2), gpu("b", 2, 3), gpu("c", 3, 4)];
        rig.use_fake_nvml().plug_in(&all);
        rig.plug_in(&[gpu("a", 1, 1), gpu("b", 2, 3), gpu("c", 3, 4)]).start();
        assert_eq!(rig.run("--gpus 3").opens(&minors(rig, &[0, 1, 2, 3, 4])), [1, 3, 4]);
    });
}

#[test]
fn job_runs_on_the_card_it_leased_whatever_order_it_inherited() {
    on(ENFORCING, |rig| {
        // The fastest card, which CUDA would put first, is last on the bus.
        let fastest = gpu("fast", 0xc1, 0).with("capability 9.0");
        rig.use_fake_nvml().plug_in(&[gpu("a", 0x01, 2), gpu("b", 0x41, 1), fastest]).start();
        let inherited =
            "env CUDA_VISIBLE_DEVICES=2 CUDA_DEVICE_ORDER=FASTEST_FIRST NVIDIA_VISIBLE_DEVICES=all";
        let job = Job::spawn(
            rig.shell(None, &format!("{inherited} hostler run --device c1:00.0,GPU-b -- sh")),
        );
        let told = job.ask("echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $NVIDIA_VISIBLE_DEVICES");
        assert_eq!(told, "0,1 PCI_BUS_ID GPU-b,GPU-fast");
        assert_eq!(job.opens(&minors(rig, &[0, 1, 2])), [0, 1]);
    });
}

#[test]
fn gpu_that_vanishes_with_its_driver_stays_denied() {
    on(ENFORCING, |rig| {
        rig.use_fake_nvml()
            .plug_in(&[gpu("a", 1, 0)])
            .configure("discovery.interval = '100ms'")
            .start();
        let earlier = rig.run("--gpus 0");
        fs::remove_dir_all(rig.path("root/proc")).unwrap();
        rig.tell_nvml("init-error 9").until("it is gone", |status| status.devices.is_empty());
        rig.crash_and_restart();
        for job in [earlier, rig.run("--gpus 0")] {
            assert_eq!(job.opens(&minors(rig, &[0])), NONE);
        }
    });
}
