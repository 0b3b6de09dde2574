//! The drivers' files and log lines, mutated. See `docs/contributors/fuzzing.md`.

use hostler_sdk::fake::Checkup;
use hostler_test_support::fuzz;

use super::*;

#[test]
fn any_file_gives_distinct_devices_and_reports_that_the_host_takes() {
    fuzz::each_file::<Intel>(&node(), || Ok(Intel::discover()?.topology.devices));
}

#[test]
fn log_line_counts_only_against_the_gpu_that_it_names() {
    node();
    let card = device(XE);
    let lines = ["Tile0: GT0: reset done", "*ERROR* GT1: reset failed (-5)"];
    fuzz::run(&lines.map(|line| format!("xe {XE}: [drm] {line}")), |mutant| {
        let report = fuzz::fits(Checkup::<Intel>::of(&card).log(&mutant.text())).unwrap();
        let heard = report.verdict.is_some() || !report.events.is_empty();
        assert!(!heard || mutant.text().contains(XE), "{report:?}");
        heard
    });
}
