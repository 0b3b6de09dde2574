//! What a reset means for the NVML worker, other processes, and a cluster manager's devices.

use std::io::Write;

use super::*;
use crate::kubernetes::{healthy, kubelet};

fn nvml_workers(rig: &Rig) -> usize {
    workers(rig, "nvml-worker").len()
}

fn install_smi(rig: &mut Rig, script: &str) {
    let program = rig.put("bin/nvidia-smi", format!("#!/bin/sh\n{script}\n"), 0o755);
    rig.configure(&format!("plugins.nvidia.programs.nvidia-smi.path = {program:?}"));
}

#[test]
fn reset_waits_for_a_process_that_only_has_the_device_open_and_can_be_cancelled() {
    on(NEW_V2, |rig| {
        let _terminal = rig.use_fake_nvml().make_openable_node();
        let began = rig.path("began");
        install_smi(rig, &format!(": >{began:?}"));
        rig.plug_in(&[gpu("a", 1, 0)]).start();
        // The operator trusts both services, and the plugin copes with the second alone.
        let [mut monitor, _persistence] = ["nv-hostengine", "nvidia-persistenced"].map(|name| {
            Ran::of(&mut rig.shell(None, &format!("cp /bin/sh {name}"))).succeeded();
            let service = Job::spawn(rig.shell(None, name));
            service.hold_open(&rig.nvidia(0));
            service
        });
        rig.hostler("reset 0 --no-wait").succeeded();
        waits_for(rig, &format!("process {} (nv-hostengine, root) to close", monitor.pid()));
        rig.hostler("reset --cancel 0").succeeded();
        rig.hostler("run --gpus 1 -- true").succeeded();
        rig.hostler("reset --cancel 0").failed(1, "gpu 0 has no reset to cancel");

        rig.hostler("reset 0 --no-wait").succeeded();
        waits_for(rig, "to close the device");
        assert!(!began.exists());
        monitor.kill();
        reaches(rig, ResetStage::Done);
    });
}

#[test]
fn nvml_worker_is_gone_during_the_step_and_the_other_gpu_goes_on_serving() {
    on(V2, |rig| {
        let (began, hold) = (rig.path("began"), rig.put("hold", "", 0o644));
        let script = format!(": >{began:?}\nwhile [ -e {hold:?} ]; do sleep 0.02; done\n");
        let log = rig.put("root/dev/kmsg", "", 0o644);
        install_smi(rig, &script);
        check_often(rig).use_fake_nvml().plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1)]).start();
        let mut log = fs::File::options().append(true).open(log).unwrap();
        writeln!(log, "3,1,1,-;NVRM: Xid (PCI:0000:01:00): 119, pid=1, name=app, timeout").unwrap();
        becomes(rig, 0, Health::Unhealthy);
        assert_eq!(nvml_workers(rig), 1);

        let mut command = Job::spawn(rig.shell(None, "hostler reset 0"));
        until("the step has begun", || began.exists());
        rig.hostler("run --gpus 1 --no-wait -- true").succeeded();
        rig.until_idle();
        // This asks for a discovery and for checks, which would start a worker.
        rig.hostler("clear 1").succeeded();
        assert_eq!(nvml_workers(rig), 0);
        fs::remove_file(hold).unwrap();
        assert!(command.ended().success());

        rig.hostler("run --gpus 2 --no-wait -- true").succeeded();
        assert!(events(rig, "--device 1 --kind health").is_empty());
        assert_eq!(nvml_workers(rig), 1);
    });
}

#[test]
fn other_card_is_split_only_after_the_step_and_starts_no_nvml_worker_in_it() {
    on(V2, |rig| {
        let (began, hold) = (rig.path("began"), rig.put("hold", "", 0o644));
        install_smi(rig, &format!(": >{began:?}\nwhile [ -e {hold:?} ]; do sleep 0.02; done"));
        crate::nvidia_mig::plug_in(rig.use_fake_nvml(), "").start();
        rig.hostler("partition GPU-a").succeeded();
        rig.hostler("reset GPU-b --no-wait").succeeded();
        until("the step has begun", || began.exists());
        let mut split = Job::spawn(rig.shell(None, "hostler partition GPU-a 7g.80gb"));
        rig.logged("7g.80gb");
        rig.hostler("partition GPU-a").succeeded();
        assert_eq!(nvml_workers(rig), 0);
        fs::remove_file(hold).unwrap();
        assert!(split.ended().success());
        reaches(rig, ResetStage::Done);
    });
}

#[test]
fn interrupted_step_keeps_its_card_while_the_next_daemon_waits_for_a_process() {
    on(NEW_V2, |rig| {
        let _terminal = rig.use_fake_nvml().make_openable_node();
        let (began, hold) = (rig.path("began"), rig.put("hold", "", 0o644));
        install_smi(rig, &format!(": >{began:?}\nwhile [ -e {hold:?} ]; do sleep 0.02; done"));
        rig.plug_in(&[gpu("a", 1, 0)]).start().hostler("reset 0 --no-wait").succeeded();
        until("the step has begun", || began.exists());
        let mut monitor = rig.login(None);
        monitor.hold_open(&rig.nvidia(0));
        rig.crash_and_restart();
        waits_for(rig, "to close the device");
        // Unlike one that is about to be reset, such a card is not given to a pod.
        rig.hostler("run --gpus 1 --no-wait -- true").failed(75, "gpu 0 is being reset");
        fs::remove_file(hold).unwrap();
        monitor.kill();
        reaches(rig, ResetStage::Done);
    });
}

#[test]
fn kubelet_is_told_of_a_reset_and_an_allocation_waits_for_the_step() {
    const CARD: &str = "example.com/card";
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "");
        start_mender(rig, "").put(HOLD, "", 0o644);
        let ids = healthy(&kubelet, CARD, 3);
        rig.hostler("reset 0 --no-wait").succeeded();
        assert_eq!(healthy(&kubelet, CARD, 2), ids[1..]);
        until("the step has begun", || steps(rig) == 1);
        std::thread::scope(|scope| {
            let allocation = scope.spawn(|| kubelet.allocate(CARD, &ids[..1]));
            hang(rig, 2);
            assert!(rig.status().leases.is_empty());
            fs::remove_file(rig.path(HOLD)).unwrap();
            allocation.join().unwrap().unwrap();
        });
        let told = Vec::from_iter(events(rig, "--device 0").into_iter().map(|it| it.text));
        let position = |text| told.iter().position(|it| it.contains(text)).unwrap();
        assert!(position("has been reset") < position("is granted"), "{told:?}");
    });
}
