//! The queue through restarts of the daemon, the runner and the machine.

use hostler_core::JobState::*;
use rustix::process::Signal;

use super::UNTIL_GO;
use crate::rig::*;

/// Submits jobs that each need the whole node, and returns once the first is running.
fn submit_in_turn(rig: &Rig, flags: &str) -> u64 {
    let task =
        format!("echo $HOSTLER_ARRAY_INDEX.$HOSTLER_ATTEMPT >> started; echo $$ > pid; {UNTIL_GO}");
    rig.put("task.sh", task, 0o644);
    let array = rig.batch(&format!("--gpus 8 --array 1-3 {flags} -- sh task.sh"));
    rig.lines_of("pid", 1);
    array
}

fn pid_of_job(rig: &Rig) -> i32 {
    rig.lines_of("pid", 1)[0].parse().unwrap()
}

#[test]
fn runner_keeps_the_exit_status_of_a_job_that_ends_while_the_daemon_is_down() {
    on(EVERY, |rig| {
        let array = submit_in_turn(rig.start(), "");
        let job = pid_of_job(rig);
        rig.stop(Signal::KILL);
        rig.put("go", "", 0o644);
        until("the job has ended", || !is_alive(job));
        rig.start().hostler(&format!("wait {array}")).succeeded();
        assert_eq!(rig.lines_of("started", 3), ["1.1", "2.1", "3.1"]);
    });
}

#[test]
fn jobs_without_a_runner_hold_up_nobody_and_go_on_once_it_is_back() {
    on(EVERY, |rig| {
        let array = submit_in_turn(rig.start(), "");
        signal(rig.runner_pids()[0], Signal::KILL);
        until("it is missed", || rig.jobs_of(array)[2].reason.contains("runner is not running"));
        assert!(is_alive(pid_of_job(rig)));

        rig.put("go", "", 0o644);
        rig.hostler("run --gpus 8 -- true").succeeded();
        assert_eq!(rig.lines_of("started", 1), ["1.1"]);
        rig.hostler("wait 1_2 1_3").succeeded();
        assert_eq!(rig.lines_of("started", 3), ["1.1", "2.1", "3.1"]);
    });
}

#[test]
fn reboot_fails_the_running_attempt_and_keeps_the_queue() {
    on(NEW_V2, |rig| {
        let array = submit_in_turn(rig.start(), "--retries 1");
        rig.hostler("hold 1_3").succeeded();
        let processes = [rig.runner_pids()[0], pid_of_job(rig)];
        rig.stop(Signal::KILL);
        processes.iter().for_each(|&pid| signal(pid, Signal::KILL));
        rig.put("go", "", 0o644);
        rig.reboot().start();
        rig.hostler("runner").succeeded();
        rig.hostler("wait 1_1 1_2").succeeded();
        assert_eq!(rig.lines_of("started", 3), ["1.1", "1.2", "2.1"]);
        assert_eq!(rig.jobs_of(array)[2].state, Held);
    });
}

#[test]
fn job_that_succeeds_while_the_daemon_is_down_is_not_run_again_after_a_reboot() {
    on(NEW_V2, |rig| {
        let array = submit_in_turn(rig.start(), "--retries 1");
        let runner = rig.runner_pids()[0];
        rig.stop(Signal::TERM);
        rig.put("go", "", 0o644);
        let saved = "sh -c 'test -s homes/*/hostler/runners/*/exits'";
        until("the exit is saved", || Ran::of(&mut rig.shell(None, saved)).code == Some(0));
        signal(runner, Signal::KILL);
        rig.reboot().start();
        // This outlasts the time in which a runner that outlived the daemon would have called.
        assert_eq!(rig.http("GET", "/v1/jobs/2/progress?timeout_ms=11000", "").1["ended"], false);
        rig.hostler(&format!("wait {array}")).succeeded();
        assert_eq!(rig.lines_of("started", 3), ["1.1", "2.1", "3.1"]);
    });
}

#[test]
fn restored_backup_holds_the_jobs_that_may_have_run_since() {
    on(ANY, |rig| {
        rig.start().hostler("maintenance begin").succeeded();
        let id = rig.batch("--gpus 1 -- true");
        rig.hostler("backup copy.db").succeeded();
        rig.hostler("maintenance end").succeeded();
        rig.job_in(id, Succeeded);
        rig.until_idle();
        rig.stop(Signal::TERM);
        rig.hostler("restore copy.db --state-dir state").succeeded();
        assert!(rig.start().job_in(id, Held).reason.contains("may have run already"));
        rig.until_idle();
    });
}
