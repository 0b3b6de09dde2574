//! Devices that are booked ahead, and maintenance that is scheduled.

use std::time::Duration;

use hostler_api::Obstacle;

use super::*;

const HOUR: i64 = 3600;

fn until_state(rig: &Rig, id: u64, state: LeaseState) -> Lease {
    until(&format!("lease {id} is {state}"), || Some(lease(rig, id)).filter(|it| it.state == state))
}

#[test]
fn booking_keeps_long_jobs_off_its_devices_and_begins_by_the_wall_clock_after_a_reboot() {
    on(NEW_V2, |rig| {
        let nodes = rig.fence_clients().move_clock(0).start().nodes();
        let booked =
            rig.hostler_as(ALICE, "reserve --device 2,3 --at 'in 5h' --for 4h").succeeded();
        assert!(
            booked.stdout.is_empty()
                && booked.stderr.contains("lease 1 books gpu 2 and gpu 3 from")
        );
        rig.hostler_as(ALICE, "reserve --show").failed(1, "has not begun yet");
        rig.hostler_as(BOB, "run --device 2 --no-wait -- true")
            .failed(75, "would run into the booking of lease 1");
        rig.hostler_as(BOB, "run --device 2 --time 4h -- true").succeeded();
        rig.hostler_as(BOB, "reserve --gpus 7 --at 'in 6h'").failed(75, "the next free time is");
        rig.hostler("maintenance schedule --at 'in 6h'").failed(1, "lease 1");
        rig.hostler("reserve --gpus 0 --at 'in 6h'").failed(1, "needs at least one device");

        rig.stop(Signal::KILL);
        let (shell, mut willing) =
            (rig.reboot().start().login(Some(ALICE)), rig.run_as(BOB, "--device 3 --preemptible"));
        assert_eq!((lease(rig, 1).state, shell.opens(&nodes)), (LeaseState::Booked, vec![]));
        assert!(!rig.log().contains("may begin late"));
        rig.move_clock(5 * HOUR + 60);
        willing.await_stderr("was preempted: the booking of lease 1");
        willing.ended();
        let begun = until_state(rig, 1, LeaseState::Active);
        assert!(begun.warnings.iter().any(|it| it.contains("unless it is used")));
        let late = begun.ends.unwrap().duration_since(begun.booking.unwrap().end);
        assert!(late.unwrap_or_else(|early| early.duration()) < Duration::from_secs(1));
        eval(&shell, "--show");
        assert_eq!((shell.opens(&nodes), visible(&shell)), (vec![2, 3], "0,1".into()));
    });
}

#[test]
fn booking_names_a_job_in_its_way_and_moves_off_a_failed_device() {
    on(ANY, |rig| {
        let mut job = rig.start().run("--gpus 8");
        let booked = rig.hostler("reserve --device 3 --at 'in 2h' --json").succeeded();
        assert!(
            booked.stderr.contains(") may still be running then, and will not be ended for it")
        );
        assert_eq!(booked.json()["booking"]["in_the_way"][0], 1);
        job.kill();
        rig.hostler("sim log 'NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.'").succeeded();
        rig.logged("is now booked on gpu");
        assert_ne!(lease(rig, 2).booking.unwrap().devices, [rig.device_ids()[3].parse().unwrap()]);
        rig.hostler("release 2").succeeded();
        rig.until_idle();
    });
}

#[test]
fn booking_lapses_unless_its_user_asks_for_it_or_computes_on_it() {
    on(NEW_V2, |rig| {
        let shell = rig.start().login(Some(ALICE));
        for device in 0..3 {
            rig.hostler_as(ALICE, &format!("reserve --device {device} --at 'in 2s'")).succeeded();
        }
        until_state(rig, 3, LeaseState::Active);
        eval(&shell, "--show 1");
        rig.compute(1, shell.pid(), "--utilisation 50%");
        rig.configure("booking.lapse-after = '1s'").save_config();
        assert!(rig.outcome(LeaseId(3)).contains("lapsed: it was not used within 1s of its start"));
        let is_safe = |id| lease(rig, id).warnings.iter().all(|it| !it.contains("lapses"));
        until("the others count as used", || is_safe(1) && is_safe(2));
        assert_eq!([1, 2].map(|id| lease(rig, id).state), [LeaseState::Active; 2]);
    });
}

#[test]
fn time_is_read_and_shown_in_the_users_zone() {
    on(ANY, |rig| {
        let reserve = |rig: &Rig, time: &str| {
            let mut command =
                rig.shell(None, &format!("hostler reserve --gpus 1 --json --at '{time}'"));
            Ran::of(command.env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3"))
        };
        rig.start();
        reserve(rig, "2035-10-28 02:30").failed(2, "because the clocks go back then");
        reserve(rig, "2020-01-01 09:00").failed(1, "that time has passed");
        let booked = reserve(rig, "tomorrow 09:00").succeeded();
        let start = booked.json()["booking"]["start"].as_str().unwrap().to_owned();
        let (winter, summer) = (start.ends_with("T08:00:00Z"), start.ends_with("T07:00:00Z"));
        assert_eq!(
            [" 09:00 CET ", " 09:00 CEST "].map(|it| booked.stderr.contains(it)),
            [winter, summer]
        );
        assert!(winter || summer);
    });
}

#[test]
fn scheduled_maintenance_tells_waiters_ends_no_job_and_begins_and_ends_by_itself() {
    on(ANY, |rig| {
        let endless = rig.move_clock(0).start().run("--gpus 1");
        let mut limited = rig.run("--gpus 7 --time 30m");
        let waiter = rig.submit("--gpus 2 --time 2h");
        waiter.await_stderr("held by");
        let told = rig
            .hostler("maintenance schedule --at 'in 1h' --for 2h --note driver")
            .succeeded()
            .stderr;
        assert!(
            told.contains("lease 1 (")
                && !told.contains("lease 2")
                && told.contains("only after it: 3"),
            "{told}"
        );
        waiter.await_stderr("it would run into scheduled maintenance (driver) at");
        limited.kill();
        rig.hostler("run --gpus 1 --time 10m -- true").succeeded();
        assert_eq!(rig.lease_of(&waiter).obstacle, Some(Obstacle::Booking));

        rig.crash_and_restart();
        rig.move_clock(HOUR + 60).until("it has begun", |it| it.maintenance.is_some());
        rig.hostler("maintenance cancel").failed(1, "has begun");
        rig.hostler("maintenance schedule --at 'in 9h'").failed(1, "scheduled before has begun");
        rig.move_clock(3 * HOUR + 60);
        let (_waiter, _endless) = (waiter.started(), endless.started());
        assert!(rig.status().scheduled_maintenance.is_none());
    });
}

#[test]
fn maintenance_that_an_admin_takes_over_does_not_end_by_itself() {
    on(ANY, |rig| {
        rig.move_clock(0).start().hostler("maintenance schedule --at 'in 9h'").succeeded();
        rig.hostler("maintenance cancel").succeeded();
        rig.hostler("run --gpus 1 --no-wait -- true").succeeded();
        rig.hostler("maintenance schedule --at 'in 1h' --for 1h").succeeded();
        rig.move_clock(HOUR + 60).until("it has begun", |it| it.maintenance.is_some());
        rig.hostler("maintenance begin").succeeded();
        let status = rig.status();
        assert!(status.maintenance.is_some() && status.scheduled_maintenance.is_none());
    });
}
