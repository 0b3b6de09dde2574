//! A card with three MIG instances, of which two share a GPU instance.

use hostler_sdk::nvml::{Instance, Process};
use hostler_sdk::{Scope, fake};

use super::*;

const MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

fn partitioned() -> Machine {
    let instance = |uuid: &str, gpu_instance, compute_instance, profile| Instance {
        uuid: uuid.into(),
        gpu_instance,
        compute_instance,
        attributes: vec![Attribute::new("name", format!("A100 MIG {profile}"))],
    };
    let instances = vec![
        instance("MIG-x", 1, 0, "1c.3g.20gb"),
        instance("MIG-y", 1, 1, "1c.3g.20gb"),
        instance("MIG-z", 11, 0, "1g.5gb+me"),
    ];
    let attributes = integers(&[("gpu-instance", 1), ("compute-instance", 1)]);
    let machine = Machine::new();
    answer(
        &machine,
        Gpu { instances, processes: Some(vec![Process { pid: 7, attributes }]), ..gpu() },
    );
    machine.file(
        MINORS,
        "config 1\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu2/gi1/access 282\n\
         gpu2/gi1/ci0/access 283\ngpu2/gi1/ci1/access 284\ngpu2/gi11/access 372\n\
         gpu2/gi11/ci0/access 373\n",
    );
    machine
}

fn devices() -> Vec<Device> {
    Nvidia::discover().unwrap().topology.devices
}

#[test]
fn instance_has_its_profiles_resource_and_the_capability_nodes_of_its_cards_minor() {
    let _machine = partitioned();
    let [_, x, _, z] = &devices()[..] else { panic!("not a card and three instances") };
    assert_eq!(
        (&*x.resource, &*z.resource),
        ("nvidia.com/mig-1c.3g.20gb", "nvidia.com/mig-1g.5gb.me")
    );
    assert_eq!(
        (z.label(), z.parent.as_deref(), &z.withheld),
        ("mig 2".into(), Some("GPU-a"), &None)
    );
    let guarded = x.nodes.iter().filter(|node| node.scope != Scope::Control);
    assert_eq!(
        Vec::from_iter(guarded.map(|node| (&*node.path, node.scope))),
        [
            ("/dev/nvidia2", Scope::Shared),
            ("/dev/nvidia-caps/nvidia-cap282", Scope::Shared),
            ("/dev/nvidia-caps/nvidia-cap283", Scope::Exclusive),
        ]
    );
}

#[test]
fn garbled_capability_costs_only_its_instance() {
    partitioned()
        .file(MINORS, "gpu2/gi1/access 282\ngpu2/gi1/ci0/access ?\ngpu2/gi1/ci1/access 284");
    let devices = devices();
    assert_eq!(devices[1].withheld, Some(format!("{MINORS} has no entry for gpu2/gi1/ci0/access")));
    assert_eq!(devices[2].withheld, None);
}

#[test]
fn instance_has_its_own_processes_and_is_named_to_cuda_by_uuid() {
    let _machine = partitioned();
    let devices = devices();
    let processes = devices.iter().map(|device| Nvidia::processes(device).unwrap().unwrap());
    assert_eq!(Vec::from_iter(processes), [vec![7], vec![], vec![7], vec![]]);
    let job = hostler_sdk::discovery::Job { isolated: true, ..fake::job(&devices[2..3]) };
    assert_eq!(Nvidia::environment(&job).unwrap().variables[0].value.as_deref(), Some("MIG-y"));
}

#[test]
fn xid_is_held_against_the_part_that_it_names_or_else_the_card() {
    let _machine = partitioned();
    let blamed = |place: &str| {
        let line = Trigger::KernelLog(format!("NVRM: Xid (PCI:0000:3b:00{place}): 95, x"));
        let mut patients = Patient::all();
        patients.retain_mut(|patient| patient.check(line.clone()).verdict.is_some());
        Vec::from_iter(patients.into_iter().map(|patient| patient.device.id))
    };
    assert_eq!(blamed(" GPU-I:11"), ["MIG-z"]);
    assert_eq!(blamed(" GPU-I:01"), ["MIG-x", "MIG-y"]);
    assert_eq!(blamed(" GPU-I:01 GPU-CI:01"), ["MIG-y"]);
    assert_eq!(blamed(" GPU-I:05"), ["GPU-a"]);
    assert_eq!(blamed(""), ["GPU-a"]);
}
