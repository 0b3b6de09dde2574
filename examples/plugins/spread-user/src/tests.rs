use hostler_sdk::fake::{self, Machine};

use super::*;

fn place(machine: &Machine, user: &str, free: &[u32]) -> Vec<u32> {
    machine.requesters(&[fake::requester(user, &[])]);
    let mut policy = SpreadUser::new(fake::topology(fake::gpus(&[0, 0, 1, 1]), []));
    policy.place(&fake::request(1, free.iter().copied())).unwrap().devices
}

#[test]
fn second_job_goes_to_the_other_numa_node_and_another_users_does_not() {
    let machine = Machine::new();
    machine.holding(0, "alice");
    assert_eq!(place(&machine, "alice", &[1, 2, 3]), [2]);
    assert_eq!(place(&machine, "bob", &[1, 2, 3]), [1]);
}

#[test]
fn share_avoids_a_card_that_its_user_is_already_on() {
    let machine = Machine::new();
    machine.holding(0, "alice").holding(2, "alice").holding(3, "alice");
    assert_eq!(place(&machine, "alice", &[0, 1]), [1]);
}
