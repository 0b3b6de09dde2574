//! The measurement of the bandwidth between GPUs.

use super::*;

fn rate(report: &Report, from: &str) -> (f64, bool) {
    let all = report.0["bandwidth"].as_array().unwrap();
    let measured = all.iter().find(|it| it["from"] == from).unwrap();
    (measured["gb_per_s"].as_f64().unwrap(), measured["direct"].as_bool().unwrap())
}

#[test]
fn slow_direction_is_reported_and_its_drop_in_reaches_placement() {
    on(NEW_V2, |rig| {
        let report =
            selftest(with_gpus(rig, &gpus(["", ""])), "env FAKE_FAULT=slow-link", "--output out");
        report.has("nvidia bandwidth", "passed", "GB/s in 1 pair");
        let ((slow, is_direct), (sound, _)) = (rate(&report, "gpu 0"), rate(&report, "gpu 1"));
        assert!(is_direct && slow <= 1.0 && slow < sound && sound <= 25.0, "{:#}", report.0);
        assert!(UUIDS.iter().all(|uuid| !report.0.to_string().contains(uuid)));

        let mut files = fs::read_dir(rig.path("out")).unwrap().map(|entry| entry.unwrap().path());
        let drop_in = files.find(|file| file.extension().is_some_and(|it| it == "toml")).unwrap();
        rig.put("conf.d/bandwidth.toml", fs::read(drop_in).unwrap(), 0o644);
        rig.start().hostler("topology").printed(&["slow: gpu 0 and gpu 1 were measured at"]);
    });
}

#[test]
fn copies_through_the_host_are_marked_and_a_failed_copy_fails_the_check() {
    on(NEW_V2, |rig| {
        let report = selftest(with_gpus(rig, &gpus(["", ""])), "env FAKE_FAULT=no-peers", "");
        assert!(matches!(rate(&report, "gpu 1"), (..=2.0, false)), "{:#}", report.0);
        selftest(rig, "env FAKE_FAULT=copy-fails", "").has(
            "nvidia bandwidth",
            "failed",
            "cuMemcpyPeer",
        );
        assert_nothing_is_left(rig);
    });
}

#[test]
fn beside_other_work_only_nvlinks_are_measured() {
    on(NEW_V2, |rig| {
        let worker = rig.login(Some(ALICE));
        let unlinked = gpu(&UUIDS[0].replace("17", "33"), 3, 2).with(IDLE_H100);
        let busy = gpu(&UUIDS[0].replace("17", "44"), 4, 3)
            .with(&format!("{IDLE_H100}\nprocess {} 900", worker.pid()));
        let [first, second] = gpus(["", ""]);
        let report = selftest(with_gpus(rig, &[first, second, unlinked, busy]), "", "");
        report.has("nvidia bandwidth", "passed", "in 1 pair, and 5 more could not be had");
        let all = report.0["bandwidth"].as_array().unwrap();
        assert_eq!(Vec::from_iter(all.iter().map(|it| &it["to"])), ["gpu 1", "gpu 0"]);
    });
}
