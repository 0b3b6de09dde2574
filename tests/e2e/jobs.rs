//! What every job has, also under `hostler run`: a name, a history, cancelling and notices.

use hostler_core::JobState::*;
use serde_json::{Value, json};

use crate::rig::*;

fn column(jobs: &Value, field: &str) -> Value {
    jobs.as_array().unwrap().iter().map(|job| job[field].clone()).collect()
}

#[test]
fn list_shows_how_each_job_ended_and_what_it_used() {
    on(ANY, |rig| {
        let busy =
            rig.configure("health.interval = '20ms'").start().run("--device 2 --name 'big run'");
        rig.compute(2, busy.pid(), "--utilisation 50% --memory 3G");
        until("it is measured", || rig.jobs_of(1)[0].utilisation.is_some_and(|it| it > 0.0));
        rig.hostler("cancel --name 'big run'").succeeded();
        let ended = rig.job_in(1, Cancelled);
        assert!(ended.utilisation.is_some_and(|it| it > 0.0 && it <= 0.5), "{ended:?}");
        assert_eq!(ended.peak_memory, Some(3 << 30));

        rig.hostler("reserve --gpus 1").succeeded();
        let holder = rig.run("--gpus 7 --time 2h");
        let _waiter = rig.submit("--gpus 2");
        let jobs = rig.hostler("jobs --json").json();
        assert_eq!(column(&jobs, "state"), json!(["cancelled", "running", "waiting"]));
        assert_eq!(
            jobs[2]["estimated_start"].as_str().unwrap()[..16],
            rig.http("GET", "/v1/leases/3", "").1["ends"].as_str().unwrap()[..16]
        );
        rig.hostler("jobs").printed(&[
            "big run",
            "gpu 2",
            "3.0 GiB",
            "cancelled it",
            "starts in about",
        ]);
        for (flags, ids) in [
            ("--state running,waiting", json!([3, 4])),
            ("--name 'big run'", json!([1])),
            ("--since 0s", json!([3, 4])),
            ("--until 2001-01-01", json!([])),
            ("--user nobody", json!([])),
        ] {
            assert_eq!(
                column(&rig.hostler(&format!("jobs --json {flags}")).json(), "id"),
                ids,
                "{flags}"
            );
        }
        rig.hostler("jobs 2").failed(1, "there is no job 2");
        rig.hostler("logs 3").failed(1, "was not submitted");
        drop(holder);
    });
}

#[test]
fn command_line_reaches_only_its_user_and_admins() {
    on(NEW_V2, |rig| {
        let address = rig.share_folders().listen();
        let _run =
            Job::spawn(rig.shell(Some(ALICE), "hostler run --gpus 1 -- env TOKEN=hunter2 sh"))
                .started();
        rig.hostler_as(ALICE, "submit --gpus 8 --array 1-20 -o work/hunter2 -- echo hunter2")
            .succeeded();
        rig.hostler_as(ALICE, "run --gpus 1 -- TOKEN=hunter2 true").failed(127, "env NAME=VALUE");
        rig.hostler_as(ALICE, "submit --gpus 1 -- 'sh ./a hunter2'")
            .failed(1, "leave out the quotes");
        rig.hostler_as(ALICE, "submit --gpus 0 -o /proc/hunter2 -- true").succeeded();
        assert!(rig.job_in(23, Failed).reason.contains("/proc/hunter2"));
        for ran in [rig.hostler_as(ALICE, "jobs --json"), rig.hostler("jobs --all --json")] {
            assert_eq!(ran.json()[0]["command"], json!(["env", "TOKEN=hunter2", "sh"]));
            assert_eq!(ran.json()[1]["command"], json!(["echo", "hunter2"]));
        }
        assert_eq!(rig.hostler_as(BOB, "jobs --json").json(), json!([]));
        let views = ["jobs --all --json", "jobs 1", "status --json", "events --json"];
        let mut seen =
            String::from_iter(views.map(|it| rig.hostler_as(BOB, it).succeeded().stdout));
        for route in ["/v1/status", "/v1/overview", "/v1/events", "/v1/jobs", "/metrics"] {
            seen += &Ran::of(&mut rig.shell(None, &format!("curl -s http://{address}{route}")))
                .succeeded()
                .stdout;
        }
        seen += &rig.log();
        assert!(seen.contains("\"echo\"") && !seen.contains("hunter2"), "{seen}");
    });
}

#[test]
fn cancelled_sweep_starts_nothing_more() {
    on(ANY, |rig| {
        let mut holder = rig.start().run("--gpus 8");
        let waiters = [(); 3].map(|()| rig.submit("--gpus 8"));
        let array = rig.batch("--gpus 1 --array 1-200 -- touch ran");
        rig.hostler("cancel 1 9999").failed(1, "there is no job 9999");
        rig.hostler("cancel --name mistyped").failed(1, "no job with the name");
        rig.hostler("cancel --waiting 1 2").succeeded();
        assert_eq!([1, 2].map(|id| rig.jobs_of(id)[0].state), [Running, Cancelled]);

        let cancelled = rig.hostler(&format!("cancel 1 3 4 {array}")).succeeded();
        assert!(cancelled.stderr.contains("cancelled 203 jobs: 1,3-4,6-205"), "{cancelled:?}");
        holder.ended();
        rig.until_idle();
        let jobs = rig.hostler("jobs --json").json();
        assert_eq!(column(&jobs, "state"), json!(vec!["cancelled"; 204]));
        assert_eq!(column(&jobs, "started").as_array().unwrap()[1..], vec![Value::Null; 203]);
        assert_eq!(rig.hostler("events -n 1000").stdout.matches("is granted").count(), 1);
        drop(waiters);
    });
}

#[test]
fn user_is_told_by_their_own_command_once_for_each_job_or_array() {
    on(ANY, |rig| {
        rig.start().put(
            "tell",
            "#!/bin/sh\necho \"$HOSTLER_EVENT $(cat)\" >> told-$HOSTLER_JOB_ID",
            0o755,
        );
        let flags = "--gpus 1 --notify-command ./tell --notify";
        rig.hostler(&format!("run {flags} start,end --name '$(touch x)' --time 1s -- sleep 60"));
        let told = rig.lines_of("told-1", 2);
        assert_eq!(told[0], "start job 1 ($(touch x)) has started");
        assert!(told[1].starts_with("end job 1 ($(touch x)) has ended: it reached its time limit"));

        let quiet = rig.batch(&format!("{flags} fail -- true"));
        let array = rig.batch(&format!(
            "{flags} start,end,fail --array 1-12 -- sh -c '[ $HOSTLER_ARRAY_INDEX != 4 ]'"
        ));
        until("the runner has ended", || rig.http("GET", "/v1/runners", "").1 == json!([]));
        assert_eq!(
            rig.lines_of(&format!("told-{array}"), 2),
            [
                "start job 3 (sh) has started",
                "fail array 3 (sh) has ended: 11 succeeded and 1 failed"
            ]
        );
        assert!(!rig.path(&format!("told-{quiet}")).exists() && !rig.path("x").exists());
        rig.hostler("run --gpus 1 --notify end -- true").failed(125, "needs a command");
    });
}
