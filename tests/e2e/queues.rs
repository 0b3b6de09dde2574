//! Named queues: members, limits, guarantees, ordering policies and time limits.

use hostler_api::{Lease, Queue};
use hostler_core::{Amount, LeaseState};

use crate::reload::refused;
use crate::rig::*;

fn waits(rig: &Rig, job: &Job, why: &str) -> Lease {
    rig.lease_when(job, |lease| lease.state == LeaseState::Waiting && lease.reason.contains(why))
}

fn queue(rig: &Rig, name: &str) -> Queue {
    let queues = rig.hostler("queues --json").succeeded().stdout;
    let queues: Vec<Queue> = serde_json::from_str(&queues).unwrap();
    queues.into_iter().find(|queue| queue.name == name).unwrap()
}

#[test]
fn request_goes_to_the_queue_that_names_its_user_or_group_and_to_no_closed_one() {
    on(NEW_V2, |rig| {
        rig.configure(&format!("queues.lab.users = [{ALICE}]\nqueues.default.users = []"));
        rig.configure("queues.ops.groups = ['daemon']\nqueues.open = {}").start();
        assert_eq!(rig.lease_of(&rig.run_as(ALICE, "--gpus 1")).queue, "lab");
        // The group with this number is `daemon`.
        assert_eq!(rig.lease_of(&rig.run_as(1, "--gpus 1")).queue, "ops");
        assert_eq!(rig.lease_of(&rig.run_as(BOB, "--gpus 1 --queue open")).queue, "open");
        assert_eq!(rig.lease_of(&rig.run("--gpus 1 --queue lab")).queue, "lab");
        for (flags, why) in [
            ("", "not a member of queue default; they may name open with --queue"),
            ("--queue lab", "not a member of queue lab"),
            ("--queue labs", "there is no queue \"labs\", only lab, open, ops and default"),
        ] {
            rig.hostler_as(BOB, &format!("run --gpus 1 {flags} -- true")).failed(125, why);
        }
    });
}

#[test]
fn limits_hold_and_each_waiter_is_told_which() {
    on(NEW_V2, |rig| {
        let table = "maximum = '[memory=10240, vcores=12, yarn.io/gpu=5]', per-user = { gpu = 3 }";
        let first = rig
            .configure(&format!("queues.default = {{ {table} }}"))
            .start()
            .run_as(ALICE, "--gpus 3");
        let second = rig.submit_as(Some(ALICE), "--gpus 1");
        second.await_stderr(&format!("queue default allows each user 3 GPUs, and {ALICE} has 3"));
        let (_bob, more) = (rig.run_as(BOB, "--gpus 2"), rig.submit_as(Some(BOB), "--gpus 1"));
        waits(rig, &more, "queue default allows 5 GPUs, and it has 5");
        rig.hostler("run --gpus 4 -- true").failed(125, "queue default allows each user 3 GPUs");
        rig.hostler("run --gpus 1 --no-wait -- true").failed(75, "allows 5 GPUs");
        // What a job shares out within itself is counted once.
        assert_eq!(first.ask("hostler run --gpus 2 -- echo ran 2>/dev/null"), "ran");

        rig.crash_and_restart();
        assert_eq!(queue(rig, "default").resources["gpu"].held, Amount::of(5));
        drop(first);
        drop((second.started(), more.started()));
    });
}

#[test]
fn idle_capacity_is_lent_and_goes_back_to_the_queue_with_the_guarantee() {
    on(ANY, |rig| {
        rig.configure("queues.sure.guaranteed = '[yarn.io/gpu=4]'").start();
        let [first, _second] = [rig.run("--gpus 4"), rig.run("--gpus 4")];
        let (borrower, owner) = (rig.submit("--gpus 4"), rig.submit("--gpus 4 --queue sure"));
        let overtaken =
            waits(rig, &borrower, "came later but goes first: queue sure is below its guarantee");
        assert_eq!((rig.lease_of(&owner).position, overtaken.position), (Some(1), Some(2)));
        drop(first);
        let _owner = owner.started();
        assert_eq!(rig.lease_of(&borrower).state, LeaseState::Waiting);
    });
}

#[test]
fn ordering_is_swapped_while_jobs_wait_and_past_use_outlasts_the_daemon() {
    on(NEW_V2, |rig| {
        rig.start().hostler_as(ALICE, "run --gpus 8 -- true").succeeded();
        rig.until_idle();
        rig.crash_and_restart();
        let holder = rig.run("--gpus 8");
        let [alice, bob] = [ALICE, BOB].map(|uid| rig.submit_as(Some(uid), "--gpus 8"));
        assert_eq!(rig.lease_of(&bob).position, Some(2));

        rig.configure("scheduling.ordering = 'fair-share'").save_config();
        waits(rig, &alice, &format!("({BOB}) came later but goes first: {BOB} "));
        drop(holder);
        drop(bob.started());
        alice.started();
    });
}

#[test]
fn ordering_that_fails_or_is_missing_gives_way_to_the_oldest() {
    for (policy, note) in [("unruly", "asked to panic"), ("fare-share", "no ordering policy")] {
        on(ANY, |rig| {
            rig.configure(&format!("queues.default.ordering = '{policy}'"));
            let holder = rig
                .configure("plugins.unruly.settings.order = 'panic'")
                .add_unruly()
                .start()
                .run("--gpus 8");
            let [older, _newer] = [rig.submit("--gpus 8"), rig.submit("--gpus 8")];
            drop(holder);
            let _older = older.started();
            rig.until_noted(note);
        });
    }
}

#[test]
fn time_limit_ends_a_job_also_after_a_restart() {
    on(ANY, |rig| {
        rig.configure("queues.short = { max-time = '1h', default-time = '2s' }").start();
        rig.hostler("run --gpus 1 --queue short --time 2h -- true")
            .failed(125, "queue short allows a lease 1h at most, not 2h");
        let (asked, imposed) =
            (rig.submit("--gpus 1 --time 2s"), rig.submit("--gpus 1 --queue short"));
        imposed.await_stderr("lease 2 ends after 2s");
        let unlimited = rig.run("--gpus 1");
        rig.crash_and_restart();
        for (id, mut job) in (1..).zip([asked, imposed]) {
            assert!(!job.ended().success());
            assert!(rig.outcome(hostler_core::LeaseId(id)).ends_with("it reached its time limit"));
        }
        assert_eq!(rig.lease_of(&unlimited).ends, None);
    });
}

#[test]
fn short_job_passes_a_large_one_that_it_cannot_delay() {
    on(ANY, |rig| {
        let _holder = rig.start().run("--gpus 6 --time 4h");
        let _large = rig.submit("--gpus 8");
        for flags in ["", "--time 5h"] {
            rig.hostler(&format!("run --gpus 2 --no-wait {flags} -- true"))
                .failed(75, "1 request is ahead");
        }
        rig.hostler("run --gpus 2 --no-wait --time 3h -- true").succeeded();
    });
}

#[test]
fn resource_with_no_capacity_spoils_no_other_figure() {
    on(NEW_V2, |rig| {
        rig.configure("scheduling.ordering = 'fair-share'\ndevices.exclude = ['nic']");
        rig.configure("queues.default.guaranteed = { gpu = 2, nic = 1, fpga = 0 }");
        rig.simulate("mixed").start();
        let gpus = rig.status().devices.iter().filter(|device| device.class == "gpu").count();
        let [_kept, holder] = [(); 2].map(|()| rig.run_as(ALICE, "--resource amd.com/gpu=1"));
        let resources = queue(rig, "default").resources;
        assert_eq!(resources["gpu"].share, Some(2.0 / gpus as f64));
        assert_eq!((resources["nic"].capacity, resources["nic"].share), (Amount(0), None));
        assert!(!rig.hostler("queues").succeeded().stdout.contains("NaN"));

        let flags = format!("--device {}", rig.lease_of(&holder).devices[0]);
        let [alice, bob] = [ALICE, BOB].map(|uid| rig.submit_as(Some(uid), &flags));
        assert!(!waits(rig, &alice, "goes first").reason.contains("NaN"));
        drop(holder);
        bob.started();
    });
}

#[test]
fn queue_holds_no_more_than_all_when_its_devices_are_drained() {
    on(ANY, |rig| {
        let _holder = rig.start().run("--device 0,1,2,3,4,5");
        for device in [0, 1, 2, 7] {
            rig.hostler(&format!("drain {device}")).succeeded();
        }
        let gpus = &queue(rig, "default").resources["gpu"];
        assert_eq!((gpus.held, gpus.capacity), (Amount::of(6), Amount::of(7)));
        rig.hostler("queues").printed(&[" 86% "]);
    });
}

#[test]
fn mistakes_in_a_queue_are_refused_with_their_line() {
    on(ANY, |rig| {
        let base = rig.start().config.clone();
        for (table, why) in [
            ("maximum = '50%'", "\"50%\" is no absolute amount"),
            ("maximum = '[yarn.io/gpu=50%]'", "yarn.io/gpu=50% is no absolute amount"),
            ("maximum = { gpu = -1 }", "-1 is no amount"),
            ("maximum = { nvidia.com = 1 }", "put quotes around a name that has a dot"),
            ("maximum = '[gpu=1, yarn.io/gpu=2]'", "gpu is given twice"),
            ("guaranteed = { gpu = 3 }\nmaximum = { gpu = 2 }", "3 GPUs is more than its maximum"),
            ("default-time = '2h'\nmax-time = '1h'", "between 1s and 1h"),
            ("users = ['no-such-user']", "there is no user"),
            ("max_time = '1h'", "did you mean `max-time`?"),
        ] {
            rig.config = format!("{base}[queues.lab]\n{table}\n");
            assert_eq!(
                refused(rig.save_config(), why).line,
                Some(base.lines().count() + 2),
                "{table}"
            );
        }
        assert_eq!(rig.status().queues.len(), 1);
    });
}

#[test]
fn time_limit_that_is_lowered_binds_those_who_wait_already() {
    on(ANY, |rig| {
        let holder = rig.start().run("--gpus 8");
        let waiters = [rig.submit("--gpus 1"), rig.submit("--gpus 1 --time 30d")];
        rig.configure("queues.default.max-time = '1h'").save_config();
        rig.until("it is taken", |status| status.queues[0].max_time_ms.is_some());
        drop(holder);
        waiters.iter().for_each(|job| drop(job.await_stderr("ends after 1h")));
    });
}

#[test]
fn job_is_told_on_its_terminal_that_its_time_is_up() {
    on(ANY, |rig| {
        let line = "script -qec 'hostler run --gpus 1 --time 200ms -- sleep 600' /dev/null";
        let shown = Ran::of(&mut rig.start().shell(None, line)).stdout;
        assert!(shown.contains("hostler: lease 1 reached its time limit"), "{shown}");
    });
}

#[test]
fn waiter_that_has_been_passed_over_for_too_long_goes_first_also_after_a_restart() {
    on(NEW_V2, |rig| {
        rig.configure("scheduling.patience = '1s'\nqueues.sure.guaranteed = { gpu = 8 }").start();
        let _holder = rig.run("--gpus 4");
        let _large = rig.submit_as(Some(ALICE), "--gpus 8");
        rig.hostler("run --gpus 4 --queue sure --no-wait -- true").succeeded();
        let passes = |rig: &Rig| rig.hostler("run --gpus 1 --queue sure --no-wait -- true");
        let is_refused = || passes(rig).stderr.contains("what is free is kept for lease 2");
        until("it is overdue", is_refused);
        rig.crash_and_restart();
        passes(rig).failed(75, "kept for lease 2");
    });
}

#[test]
fn check_warns_of_names_that_mean_nothing_on_this_node() {
    on(ANY, |rig| {
        let draft = "queues.lab = { maximum = { gpus = 1 }, ordering = 'fairshare', placement = 'fifo' }\n\
                     device-labels = { 77 = {}, 3 = {} }\n[labels]\n";
        rig.put("draft.toml", draft, 0o644);
        let warned = rig.start().hostler("config check draft.toml").succeeded().stderr;
        let names = ["\"gpus\"", "\"fairshare\"", "\"fifo\"", "\"77\""];
        assert!(
            names.iter().all(|name| warned.contains(name)) && warned.lines().count() == 4,
            "{warned}"
        );
        rig.put("draft.toml", format!("{draft}version = 1.5\n"), 0o644);
        rig.hostler("config check draft.toml").failed(1, "line 4: labels.version: a label is text");
    });
}
