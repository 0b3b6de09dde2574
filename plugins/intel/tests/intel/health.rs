use hostler_sdk::fake::Checkup;
use hostler_sdk::health::{Remedy, Report};

use super::*;

fn checkup(address: &str) -> Checkup<Intel> {
    Checkup::of(&device(address))
}

fn hear(address: &str, message: &str) -> Report {
    let driver = if address == XE { "xe" } else { "i915" };
    checkup(address).log(&format!("{driver} {address}: {message}")).unwrap()
}

fn remedy(checkup: &mut Checkup<Intel>) -> Option<Remedy> {
    checkup.tick().unwrap();
    checkup.fault().map(|fault| fault.remedy)
}

#[test]
fn lines_about_a_gpu_that_cannot_work_ask_for_a_reset() {
    node();
    for (address, message) in [
        (XE, "[drm] *ERROR* CRITICAL: Xe has declared device 0000:03:00.0 as wedged.\nIOCTLs"),
        (XE, "[drm] *ERROR* GT0: reset failed (-ETIMEDOUT)"),
        (XE, "[drm] *ERROR* Tile0: GT1: reset failed (-ECANCELED)"),
        (XE, "[drm] *ERROR* [Hardware Error]: core-compute uncorrectable-errors detected"),
        (I915, "[drm] device wedged, needs recovery"),
        (I915, "[drm] *ERROR* Failed to reset chip"),
        (I915, "[drm] *ERROR* GT0: Failed to initialise HW following reset (-5)"),
        (I915, "[drm] *ERROR* GT0: Failed to initialize GPU, declaring it wedged!"),
        (I915, "Failed to re-initialize GPU[0], declaring it wedged!"),
    ] {
        let verdict = hear(address, message).verdict;
        assert_eq!(verdict.map(|it| it.remedy), Some(Remedy::Reset), "{message}");
    }
}

#[test]
fn hang_that_the_driver_recovers_from_is_only_an_event() {
    node();
    for (address, message) in [
        (XE, "[drm] GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=6"),
        (XE, "[drm] Tile0: GT0: Engine memory CAT error [18]: class=ccs, logical_mask: 0x1"),
        (XE, "[drm] Tile0: GT0: reset done"),
        (I915, "[drm] GPU HANG: ecode 12:1:85dffffb, in train [4211]"),
        (I915, "[drm] Resetting rcs0 for preemption time out"),
        (I915, "[drm] GT0: Resetting chip for stopped heartbeat on rcs0"),
    ] {
        let report = hear(address, message);
        assert!(report.verdict.is_none() && report.events.len() == 1, "{message}");
    }
    let corrected = hear(XE, "[drm] [Hardware Error]: core-compute correctable-errors detected");
    assert!(corrected.verdict.is_none());
}

#[test]
fn programs_name_cannot_fail_a_gpu() {
    node();
    for name in ["Failed to reset", "device wedged, ", "reset failed (", "GPU reset not s"] {
        let message = format!("[drm] {name}[4211] context reset due to GPU hang");
        assert!(hear(I915, &message).verdict.is_none(), "{message}");
    }
}

#[test]
fn gpu_that_i915_could_not_start_stays_out_although_the_driver_has_loaded() {
    let (machine, mut checkup) = (node(), checkup(I915));
    machine.remove(&file(I915, "drm/card2/engine/rcs0"));
    checkup.log(&format!("[drm] Initialized i915 1.6.0 20201103 for {I915} on minor 2")).unwrap();
    assert_eq!(remedy(&mut checkup), Some(Remedy::Reset));
    checkup.occasion.maintenances += 1;
    assert_eq!(remedy(&mut checkup), Some(Remedy::Reset));
    machine.file(&file(I915, "drm/card2/engine/rcs0/name"), "rcs0\n");
    checkup.reboot();
    assert_eq!(remedy(&mut checkup), None);
}

#[test]
fn survivability_mode_outlasts_resets_and_ends_when_the_card_starts_normally() {
    let (machine, mut checkup) = (node(), checkup(XE));
    checkup.log(&format!("xe {XE}: Runtime Survivability mode enabled")).unwrap();
    checkup.log(&format!("xe {XE}: [drm] device wedged, needs recovery")).unwrap();
    checkup.occasion.maintenances += 1;
    assert_eq!(remedy(&mut checkup), Some(Remedy::Repair));
    machine.file(&file(XE, "survivability_mode"), "Boot\n");
    checkup.reboot();
    assert_eq!(remedy(&mut checkup), Some(Remedy::Repair));
    machine.remove(&file(XE, "survivability_mode"));
    assert_eq!(remedy(&mut checkup), None);
}

#[test]
fn gpu_without_its_driver_is_unhealthy_until_it_is_back() {
    let (machine, mut checkup) = (node(), checkup(XE));
    machine.remove(&file(XE, "driver"));
    assert_eq!(remedy(&mut checkup), Some(Remedy::Time));
    bind(&machine, XE, "xe");
    assert_eq!(remedy(&mut checkup), None);
}

#[test]
fn utilisation_is_given_only_for_a_gpu_whose_every_gt_has_slept() {
    let (machine, mut checkup) = (node(), checkup(XE));
    let mut after = |main: u32, media: u32| {
        for (gt, milliseconds) in [("gt0", main), ("gt1", media)] {
            let path = file(XE, &format!("tile0/{gt}/gtidle/idle_residency_ms"));
            machine.file(&path, milliseconds.to_string());
        }
        checkup.tick().unwrap().reading("utilisation")
    };
    assert_eq!([after(0, 0), after(4990, 5000), after(9990, 7000)], [None, Some(0.0), None]);
}

#[test]
fn gpu_that_may_be_suspended_is_left_alone_for_longer_than_the_drivers_delay() {
    let (machine, mut checkup) = (node(), checkup(I915));
    machine.file(&file(I915, "power/control"), "auto\n");
    machine.file(&file(I915, "power/autosuspend_delay_ms"), "10000\n");
    let mut read = |celsius: u32| {
        machine.file(&file(I915, "hwmon/hwmon3/temp1_input"), format!("{celsius}000\n"));
        checkup.tick().unwrap().reading("temperature").unwrap()
    };
    assert_eq!([40, 41, 42, 43].map(&mut read), [40.0, 40.0, 40.0, 43.0]);

    machine.file(&file(I915, "power/runtime_status"), "suspended\n");
    let report = checkup.tick().unwrap();
    assert_eq!([report.reading("utilisation"), report.reading("temperature")], [Some(0.0), None]);
}
