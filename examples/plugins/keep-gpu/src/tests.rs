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
