//! `hostler reset` with the bundled plugins, on simulated nodes.

use hostler_api::{Device, Health};

use crate::rig::*;

fn start(rig: &mut Rig, node: &str) -> Vec<Device> {
    rig.simulate(node).configure("health = { interval = '100ms', clean-checks = 1 }").start();
    let has_baseline = |it: &Device| it.readings.keys().any(|name| name.starts_with("pcie-"));
    let status = rig.until("every device has been checked", |status| {
        !status.devices.is_empty() && status.devices.iter().all(has_baseline)
    });
    status.devices
}

fn pci(device: &Device) -> &str {
    device.pci.as_deref().unwrap()
}

fn log(rig: &Rig, line: &str) {
    Ran::of(&mut rig.shell(None, &format!("hostler sim log '{line}'"))).succeeded();
}

fn xid(rig: &Rig, gpu: &Device, code: u32) {
    log(rig, &format!("NVRM: Xid (PCI:{}): {code}, pid=1", pci(gpu).trim_end_matches(".0")));
}

fn until_it_is(rig: &Rig, device: &Device, health: Health) {
    rig.until("its health changes", |status| {
        status.devices.iter().any(|it| it.id == device.id && it.health == health)
    });
}

fn reset(rig: &Rig, device: &Device) -> Ran {
    rig.hostler(&format!("reset {}", device.id))
}

fn is_reset_and_leased(rig: &Rig, device: &Device) {
    until_it_is(rig, device, Health::Unhealthy);
    reset(rig, device).succeeded();
    until_it_is(rig, device, Health::Healthy);
    rig.hostler(&format!("run --device {} -- true", device.id)).succeeded();
}

#[test]
fn h100_is_reset_after_an_xid_and_a_memory_error_while_a_job_runs_beside_it() {
    on(ANY, |rig| {
        let gpus = start(rig, "hgx-h100");
        let neighbour = rig.run("--device 0");
        xid(rig, &gpus[3], 119);
        is_reset_and_leased(rig, &gpus[3]);
        rig.hostler("sim fault 3 ecc").succeeded();
        is_reset_and_leased(rig, &gpus[3]);
        assert_eq!(neighbour.ask("echo alive"), "alive");

        rig.hostler("sim fault 4 lost").succeeded();
        until_it_is(rig, &gpus[4], Health::Unhealthy);
        reset(rig, &gpus[4]).failed(1, "is lost");
    });
}

#[test]
fn v100_is_reset_together_with_the_other_gpus() {
    on(ANY, |rig| {
        let gpus = start(rig, "dgx1-v100");
        for gpu in [&gpus[2], &gpus[7]] {
            xid(rig, gpu, 119);
            until_it_is(rig, gpu, Health::Unhealthy);
        }
        is_reset_and_leased(rig, &gpus[2]);
        until_it_is(rig, &gpus[7], Health::Healthy);
    });
}

#[test]
fn switchs_fault_outlasts_an_attempt_to_reset_one_gpu() {
    on(ANY, |rig| {
        let gpus = start(rig, "hgx-h100");
        let folder = rig.path("state/sim/proc/driver/nvidia-nvswitch/devices");
        let switch = folder.read_dir().unwrap().next().unwrap().unwrap().file_name();
        let switch = switch.to_str().unwrap();
        log(rig, &format!("nvidia-nvswitch0: SXid (PCI:{switch}): 23001, Fatal, Link 00 overflow"));
        until_it_is(rig, &gpus[0], Health::Unhealthy);
        reset(rig, &gpus[0]).failed(1, "a reset of one GPU mends no NVSwitch");
    });
}

#[test]
fn amd_resets_its_own_gpu_and_pcie_resets_a_nic_whose_plugin_cannot() {
    on(ANY, |rig| {
        let devices = start(rig, "mixed");
        let gpu = devices.iter().find(|it| it.resource == "amd.com/gpu").unwrap();
        log(rig, &format!("amdgpu {}: amdgpu: uncorrectable hardware error detected!", pci(gpu)));
        is_reset_and_leased(rig, gpu);

        let nic = devices.iter().find(|it| it.class == "nic").unwrap();
        log(rig, &format!("mlx5_core {}: PCIe Bus Error: severity=Uncorrected (Fatal)", pci(nic)));
        is_reset_and_leased(rig, nic);
        let remove = format!("{}/remove in the step `reset` of plugin pcie", pci(nic));
        rig.hostler("events").succeeded().printed(&[&remove, "/rescan in the step `reset`"]);
    });
}
