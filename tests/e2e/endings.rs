//! A device is free again when every process of its lease is gone, and not before.

mod exit_status;

use std::fs;
use std::os::unix::process::ExitStatusExt;

use hostler_core::LeaseState;
use rustix::process::Signal;

use crate::rig::*;

#[test]
fn exit_code_and_output_are_the_commands_own() {
    on(EVERY, |rig| {
        let ran = rig.start().hostler("run --gpus 1 -- sh -c 'echo out; exit 42'");
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(42), "out\n"));
        rig.hostler("run --gpus 1 -- no-such-program").failed(127, "cannot run no-such-program");
        rig.hostler("run --gpus 1 -- ./hostler.toml").failed(126, "Permission denied");

        // Nothing stands between the caller and the command, and no signal is left ignored.
        let mut job = rig.run("--gpus 1");
        assert_eq!(job.ask("echo $$"), job.pid().to_string());
        signal(job.pid(), Signal::PIPE);
        assert_eq!(job.ended().signal(), Some(libc::SIGPIPE));
        rig.until_idle();
    });
}

#[test]
fn children_that_detached_end_with_the_job_and_nothing_is_left() {
    on(EVERY, |rig| {
        rig.configure("leases.kill-after = '200ms'").start();
        for killed in [false, true] {
            let mut job = rig.run("--gpus 8");
            let meek = job.detach("sleep 600");
            let stubborn = job.detach("trap \"\" TERM; sleep 600");
            if killed {
                job.kill()
            } else {
                job.tell("exit")
            }
            let next = rig.run("--gpus 8");
            assert!(!is_alive(meek) && !is_alive(stubborn));
            drop(next);
        }
        rig.until_idle();
        assert!(rig.client_cgroup.iter().all(|client_cgroup| client_cgroup.children().is_empty()));
        if rig.kernel == Kernel::V2 {
            let pins = fs::read_dir("/sys/fs/bpf").unwrap().map(|entry| entry.unwrap().file_name());
            assert_eq!(
                pins.filter(|name| name.to_str().unwrap().starts_with("hostler")).count(),
                0
            );
        }
    });
}

#[test]
fn job_that_forks_without_end_in_cgroups_of_its_own_is_cleared() {
    on(ENFORCING, |rig| {
        let mut job = rig.configure("leases.kill-after = '0s'").start().run("--gpus 1");
        let inner = rig.client_cgroup().children()[0].join("a/b");
        job.ask(&format!("mkdir -p {0}; echo $$ > {0}/cgroup.procs", inner.display()));
        job.detach("trap \"\" TERM; while :; do sleep 1 & sleep 0.01; done");
        job.kill();
        rig.until_idle();
        assert!(rig.client_cgroup().children().is_empty());
    });
}

#[test]
fn release_asks_a_job_to_end_before_it_kills() {
    on(EVERY, |rig| {
        let mut job = rig.configure("leases.kill-after = '1h'").start().run("--gpus 1");
        job.ask("trap 'exit 7' TERM");
        job.tell("echo waiting >&2; while :; do sleep 600 & wait; done");
        job.await_stderr("waiting");
        rig.hostler("release 1 --wait 1m").succeeded();
        assert_eq!(job.ended().code(), Some(7));
        assert!(rig.status().leases.is_empty());
        rig.hostler("release 1").failed(1, "lease 1 has ended: it was released");
    });
}

#[test]
fn waiter_starts_only_after_the_killed_job_is_gone() {
    on(ENFORCING, |rig| {
        let mut job = rig.configure("leases.kill-after = '0s'").start().run("--device 0");
        let stuck = job.detach("sleep 600");
        let Some(freezer) = Freezer::hold(stuck) else { return };
        job.kill();
        let dying = rig.lease_when(&job, |lease| lease.blockers.iter().map(|b| b.pid).eq([stuck]));
        assert_eq!(dying.state, LeaseState::Releasing);
        assert!(rig.status_text().contains(&format!("process {stuck} (")));

        let waiter = rig.submit("--device 0");
        waiter.await_stderr("held by lease 1 (root, releasing)");
        rig.hostler("release 1 --wait 50ms").failed(1, &format!("process {stuck} ("));
        rig.hostler("run --device 1 -- true").succeeded();
        rig.crash_and_restart();
        assert_eq!(rig.lease_of(&waiter).state, LeaseState::Waiting);

        drop(freezer);
        assert_eq!(waiter.opens(&rig.nodes()), [0]);
    });
}

#[test]
fn first_process_that_is_killed_but_will_not_die_is_named_too() {
    on(ENFORCING, |rig| {
        let mut job = rig.start().run("--device 0");
        let Some(freezer) = Freezer::hold(job.pid()) else { return };
        job.kill();
        let dying = rig.lease_when(&job, |lease| !lease.blockers.is_empty());
        assert_eq!((dying.state, dying.blockers[0].pid), (LeaseState::Releasing, job.pid()));
        drop(freezer);
        rig.until_idle();
    });
}

#[test]
fn process_that_left_the_job_with_a_device_open_is_named_and_never_killed() {
    on(ENFORCING, |rig| {
        let _terminal = rig.use_fake_nvml().make_openable_node();
        rig.plug_in(&[gpu("a", 1, 0).with(UNLISTED)]).start();
        rig.client_cgroup().delegate(ALICE);
        let mut job = rig.run_as(ALICE, "--gpus 1");
        job.hold_open(&rig.nvidia(0));
        let fugitive = job.detach("sleep 600");
        assert_eq!(
            job.ask(&format!(
                "echo {fugitive} > {}/cgroup.procs",
                rig.client_cgroup().path.display()
            )),
            ""
        );
        job.kill();

        let lease =
            rig.lease_when(&job, |lease| lease.blockers.iter().any(|blocker| blocker.outside));
        assert!(
            lease.reason.contains(&format!("process {fugitive} (sleep, {ALICE}), outside the job"))
        );
        let waiter = rig.submit("--gpus 1");
        assert!(rig.lease_of(&waiter).state == LeaseState::Waiting && is_alive(fugitive));
        signal(fugitive, Signal::KILL);
        assert_eq!(waiter.opens(&[rig.nvidia(0)]), [0]);
    });
}

#[test]
fn monitor_that_has_a_device_open_counts_only_once_it_computes() {
    on(NEW_V2, |rig| {
        let _terminal = rig.use_fake_nvml().make_openable_node();
        rig.plug_in(&[gpu("a", 1, 0)]).start();
        let outsider = Job::spawn(rig.shell(Some(BOB), "sh"));
        outsider.hold_open(&rig.nvidia(0));
        rig.hostler("run --gpus 1 -- true").succeeded();
        rig.until_idle();

        let mut job = rig.run("--gpus 1");
        rig.plug_in(&[gpu("a", 1, 0).with(&format!("process {} 100", outsider.pid()))]);
        job.kill();
        let blocks =
            |lease: &hostler_api::Lease| lease.blockers.iter().any(|b| b.pid == outsider.pid());
        rig.until("the outsider is named", |status| status.leases.iter().any(blocks));
        rig.plug_in(&[gpu("a", 1, 0)]).until_idle();
    });
}

#[test]
fn system_service_that_has_a_device_open_does_not_count_but_a_users_namesake_does() {
    on(NEW_V2, |rig| {
        let _terminal = rig.use_fake_nvml().make_openable_node();
        let hold = format!("./nvidia-persistenced 600 7<{}", rig.nvidia(0).display());
        Ran::of(&mut rig.shell(None, "cp \"$(command -v sleep)\" nvidia-persistenced")).succeeded();
        let [service, namesake] = [None, Some(BOB)].map(|user| Job::spawn(rig.shell(user, &hold)));
        let runs = |job: &Job| hostler_linux::describe(job.pid()).name.starts_with("nvidia");
        until("both run", || runs(&service) && runs(&namesake));
        let extra = format!("process {} 1\nprocess {} 1", service.pid(), namesake.pid());
        let mut job = rig.plug_in(&[gpu("a", 1, 0)]).start().run("--gpus 1");
        rig.plug_in(&[gpu("a", 1, 0).with(&extra)]);

        job.kill();
        let status = rig.until("one is named", |s| {
            s.leases.iter().any(|l| l.blockers.iter().any(|b| b.outside))
        });
        assert_eq!(
            Vec::from_iter(status.leases[0].blockers.iter().map(|b| b.pid)),
            [namesake.pid()]
        );
        drop(namesake);
        rig.until_idle();
    });
}
