//! However a process gets a device's descriptor, the next lease waits for it.
//!
//! The daemon skips the processes that have not run since its last search. So in each test the
//! process is asleep during one search, and gets the descriptor afterwards.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;

use hostler_api::Lease;
use hostler_core::LeaseState;
use rustix::process::Signal;

use crate::rig::*;

const RUN: &str = "--gpus 1";
const NODE: &str = "root/dev/nvidia0";

/// Starts a daemon with one GPU whose node really opens, until the result is dropped.
fn start(rig: &mut Rig) -> File {
    let terminal = rig.use_fake_nvml().make_openable_node();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/holder/holder.c");
    Ran::of(Command::new("cc").args(["-pthread", source, "-o"]).arg(rig.path("holder")))
        .succeeded();
    rig.plug_in(&[gpu("a", 1, 0).with(UNLISTED)]).start();
    terminal
}

fn until_asleep(pid: i32) {
    let is_asleep = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).unwrap().contains("State:\tS")
    };
    let tasks = || fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    until("the process sleeps", || tasks().all(is_asleep));
}

/// Has the daemon search while the process sleeps, and then starts a job.
fn job_after_a_search(rig: &Rig, outsider: &Job) -> Job {
    until_asleep(outsider.pid());
    rig.hostler(&format!("run {RUN} -- true")).succeeded();
    rig.until_idle();
    rig.run(RUN)
}

fn holder(rig: &Rig, words: &str) -> Job {
    let holder = Job::spawn(rig.shell(None, &format!("./holder {words}")));
    holder.await_stderr("ready");
    holder
}

/// Ends the job, and checks that the next one starts only once `pid` has gone.
#[track_caller]
fn assert_blocks(rig: &Rig, mut job: Job, pid: i32) {
    let next = rig.submit(RUN);
    job.kill();
    rig.lease_when(&job, |it| it.blockers.iter().any(|blocker| blocker.pid == pid));
    assert_eq!(rig.lease_of(&next).state, LeaseState::Waiting);
    signal(pid, Signal::KILL);
    drop(next.started());
    rig.until_idle();
}

#[test]
fn process_that_opens_the_device_during_a_lease_is_found_also_after_a_restart() {
    on(ENFORCING, |rig| {
        let _terminal = start(rig);
        for restarts in [false, true] {
            let outsider = rig.login(None);
            let job = job_after_a_search(rig, &outsider);
            outsider.hold_open(&rig.path(NODE));
            if restarts {
                rig.crash_and_restart();
            }
            assert_blocks(rig, job, outsider.pid());
        }
    });
}

#[test]
fn process_that_opens_another_inode_of_the_device_is_found() {
    on(NEW_V2, |rig| {
        let _terminal = start(rig);
        // Each devpts has its own inodes, and numbers them from 0.
        let name = PathBuf::from(fs::read_link(rig.path(NODE)).unwrap().file_name().unwrap());
        let (number, pts) = (name.to_str().unwrap().parse().unwrap(), rig.path("other"));
        fs::create_dir(&pts).unwrap();
        mount("devpts", &pts, c"newinstance");
        let open = |_: u32| File::options().read(true).write(true).open(pts.join("ptmx")).unwrap();
        let other = Vec::from_iter((0..=number).map(open)).pop().unwrap();
        #[allow(unsafe_code)]
        // SAFETY: it takes a descriptor, which is open.
        let unlocked = unsafe { libc::unlockpt(other.as_raw_fd()) };
        assert_eq!(unlocked, 0);

        let outsider = rig.login(None);
        let job = job_after_a_search(rig, &outsider);
        outsider.hold_open(&pts.join(name));
        assert_blocks(rig, job, outsider.pid());
    });
}

#[test]
fn process_that_gets_the_descriptor_without_opening_it_is_found() {
    on(NEW_V2, |rig| {
        let _terminal = start(rig);
        for way in
            ["receive channel", "copy", &format!("thread {NODE}"), &format!("sibling {NODE}")]
        {
            let outsider = holder(rig, way);
            let job = job_after_a_search(rig, &outsider);
            job.hold_open(&rig.path(NODE));
            if way.starts_with("receive") {
                assert_eq!(job.ask("./holder send channel"), "");
            }
            outsider.tell(&job.pid().to_string());
            outsider.await_stderr("holds");
            assert_blocks(rig, job, outsider.pid());
        }
    });
}

#[test]
fn process_is_found_although_its_processor_time_is_not_counted_yet() {
    on(NEW_V2, |rig| {
        let _terminal = start(rig);
        let outsider = holder(rig, &format!("racing {NODE}"));
        let mut job = job_after_a_search(rig, &outsider);
        outsider.tell(&job.pid().to_string());
        job.ended();
        assert_blocks(rig, job, outsider.pid());
    });
}

#[test]
fn child_of_a_holder_and_process_that_was_moved_out_of_the_job_are_found() {
    on(ENFORCING, |rig| {
        let _terminal = start(rig);
        let mut outsider = rig.login(None);
        let job = job_after_a_search(rig, &outsider);
        outsider.hold_open(&rig.path(NODE));
        let child = outsider.detach("sleep 600");
        outsider.kill();
        assert_blocks(rig, job, child);

        let job = rig.run(RUN);
        job.hold_open(&rig.path(NODE));
        let moved = job.detach("sleep 600");
        rig.client_cgroup().write("cgroup.procs", moved);
        assert_blocks(rig, job, moved);
    });
}

#[test]
fn holder_that_closes_the_device_blocks_nothing() {
    on(NEW_V2, |rig| {
        let _terminal = start(rig);
        let (outsider, mut job) = (rig.login(None), rig.run(RUN));
        outsider.hold_open(&rig.path(NODE));
        job.kill();
        rig.lease_when(&job, |lease| !lease.blockers.is_empty());
        outsider.ask("exec 7<&-");
        rig.until_idle();
    });
}

#[test]
fn advisory_job_keeps_a_child_without_its_mark_after_the_childs_parent_has_ended() {
    on(ANY, |rig| {
        let (mut job, other) = (rig.start().run("--gpus 1"), rig.run("--gpus 1"));
        let [child, others] = [&job, &other].map(|job| {
            let start = "env -i sleep 600 </dev/null >/dev/null 2>&1 & echo $!";
            job.ask(start).parse().unwrap()
        });
        // The warning comes and goes with two of the daemon's looks at its jobs.
        let is_stopped = |it: &Lease| it.warnings.iter().any(|it| it.ends_with("is stopped"));
        signal(job.pid(), Signal::STOP);
        rig.lease_when(&job, is_stopped);
        signal(job.pid(), Signal::CONT);
        rig.lease_when(&job, |lease| !is_stopped(lease));
        job.kill();
        rig.until("the job has ended", |status| status.leases.len() == 1);
        assert_eq!([child, others].map(is_alive), [false, true]);
        drop(other);
        until("the other job's child has ended", || !is_alive(others));
    });
}
