//! Placement on links that are slower than they claim.

use serde_json::Value;

use crate::health::{check_often, device};
use crate::rig::*;

/// Waits until a request's reason has these words, and gives the reason.
#[track_caller]
fn until_placed(rig: &Rig, flags: &str, words: &str) -> String {
    until(words, || {
        let answer = rig.hostler(&format!("place --json {flags}")).json();
        answer["reason"].as_str().filter(|reason| reason.contains(words)).map(String::from)
    })
}

fn set_link(rig: &Rig, gpu: usize, file: &str, value: &str) {
    let pci = device(rig, gpu).pci.unwrap();
    rig.hostler(&format!("sim write /sys/bus/pci/devices/{pci}/{file} '{value}'")).succeeded();
}

fn topology(rig: &Rig) -> Value {
    rig.hostler("topology --json").succeeded().json()
}

#[test]
fn nvlink_that_goes_down_moves_the_next_job_and_shows_in_the_topology() {
    on(ANY, |rig| {
        let among = "--gpus 2 --among 0,3,5,7";
        until_placed(check_often(rig).start(), among, "gpu 0 and gpu 3 are joined by 2");
        rig.hostler("sim fault 0 all-nvlinks").succeeded();
        until_placed(rig, "--gpus 2 --among 0,3", "are joined by a PCIe host bridge");
        let down = "gpu 0 has only 0% of its fabric links up";
        let reason = until_placed(rig, among, &format!("(avoided: {down})"));
        assert!(reason.starts_with("gpu 5 and gpu 7 are joined by 1 NVLink"), "{reason}");
        assert_eq!(topology(rig)["slow"][0]["reason"], down);
        let links = topology(rig)["links"].take();
        let is_nvlink_of_0 = |link: &Value| link["a"] == 0 && link["kind"] == "nvlink";
        assert!(!links.as_array().unwrap().iter().any(is_nvlink_of_0));
        rig.hostler("sim fault 0 clear").succeeded();
        until("the links are back", || topology(rig)["slow"][0].is_null());
    });
}

#[test]
fn slow_pcie_link_counts_under_load_and_not_while_its_gpu_is_idle() {
    on(ANY, |rig| {
        let among = "--gpus 1 --among 0,1,2";
        until_placed(check_often(rig).start(), among, "gpu 0 is free");
        set_link(rig, 0, "current_link_speed", "2.5 GT/s PCIe");
        until("the idle speed is read", || device(rig, 0).readings["pcie-bandwidth"] == 4e9);
        assert_eq!(topology(rig)["slow"], Value::Array(Vec::new()));

        let job = rig.run("--device 0");
        rig.compute(0, job.pid(), "");
        let slow = "the PCIe link of gpu 0 carries 4.0 GB/s, 13% of the best card's";
        until("it is slow", || topology(rig)["slow"][0]["reason"] == slow);
        drop(job);
        rig.until_idle();
        for policy in ["topology", "spread"] {
            let flags = format!("{among} --placement {policy}");
            assert!(!until_placed(rig, &flags, &format!("(avoided: {slow})")).starts_with("gpu 0"));
        }
        let job = rig.run("--device 0");
        assert!(rig.lease_of(&job).reason.ends_with(&format!("(slow: {slow})")));
        rig.hostler("topology").printed(&[&format!("slow: {slow}")]);

        set_link(rig, 0, "current_link_speed", "16.0 GT/s PCIe");
        until("it has recovered", || topology(rig)["slow"][0].is_null());
    });
}

#[test]
fn link_that_is_narrow_from_the_boot_is_avoided_although_its_gpu_is_healthy() {
    on(ANY, |rig| {
        let matrix =
            "\tGPU0\tGPU1\tGPU2\nGPU0\tX\tPIX\tSYS\nGPU1\tPIX\tX\tSYS\nGPU2\tSYS\tSYS\tX\n";
        let file = rig.put("matrix.txt", matrix, 0o644);
        check_often(rig).simulate(file.to_str().unwrap()).start();
        until_placed(rig, "--gpus 2", "gpu 0 and gpu 1 are joined by one PCIe switch");
        set_link(rig, 1, "current_link_width", "4");
        // The plugin forgets the earlier width, as at a boot.
        rig.hostler("clear 1").succeeded();
        let reason =
            until_placed(rig, "--gpus 2", "the fastest pair free (avoided: the PCIe link of gpu 1");
        assert!(reason.starts_with("gpu 0 and gpu 2"), "{reason}");
        assert_eq!(device(rig, 1).health, hostler_api::Health::Healthy);
    });
}

#[test]
fn measured_bandwidth_is_followed_without_a_restart_and_mistakes_are_pointed_out() {
    on(ANY, |rig| {
        let among = "--gpus 2 --among 0,1,3";
        until_placed(rig.start(), among, "gpu 0 and gpu 3 are joined by 2");
        let measure =
            |text: &str| rig.put("conf.d/bandwidth.toml", format!("[bandwidth]\n{text}"), 0o644);
        measure("0 = { 0 = 0.0, 3 = 12, 4 = 48.2 }\n1 = { 2 = 46.1 }");
        let slow = "gpu 0 and gpu 3 were measured at 12.0 GB/s, about 25% of a sound pair";
        let reason = until_placed(rig, among, &format!("(avoided: {slow})"));
        assert!(reason.contains("gpu 1") && reason.contains("1 NVLink"), "{reason}");
        rig.hostler("topology")
            .printed(&["50.0 GB/s 12.0 GB/s 12.5 GB/s", "50.0 GB/s 46.1 GB/s 50.0 GB/s"]);

        measure("0 = { 3 = 96.4, GPU-replaced = 48 }");
        rig.until_noted("96.4 GB/s is more than the 50.0 GB/s that their link carries now");
        rig.until_noted("bandwidth names \"GPU-replaced\", which this node does not have");
        until_placed(rig, among, "gpu 0 and gpu 3 are joined by 2");
        measure("0 = { 3 = 48200 }");
        rig.hostler("config check").failed(1, "between 0.01 and 4000, in GB/s");
    });
}
