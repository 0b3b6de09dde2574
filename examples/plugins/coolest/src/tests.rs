use hostler_sdk::fake::{self, Machine};

use super::*;

#[test]
fn coolest_free_devices_are_chosen_and_one_without_a_reading_comes_last() {
    Machine::new().readings("temperature", &[None, Some(71.0), Some(30.0), Some(44.0)]);
    let choice = Coolest.place(&fake::request(2, 0..4)).unwrap();
    assert_eq!(choice.devices, [2, 3]);
    assert!(choice.reason.ends_with("44 °C"));
    assert_eq!(Coolest.place(&fake::request(1, [0, 1])).unwrap().devices, [1]);
}

#[test]
fn node_without_readings_is_filled_in_order() {
    Machine::new();
    assert_eq!(Coolest.place(&fake::request(2, 0..4)).unwrap().devices, [0, 1]);
}
