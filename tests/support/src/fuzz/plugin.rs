//! Mutates what a plugin reads on a fake machine.

use std::collections::BTreeSet;

use hostler_sdk::fake::{Checkup, Machine};
use hostler_sdk::health::{Health, Report};
use hostler_sdk::{Device, Result, files};

use super::run;

/// The most state that the host keeps for a device between checks.
const MOST_STATE: usize = 4 << 10;

/// Changes one file at a time, and has the plugin find and check its devices before, while and
/// after it is changed.
#[track_caller]
pub fn each_file<H: Health>(machine: &Machine, discover: impl Fn() -> Result<Vec<Device>>) {
    let mut paths = BTreeSet::new();
    machine.damage_each_file(|path| _ = paths.insert(path.to_owned()));
    let paths = Vec::from_iter(paths);
    let sound = Vec::from_iter(paths.iter().map(|path| files::bytes(path).unwrap()));
    let devices = discover().unwrap();
    assert!(!devices.is_empty());
    run(&sound, |mutant| {
        let mut checkups = Vec::from_iter(devices.iter().map(Checkup::<H>::of));
        let mut check_all = || checkups.iter_mut().for_each(|each| _ = fits(each.tick()));
        check_all();
        machine.file(&paths[mutant.of], &mutant.bytes);
        check_all();
        let found = discover();
        machine.file(&paths[mutant.of], &sound[mutant.of]);
        check_all();
        let Ok(found) = found else { return false };
        let ids = BTreeSet::from_iter(found.iter().map(|device| &device.id));
        assert_eq!(ids.len(), found.len(), "{} gives two devices one id", paths[mutant.of]);
        true
    });
}

/// Has the plugin read lines of the kernel's log, which may count against the device only if they
/// have one of its `names`.
#[track_caller]
pub fn each_line<H: Health>(device: &Device, names: &[&str], examples: &[impl AsRef<[u8]>]) {
    run(examples, |mutant| {
        let (text, mut checkup) = (mutant.text(), Checkup::<H>::of(device));
        fits(checkup.tick()).unwrap();
        text.lines().for_each(|line| _ = fits(checkup.log(line)).unwrap());
        let fault = checkup.fault().cloned();
        let is_named = names.iter().any(|name| text.to_lowercase().contains(name));
        assert!(fault.is_none() || is_named, "{fault:?}");
        fits(checkup.tick()).unwrap();
        fault.is_some()
    });
}

/// Asserts that the host would accept the report.
pub fn fits(report: Result<Report>) -> Option<Report> {
    let report = report.ok()?;
    assert!(report.state.len() <= MOST_STATE, "the state has {} bytes", report.state.len());
    assert!(report.readings.iter().all(|reading| reading.value.is_finite()), "{report:?}");
    Some(report)
}
