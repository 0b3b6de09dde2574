//! Priorities, preemption, and the signal that warns a job.

use std::fs;

use hostler_api::Obstacle;
use hostler_core::{JobState, LeaseId, LeaseState};
use rustix::process::Signal;

use crate::rig::*;

const RULES: &str = "preemption.min-run-time = '0s'\nqueues.urgent.priority = 10";
/// A script that notes each warning, and ends once the file `saved` exists after one.
const SAVES: &str = "trap 'echo warned >>notes; warned=1' USR1 TERM; echo started >>notes
    while [ -e hostler ] && ! { [ $warned ] && [ -e saved ]; }; do sleep 0.02; done";

fn start_saving(rig: &Rig, flags: &str, command: &str) -> Job {
    rig.put("saves.sh", SAVES, 0o644);
    let job = Job::spawn(rig.shell(None, &format!("hostler run {flags} -- {command}")));
    rig.lines_of("notes", 1);
    job
}

#[test]
fn urgent_job_gets_its_victims_device_only_when_that_has_saved_and_gone() {
    on(EVERY, |rig| {
        let _unwilling = rig.configure(RULES).start().run("--gpus 7");
        // The outer shell has no handler, and would die of the signal.
        let mut victim = start_saving(
            rig,
            "--gpus 1 --preemptible --signal USR1@2m",
            "sh -c 'sh saves.sh; exit 7'",
        );
        let device = rig.lease_of(&victim).devices;
        let later = rig.submit("--gpus 1");
        let urgent = rig.submit("--gpus 1 --queue urgent");
        urgent.await_stderr("it has preempted lease 2 (");
        victim.await_stderr("needs its devices, so this job gets SIGUSR1 and has 2m to end");
        assert_eq!(rig.lines_of("notes", 2)[1], "warned");
        let waiting = rig.lease_of(&urgent);
        assert_eq!(
            (waiting.obstacle, waiting.preempting),
            (Some(Obstacle::Preemption), vec![LeaseId(2)])
        );

        rig.put("saved", "", 0o644);
        assert_eq!(victim.ended().code(), Some(7));
        assert_eq!(rig.lease_of(&urgent.started()).devices, device);
        assert!(rig.job_in(2, JobState::Preempted).reason.contains("was preempted: lease 4"));
        drop(later);
        rig.hostler("wait 2").failed(1, "it was preempted");
    });
}

#[test]
fn freed_device_goes_to_the_preempting_job_across_a_crash() {
    on(ANY, |rig| {
        rig.configure(RULES).configure("queues.top.priority = 20\npreemption.grace = '4m'").start();
        let _victim = start_saving(rig, "--gpus 8 --preemptible", "sh -c 'sh saves.sh; true'");
        let urgent = rig.submit("--gpus 8 --queue urgent");
        rig.lines_of("notes", 2);
        rig.crash_and_restart();
        let top = rig.submit("--gpus 1 --queue top");
        top.await_stderr("kept for lease 2");
        rig.put("saved", "", 0o644);
        let _urgent = urgent.started();
        assert_eq!(rig.lease_of(&top).state, LeaseState::Waiting);
    });
}

#[test]
fn preempted_job_keeps_its_place_ahead_of_a_later_one_that_fits_on_what_is_left() {
    on(ANY, |rig| {
        rig.configure(RULES)
            .start()
            .hostler("submit --gpus 8 --preemptible -- sleep 600")
            .succeeded();
        rig.job_in(1, JobState::Running);
        let later = rig.submit("--gpus 1");
        later.await_stderr("held by");
        let _urgent = rig.run("--gpus 1 --queue urgent");
        rig.logged("waits for 8 GPUs");
        assert_eq!(rig.lease_of(&later).state, LeaseState::Waiting);
        rig.hostler("cancel 1").succeeded();
        later.started();
    });
}

#[test]
fn job_that_ignores_its_signal_is_ended_after_the_grace_time() {
    on(ANY, |rig| {
        rig.configure(RULES)
            .configure("preemption.max-grace = '300ms'\nleases.kill-after = '100ms'");
        rig.configure("queues.default.preemptible = true").start();
        let mut victim = start_saving(rig, "--gpus 8 --signal USR1@1h", "sh saves.sh");
        victim.await_stderr("it has only 300ms to end (preemption.max-grace)");
        victim.await_stderr("queue default is preemptible");
        rig.hostler("run --gpus 1 --queue urgent --no-wait -- true").failed(75, "held by lease 1");
        rig.hostler("run --gpus 1 --queue urgent -- true").succeeded();
        assert_eq!(std::os::unix::process::ExitStatusExt::signal(&victim.ended()), Some(9));
    });
}

#[test]
fn job_gets_its_signal_once_before_its_time_limit_and_again_after_an_extension() {
    on(ANY, |rig| {
        rig.start()
            .hostler("run --gpus 1 --time 1m --signal USR1@1m -- true")
            .failed(125, "give --signal a shorter time");
        rig.hostler("run --gpus 1 --signal KILL@1m -- true").failed(2, "cannot handle SIGKILL");
        let job = start_saving(rig, "--gpus 1 --time 1h --signal USR1@3597", "sh saves.sh");
        job.await_stderr("reaches its time limit in 59m");
        until("the warning is stored", || {
            let sql = "SELECT terms ->> 'warned' FROM leases";
            rig.open_store().query_row(sql, [], |row| row.get::<_, bool>(0)).is_ok()
        });
        rig.crash_and_restart();
        rig.hostler("extend 1 --by 1s").succeeded();
        assert_eq!(rig.lines_of("notes", 3), ["started", "warned", "warned"]);
    });
}

#[test]
fn training_script_saves_when_preempted_and_resumes_from_its_place_in_the_queue() {
    if Ran::of(std::process::Command::new("sh").args(["-c", "command -v python3"])).code != Some(0)
    {
        return skip("there is no python3");
    }
    on(ANY, |rig| {
        rig.put("train.py", include_str!("../../examples/python/resumable_training.py"), 0o644);
        rig.share_folders().configure(RULES).start();
        let train = "-o log.txt -- python3 train.py --steps 1000000000";
        let id = rig.batch(&format!("--gpus 8 --preemptible --signal USR1@1m {train}"));
        let behind = rig.batch("--gpus 8 --array 1-20 -- true");
        let line = |start: &str, skipped| {
            until(start, || {
                let text = fs::read_to_string(rig.path("log.txt")).ok()?;
                text.lines().filter(|it| it.starts_with(start)).nth(skipped).map(String::from)
            })
        };
        line("step 20000", 0);
        rig.hostler("run --gpus 1 --queue urgent -- true").succeeded();
        let step = line("saved at step ", 0).rsplit(' ').next().unwrap().to_owned();
        assert_eq!(line("starting", 1), format!("starting at step {step}, after 1 restarts"));
        let job = rig.job_in(id, JobState::Running);
        assert_eq!((job.attempts, job.preemptions), (2, 1));
        rig.hostler(&format!("cancel {id}")).succeeded();
        rig.hostler(&format!("wait {behind}")).succeeded();
    });
}

#[test]
fn user_orders_only_their_own_jobs_and_an_admin_moves_any_to_the_front() {
    on(NEW_V2, |rig| {
        let mut holder = rig.share_folders().start().run("--gpus 8");
        let submit = |uid, name: &str, flags: &str| {
            let command = format!("submit --gpus 8 {flags} -o work/order -- echo {name}");
            rig.hostler_as(uid, &command).succeeded().stdout.trim().to_owned()
        };
        let sweep = submit(ALICE, "sweep", "--array 1-10");
        submit(BOB, "bob", "");
        submit(ALICE, "high", "--priority 5");
        let raised = submit(ALICE, "raised", "--priority -1");
        let front = submit(BOB, "front", "");
        rig.hostler_as(ALICE, &format!("reorder {raised} --priority 9")).succeeded();
        rig.hostler_as(BOB, &format!("reorder {sweep} --priority -9")).failed(1, "belongs to");
        rig.hostler_as(BOB, &format!("reorder {front} --front")).failed(1, "only an admin");
        rig.hostler(&format!("reorder {front} --front")).succeeded();
        rig.put("work/order", "", 0o666);
        rig.stop(Signal::KILL);
        rig.start();
        holder.kill();
        let order = until("every job has run", || {
            let lines = rig.lines_of("work/order", 1).into_iter();
            Some(Vec::from_iter(lines.filter(|it| !it.starts_with("hostler:"))))
                .filter(|it| it.len() == 14)
        });
        // Alice had ten turns before Bob's, and still has.
        let expected =
            [&["front", "raised", "high"][..], &["sweep"; 8], &["bob"], &["sweep"; 2]].concat();
        assert_eq!(order, expected);
    });
}
