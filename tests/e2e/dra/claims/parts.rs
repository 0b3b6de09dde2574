//! Shares of a device, and partitions that are made for a claim.

use hostler_core::Condition;
use hostler_core::partitions::Site;
use hostler_dra::names;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Container, Kubernetes, await_health, lease_of, leases, named_result, result, with};
use crate::partitioning::{card, sites, until_card};
use crate::rig::*;

fn share(id: &str, share_id: &str, memory: &str) -> Value {
    let result = with(result("gpu", id), "consumedCapacity", json!({ "memory": memory }));
    with(result, "shareID", json!(share_id))
}

fn part(card: &str, profile: &str, start: u32) -> Value {
    let site = Site { profile: profile.into(), start };
    named_result("part", &names::site(&card.parse().unwrap(), &site))
}

fn on_demand(rig: &mut Rig) -> (Kubernetes, String) {
    rig.simulate("hgx-h100").configure("partitioning.on-demand = ['gpu']");
    let cluster = Kubernetes::start(rig);
    (cluster, card(rig, "0").id.to_string())
}

#[test]
fn shares_fill_a_device_and_each_has_its_own_use_and_outlasts_an_overrun() {
    on(ANY, |rig| {
        rig.simulate("hgx-h100").configure("sharing = { allow = true, overrun = 'end' }");
        let cluster = Kubernetes::start(rig);
        let id = &rig.device_ids()[0];
        let start = |pod: &str, memory: &str, usage: &str| {
            let (claim, devices) = cluster.run(pod, &[share(id, pod, memory)]);
            assert_eq!(devices[0].share_id.as_deref(), Some(pod));
            let lease = Container::with(rig, &devices).variables["HOSTLER_LEASE"].clone();
            let job =
                Job::spawn(rig.shell(None, &format!("env HOSTLER_LEASE={lease} sh"))).started();
            rig.hostler(&format!("sim use 0 --pid {} {usage}", job.pid())).succeeded();
            (claim, job)
        };
        let (small, _process) = start("small", "10Gi", "--utilisation 10% --memory 20GiB");
        let _large = start("large", "60Gi", "--utilisation 60%");
        let scrape = rig.scrape_when("lease_utilisation_ratio pod=large", 0.6);
        scrape.has(&[("lease_utilisation_ratio pod=small", 0.1)]);
        rig.logged("where its share is");
        assert_eq!(lease_of(rig, &small).outcome, None);

        assert!(cluster.refusal("third", &[share(id, "third", "20Gi")]).contains("is held by"));
        assert!(cluster.refusal("whole", &[result("gpu", id)]).contains("is held by"));
    });
}

#[test]
fn pod_is_capped_at_the_sum_of_its_shares() {
    on(NEW_V2, |rig| {
        let uid = format!("capped-{}", std::process::id());
        let _pod = rig.offer_misc(&format!("pod{uid}"));
        let lines = format!("memory 16000\nutilisation 0\n{}", rig.driver_limits());
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0).with(&lines)]);
        let cluster = Kubernetes::start(rig.configure("sharing.allow = true"));
        let claims = [("a", "4000Mi"), ("b", "2000Mi")]
            .map(|(name, memory)| cluster.allocate(name, &uid, &[share("GPU-a", name, memory)]));
        assert!(cluster.prepare_all(&uid, &claims.each_ref()).iter().all(Result::is_ok));
        for claim in &claims {
            let cap = lease_of(rig, claim).memory_caps.into_values().next().unwrap();
            assert_eq!((cap.reason, cap.limit), (None, Some(6000 << 20)));
        }
    });
}

#[test]
fn parts_are_made_where_the_scheduler_counted_them_and_given_back() {
    on(ANY, |rig| {
        let (cluster, id) = on_demand(rig);
        // Hostler's own choice for the first would be the last slot.
        let (small, devices) = cluster.run("small", &[part(&id, "1g.10gb", 1)]);
        let (two, _) = cluster.run("two", &[part(&id, "3g.40gb", 4), part(&id, "1g.10gb", 2)]);
        let made = || Vec::from_iter(std::collections::BTreeSet::from_iter(sites(&card(rig, "0"))));
        assert_eq!(made(), ["1g.10gb@1", "1g.10gb@2", "3g.40gb@4"]);
        let own = lease_of(rig, &small).devices[0].to_string();
        assert_eq!(Container::with(rig, &devices).variable("CUDA_VISIBLE_DEVICES"), Some(&*own));

        cluster.delete("two", &two);
        until("two parts have gone", || made() == ["1g.10gb@1"]);
        cluster.delete("small", &small);
        let (whole, _) = cluster.run("whole", &[result("gpu", &id)]);
        assert!(!card(rig, "0").split);
        cluster.delete("whole", &whole);

        let (last, _) = cluster.run("last", &[part(&id, "7g.80gb", 0)]);
        cluster.delete("last", &last);
        until_card(rig, "0", |it| !it.split);
    });
}

#[test]
fn part_outlasts_a_crash_and_reports_its_health_and_is_made_again_after_a_reboot() {
    on(NEW_V2, |rig| {
        let (cluster, id) = on_demand(rig);
        let (claim, devices) = cluster.run("pod", &[part(&id, "2g.20gb", 2)]);
        let lease = lease_of(rig, &claim);
        rig.crash_and_restart();
        cluster.await_driver();
        assert_eq!(cluster.prepare("pod", &claim).unwrap(), devices);
        assert_eq!(lease_of(rig, &claim).devices, lease.devices);

        let mut watch = cluster.kubelet.watch_health().unwrap();
        await_health(&mut watch, &devices[0], Condition::Healthy);
        rig.hostler("sim fault 0 lost").succeeded();
        await_health(&mut watch, &devices[0], Condition::Unhealthy);
        rig.hostler("sim fault 0 clear").succeeded();
        await_health(&mut watch, &devices[0], Condition::Healthy);

        rig.reboot().crash_and_restart();
        cluster.await_driver();
        assert_eq!(cluster.prepare("pod", &claim).unwrap(), devices);
        assert_eq!((sites(&card(rig, "0")), leases(rig).len()), (vec!["2g.20gb@2".into()], 1));
    });
}

#[test]
fn daemon_that_is_killed_after_any_step_leaves_one_lease_and_in_the_end_no_part() {
    on(ANY, |rig| {
        let (cluster, id) = on_demand(rig);
        for step in ["split the card", "make 1g.10gb", "remove 1g.10gb"] {
            let claim = cluster.allocate("pod", "pod", &[part(&id, "1g.10gb", 3)]);
            let line = format!("is repartitioned: {step}");
            let before = rig.log().matches(&line).count();
            cluster.kubelet.admit("pod", &[&claim]).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    if cluster.kubelet.prepare(&[&claim]).is_ok() {
                        drop(cluster.kubelet.unprepare(&[&claim]));
                    }
                });
                until("the step is made", || rig.log().matches(&line).count() > before);
                rig.stop(Signal::KILL);
            });
            rig.start();
            cluster.await_driver();
            cluster.prepare("pod", &claim).unwrap();
            assert_eq!((sites(&card(rig, "0")), leases(rig).len()), (vec!["1g.10gb@3".into()], 1));
            cluster.delete("pod", &claim);
            until_card(rig, "0", |it| !it.split);
        }
    });
}

#[test]
fn privileged_pod_is_denied_a_part_that_is_made_after_it_started() {
    on(NEW_V2, |rig| {
        let (cluster, id) = on_demand(rig);
        let (uid, container) = (format!("early-{}", std::process::id()), rig.login(None));
        let pod = rig.client_cgroup().child(&format!("pod{uid}"));
        pod.child("container").write("cgroup.procs", container.pid());
        let claims = [(&*uid, 0), ("late", 4)]
            .map(|(pod, start)| cluster.run(pod, &[part(&id, "3g.40gb", start)]).0);
        let nodes = claims.map(|claim| {
            let (own, devices) = (lease_of(rig, &claim).devices.remove(0), rig.status().devices);
            devices.into_iter().find(|it| it.id == own).unwrap().nodes.pop().unwrap().path
        });
        assert_eq!(container.opens(&nodes), [0]);
    });
}

#[test]
fn drained_part_stays_until_it_is_back_in_use() {
    on(ANY, |rig| {
        let (cluster, id) = on_demand(rig);
        let (claim, _) = cluster.run("pod", &[part(&id, "1g.10gb", 1)]);
        let own = lease_of(rig, &claim).devices.remove(0);
        rig.hostler(&format!("drain {own}")).succeeded();
        cluster.delete("pod", &claim);
        assert!(cluster.refusal("next", &[part(&id, "2g.20gb", 0)]).contains("is drained"));
        cluster.run("beside", &[part(&id, "3g.40gb", 4)]);
        assert!(sites(&card(rig, "0")).contains(&"1g.10gb@1".into()));
        rig.hostler(&format!("undrain {own}")).succeeded();
        until_card(rig, "0", |it| sites(it) == ["3g.40gb@4"]);
    });
}

#[test]
fn part_waits_for_the_claim_in_its_way_and_takes_nothing_from_it() {
    on(ANY, |rig| {
        let (cluster, id) = on_demand(rig);
        let (first, _) = cluster.run("first", &[part(&id, "1g.10gb", 1)]);
        let second = cluster.allocate("second", "second", &[part(&id, "2g.20gb", 0)]);
        std::thread::scope(|scope| {
            let call = scope.spawn(|| cluster.prepare("second", &second));
            let waiting = until_card(rig, "0", |it| it.reason.is_some());
            assert!(waiting.reason.as_ref().unwrap().contains("must end first"));
            assert_eq!(sites(&waiting), ["1g.10gb@1"]);
            cluster.delete("first", &first);
            call.join().unwrap().unwrap();
        });
        assert_eq!(sites(&card(rig, "0")), ["2g.20gb@0"]);
    });
}

#[test]
fn claim_with_a_wrong_parameter_splits_no_card() {
    on(ANY, |rig| {
        let (cluster, id) = on_demand(rig);
        let opaque = json!({ "driver": names::DRIVER, "parameters": { "image": "fft" } });
        let config = json!([{ "source": "FromClaim", "opaque": opaque }]);
        let devices = json!({ "results": [part(&id, "1g.10gb", 1)], "config": config });
        let why = cluster.prepare("pod", &cluster.allocate_as("pod", &["pod"], devices));
        assert!(why.unwrap_err().contains("no plugin takes the option image"));
        rig.until_idle();
        assert!(!rig.log().contains("is repartitioned"));
    });
}
