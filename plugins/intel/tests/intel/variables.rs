use hostler_sdk::discovery::Job;
use hostler_sdk::fake;

use super::*;

fn job(addresses: &[&str], isolated: bool) -> Job {
    Job { isolated, ..fake::job(&Vec::from_iter(addresses.iter().map(|it| device(it)))) }
}

/// Like `NAME=VALUE`, or `-NAME` for a variable that is removed.
fn variables(job: &Job) -> Vec<String> {
    let all = Intel::environment(job).unwrap().variables.into_iter();
    let line = |name, value| match value {
        Some(value) => format!("{name}={value}"),
        None => format!("-{name}"),
    };
    all.map(|variable| line(variable.name, variable.value)).collect()
}

fn mask(addresses: &[&str], isolated: bool) -> String {
    variables(&job(addresses, isolated)).remove(0)
}

#[test]
fn isolated_job_needs_a_mask_only_to_skip_an_integrated_gpu() {
    let machine = node();
    assert_eq!(mask(&[I915, VIRTUAL[1]], true), "ZE_AFFINITY_MASK=0,1");
    assert_eq!(mask(&[I915, INTEGRATED], true), "-ZE_AFFINITY_MASK");
    assert_eq!(variables(&Job { in_container: true, ..job(&[I915], true) }), ["-ZE_AFFINITY_MASK"]);
    machine.remove(&file(INTEGRATED, "driver"));
    assert_eq!(mask(&[I915], true), "-ZE_AFFINITY_MASK");
}

#[test]
fn advisory_job_counts_every_gpu_that_has_a_node() {
    let machine = node();
    let expected = ["ZE_AFFINITY_MASK=1,4", "-ZE_ENABLE_PCI_ID_DEVICE_ORDER"];
    assert_eq!(variables(&job(&[I915, VIRTUAL[1]], false)), expected);
    assert_eq!(mask(&[INTEGRATED], false), "ZE_AFFINITY_MASK=5");
    machine.remove(&file(XE, "drm"));
    assert_eq!(mask(&[I915], false), "ZE_AFFINITY_MASK=0");
}

#[test]
fn mask_counts_tiles_and_says_so() {
    let machine = node();
    machine.file(&file(XE, "tile1/gt1/gtidle/idle_residency_ms"), "0\n");
    machine.file(&file(INTEGRATED, "drm/card0/gt/gt0/id"), "0\n");
    machine.file(&file(INTEGRATED, "drm/card0/gt/gt1/id"), "1\n");
    let is_flat = |job: Job| variables(&job).contains(&"ZE_FLAT_DEVICE_HIERARCHY=FLAT".into());
    assert_eq!(mask(&[XE, VIRTUAL[0]], false), "ZE_AFFINITY_MASK=0,1,4");
    assert_eq!(mask(&[XE, VIRTUAL[0]], true), "ZE_AFFINITY_MASK=0,1,2");
    assert_eq!(mask(&[INTEGRATED], false), "ZE_AFFINITY_MASK=6", "a media unit is no tile");
    assert!(is_flat(job(&[XE], true)) && is_flat(job(&[I915], false)));
    assert!(!is_flat(job(&[I915], true)));
}

#[test]
fn advisory_job_without_an_intel_gpu_sees_none() {
    node();
    assert_eq!(variables(&job(&[], false)), ["ZE_AFFINITY_MASK=9999"]);
    assert_eq!(variables(&job(&[], true)), [""; 0]);
}
