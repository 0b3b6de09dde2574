//! The ledger follows kubelet.

use hostler_core::LeaseState;

use super::{
    GPU, UNRULY_RESOURCE, admit, healthy, holding, kubelet, lease_of, named, reconciled,
    restart_kubelet, restart_kubelet_without_api_server,
};
use crate::rig::*;

#[test]
fn lease_shows_its_pod_everywhere_and_ends_with_it() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "health.interval = '50ms'\nleases.enter-within = '1d'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let (lease, _) = admit(rig, &kubelet, "train", &ids[..1]);
        let mut process = rig.login(None);
        rig.compute(0, process.pid(), "--utilisation 60%");
        let series = "lease_utilisation_ratio namespace=lab pod=train container=main";
        rig.scrape_when(series, 0.6);
        assert!(rig.status().devices[0].occupants.is_empty());
        assert!(rig.status_text().contains("lease 1 is for pod lab/train/main"));
        rig.hostler("release 1").failed(1, "lease 1 ends with its pod, lab/train/main");
        rig.hostler("run --lease 1 -- true").failed(125, "lease 1 belongs to Kubernetes");

        process.kill();
        kubelet.set_holdings(Vec::new());
        assert!(rig.outcome(lease.id).contains("unknown exit status"));
        for (by, name) in
            [("workload", "lab/train/main"), ("namespace", "lab"), ("queue", "kubernetes")]
        {
            let usage = rig.hostler(&format!("usage --by {by} --json")).json();
            assert_eq!(usage["rows"][0]["name"], name);
        }
        assert_eq!(
            rig.hostler("usage --by application --json").json()["rows"],
            serde_json::json!([])
        );
    });
}

#[test]
fn next_pod_gets_a_device_although_the_ledger_still_has_the_last() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let (first, _) = admit(rig, &kubelet, "first", &ids[..2]);
        kubelet.set_holdings(Vec::new());
        let (second, _) = admit(rig, &kubelet, "second", &ids[1..3]);
        assert!(rig.outcome(first.id).contains("unknown exit status"));
        assert_eq!(Vec::from_iter(rig.status().leases.iter().map(|it| it.id)), [second.id]);
    });
}

#[test]
fn next_pod_waits_for_a_process_that_is_slow_to_die() {
    on(NEW_V2, |rig| {
        let kubelet = kubelet(rig, "kubernetes.devices = ['GPU-a']");
        let _master = rig.use_fake_nvml().make_openable_node();
        let mut process = rig.login(None);
        let extra = format!("process {} 100", process.pid());
        rig.plug_in(&[gpu("a", 1, 0)]).start();
        let ids = healthy(&kubelet, GPU, 1);
        admit(rig, &kubelet, "first", &ids);
        process.hold_open(&rig.nvidia(0));
        rig.plug_in(&[gpu("a", 1, 0).with(&extra)]);
        kubelet.set_holdings(Vec::new());
        std::thread::scope(|scope| {
            let next = scope.spawn(|| kubelet.allocate(GPU, &ids));
            let status = rig.until("it is named", |it| !it.leases[0].blockers.is_empty());
            assert_eq!((status.leases.len(), status.leases[0].state), (1, LeaseState::Releasing));
            // It is not failed for a moment's delay, and not let on while the other stays.
            let refusal = next.join().unwrap().unwrap_err();
            assert!(refusal.contains(&format!("process {} (sh", process.pid())), "{refusal}");
        });
        healthy(&kubelet, GPU, 0);
        process.kill();
        rig.plug_in(&[gpu("a", 1, 0)]);
        healthy(&kubelet, GPU, 1);
        kubelet.allocate(GPU, &ids).unwrap();
    });
}

#[test]
fn allocation_that_no_pod_follows_expires() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "leases.enter-within = '200ms'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        kubelet.set_holdings(vec![holding("kept", GPU, &ids[..1])]);
        kubelet.allocate(GPU, &ids[..1]).unwrap();
        let lost = kubelet.allocate(GPU, &ids[1..2]).unwrap().variables["HOSTLER_LEASE"].parse();
        assert!(rig.outcome(hostler_core::LeaseId(lost.unwrap())).contains("expired"));
        assert_eq!(named(rig, "kept").state, LeaseState::Active);
    });
}

#[test]
fn lease_of_a_pod_that_went_while_the_daemon_was_down_ends_at_once() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "leases.enter-within = '1d'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let (gone, _) = admit(rig, &kubelet, "gone", &ids[..1]);
        kubelet.allocate(GPU, &ids[1..2]).unwrap();
        rig.stop(rustix::process::Signal::KILL);
        kubelet.set_holdings(vec![holding("other", "example.com/nic", &[])]);
        assert!(rig.launch().outcome(gone.id).contains("unknown exit status"));
        // This one's pod may be yet to come.
        assert_eq!(rig.status().leases[0].devices[0].as_str(), ids[1]);
    });
}

#[test]
fn lease_outlasts_a_kubelet_that_knows_only_its_static_pods_whatever_the_clock_says() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "leases.enter-within = '200ms'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let (lease, _) = admit(rig, &kubelet, "train", &ids[..1]);
        drop(kubelet);
        let statics = [holding("static", "example.com/nic", &[])];
        let kubelet = restart_kubelet_without_api_server(rig, &statics);
        let is_kept = |rig: &Rig| {
            let doubt = "does not list lab/train/main, but still holds its devices";
            rig.until_noted(doubt);
            reconciled(&kubelet);
            let leases = rig.status().leases;
            assert_eq!((leases[0].id, leases[0].state), (lease.id, LeaseState::Active));
        };
        is_kept(rig);
        // So its socket looks after the clock has jumped ahead.
        let mut age = rig.shell(None, "touch --date='2 days ago' kubelet/pod-resources/*");
        Ran::of(&mut age).succeeded();
        rig.crash_and_restart();
        is_kept(rig);

        kubelet.set_holdings(vec![holding("other", "example.com/nic", &[])]);
        assert!(rig.outcome(lease.id).contains("unknown exit status"));
    });
}

#[test]
fn lease_of_a_pod_that_went_while_kubelet_was_down_ends_though_no_pod_is_left() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "leases.enter-within = '1d'");
        rig.start();
        let (lease, _) = admit(rig, &kubelet, "train", &healthy(&kubelet, GPU, 8)[..1]);
        drop(kubelet);
        let _kubelet = restart_kubelet(rig, &[]);
        assert!(rig.outcome(lease.id).contains("unknown exit status"));
    });
}

#[test]
fn checkpoint_of_an_unknown_format_ends_no_lease_and_the_operator_can() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "leases.enter-within = '200ms'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        kubelet.change_checkpoint_format();
        let (first, _) = admit(rig, &kubelet, "train", &ids[..1]);
        kubelet.allocate(GPU, &ids[1..2]).unwrap();
        kubelet.set_holdings(Vec::new());
        assert!(rig.outcome(first.id).contains("unknown exit status"));
        let doubt = "so lease 2 is kept";
        rig.until_noted(doubt);
        rig.hostler("release 2").succeeded();
        rig.until_idle();
    });
}

#[test]
fn pods_that_hold_devices_at_the_first_start_are_adopted_whoever_owns_those() {
    on(ANY, |rig| {
        let ids = rig.start().device_ids();
        rig.stop(rustix::process::Signal::TERM);
        let kubelet = kubelet(rig, "kubernetes.exclude = [7]");
        kubelet.set_holdings(vec![
            holding("old", GPU, &ids[..2]),
            holding("sliced", GPU, &[format!("{}::3", ids[2])]),
            holding("astray", GPU, &ids[7..]),
            holding("foreign", "example.com/nic", &["eth0".into()]),
        ]);
        let status = rig.launch().status();
        assert_eq!(
            Vec::from_iter(status.leases.iter().map(|it| it.pod_or_user())),
            ["old", "sliced", "astray"]
        );
        rig.hostler("run --device 7 --no-wait -- true").failed(75, "held by lease 3");
        // kubelet would not count a replica against the whole card.
        assert_eq!(healthy(&kubelet, GPU, 6), [&ids[..2], &ids[3..7]].concat());
        assert!(kubelet.allocate(GPU, &ids[2..3]).unwrap_err().contains("lab/sliced/main"));

        kubelet.set_holdings(Vec::new());
        healthy(&kubelet, GPU, 7);
        rig.hostler("run --device 7 -- true").succeeded();
    });
}

#[test]
fn replicas_are_told_apart_by_their_lease() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.replicas = { 0 = 2 }\nhealth.interval = '50ms'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 9);
        let start = |at: usize, percent| {
            let lease = &kubelet.allocate(GPU, &ids[at..=at]).unwrap().variables["HOSTLER_LEASE"];
            let job =
                Job::spawn(rig.shell(None, &format!("env HOSTLER_LEASE={lease} sh"))).started();
            rig.hostler(&format!("sim use 0 --pid {} --utilisation {percent}%", job.pid()))
                .succeeded();
            job
        };
        let _processes = [start(0, 10), start(1, 60)];
        kubelet.set_holdings(vec![holding("a", GPU, &ids[..1]), holding("b", GPU, &ids[1..2])]);
        let scrape = rig.scrape_when("lease_utilisation_ratio pod=b", 0.6);
        scrape.has(&[("lease_utilisation_ratio pod=a", 0.1)]);
    });
}

#[test]
fn neither_a_fault_nor_idleness_ends_a_pods_lease() {
    on(ANY, |rig| {
        let idle = "idle = { window = '100ms', grace = '0s', action = 'reclaim' }";
        let kubelet =
            kubelet(rig, &format!("health = {{ evict = true, interval = '50ms' }}\n{idle}"));
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let (lease, _) = admit(rig, &kubelet, "train", &ids[..1]);
        rig.until("it is idle", |status| status.leases.iter().any(|lease| lease.idle.is_some()));
        let findings = rig.hostler("doctor --quiet").stdout;
        assert!(findings.contains("WARN  leases: lease 1 (lab/train/main) is idle"), "{findings}");
        reconciled(&kubelet);
        rig.hostler("sim fault 0 lost").succeeded();
        healthy(&kubelet, GPU, 7);
        reconciled(&kubelet);
        assert_eq!(lease_of(&rig.status(), "train").map(|it| it.id), Some(lease.id));
    });
}

#[test]
fn pod_is_refused_a_device_that_was_not_prepared_or_not_cleaned() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "plugins.unruly.settings.discover = 'crowd'");
        rig.configure("plugins.unruly.settings.count = 1\nplugins.unruly.settings.steps = true");
        rig.configure("plugins.unruly.settings.prepare = 'fail'").add_unruly().start();
        let ids = healthy(&kubelet, UNRULY_RESOURCE, 1);
        assert!(kubelet.allocate(UNRULY_RESOURCE, &ids).unwrap_err().contains("could not start"));

        rig.reconfigure("settings.prepare", "settings.clean-up");
        rig.save_config();
        until("it is prepared", || {
            kubelet
                .units()
                .get(UNRULY_RESOURCE)
                .and_then(|_| kubelet.allocate(UNRULY_RESOURCE, &ids).ok())
        });
        kubelet.start_container(UNRULY_RESOURCE, &ids).unwrap();
        assert!(
            kubelet.allocate(UNRULY_RESOURCE, &ids).unwrap_err().contains("it was not cleaned")
        );
        healthy(&kubelet, UNRULY_RESOURCE, 0);
    });
}
