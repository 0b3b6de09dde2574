//! Parts of a device.

mod caps;

use hostler_core::{Amount, LeaseState};

use crate::rig::*;

const ALLOW: &str = "sharing.allow = true";

fn booked(rig: &Rig) -> Vec<u64> {
    let booked = rig.status().devices.into_iter().map(|device| device.booked.0);
    let mut booked = Vec::from_iter(booked.filter(|&share| share > 0));
    booked.sort_unstable();
    booked
}

#[test]
fn sharing_is_off_until_the_operator_allows_it() {
    on(ANY, |rig| {
        for flags in ["--gpus 0.25", "--gpu-memory 10GiB"] {
            rig.start()
                .hostler(&format!("run {flags} -- true"))
                .failed(125, "has not allowed sharing");
            rig.stop(rustix::process::Signal::TERM);
        }
        let job =
            rig.configure(ALLOW).configure("sharing.devices = [5]").start().run("--gpus 0.25");
        assert_eq!(rig.lease_of(&job).devices, [rig.status().devices[5].id.clone()]);
        job.await_stderr(
            "keep this job to 8.0 GiB: its share is only watched, because the node is simulated",
        );
    });
}

#[test]
fn shares_fill_one_card_before_the_next_and_open_only_that() {
    on(ENFORCING, |rig| {
        let nodes = rig.configure(ALLOW).start().nodes();
        let mut jobs =
            Vec::from(["--gpus 0.25", "--gpu-memory 16GiB", "--gpus 0.25"].map(|it| rig.run(it)));
        assert_eq!(booked(rig), [1000]);
        let card = jobs[0].opens(&nodes);
        assert!(card.len() == 1 && jobs.iter().all(|job| job.opens(&nodes) == card));
        let _next = rig.run("--gpus 0.001");
        assert!(rig.status_text().contains(", 0.5 to lease 2 ("));

        rig.crash_and_restart();
        assert_eq!(booked(rig), [10, 1000]);
        let whole = rig.submit(&format!("--device {}", card[0]));
        jobs.truncate(1);
        until("two shares are free again", || booked(rig) == [10, 250]);
        assert_eq!(
            (rig.lease_of(&whole).state, jobs[0].opens(&nodes)),
            (LeaseState::Waiting, card.clone())
        );
        drop(jobs);
        assert_eq!(whole.opens(&nodes), card);
    });
}

#[test]
fn sizes_mean_what_status_shows() {
    on(ANY, |rig| {
        let job = rig.simulate("hgx-h100").configure(ALLOW).start().run("--gpu-memory 10G");
        job.await_stderr("keep this job to 10.0 GiB");
        let card = rig.status().devices.iter().position(|it| !it.leases.is_empty()).unwrap();
        rig.compute(card as u32, job.pid(), "--memory 9.8G");
        assert!(rig.status_text().contains("9.8/80G"));
        assert!(!rig.lease_of(&job).usage[0].overrun);

        rig.hostler("run --gpus 1 --min-memory 80G -- true").succeeded();
        rig.hostler("run --gpus 1 --min-memory 81G -- true").failed(125, "has 8 of 79.6 GiB");

        let whole = rig.run("--gpu-memory 80G");
        let lease = rig.lease_of(&whole);
        assert_eq!((lease.devices.len(), lease.shares.len()), (1, 0));
        rig.hostler("run --gpu-memory 81G -- true").failed(125, "has 8 of 79.2 GiB to share");
    });
}

#[test]
fn waiter_lists_the_oldest_sixteen_holders_and_counts_the_rest() {
    on(ANY, |rig| {
        rig.configure(ALLOW).start();
        for _ in 0..20 {
            rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 0.01}}"#);
        }
        let waiter = rig.lease_of(&rig.submit("--gpus 8"));
        assert_eq!(waiter.holders, Vec::from_iter((1..=16).map(hostler_core::LeaseId)));
        assert!(waiter.reason.ends_with(" and 16 more"), "{}", waiter.reason);
    });
}

#[test]
fn two_shares_come_from_two_cards_or_wait() {
    on(ANY, |rig| {
        let others = rig.configure(ALLOW).start().run("--gpus 7");
        let job = rig.submit("--gpus 2 --share 0.25");
        job.await_stderr("waits for 0.25 of each of 2 GPUs");
        drop(others);
        let job = job.started();
        assert_eq!(Vec::from_iter(rig.lease_of(&job).shares.into_values()), [Amount(250); 2]);
        assert_eq!(booked(rig), [250, 250]);
    });
}

#[test]
fn job_can_share_out_no_more_than_its_own_share() {
    on(ANY, |rig| {
        let job = rig.configure(ALLOW).start().run("--gpus 0.5");
        assert_eq!(job.ask("hostler run --gpus 0.5 -- echo ran 2>/dev/null"), "ran");
        for flags in ["--gpus 0.6", "--gpus 1"] {
            assert!(
                job.ask(&format!("hostler run {flags} -- true"))
                    .ends_with("has only a smaller share")
            );
        }
    });
}

#[test]
fn share_that_makes_no_sense_is_refused_with_the_cause() {
    on(ANY, |rig| {
        rig.simulate("mixed").configure(ALLOW).start();
        for (flags, code, why) in [
            ("--gpus 1.5", 125, "ask for part of one, or for several with a share of each"),
            ("--gpus 0.0001", 2, "or a fraction like 0.25"),
            ("--gpus 0,5", 2, "or a fraction like 0.25"),
            ("--gpus 1 --share 2", 125, "at most 1"),
            ("--gpus 0.5 --gpu-memory 1GiB", 125, "not several"),
            ("--gpu-memory 10", 2, "with its unit"),
            ("--gpu-memory 0GiB", 125, "more than 0"),
            ("--gpu-memory 2TiB", 125, "of 14.6 GiB to share"),
            ("--gpus 1 --resource nic=0.5", 125, "cannot be leased together with gpu"),
            ("--resource nic=0.5", 125, "has not allowed sharing"),
        ] {
            rig.hostler(&format!("run {flags} -- true")).failed(code, why);
        }
        let (code, lease) =
            rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 0.5, "nic": 1}}"#);
        assert_eq!((code, booked(rig)), (201, vec![500, 1000]), "{lease}");
    });
}
