//! The daemon may die at any instant.

use std::time::Duration;

use hostler_core::{LeaseId, LeaseState};
use rustix::process::Signal;

use crate::rig::*;

/// `cargo xtask interop systemd` tests the same under a real systemd.
#[test]
fn job_stays_confined_while_the_daemon_is_down_and_is_found_again() {
    on(ENFORCING, |rig| {
        let job = rig.start().run_as(ALICE, "--device 1,6");
        // What it uses is measured anew.
        let lease = |rig: &Rig| {
            let lease = hostler_api::Lease { usage: Vec::new(), ..rig.lease_of(&job) };
            serde_json::to_value(lease).unwrap()
        };
        let (nodes, before) = (rig.nodes(), lease(rig));
        for how in [Signal::KILL, Signal::TERM, Signal::INT] {
            let clean = rig.stop(how).success();
            assert_eq!(
                (clean, rig.path("socket").exists()),
                (how != Signal::KILL, how == Signal::KILL)
            );
            assert_eq!(job.opens(&nodes), [1, 6]);
            assert_eq!(lease(rig.start()), before);
            assert_eq!(job.opens(&nodes), [1, 6]);
            rig.hostler("run --device 6 --no-wait -- true").failed(75, "held by lease 1");
        }
        drop(job);
        assert_eq!(rig.run("--device 6").opens(&nodes), [6]);
    });
}

#[test]
fn job_that_ended_while_the_daemon_was_down_is_cleared_up() {
    on(EVERY, |rig| {
        let mut job = rig.start().run("--gpus 8");
        let orphan = job.detach("sleep 600");
        rig.stop(Signal::KILL);
        job.kill();
        job.ended();
        rig.start().until_idle();
        assert_eq!(
            rig.outcome(LeaseId(1)),
            "lease 1 has ended: it ended with an unknown exit status"
        );
        assert!(
            !is_alive(orphan)
                && rig
                    .client_cgroup
                    .iter()
                    .all(|client_cgroup| client_cgroup.children().is_empty())
        );
        assert_eq!(rig.run("--gpus 8").ask("echo $HOSTLER_LEASE"), "2");
    });
}

#[test]
fn waiters_keep_their_places_across_a_restart() {
    on(EVERY, |rig| {
        let holder = rig.start().run("--gpus 8");
        let [first, mut gone, last] = [(); 3].map(|()| rig.submit("--gpus 8"));
        rig.stop(Signal::KILL);
        first.await_stderr("the daemon is not answering");
        gone.kill();
        // The first is not even there to reconnect before the last.
        signal(first.pid(), Signal::STOP);
        rig.start().lease_when(&first, |lease| lease.stopped);
        signal(first.pid(), Signal::CONT);
        rig.lease_when(&first, |lease| !lease.stopped);
        rig.lease_when(&last, |lease| lease.position == Some(2));

        drop(holder);
        assert_eq!(first.opens(&rig.nodes()).len(), 8);
        assert_eq!(rig.lease_of(&last).position, Some(1));
        drop(first);
        assert_eq!(last.ask("echo $HOSTLER_LEASE"), "4");
    });
}

#[test]
fn jobs_that_start_as_the_daemon_dies_never_share_a_device_or_leave_a_cgroup() {
    on(ENFORCING, |rig| {
        let node = rig.start().nodes().remove(0);
        // The folder is a lock that two owners at once would trip over.
        let work = format!(
            "mkdir owner || echo shared >> faults; head -c0 {} 2>&1 | grep permitted >> faults; rmdir owner",
            node.display()
        );
        for delay in (0..40).step_by(4) {
            let line = format!("hostler run --device 0 -- sh -c '{work}'");
            let mut jobs = [(); 3].map(|()| Job::spawn(rig.shell(None, &line)));
            // Not a wait for anything: it moves the moment of the crash.
            std::thread::sleep(Duration::from_millis(10 + delay));
            rig.crash_and_restart();
            for job in &mut jobs {
                if !job.ended().success() {
                    job.await_stderr("cannot reach the daemon");
                }
            }
        }
        rig.until_idle();
        assert_eq!(std::fs::read_to_string(rig.path("faults")).unwrap(), "");
        assert!(rig.client_cgroup().children().is_empty());
    });
}

#[test]
fn leases_of_an_earlier_boot_are_closed_and_their_numbers_not_trusted() {
    on(ENFORCING, |rig| {
        // The job stands for a process of the new boot that has the old job's number.
        let namesake = rig.start().run("--gpus 8");
        rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 1}, "wait": true}"#);
        rig.stop(Signal::KILL);
        rig.reboot();

        assert!(rig.start().status().leases.is_empty());
        for id in [1, 2] {
            assert_eq!(
                rig.outcome(LeaseId(id)),
                format!("lease {id} has ended: it was ended by a reboot")
            );
        }
        let job = rig.run("--device 2");
        assert_eq!(
            (job.ask("echo $HOSTLER_LEASE").as_str(), job.opens(&rig.nodes())),
            ("3", vec![2])
        );
        assert_eq!(namesake.ask("echo unharmed"), "unharmed");
    });
}

#[test]
fn second_daemon_is_refused_and_disturbs_nothing() {
    on(ANY, |rig| {
        let job = rig.start().run("--gpus 1");
        let second = Ran::of(rig.daemon().args(["--socket", "other"]));
        second.failed(1, "another daemon is using the state folder");
        let second = rig.hostler("daemon --config hostler.toml --state-dir other --simulate mixed");
        second.failed(1, "is the socket of a running daemon");
        assert_eq!(rig.lease_of(&job).state, LeaseState::Active);
    });
}

#[test]
fn store_that_is_not_this_daemons_is_refused_untouched() {
    on(ANY, |rig| {
        rig.start().stop(Signal::TERM);
        let file = rig.path(STORE);
        let simulate = std::mem::take(&mut rig.flags);
        Ran::of(&mut rig.daemon()).failed(1, "it belongs to simulated hardware");
        rig.flags = simulate;

        for (pragma, cause) in [
            ("user_version", "a newer Hostler wrote it"),
            ("application_id", "it is not Hostler's"),
        ] {
            rusqlite::Connection::open(&file).unwrap().pragma_update(None, pragma, 99).unwrap();
            let before = std::fs::read(&file).unwrap();
            Ran::of(&mut rig.daemon()).failed(1, cause);
            assert!(std::fs::read(&file).unwrap() == before);
        }
    });
}
