use hostler_sdk::Attribute;
use hostler_sdk::control::Cause;
use hostler_sdk::fake::Checkup;
use hostler_sdk::recovery::Recovery;

use super::*;

fn refusal(device: &Device) -> String {
    Intel::plan(device, &devices()).unwrap_err()
}

#[test]
fn reset_that_would_cost_more_than_the_gpu_or_cannot_help_is_refused() {
    let machine = node();
    assert!(refusal(&device(INTEGRATED)).contains("desktop"));
    machine.file(&file(I915, "drm/card2/card2-DP-1/status"), "connected\n");
    assert!(refusal(&device(I915)).contains("desktop"));
    machine.file(&file(XE, "survivability_mode"), "Runtime\n");
    assert!(refusal(&device(XE)).contains("firmware"));
}

#[test]
fn divided_card_with_a_fault_of_its_own_is_not_cured_by_resetting_its_functions() {
    node();
    let mut card = device(DIVIDED);
    assert_eq!(Intel::plan(&card, &devices()).unwrap().unwrap().companions.len(), 2);
    let line = format!("xe {DIVIDED}: [drm] device wedged, needs recovery");
    let fault = Checkup::<Intel>::of(&card).log(&line).unwrap().verdict.unwrap();
    let shown = |it: Attribute| Attribute::new(&format!("fault.{}", it.name), it.value);
    card.attributes.extend(fault.attributes.into_iter().map(shown));
    assert!(refusal(&card).contains("remove them first"));
}

#[test]
fn reset_fails_unless_the_driver_starts_again_and_can_be_repeated() {
    let (machine, card) = (node(), [device(XE)]);
    machine.on_write("unbind", |machine, _, _| {
        machine.remove(&file(XE, "driver"));
        Ok(())
    });
    assert!(Intel::reset(&card, &[]).unwrap_err().contains("did not start"));

    machine.on_write("unbind", |_, _, _| Err(Cause::NotFound));
    machine.on_write("reset", |_, _, _| Err(Cause::Failed((25, "not supported".into()))));
    machine.on_wait(|machine, _| bind(machine, XE, "xe"));
    Intel::reset(&card, &[]).unwrap();
}
