use hostler_sdk::fake::{self, Machine};

use super::*;

fn denied_to(groups: &[&str]) -> Vec<String> {
    match KeepGpu::admit(&fake::admission_request(fake::requester("alice", groups), 1)) {
        Ok(Decision::Narrow(narrowing)) => narrowing.except,
        Ok(Decision::Accept) => Vec::new(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_the_group_may_have_the_gpu() {
    let machine = Machine::new();
    machine.devices(fake::gpus(&[0, 0, 0]));
    assert!(denied_to(&["lab", "staff"]).is_empty());
    assert_eq!(denied_to(&["staff"]), ["gpu-0"]);
    machine.setting("group", "vision").setting("gpu", 2);
    assert_eq!(denied_to(&["lab"]), ["gpu-2"]);
}

#[test]
fn nic_and_another_cards_partition_with_that_index_are_not_kept() {
    let nic = Device::new("nic-0", 0, "example.com/nic", "nic");
    let part = Device::new("part-0", 0, "example.com/part", "gpu");
    let part = Device { parent: Some("gpu-1".into()), ..part };
    Machine::new().devices([fake::gpus(&[0, 0]), vec![nic, part]].concat());
    assert_eq!(denied_to(&[]), ["gpu-0"]);
}

#[test]
fn card_that_is_listed_only_as_its_partitions_is_kept() {
    let part = |index: u32| Device {
        parent: Some(format!("card-{}", index / 2)),
        ..Device::new(format!("part-{index}"), index, "example.com/part", "gpu")
    };
    let machine = Machine::new();
    machine.devices((0..4).map(part).collect());
    assert_eq!(denied_to(&[]), ["card-0"]);
    machine.setting("gpu", "card-1");
    assert!(denied_to(&[]).iter().eq(["card-1"; 2]));
}

#[test]
fn others_get_only_the_present_devices_while_the_gpu_is_absent() {
    Machine::new().devices(fake::gpus(&[0, 0])).setting("gpu", 2);
    let decision = KeepGpu::admit(&fake::admission_request(fake::requester("alice", &[]), 1));
    let Ok(Decision::Narrow(narrowing)) = decision else { panic!("{decision:?}") };
    assert_eq!(narrowing.only.unwrap(), ["gpu-0", "gpu-1"]);
}

#[test]
fn setting_of_the_wrong_type_is_an_error() {
    for (name, wrong) in [("gpu", Value::Flag(true)), ("group", 100.into())] {
        Machine::new().setting(name, wrong);
        let request = fake::admission_request(fake::requester("alice", &[]), 1);
        assert!(KeepGpu::admit(&request).is_err(), "{name}");
    }
}
