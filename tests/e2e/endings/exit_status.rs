//! The kernel says how a job's first process ended, and what it cannot say is never a success.

use std::fs;

use hostler_core::LeaseId;
use rustix::process::Signal;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};
use serde_json::{Value, json};

use crate::rig::*;

const UNKNOWN: &str = "ended with an unknown exit status";
const PIDFD: &str = "pidfd-exit";
const EVENTS: &str = "process-events";
const ZOMBIE: &str = "zombie-exit";

fn is_linux(least: [u32; 2]) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers = release.split(|it: char| !it.is_ascii_digit()).take(2);
    numbers.map(|number| number.parse::<u32>().unwrap()).ge(least)
}

/// Whether this machine is sure to offer a source to a daemon that the test starts.
fn offers(source: &str) -> bool {
    let is_in = |kind: &str, initial: u32| {
        let link = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
        link.to_str() == Some(&format!("{kind}:[{initial}]"))
    };
    match source {
        PIDFD => is_linux([6, 15]),
        ZOMBIE => is_linux([5, 17]),
        _ => {
            fs::read_to_string("/proc/net/connector").is_ok_and(|it| it.contains("cn_proc"))
                && is_in("pid", 0xEFFF_FFFC)
                && is_in("user", 0xEFFF_FFFD)
                && rustix::process::geteuid().is_root()
        }
    }
}

fn start_with_only<'a>(rig: &'a mut Rig, source: &str) -> &'a mut Rig {
    let others = Vec::from_iter([PIDFD, EVENTS, ZOMBIE].into_iter().filter(|&it| it != source));
    rig.configure(&format!("isolation.disable = {others:?}")).start()
}

/// A daemon that is not `sure` to know may also say that it does not.
#[track_caller]
fn assert_ended(rig: &Rig, lease: u64, how: &str, sure: bool) {
    let said = rig.outcome(LeaseId(lease));
    let says = |how: &str| said == format!("lease {lease} has ended: it {how}");
    assert!(says(how) || (!sure && says(UNKNOWN)), "{said:?} is not {how:?}");
}

/// The outcome, exit code and signal in the event of a lease's end.
fn details(rig: &Rig, lease: u64) -> Value {
    rig.outcome(LeaseId(lease));
    let events = rig.http("GET", "/v1/events?kind=lease", "").1;
    let last = events.as_array().unwrap().iter().rfind(|event| event["lease"] == lease).unwrap();
    json!(["outcome", "exit_code", "signal"].map(|field| &last["details"][field]))
}

/// Runs jobs that end in each way. Unless `reaped` at once, each stays a zombie until its lease has
/// closed.
fn each_ending(rig: &Rig, reaped: bool, sure: bool) {
    rig.put("threads.c", include_str!("threads.c"), 0o644);
    Ran::of(&mut rig.shell(None, "cc -pthread threads.c -o threads")).succeeded();
    let endings = [
        ("true", "finished"),
        ("sh -c 'exit 3'", "exited with code 3"),
        ("sh -c 'ulimit -c 0; kill -SEGV $$'", "was killed by signal 11 (SIGSEGV)"),
        ("no-such-program", "exited with code 127"),
        ("./threads", "exited with code 3"),
    ];
    for (lease, (command, how)) in (1..).zip(endings) {
        let run = format!("run --gpus 1 -- {command}");
        let _zombie = if reaped {
            rig.hostler(&run);
            None
        } else {
            Some(Job::spawn(rig.shell(None, &format!("hostler {run}"))))
        };
        assert_ended(rig, lease, how, sure);
    }
}

#[test]
fn pidfds_and_process_events_each_tell_of_a_job_that_is_reaped_at_once() {
    for source in [PIDFD, EVENTS] {
        on(ANY, |rig| each_ending(start_with_only(rig, source), true, offers(source)));
    }
}

#[test]
fn zombies_and_process_events_each_tell_of_a_job_that_is_never_reaped() {
    for source in [ZOMBIE, EVENTS] {
        on(ANY, |rig| each_ending(start_with_only(rig, source), false, offers(source)));
    }
}

#[test]
fn status_that_nothing_tells_is_unknown_and_keeps_no_device() {
    on(ANY, |rig| {
        let zombie = start_with_only(rig, PIDFD).run("--gpus 8");
        zombie.tell("exit 0");
        rig.run("--gpus 8");
        assert_ended(rig, 1, UNKNOWN, true);
        assert_eq!(details(rig, 1), json!(["exited", null, null]));
    });
}

#[test]
fn job_that_is_cut_short_has_its_exit_status_and_a_waiter_that_left_has_none() {
    on(ANY, |rig| {
        // Nothing reaps these, so every kernel can tell.
        let limited = Job::spawn(rig.start().shell(None, "hostler run --gpus 1 --time 1s -- cat"));
        assert_ended(rig, 1, "reached its time limit", true);
        assert_eq!(details(rig, 1), json!(["out-of-time", null, 15]));
        drop(limited);

        let job = rig.run("--gpus 8");
        rig.submit("--gpus 8").kill();
        assert_ended(rig, 3, "was abandoned before it started", true);
        assert_eq!(details(rig, 3), json!(["exited", null, null]));
        job.tell("exit 3");
        assert_eq!(details(rig, 2), json!(["exited", 3, null]));
        rig.hostler("events").printed(&["has ended: it exited with code 3"]);
    });
}

#[test]
fn status_outlasts_a_crash_while_the_jobs_other_processes_are_being_ended() {
    on(ANY, |rig| {
        let mut job = rig.configure("leases.kill-after = '1h'").start().run("--gpus 1");
        let stubborn = job.detach("trap \"\" TERM; sleep 600");
        rig.hostler("release 1 --wait 50ms").failed(1, "still has its devices");
        let signal_of = |row: &rusqlite::Row| row.get::<_, Option<u8>>(0);
        let stored = || rig.open_store().query_row("SELECT signal FROM leases", [], signal_of);
        until("the signal is stored", || stored().unwrap());
        rig.stop(Signal::KILL);
        job.ended();
        signal(stubborn, Signal::KILL);
        assert_eq!(details(rig.start(), 1), json!(["released", null, 15]));
    });
}

#[test]
fn after_a_restart_only_a_job_that_was_reaped_meanwhile_is_unknown() {
    on(ANY, |rig| {
        rig.configure(&format!("isolation.disable = ['{PIDFD}']")).start();
        let [mut reaped, zombie, mut later] = [(); 3].map(|()| rig.run("--gpus 1"));
        rig.stop(Signal::KILL);
        reaped.tell("exit 1");
        reaped.ended();
        zombie.tell("exit 2");
        until("it is a zombie", || !is_alive(zombie.pid()));
        // The daemon is kept from seeing this one as a zombie.
        signal(rig.start().daemon_pid(), Signal::STOP);
        later.tell("exit 3");
        later.ended();
        signal(rig.daemon_pid(), Signal::CONT);
        assert_ended(rig, 1, UNKNOWN, true);
        assert_ended(rig, 2, "exited with code 2", true);
        assert_ended(rig, 3, "exited with code 3", offers(EVENTS));
    });
}

#[test]
fn daemon_without_privilege_does_not_believe_the_zero_that_it_is_shown_for_another_user() {
    on(ANY, |rig| {
        if !has_root() {
            return;
        }
        // What this thread starts has no capabilities, but can still use the compile cache.
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT).unwrap();
        rig.configure(&format!("isolation.disable = ['{EVENTS}']")).start();
        let [own, zombie] = [rig.run("--gpus 1"), rig.run_as(ALICE, "--gpus 1")];
        own.tell("exit 0");
        zombie.tell("exit 3");
        rig.hostler_as(ALICE, "run --gpus 1 -- sh -c 'exit 3'");
        assert_ended(rig, 1, "finished", offers(ZOMBIE));
        assert_ended(rig, 2, UNKNOWN, true);
        assert_ended(rig, 3, "exited with code 3", offers(PIDFD));
    });
}
