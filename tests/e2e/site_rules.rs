//! Admission plugins, what policies see, and the example rules.

use std::time::{SystemTime, UNIX_EPOCH};

use hostler_core::{JobState, LeaseState};

use crate::containers::runtime::{Container, enable_containers};
use crate::rig::*;

const WAYWARD: &[u8] = include_bytes!("../plugins/dist/wayward.wasm");
/// This user's group is `daemon`.
const DAEMON: u32 = 1;

fn example(name: &str) -> std::path::PathBuf {
    hostler_test_support::workspace().join(format!("examples/plugins/dist/{name}.wasm"))
}

fn add_example<'a>(rig: &'a mut Rig, name: &str) -> &'a mut Rig {
    rig.add_plugin(&format!("{name}.wasm"), &std::fs::read(example(name)).unwrap())
}

/// The option `admit` tells the plugin what to answer.
fn with_wayward(rig: &mut Rig) -> &mut Rig {
    rig.add_plugin("wayward.wasm", WAYWARD).configure("scheduling.admission = ['wayward']")
}

fn indexes(rig: &Rig, job: &Job) -> Vec<usize> {
    let (ids, lease) = (rig.device_ids(), rig.lease_when(job, |it| !it.devices.is_empty()));
    lease.devices.iter().map(|id| ids.iter().position(|it| it == id.as_str()).unwrap()).collect()
}

fn local_hour(ahead: i64) -> i64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
    let time = jiff::Timestamp::from_second(now + ahead).unwrap();
    jiff::tz::TimeZone::system().to_datetime(time).hour().into()
}

#[test]
fn every_way_to_a_lease_is_judged_and_the_plugin_is_told_which() {
    on(NEW_V2, |rig| {
        with_wayward(rig).configure("plugins.wayward.settings.extension = 'tell'");
        rig.share_folders().start();
        let _holder = rig.run_as(BOB, "--device 2");
        let flags = "--gpus 2 --time 1h --option admit=tell --option user=root";
        for (command, kind) in [
            (format!("run {flags} --name fit -- true"), "kind=job admin=false"),
            (format!("run {flags} --name fit -- true"), "name=fit ms=3600000 options=2"),
            (format!("place {flags}"), "user=daemon groups=daemon queue=default"),
            (format!("place {flags}"), &format!("held={BOB}@2")),
            (format!("reserve {flags}"), "kind=reservation"),
            (format!("reserve {flags} --at 'in 2h'"), "kind=booking"),
            (format!("submit {flags} --array 1-3 -- true"), "kind=submission"),
            (
                format!("submit {flags} --array 1-3 -- true"),
                "wants=gpu:2 devices=0 ruled-out=[] jobs=3",
            ),
        ] {
            let ran = rig.hostler_as(DAEMON, &command);
            assert!(ran.stderr.contains("plugin wayward refuses this request: "), "{ran:?}");
            assert!(ran.stderr.contains(kind), "no {kind} in {ran:?}");
        }
        let job = rig.run_as(ALICE, "--gpus 2 --time 1h");
        let id = rig.lease_of(&job).id;
        let ran = rig.hostler_as(ALICE, &format!("extend {id} --by 1h"));
        for fact in ["kind=extension", "devices=2", "ms=7200000"] {
            assert!(ran.stderr.contains(fact), "{ran:?}");
        }
        // A lease within another gets nothing new, so it is not judged.
        assert_eq!(
            job.ask("hostler run --gpus 1 --option admit=fail -- echo ran 2>/dev/null"),
            "ran"
        );
    });
}

#[test]
fn narrowing_is_told_stays_within_the_limits_and_outlasts_a_restart() {
    on(NEW_V2, |rig| {
        with_wayward(rig).configure("plugins.wayward.settings.extension = 'ms:5400000'");
        rig.configure("queues.short.max-time = '2h'\nqueues.ops.groups = ['daemon']").start();
        let holder = rig.run("--device 5 --time 3h");
        let job = rig.submit_as(
            Some(ALICE),
            "--gpus 1 --time 1h --option admit=queue:short/ms:99999999/only:5",
        );
        job.await_stderr("plugin wayward moves it to queue short and keeps it off gpu 0, gpu 1");
        rig.crash_and_restart();
        let lease = rig.lease_when(&job, |lease| lease.estimated_start.is_some());
        assert_eq!((lease.state, &*lease.queue), (LeaseState::Waiting, "short"));
        assert_eq!((lease.time_ms, lease.admission.len()), (Some(3_600_000), 1));
        drop(holder);
        let job = job.started();
        assert_eq!(indexes(rig, &job), [5]);

        let extend = format!("extend {} --by 1h", lease.id);
        let extended = rig.hostler_as(ALICE, &extend).succeeded();
        assert!(extended.stderr.contains("plugin wayward limits it to 1h 30m"), "{extended:?}");
        assert_eq!(rig.lease_of(&job).time_ms, Some(5_400_000));
        rig.hostler_as(ALICE, &extend).failed(1, "cannot extend");

        // A user must not be able to get the plugin quarantined by asking for this.
        for _ in 0..4 {
            let closed = rig.hostler_as(ALICE, "run --gpus 1 --option admit=queue:ops -- true");
            closed.failed(125, "not a member of queue ops");
        }
        let booked = rig.hostler_as(
            ALICE,
            "reserve --gpus 1 --at 'in 2h' --for 3h --option admit=ms:60000/only:7 --json",
        );
        let booked: hostler_api::Lease = serde_json::from_value(booked.succeeded().json()).unwrap();
        let booking = booked.booking.unwrap();
        assert_eq!(booking.end.duration_since(booking.start).unwrap().as_secs(), 60);
        assert_eq!(booking.devices[0].as_str(), rig.device_ids()[7]);
    });
}

#[test]
fn narrowed_request_preempts_and_a_booking_moves_only_among_its_devices() {
    on(NEW_V2, |rig| {
        with_wayward(rig).configure("queues.urgent.priority = 9\npreemption.min-run-time = '0s'");
        rig.start();
        let spared = rig.run_as(BOB, "--device 0 --preemptible");
        let mut victim = rig.run_as(BOB, "--device 1,2,3,4,5,6,7 --preemptible");
        let urgent = rig.submit_as(Some(ALICE), "--gpus 1 --queue urgent --option admit=except:0");
        victim.ended();
        let urgent = urgent.started();
        assert_ne!(indexes(rig, &urgent), [0]);
        assert_eq!(rig.lease_of(&spared).state, LeaseState::Active);
        drop((urgent, spared));
        rig.until_idle();

        let booked = rig.hostler("reserve --gpus 1 --at 'in 2h' --option admit=only:3+6 --json");
        let (booked, ids) = (booked.succeeded().json(), rig.device_ids());
        let first = booked["booking"]["devices"][0].as_str().unwrap();
        let other = if first == ids[3] { &ids[6] } else { &ids[3] };
        rig.hostler(&format!("drain {first}")).succeeded();
        until("the booking has moved", || {
            let lease = rig.http("GET", &format!("/v1/leases/{}", booked["id"]), "").1;
            lease["booking"]["devices"][0] == **other
        });
    });
}

#[test]
fn plugin_that_fails_is_quarantined_or_is_missing_refuses_all_but_admins() {
    on(NEW_V2, |rig| {
        with_wayward(rig).start();
        let run = |rig: &Rig, word| {
            rig.hostler_as(ALICE, &format!("run --gpus 1 --option admit={word} -- true"))
        };
        run(rig, "fail").failed(125, "admission plugin wayward failed: asked to fail");
        run(rig, "spin").failed(125, "admission plugin wayward failed: it computed for over");
        run(rig, "ms:0").failed(125, "admission plugin wayward failed: it gave a time limit of 0");
        // Each further failure doubles the quarantine, so one is seen however slow the machine is.
        until("it is quarantined", || run(rig, "panic").stderr.contains("it keeps failing"));
        let passed = rig.hostler("run --gpus 1 --option admit=panic -- true").succeeded();
        assert!(passed.stderr.contains("only an admin's request passes now"), "{passed:?}");

        rig.reconfigure("['wayward']", "['gone']").save_config();
        rig.until_noted("no admission plugin \"gone\" is loaded");
        rig.hostler_as(ALICE, "run --gpus 1 -- true").failed(125, "plugin gone is not loaded");
        rig.hostler("run --gpus 1 -- true").succeeded();
    });
}

#[test]
fn placement_and_ordering_see_who_asks_even_after_a_restart() {
    on(NEW_V2, |rig| {
        rig.add_plugin("wayward.wasm", WAYWARD);
        rig.configure("scheduling = { placement = 'wayward', ordering = 'wayward' }").start();
        let _bob = rig.run_as(BOB, "--gpus 7");
        let last = rig.run("--gpus 1");
        let zebra = rig.submit_as(Some(ALICE), "--gpus 1 --name zebra");
        let ant = rig.submit_as(Some(DAEMON), "--gpus 1 --name ant --time 1m --option user=root");
        rig.crash_and_restart();
        let who = "user=daemon groups=daemon queue=default name=ant ms=60000 options=1";
        rig.lease_when(&zebra, |it| it.reason.contains(who) && it.reason.contains("readings=8/8"));
        drop(last);
        let ant = ant.started();
        let reason = rig.lease_of(&ant).reason;
        assert!(reason.starts_with(&format!("{who} held={BOB}@0+")), "{reason}");
    });
}

#[test]
fn example_rules_refuse_a_job_without_a_time_limit_and_keep_gpu_0_for_a_group() {
    on(NEW_V2, |rig| {
        add_example(add_example(rig, "require-time"), "keep-gpu");
        rig.configure("scheduling.admission = ['require-time', 'keep-gpu']");
        rig.configure("plugins.keep-gpu.settings.group = 'daemon'").start();
        rig.hostler_as(ALICE, "run --gpus 1 -- true").failed(125, "needs a time limit; give one");
        for flags in ["--gpus 8", "--device 0"] {
            let ran = rig.hostler_as(ALICE, &format!("run {flags} --time 1h -- true"));
            ran.failed(125, "GPU 0 is kept for the group daemon");
        }
        let placed = rig.hostler_as(ALICE, "place --gpus 1 --among 0,3 --time 1h").succeeded();
        placed.printed(&["gpu 3 "]);
        let alice = rig.run_as(ALICE, "--gpus 7 --time 1h");
        assert_eq!(indexes(rig, &alice), [1, 2, 3, 4, 5, 6, 7]);
        rig.hostler_as(BOB, "run --gpus 1 --time 1h --no-wait -- true").failed(75, "");
        assert_eq!(indexes(rig, &rig.run_as(DAEMON, "--gpus 1 --time 1h")), [0]);
    });
}

#[test]
fn example_rule_starts_a_groups_submitted_job_only_at_night() {
    on(NEW_V2, |rig| {
        // The night begins in two to three hours, and lasts for four.
        let (from, to) = ((local_hour(0) + 3) % 24, (local_hour(0) + 7) % 24);
        add_example(rig, "night-only").configure("scheduling.admission = ['night-only']");
        rig.configure(&format!(
            "plugins.night-only.settings = {{ group = 'daemon', from = {from}, until = {to} }}"
        ));
        rig.share_folders().move_clock(0).start();
        rig.hostler_as(ALICE, "run --gpus 1 -- true").succeeded();
        rig.hostler_as(DAEMON, "run --gpus 1 -- true").failed(125, "daemon runs only from");
        let work = rig.path("work");
        let submit = format!("submit --gpus 1 --output {}/out -- true", work.display());
        let id = rig.hostler_as(DAEMON, &submit).succeeded().stdout.trim().parse().unwrap();
        until("the job says why it waits", || rig.jobs_of(id)[0].reason.contains("runs only from"));
        rig.move_clock(4 * 3600 + 1800);
        rig.job_in(id, JobState::Succeeded);
        let job = rig.run_as(DAEMON, "--gpus 1 --time 12h");
        assert!(rig.lease_of(&job).time_ms.unwrap() < 4 * 3_600_000);
    });
}

#[test]
fn example_policies_prefer_the_coolest_gpu_and_spread_one_users_jobs() {
    on(NEW_V2, |rig| {
        add_example(add_example(rig, "coolest"), "spread-user");
        rig.configure("scheduling.placement = 'spread-user'").start();
        let first = rig.run_as(ALICE, "--gpus 1");
        let (bobs, second) = (rig.run_as(BOB, "--gpus 1"), rig.run_as(ALICE, "--gpus 1"));
        assert_eq!([&first, &bobs, &second].map(|job| indexes(rig, job)[0]), [0, 1, 4]);
        drop((first, bobs, second));
        rig.until_idle();

        let devices = rig.status().devices;
        let warmth = |at: &usize| devices[*at].readings["temperature"] as i64;
        let mut by_warmth = Vec::from_iter(1..8);
        by_warmth.sort_by_key(warmth);
        assert_ne!(by_warmth[0], 1, "the first free GPU would do as well");
        let placed = rig.hostler("place --gpus 1 --among 1,2,3,4,5,6,7 --placement coolest --json");
        assert_eq!(placed.succeeded().json()["devices"][0], devices[by_warmth[0]].id.as_str());
    });
}

#[test]
fn authors_tools_know_admission_and_supply_the_context() {
    on(ANY, |rig| {
        let inspected = rig.hostler(&format!("plugin inspect {}", example("keep-gpu").display()));
        inspected.succeeded().printed(&["admission", "refuse or narrow"]);
        let test = |name| {
            let file = example(name);
            rig.offline(&format!("plugin test --simulate hgx-h100 {}", file.display()), "")
        };
        let tested = test("keep-gpu").succeeded();
        tested.printed(&["at noon: accepted", "narrowed to all but gpu 0 (GPU 0 is kept"]);
        test("coolest").succeeded().printed(&["°C"]);
        test("spread-user").succeeded().printed(&["of alice"]);

        let file = rig.put("wayward.wasm", WAYWARD, 0o644);
        let test = format!("plugin test --simulate hgx-h100 {}", file.display());
        rig.offline(&test, "").succeeded().printed(&["user=alice groups=lab", "user=bob groups= "]);
        let broken = rig.offline(&test, "plugins.wayward.settings.extension = 'panic'");
        broken.failed(1, "it judges every kind of request");
    });
}

#[test]
fn container_is_judged_like_a_job() {
    on(NEW_V2, |rig| {
        enable_containers(with_wayward(rig));
        rig.configure("plugins.wayward.settings.container = 'except:0/ms:60000'").start();
        let create = || Container::around(rig.login(Some(ALICE)), "c", Some(ALICE));
        create().hooks(rig, &["--device 0"]).failed(1, "gpu 0 is ruled out by wayward");
        assert_eq!(create().start(rig, &["--device 1"]).lease(rig).time_ms, Some(60_000));
    });
}

#[test]
fn replay_supplies_the_context() {
    on(ANY, |rig| {
        let rows = "ann,3,1000,0,0,900\nann,3,1000,1,1,900\nbob,2,1000,2,2,900\n";
        let heading = "user,num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time";
        rig.put(
            "trace.csv",
            format!("{heading}\n{rows}bob,8,1000,3,3,9\ncy,8,1000,4,4,9\n"),
            0o644,
        );
        rig.put("wayward.wasm", WAYWARD, 0o644);
        let placement = example("spread-user").display().to_string();
        let flags = format!("--simulate dgx1-v100 --ordering wayward.wasm --placement {placement}");
        let report = rig.offline(&format!("plugin replay trace.csv {flags} --json"), "");
        let runs = &report.succeeded().json()["runs"];
        // Both plugins return an error if they are not told who asks.
        for kind in ["ordering", "placement"] {
            assert!(runs[0][kind]["calls"].as_u64() > Some(0), "{runs}");
            assert_eq!(runs[0][kind]["failures"], 0, "{runs}");
        }
    });
}
