//! Cards that are split through the real NVML worker, on the fake library.

use std::fs;
use std::path::PathBuf;

use hostler_api::Card;

use crate::rig::*;

const PROFILES: &str = include_str!("../../host/sim/src/simulation/h100-profiles.txt");

/// Two H100s, of which GPU-a has these further lines. No capability has its node yet.
pub fn plug_in<'a>(rig: &'a mut Rig, lines: &str) -> &'a mut Rig {
    let mut minors = String::new();
    for gi in 0..15 {
        for (inner, minor) in [("", 3 + 9 * gi), ("/ci0", 4 + 9 * gi)] {
            minors += &format!("gpu0/gi{gi}{inner}/access {minor}\n");
            let file =
                format!("root/proc/driver/nvidia/capabilities/gpu0/mig/gi{gi}{inner}/access");
            let facts =
                format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1");
            rig.put(&file, facts, 0o644);
        }
    }
    rig.put("root/proc/driver/nvidia-caps/mig-minors", minors, 0o644);
    rig.put("root/proc/devices", "Character devices:\n 62 nvidia-caps\n", 0o644);
    let h100 = |name: &str, minor, lines: &str| {
        let [state, events] = ["mig", "events"].map(|file| rig.path(&format!("{file}-{name}")));
        let (state, events) = (state.display(), events.display());
        let facts = format!("memory 81559\nmig off\nmig-state {state}\nevents {events}");
        gpu(name, 1 + minor as u8, minor).with(&format!("{facts}\n{PROFILES}{lines}"))
    };
    let gpus = [h100("a", 0, lines), h100("b", 1, "")];
    rig.plug_in(&gpus)
}

/// The driver's own record of GPU-a: its modes, and each GPU instance.
fn driver(rig: &Rig) -> String {
    fs::read_to_string(rig.path("mig-a")).unwrap()
}

fn capability(rig: &Rig, minor: u32) -> PathBuf {
    rig.path(&format!("root/dev/nvidia-caps/nvidia-cap{minor}"))
}

fn card(rig: &Rig) -> Card {
    serde_json::from_value(rig.hostler("partition GPU-a --json").json()).unwrap()
}

#[test]
fn card_that_is_reset_for_mig_is_split_leased_and_joined_beside_a_running_job() {
    on(ENFORCING, |rig| {
        plug_in(rig.use_fake_nvml(), "mig-activation reset").start();
        let neighbour = rig.run("--device GPU-b");
        rig.hostler("partition GPU-a 7g.80gb").succeeded();
        assert_eq!(driver(rig), "1 1\n0 0 1\n");

        let mut job = rig.run("--resource nvidia.com/mig-7g.80gb=1");
        let nodes = [rig.nvidia(0), capability(rig, 3), capability(rig, 4), rig.nvidia(1)];
        assert_eq!((job.opens(&nodes), neighbour.opens(&nodes)), (vec![0, 1, 2], vec![3]));
        assert_eq!(job.ask("echo $CUDA_VISIBLE_DEVICES"), "MIG-GPU-a-0");
        job.kill();

        rig.hostler("partition GPU-a whole").succeeded();
        assert_eq!(driver(rig), "0 0\n");
        assert_eq!(rig.run("--gpus 1").opens(&[rig.nvidia(0), rig.nvidia(1)]), [0]);
        let events = ["a call to turn MIG mode on", "a call to destroy GPU instance 0"];
        rig.hostler("events").succeeded().printed(&events);
    });
}

#[test]
fn job_cannot_open_a_new_part_beside_it_although_no_daemon_has_discovered_that() {
    on(ENFORCING, |rig| {
        plug_in(rig.use_fake_nvml(), "").start();
        rig.hostler("partition GPU-a 4g.40gb").succeeded();
        let job = rig.run("--resource nvidia.com/mig-4g.40gb=1");

        // These are the capabilities of the card's other half, and a number that is nobody's.
        let others = [21, 22, 200].map(|minor| {
            make_node(&capability(rig, minor), 62, minor);
            capability(rig, minor)
        });
        assert_eq!(job.opens(&others), [2]);
        rig.crash_and_restart();
        assert_eq!(job.opens(&others), [2]);
    });
}

#[test]
fn each_profile_becomes_the_resource_that_was_offered_before_mig_was_on() {
    on(ENFORCING, |rig| {
        plug_in(rig.use_fake_nvml(), "").start();
        let offered = card(rig).profiles;
        assert_eq!(offered.len(), 7);
        for profile in offered {
            rig.hostler(&format!("partition GPU-a {}", profile.name)).succeeded();
            let parts = rig.status().devices.into_iter().filter(|it| it.parent.is_some());
            assert_eq!(Vec::from_iter(parts.map(|it| it.resource)), [profile.resource]);
        }
    });
}

#[test]
fn gpu_instance_that_a_crash_of_the_library_leaves_empty_is_finished() {
    on(ENFORCING, |rig| {
        plug_in(rig.use_fake_nvml(), "gpu-fail nvmlGpuInstanceCreateComputeInstance -1").start();
        rig.hostler("partition GPU-a 4g.40gb").failed(1, "the NVML worker ended");
        rig.hostler("run --device GPU-b -- true").succeeded();
        plug_in(rig, "").crash_and_restart();
        rig.hostler("partition GPU-a 4g.40gb").succeeded();
        assert_eq!(driver(rig), "1 1\n5 0 1\n");
    });
}

#[test]
fn reset_of_a_split_card_succeeds_if_the_daemon_dies_once_the_parts_are_gone() {
    on(ENFORCING, |rig| {
        let (state, hold) = (rig.path("mig-a"), rig.put("hold", "", 0o644));
        let script = format!(
            "#!/bin/sh\necho 1 1 >{state:?}.new; mv {state:?}.new {state:?}\n\
             while [ -e {hold:?} ]; do sleep 0.05; done\n"
        );
        let program = rig.put("bin/nvidia-smi", script, 0o755);
        rig.configure(&format!("plugins.nvidia.programs.nvidia-smi.path = {program:?}"));
        plug_in(rig.use_fake_nvml(), "").start();
        rig.hostler("partition GPU-a 4g.40gb").succeeded();
        let mut command = Job::spawn(rig.shell(None, "hostler reset GPU-a"));
        until("the parts are gone", || driver(rig) == "1 1\n");
        rig.crash_and_restart();
        fs::remove_file(hold).unwrap();
        assert!(command.ended().success());
        until("the layout is back", || driver(rig) == "1 1\n5 0 1\n");
    });
}

#[test]
fn mode_that_needs_a_reboot_is_explained_and_the_card_stays_whole() {
    on(ENFORCING, |rig| {
        plug_in(rig.use_fake_nvml(), "mig-activation reboot").start();
        rig.hostler("partition GPU-a 7g.80gb").failed(1, "reboot if this is a virtual machine");
        assert_eq!((driver(rig).as_str(), card(rig).split), ("0 1\n", false));
    });
}
