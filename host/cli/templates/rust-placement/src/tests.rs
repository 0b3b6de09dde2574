use hostler_sdk::fake;

use super::*;

#[test]
fn the_lowest_numa_node_is_filled_first() {
    let mut policy = Policy::new(fake::topology(fake::gpus(&[1, 0, 1, 0]), []));
    assert_eq!(policy.place(&fake::request(2, 0..4)).unwrap().devices, [1, 3]);
    assert_eq!(policy.place(&fake::request(2, [0, 2, 3])).unwrap().devices, [3, 0]);
}
