//! One user, a full disk or a stalled log does not take the daemon from the others.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use hostler_api::Status;
use rustix::process::Signal;

use crate::rig::*;

fn connect_as(rig: &Rig, uid: u32, times: usize) -> Vec<UnixStream> {
    // Credentials are a thread's own, as far as the kernel is concerned.
    let connect = || {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid)).unwrap();
        Vec::from_iter((0..times).map(|_| UnixStream::connect(rig.path("socket")).unwrap()))
    };
    std::thread::scope(|scope| scope.spawn(connect).join().unwrap())
}

#[test]
fn request_goes_ahead_of_another_users_flood_and_stalled_connections() {
    const BODY: &str = r#"{"resources": {"gpu": 0}}"#;
    let head =
        format!("POST /v1/leases HTTP/1.1\r\nhost: h\r\ncontent-length: {}\r\n\r\n", BODY.len());
    on(&[Kernel::V2], |rig| {
        rig.start();
        let (stalled, flood) = (connect_as(rig, ALICE, 10), connect_as(rig, ALICE, 300));
        let bobs = connect_as(rig, BOB, 1);
        stalled.iter().for_each(|mut stream| stream.write_all(head.as_bytes()).unwrap());
        // After these, the daemon has accepted every connection and looked up both users.
        for uid in [ALICE, BOB] {
            rig.hostler_as(uid, "run --gpus 0 -- true").succeeded();
        }

        signal(rig.daemon_pid(), Signal::STOP);
        for mut stream in flood.iter().chain(&bobs) {
            stream.write_all(format!("{head}{BODY}").as_bytes()).unwrap();
        }
        signal(rig.daemon_pid(), Signal::CONT);
        let numbered = |status: &Status| status.leases.iter().any(|lease| lease.id.0 == 303);
        let leases = rig.until("all are answered", numbered).leases;
        let his = leases.iter().rfind(|lease| lease.uid == BOB).unwrap();
        assert!((3..50).contains(&his.id.0), "his is lease {}", his.id);
    });
}

#[test]
fn user_has_a_limited_number_of_leases_and_connections() {
    on(&[Kernel::V2], |rig| {
        rig.configure("leases.per-user = 2").start();
        let _jobs = [rig.run_as(ALICE, "--gpus 8"), rig.submit_as(Some(ALICE), "--gpus 1")];
        rig.hostler_as(ALICE, "run --gpus 0 -- true")
            .failed(125, "has 2 leases, which is the limit");

        let mut idle = connect_as(rig, ALICE, 100);
        let (status, refusal) = exchange(idle.pop().unwrap(), "GET", "/v1/ping", "");
        assert_eq!((status, refusal["code"].as_str()), (429, Some("too-many")));
        let turned_away = rig.hostler_as(ALICE, "run --gpus 0 -- true");
        assert!(!turned_away.stderr.contains("has gone"), "{}", turned_away.stderr);
        turned_away.failed(125, "66 connections are open already");
        rig.hostler_as(BOB, "run --gpus 0 -- true").succeeded();
        drop(idle);
        until("she is served again", || {
            rig.hostler_as(ALICE, "status").code.filter(|&code| code == 0)
        });
    });
}

#[test]
fn full_disk_grants_nothing_but_still_ends_jobs() {
    on(&[Kernel::V2], |rig| {
        fs::create_dir(rig.path("state")).unwrap();
        mount("tmpfs", &rig.path("state"), c"size=4m,mode=755");
        let mut job = rig.start().run("--gpus 8");
        let (orphan, waiter) = (job.detach("sleep 600"), rig.submit("--gpus 1"));
        assert!(fs::write(rig.path("state/filler"), vec![0; 8 << 20]).is_err());
        // The log may still have room that was set aside.
        let refusal = until("a write fails", || {
            Some(rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 0}}"#))
                .filter(|answer| answer.0 == 500)
        });
        assert!(refusal.1["error"].as_str().unwrap().contains("disk is full"));

        job.kill();
        until("the rest of the job is ended", || (!is_alive(orphan)).then_some(()));
        fs::remove_file(rig.path("state/filler")).unwrap();
        assert_eq!(waiter.opens(&rig.nodes()).len(), 1);
        rig.stop(Signal::KILL);
        rustix::mount::unmount(rig.path("state"), rustix::mount::UnmountFlags::DETACH).unwrap();
    });
}

#[test]
fn log_that_nobody_reads_does_not_stall_the_daemon() {
    on(ANY, |rig| {
        let mut daemon = rig.daemon().stderr(Stdio::piped()).spawn().unwrap();
        until("it answers", || UnixStream::connect(rig.path("socket")).ok());
        // Far more than a pipe holds.
        for id in 1..=500 {
            assert_eq!(rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 8}}"#).0, 201);
            assert_eq!(rig.http("DELETE", &format!("/v1/leases/{id}"), "").0, 200);
        }
        signal(daemon.id() as i32, Signal::HUP);
        assert_eq!(rig.http("GET", "/v1/ping", "").0, 200);
        signal(daemon.id() as i32, Signal::TERM);
        assert!(daemon.wait().unwrap().success());
    });
}
