//! Estimated starts, and how the command line shows a queue.

use std::time::Duration;

use crate::rig::*;

#[test]
fn waiter_and_place_are_given_a_start_from_the_time_limits_or_the_reason_for_none() {
    on(ANY, |rig| {
        let holder = rig.start().run("--gpus 6 --time 2h");
        let large = rig.submit("--gpus 8 --time 1h");
        large.await_stderr("; it should start in ");
        let free = rig.lease_of(&holder).ends.unwrap();
        assert_eq!(rig.lease_of(&large).estimated_start, Some(free));
        assert!(rig.http("GET", "/v1/leases", "").1[1]["estimated_start"].is_string());
        assert!(rig.status_text().contains("); it should start in "));

        // Two GPUs are free, but only for a job that is gone before the large one starts.
        assert_eq!(rig.hostler("place --gpus 2 --time 1h --json").json()["waits"], false);
        rig.hostler("place --gpus 2").printed(&["a job could not have them now; it should start"]);
        let busy = rig.hostler("place --gpus 4 --json");
        let placed: hostler_api::Placement = serde_json::from_str(&busy.stdout).unwrap();
        assert_eq!(placed.estimated_start, Some(free + Duration::from_hours(1)));
        busy.failed(1, "too few are free; it should start in ");
        assert_eq!(rig.http("POST", "/v1/placements", r#"{"resources": {"gpu": 4}}"#).0, 409);

        let (_endless, last) = (rig.submit("--gpus 8"), rig.submit("--gpus 1"));
        let cause = format!("lease 3 ({}) has no time limit", rig.lease_of(&last).user);
        last.await_stderr(&format!("there is no estimated start, because {cause}"));
        rig.hostler("place --gpus 4").failed(1, &cause);
    });
}

#[test]
fn equal_waiters_share_a_line_and_devices_are_named_by_their_labels() {
    on(ANY, |rig| {
        let holder = rig.start().run("--device 3,4 --time 1h");
        let _sweep = [(); 3].map(|()| rig.submit("--device 3 --time 1h"));
        let other = rig.submit("--device 4,3");
        other.await_stderr("lease 5 waits for gpu 3 and gpu 4 at position 4");
        let (status, user) = (rig.status_text(), rig.lease_of(&holder).user);
        let lines = Vec::from_iter(status.lines().filter(|line| line.contains(" waited ")));
        let [sweep, single] = lines[..] else { panic!("{status}") };
        assert!(
            sweep.starts_with("1. lease 2 and 2 more (") && sweep.contains(" for gpu 3 each: ")
        );
        assert!(sweep.contains(", and the last in ") && single.starts_with("4. lease 5 ("));

        let listed = |flags: &str| {
            let leases = rig.hostler(&format!("leases --json {flags}")).json();
            leases.as_array().unwrap().len()
        };
        assert_eq!([listed("--state waiting"), listed("--state active,idle")], [4, 1]);
        assert_eq!([listed(&format!("--user {user}")), listed("--user nobody-at-all")], [5, 0]);
        rig.hostler("run --device 3 --no-wait -- true").failed(75, "cannot lease gpu 3 now");
        let id = &rig.device_ids()[3];
        for command in ["status", "leases", "events --kind lease"] {
            let shown = rig.hostler(command).printed(&["gpu 3 and gpu 4"]).stdout;
            assert!(!shown.contains(id), "{shown}");
        }
    });
}

#[test]
fn submitted_jobs_without_a_lease_count_wherever_waiters_do() {
    on(ANY, |rig| {
        let holder = rig.share_folders().start().run("--gpus 8 --time 2h");
        rig.hostler("submit --gpus 4 --time 1h --name sweep --array 1-21 -- true").succeeded();
        rig.until("the first have leases", |status| status.leases.len() > 1);
        rig.hostler("hold 20").succeeded();
        let behind = rig.submit("--gpus 1");
        let turn = rig.lease_of(&holder).ends.unwrap() + Duration::from_hours(10);
        assert_eq!(rig.lease_of(&behind).estimated_start, Some(turn));

        let status = rig.status_text();
        assert!(status.contains("21 waiting, 1 on hold"), "{status}");
        let lines = Vec::from_iter(status.lines().filter(|line| line.contains(", sweep)")));
        let is_whole = |it: &str| it.contains(" and 20 more (") && it.contains("each (1 held)");
        assert!(matches!(lines[..], [line] if is_whole(line)), "{status}");
        assert_eq!(rig.status().queues[0].accounts[0].waiting, 21);
        rig.scrape().has(&[("leases state=waiting", 21.0), ("queue_wanted_devices", 81.0)]);
        assert_eq!(rig.http("GET", "/v1/queues", "").1[0]["accounts"][0]["waiting"], 21);
        let said = behind.await_stderr("; it should start in ");
        let local = hostler_core::local_time(turn, &hostler_engine::clock::wall().zone);
        assert!(said.ends_with(&local), "{said}");
    });
}
