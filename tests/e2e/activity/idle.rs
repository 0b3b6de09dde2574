//! Leases that do not use their devices.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::fchown;
use std::time::SystemTime;

use hostler_core::{LeaseId, LeaseState};
use rustix::process::Signal;

use crate::rig::*;

#[test]
fn job_that_stopped_working_and_one_that_never_started_are_idle_and_keep_their_devices() {
    on(ANY, |rig| {
        rig.configure(QUICK_IDLE).configure("idle.grace = '0s'").start();
        let (worker, sleeper) = (rig.run("--device 0"), rig.run("--device 1"));
        rig.compute(0, worker.pid(), "--utilisation 90%");
        rig.until_measured_again(&worker);
        assert!(rig.lease_of(&worker).idle.is_none());
        rig.compute(0, worker.pid(), "--utilisation 0%");
        for job in [&worker, &sleeper] {
            let lease = rig.lease_when(job, |lease| lease.idle.is_some());
            assert!(lease.warnings.iter().any(|warning| warning.starts_with("this lease is idle")));
        }
        let said = "is idle: under 5% utilisation over 400ms";
        assert_eq!(rig.status_text().matches(said).count(), 2);
        assert_eq!(rig.hostler("leases").stdout.matches(" idle ").count(), 2);

        rig.until_measured_again(&sleeper);
        assert_eq!(rig.lease_of(&sleeper).state, LeaseState::Active);
        let events = rig.hostler("events").stdout;
        let warnings =
            events.lines().filter(|line| line.contains("lease 2 ") && line.contains(said));
        assert_eq!(warnings.count(), 1, "{events}");
        rig.compute(1, sleeper.pid(), "--utilisation 10%");
        assert!(rig.lease_of(&sleeper).idle.is_none());
    });
}

#[test]
fn only_a_lease_that_is_known_to_be_idle_and_not_exempt_is_reclaimed() {
    on(NEW_V2, |rig| {
        rig.configure(QUICK_IDLE).start();
        let (mut idle, exempt) = (rig.run_as(ALICE, "--device 0"), rig.run_as(BOB, "--device 1"));
        let (half_busy, unknown) = (rig.run("--device 2 --device 3"), rig.run("--device 4"));
        rig.compute(3, half_busy.pid(), "");
        rig.hostler("sim fault 4 hang").succeeded();
        let (waiter, id) = (rig.submit("--device 0"), rig.lease_of(&idle).id);
        rig.lease_when(&idle, |lease| lease.idle.is_some());

        rig.configure(&format!("idle.exempt-users = ['{BOB}']"));
        rig.configure("idle.action = 'reclaim'\nidle.grace = '300ms'").save_config();
        assert!(
            rig.outcome(id).ends_with("was reclaimed: it was still idle 300ms after a warning")
        );
        assert!(!idle.ended().success());
        drop(waiter.started());
        assert!(rig.hostler("events").stdout.contains("unless it computes, it is reclaimed in"));
        rig.until_measured_again(&exempt);
        assert!(rig.lease_of(&exempt).idle.is_some_and(|idle| idle.reclaim.is_none()));
        for job in [half_busy, unknown] {
            assert!(rig.lease_of(&job.started()).idle.is_none());
        }
    });
}

#[test]
fn restart_gives_an_idle_lease_its_whole_window_and_grace_again() {
    on(ANY, |rig| {
        rig.configure(QUICK_IDLE).configure("idle.action = 'reclaim'\nidle.grace = '1h'");
        let job = rig.start().run("--gpus 1");
        rig.lease_when(&job, |lease| lease.idle.is_some());
        rig.stop(Signal::KILL);
        let restarted = SystemTime::now();
        let idle = rig.start().lease_when(&job, |lease| lease.idle.is_some()).idle.unwrap();
        let reprieve = idle.reclaim.unwrap().duration_since(restarted).unwrap();
        assert!(reprieve.as_millis() >= 3_600_400, "{reprieve:?}");
    });
}

#[test]
fn warning_reaches_the_users_own_terminal_and_nothing_else() {
    on(NEW_V2, |rig| {
        rig.configure(QUICK_IDLE).start();
        let start = |stderr: std::process::Stdio| {
            let mut run = rig.shell(Some(ALICE), "hostler run --gpus 1 -- sleep 600");
            run.stderr(stderr).spawn().unwrap()
        };
        let on_terminal_of = |owner| {
            let (master, terminal) = pseudo_terminal();
            fchown(&terminal, Some(owner), None).unwrap();
            (start(terminal.into()), master)
        };
        let shown = |mut master: &File| {
            let mut text = Vec::new();
            // It fails once there is no more to read.
            let _ = master.read_to_end(&mut text);
            String::from_utf8(text).unwrap()
        };
        let to_file = start(File::create(rig.path("stderr")).unwrap().into());
        let (borrowing, others) = on_terminal_of(BOB);
        rig.until("both are idle", |s| s.leases.iter().filter(|l| l.idle.is_some()).count() == 2);
        let (owning, own) = on_terminal_of(ALICE);
        until("it is told", || {
            shown(&own).contains(&format!("hostler: lease 3 ({ALICE}) is idle"))
        });
        assert!(!shown(&others).contains("idle"));
        assert!(!std::fs::read_to_string(rig.path("stderr")).unwrap().contains("idle"));
        for mut job in [to_file, borrowing, owning] {
            job.kill().and_then(|()| job.wait()).unwrap();
        }
    });
}

#[test]
fn nic_beside_idle_gpus_does_not_keep_their_lease_from_being_idle() {
    on(ANY, |rig| {
        rig.simulate("mixed").configure(QUICK_IDLE).start();
        let job = rig.run("--resource nvidia.com/gpu=1 --resource nic=1");
        rig.lease_when(&job, |lease| lease.idle.is_some());
    });
}

#[test]
fn job_that_uses_one_of_its_gpus_is_flagged_for_the_others_and_goes_on() {
    on(ANY, |rig| {
        let job = rig.configure("health.interval = '20ms'").start().run("--device 0,1,2");
        rig.compute(1, job.pid(), "--utilisation 90%");
        rig.configure("idle = { window = '400ms', action = 'reclaim', grace = '0s' }")
            .save_config();
        let (lease, ids) =
            (rig.lease_when(&job, |it| it.idle_devices.len() == 2), rig.device_ids());
        assert!(lease.idle.is_none() && lease.idle_devices.values().all(|it| it.reclaim.is_none()));

        let said = "leaves gpu 0 and gpu 2 idle: under 5% utilisation over 400ms";
        let status = rig.status_text();
        let util = |gpu| status.lines().find(|it| it.starts_with(gpu)).unwrap().contains(" idle ");
        assert_eq!(["gpu 0 ", "gpu 1 ", "gpu 2 "].map(util), [true, false, true], "{status}");
        assert!(status.contains(said), "{status}");
        rig.hostler("leases").printed(&[" active ", "gpu 0 (idle), gpu 1, gpu 2 (idle)"]);
        assert!(rig.hostler("doctor").stdout.contains("lease fewer devices"));
        rig.scrape().has(&[("lease_device_idle", 2.0), ("lease_idle", 0.0)]);
        let events = |gpu: usize| rig.hostler(&format!("events --device {}", ids[gpu])).stdout;
        assert!(events(2).contains(said) && !events(1).contains("idle"));

        rig.compute(2, job.pid(), "--utilisation 10%");
        rig.until_measured_again(&job);
        let lease = rig.lease_of(&job.started());
        assert!(lease.idle_devices.keys().map(|id| id.as_str()).eq([&*ids[0]]));
    });
}

#[test]
fn queues_and_reservations_have_their_own_policies_which_a_reload_changes() {
    on(ANY, |rig| {
        rig.configure(QUICK_IDLE).configure("idle.grace = '100ms'");
        rig.configure("idle.reservations.action = 'reclaim'\nqueues.staff.idle.action = 'none'");
        rig.configure("queues.slow.idle.window = '1h'").start();
        let (plain, slow) = (rig.run("--device 0"), rig.run("--device 1 --queue slow"));
        rig.hostler("reserve --device 2 --queue staff").succeeded();
        rig.hostler("reserve --device 3").succeeded();
        assert!(rig.outcome(LeaseId(4)).contains("was reclaimed"));
        rig.until_measured_again(&plain);
        let idle = rig.status().leases.into_iter().map(|it| Some(it.idle?.reclaim));
        assert_eq!(Vec::from_iter(idle), [Some(None), None, Some(None)]);

        rig.configure("queues.default.idle.action = 'reclaim'").save_config();
        assert!(rig.outcome(LeaseId(1)).contains("was reclaimed"));
        assert!(rig.hostler("events").stdout.contains("changes queues.default"));
        assert!(rig.lease_of(&slow.started()).idle.is_none());
    });
}

#[test]
fn override_that_is_wrong_is_refused_by_its_own_name() {
    on(ANY, |rig| {
        for (line, why) in [
            ("queues.a.idle.window = '1ms'", "queues.a.idle.window"),
            ("idle.reservations.grace = '31d'", "idle.reservations.grace"),
            ("queues.a.idle.threshold = 5", "is not a percentage"),
            ("idle.reservations.action = 'end'", "`reclaim`"),
            ("queues.a.idle.windw = '1h'", "did you mean `window`"),
            ("queues.a.idle.exempt-users = ['no-such-one']", "there is no user"),
        ] {
            rig.put("draft.toml", line, 0o644);
            rig.hostler("config check draft.toml").failed(1, why);
        }
    });
}

#[test]
fn only_the_idle_lease_that_a_waiter_needs_is_reclaimed_after_a_warning_of_its_own() {
    on(ANY, |rig| {
        rig.configure(QUICK_IDLE).configure("idle.action = 'reclaim'\nidle.grace = '1s'");
        rig.configure("queues.default.idle.only-if-awaited = true").start();
        let busy = rig.run("--device 2,3,4,5,6,7");
        rig.compute(2, busy.pid(), "");
        let [mut first, second] = ["--device 0", "--device 1"].map(|flags| {
            let job = rig.run(flags);
            rig.lease_when(&job, |lease| lease.idle.is_some());
            job
        });
        // Freeing both would not let it start.
        let large = rig.submit("--gpus 3");
        rig.until_measured_again(&second);
        assert!(rig.status_text().contains("if a request needs its devices, it is warned again"));
        assert!(!rig.hostler("events").stdout.contains("it is reclaimed in"));
        drop(large);

        let asked = SystemTime::now();
        let waiter = rig.submit("--gpus 1").started();
        assert!(asked.elapsed().unwrap().as_secs() >= 1 && !first.ended().success());
        assert!(rig.outcome(LeaseId(2)).ends_with("it was still idle 1s after a warning"));
        let events = rig.hostler("events").stdout;
        assert_eq!(events.matches("it is reclaimed in 1s if a request").count(), 1, "{events}");
        rig.until_measured_again(&waiter);
        assert!(rig.lease_of(&second.started()).idle.is_some_and(|idle| idle.reclaim.is_none()));
    });
}

#[test]
fn idle_lease_is_not_reclaimed_for_a_waiter_that_is_stopped() {
    on(ANY, |rig| {
        rig.configure(QUICK_IDLE).start();
        let idle = rig.run("--gpus 8");
        let waiter = rig.submit("--gpus 1");
        signal(waiter.pid(), Signal::STOP);
        rig.configure("idle.action = 'reclaim'\nidle.grace = '0s'\nidle.only-if-awaited = true");
        rig.save_config();
        let is_spare = |text: &String| text.contains("if a request needs its devices");
        rig.lease_when(&idle, |lease| lease.warnings.iter().any(is_spare));
        rig.until_measured_again(&idle);

        signal(waiter.pid(), Signal::CONT);
        drop(waiter.started());
    });
}
