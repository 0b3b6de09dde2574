//! Submitted jobs: what they inherit, and arrays, dependencies, retries and holds.

mod restarts;

use std::fs;

use hostler_core::JobState::*;
use serde_json::json;

use crate::rig::*;

/// A command that runs until the file `go` exists, or the test's folder is gone.
const UNTIL_GO: &str = "sh -c 'while [ -e hostler ] && [ ! -e go ]; do sleep 0.02; done'";

#[test]
fn job_runs_later_on_its_own_devices_as_its_submitter_left_things() {
    on(EVERY, |rig| {
        let mut holder = rig.share_folders().start().run("--gpus 8");
        let show = "pwd; echo $SECRET $HOSTLER_JOB_ID; umask; ulimit -Sn; echo $HOSTLER_DEVICES; echo no >&2; exit 3";
        rig.put("work/show.sh", show, 0o644);
        let submit = "hostler submit --device 5 -- sh show.sh";
        let line =
            format!("sh -c 'cd work; umask 027; ulimit -Sn 77; SECRET=hunter2 exec {submit}'");
        assert_eq!(Ran::of(&mut rig.shell(None, &line)).succeeded().stdout, "2\n");
        assert_eq!(rig.job_in(2, Waiting).name, "sh show.sh");

        let mut follower = rig.shell(None, "hostler logs --follow 2");
        let follower = std::thread::spawn(move || Ran::of(&mut follower));
        holder.kill();
        rig.hostler("wait 2").failed(1, "job 2 (sh show.sh) has failed: it exited with code 3");
        let device = &rig.device_ids()[5];
        let output = follower.join().unwrap().succeeded().stdout;
        assert_eq!(
            output,
            format!("{}\nhunter2 2\n0027\n77\n{device}\nno\n", rig.path("work").display())
        );
        assert_eq!(fs::read_to_string(rig.path("work/hostler-2.out")).unwrap(), output);
        assert_eq!(rig.job_in(2, Failed).exit_code, Some(3));

        until("the runner has ended", || rig.http("GET", "/v1/runners", "").1 == json!([]));
        let search = "grep -rl -e hunter2 -e 104,117,110,116,101,114,50 state homes log";
        assert_eq!(Ran::of(&mut rig.shell(None, search)).stdout, "");
    });
}

#[test]
fn kernel_keeps_a_job_to_its_device_and_it_has_the_groups_of_its_own_submission() {
    on(ENFORCING, |rig| {
        let nodes = rig.share_folders().start().nodes();
        let tries = format!(
            "id -G; for n in {} {}; do head -c0 $n 2>&1 | grep -c permitted; done",
            nodes[1].display(),
            nodes[2].display()
        );
        rig.put("tries.sh", tries, 0o644);
        for (id, group) in [(1, 700), (2, 800)] {
            let user = format!("setpriv --reuid {ALICE} --regid {ALICE} --groups {group}");
            let submit =
                format!("{user} hostler submit --hold --device 1 -o work/{id} -- sh tries.sh");
            let mut command = rig.shell(None, &submit);
            Ran::of(command.env("XDG_STATE_HOME", rig.path("homes/alice"))).succeeded();
        }
        rig.hostler_as(BOB, "resume 1").failed(1, "belongs to");
        rig.hostler("resume 1 2").succeeded();
        rig.hostler("wait 1 2").succeeded();
        assert_eq!(rig.lines_of("work/1", 3), [&format!("{ALICE} 700"), "0", "1"]);
        assert_eq!(rig.lines_of("work/2", 3)[0], format!("{ALICE} 800"));
        rig.hostler_as(BOB, "logs 1").failed(1, "or an admin may read");
    });
}

#[test]
fn array_runs_each_index_once_within_its_limit_under_one_runner() {
    on(ANY, |rig| {
        let task = format!(
            "echo $HOSTLER_ARRAY_INDEX >> started; {UNTIL_GO}; [ $HOSTLER_ARRAY_INDEX != 7 ]"
        );
        rig.start().put("task.sh", task, 0o644);
        let array = rig.batch("--gpus 1 --time 1h --array 0-29%3 -- sh task.sh");
        rig.lines_of("started", 3);
        let jobs = rig.jobs_of(array);
        assert_eq!(jobs.iter().filter(|job| job.state == Running).count(), 3);
        let wait = jobs[29].estimated_start.unwrap().duration_since(jobs[0].created).unwrap();
        assert_eq!((wait.as_secs() + 1800) / 3600, 9);
        rig.hostler("jobs").printed(&["1_[3-29] sh task.sh", "27 waiting"]);
        let behind = rig.submit("--gpus 8");
        assert!(
            rig.lease_of(&behind)
                .reason
                .ends_with("27 earlier submitted jobs have no position yet")
        );
        drop(behind);
        rig.batch("--gpus 1 --hold -- true");
        assert_eq!(rig.runner_pids().len(), 1);

        rig.put("go", "", 0o644);
        rig.hostler("wait 1").failed(1, "29 succeeded and 1 failed");
        let mut started =
            Vec::from_iter(rig.lines_of("started", 30).iter().map(|it| it.parse::<u32>().unwrap()));
        started.sort_unstable();
        assert_eq!(started, Vec::from_iter(0..30));
        rig.hostler("jobs 1_7").printed(&["State: failed", "Exit: code 1", "hostler-1_7.out"]);
    });
}

#[test]
fn each_line_of_a_file_is_a_command_or_more_arguments() {
    on(ANY, |rig| {
        rig.start().put(
            "sweep.txt",
            "\u{feff}# rates\r\necho 'a  b' $((1+1))\r\n\r\necho c\r\n",
            0o644,
        );
        let commands = rig.batch("--gpus 1 --lines sweep.txt");
        let arguments = rig.batch("--gpus 1 --lines sweep.txt -o logs/%x-%a -- printf '[%s]'");
        rig.hostler(&format!("wait {commands} {arguments}")).succeeded();
        assert_eq!(rig.hostler("logs 1").stdout, "==> 1_2 <==\na  b 2\n==> 1_4 <==\nc\n");
        assert_eq!(
            fs::read_to_string(rig.path("logs/printf-2")).unwrap(),
            "[echo][a  b][$((1+1))]"
        );

        rig.put("open.txt", "a\nit's\n", 0o644);
        rig.hostler("submit --gpus 1 --lines open.txt -- echo")
            .failed(1, "line 2 has an open quote");
        rig.put("shell.txt", "a '<s>' >log\nb & # later\n", 0o644);
        rig.hostler("submit --gpus 1 --lines shell.txt").failed(1, "line 2 ends with &");
        rig.hostler("submit --gpus 1 --lines shell.txt -- echo").failed(1, "line 1 has >log");
        rig.hostler("submit --gpus 9 -- true").failed(1, "this node has 8");
        rig.hostler("submit --gpus 1 -- nonesuch").failed(1, "not on the PATH");
        rig.hostler("submit --gpus 1 --after 99 -- true").failed(1, "no such job");
        assert_eq!(rig.hostler("jobs --json").json().as_array().unwrap().len(), 4);
    });
}

#[test]
fn dependency_that_can_never_be_met_cancels_the_job_and_those_after_it() {
    on(ANY, |rig| {
        let mut run = rig.start().run("--gpus 1");
        let first = rig.batch("--gpus 1 --after-any 1 -- false");
        let second = rig.batch(&format!("--gpus 1 --after {first} -- touch ran"));
        let third = rig.batch(&format!("--gpus 1 --after {second} -- touch ran"));
        let anyway = rig.batch(&format!("--gpus 1 --after-any {third} -- true"));
        let last = rig.batch(&format!("--gpus 1 --array 1-2 --after {anyway} -- true"));
        assert_eq!(rig.job_in(first, Waiting).reason, "it waits for job 1 to end");

        run.kill();
        rig.hostler(&format!("wait {anyway} {last}")).succeeded();
        assert!(rig.job_in(second, Cancelled).reason.ends_with("job 2 failed"));
        assert!(rig.job_in(third, Cancelled).reason.ends_with("job 3 was cancelled"));
        let array = rig.batch("--gpus 1 --array 3-4 -- sh -c '[ $HOSTLER_ARRAY_INDEX = 3 ]'");
        let after = rig.batch(&format!("--gpus 1 --after {array} -- touch ran"));
        assert!(rig.job_in(after, Cancelled).reason.ends_with(&format!("job {array}_4 failed")));
        assert!(!rig.path("ran").exists());
    });
}

#[test]
fn failed_job_is_retried_and_one_that_cannot_start_says_why() {
    on(ANY, |rig| {
        let third_time =
            rig.start().batch("--gpus 1 --retries 5 -- sh -c '[ $HOSTLER_ATTEMPT = 3 ]'");
        let never = rig.batch("--gpus 1 --retries 1 -- false");
        let slow = rig.batch("--gpus 1 --retries 1 --time 1s -- sleep 60");
        let missing = rig.batch("--gpus 1 -- ./nonesuch");
        let unwritable = rig.batch("--gpus 1 --output hostler/out -- true");
        assert_eq!(rig.job_in(third_time, Succeeded).attempts, 3);
        assert_eq!(rig.job_in(never, Failed).attempts, 2);
        assert_eq!(rig.job_in(slow, TimedOut).attempts, 1);
        rig.hostler(&format!("logs {slow}")).printed(&["reached its time limit"]);
        let missing = rig.job_in(missing, Failed);
        assert!(missing.exit_code == Some(127) && missing.reason.contains("cannot run ./nonesuch"));
        assert!(rig.job_in(unwritable, Failed).reason.contains("cannot write to"));
    });
}

#[test]
fn job_whose_device_fails_is_retried_elsewhere_without_a_retry() {
    on(ANY, |rig| {
        rig.configure("health.interval = '1h'").start();
        rig.put(
            "task.sh",
            format!("echo $HOSTLER_DEVICES >> used; {UNTIL_GO}; [ $HOSTLER_ATTEMPT = 2 ]"),
            0o644,
        );
        let id = rig.batch("--gpus 1 -- sh task.sh");
        let first = rig.lines_of("used", 1).remove(0);
        rig.hostler(&format!("sim fault {first} ecc")).succeeded();
        rig.put("go", "", 0o644);
        assert_eq!(rig.job_in(id, Succeeded).attempts, 2);
        assert_ne!(rig.lines_of("used", 2)[1], first);
    });
}

#[test]
fn held_job_lets_others_pass_and_gets_its_place_back() {
    on(ANY, |rig| {
        let mut holder = rig.start().run("--gpus 8");
        let ids =
            ["a", "b", "c"].map(|name| rig.batch(&format!("--gpus 8 -o order -- echo {name}")));
        rig.hostler(&format!("hold {} {}", ids[0], ids[1])).succeeded();
        rig.hostler(&format!("resume {}", ids[1])).succeeded();
        rig.hostler("hold 1").failed(1, "was not submitted");
        holder.kill();
        assert_eq!(rig.lines_of("order", 2), ["b", "c"]);
        rig.hostler(&format!("wait --timeout 50ms {}", ids[0])).failed(75, "1 held");
        rig.hostler("resume --name echo").succeeded();
        assert_eq!(rig.lines_of("order", 3)[2], "a");
    });
}

#[test]
fn submissions_at_one_moment_share_a_runner_and_those_from_a_sandbox_or_another_home_do_not() {
    on(ANY, |rig| {
        let line = "sh -c 'for i in 1 2 3 4 5 6; do hostler submit --gpus 1 -o out -- echo ran & done; wait'";
        Ran::of(&mut rig.start().shell(None, line)).succeeded();
        rig.hostler("wait 1-6").succeeded();
        assert_eq!(rig.lines_of("out", 6), ["ran"; 6]);

        rig.batch("--gpus 1 --hold -- true");
        for (wrapper, file, restricted) in [
            ("setpriv --no-new-privs", "inside", '1'),
            ("env XDG_STATE_HOME=$PWD/other", "other.out", '0'),
        ] {
            let show = "grep NoNewPrivs /proc/self/status";
            let line = format!("{wrapper} hostler submit --gpus 1 -o {file} -- {show}");
            Ran::of(&mut rig.shell(None, &line)).succeeded();
            let already = rustix::thread::no_new_privs().unwrap();
            assert!(rig.lines_of(file, 1)[0].ends_with(if already { '1' } else { restricted }));
        }
    });
}

#[test]
fn job_from_a_container_that_has_gone_is_not_run_outside_it() {
    on(NEW_V2, |rig| {
        let line = "unshare --pid --fork --mount-proc hostler submit --hold --gpus 1 -- touch ran";
        Ran::of(&mut rig.start().shell(None, line)).succeeded();
        until("its runner has ended", || rig.runner_pids().is_empty());
        rig.hostler("resume 1").succeeded();
        assert!(rig.hostler("runner").stderr.contains("from another sandbox"));
        assert!(rig.runner_pids().is_empty() && !rig.path("ran").exists());
        rig.hostler("runner --force").succeeded();
        rig.job_in(1, Succeeded);
    });
}

#[test]
fn job_can_submit_more_but_a_run_cannot_start_a_runner() {
    on(EVERY, |rig| {
        rig.start()
            .hostler("run --gpus 1 -- hostler submit --gpus 1 -- true")
            .failed(1, "from within lease 1");
        let outer =
            rig.batch("--gpus 8 --array 5 -o outer -- hostler submit --gpus 8 -o inner -- env");
        rig.hostler(&format!("wait {outer} ")).succeeded();
        let inner = rig.lines_of("outer", 1).remove(0);
        rig.hostler(&format!("wait {inner}")).succeeded();
        let variables = fs::read_to_string(rig.path("inner")).unwrap();
        assert!(
            variables.contains(&format!("HOSTLER_JOB_ID={inner}\n"))
                && !variables.contains("HOSTLER_ARRAY")
        );
    });
}
