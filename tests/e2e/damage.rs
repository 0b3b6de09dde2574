//! A damaged store or cache, a read-only disk and a wrong clock grant nothing twice and delete nothing.

use std::fs;

use rustix::mount::{MountFlags, mount_bind, mount_remount};
use rustix::process::Signal;

use crate::rig::*;

const YEAR: i64 = 366 * 24 * 3600;

fn remove_log(rig: &Rig) {
    for end in ["-wal", "-shm"] {
        let _ = fs::remove_file(rig.path(&format!("{STORE}{end}")));
    }
}

#[test]
fn store_that_has_lost_a_running_job_grants_nothing_until_that_has_ended() {
    let losses: [fn(&Rig, &[u8]); 3] = [
        |rig, _| fs::remove_dir_all(rig.path("state")).unwrap(),
        |rig, _| fs::write(rig.path(STORE), "").unwrap(),
        |rig, backup| fs::write(rig.path(STORE), backup).unwrap(),
    ];
    on(ENFORCING, |rig| {
        rig.start();
        for lose in losses {
            rig.stop(Signal::TERM);
            rig.open_store().execute("VACUUM", []).unwrap();
            let backup = fs::read(rig.path(STORE)).unwrap();
            let mut job = rig.start().run_as(ALICE, "--gpus 8");
            let pid = job.ask("echo $$");
            rig.stop(Signal::KILL);
            remove_log(rig);
            lose(rig, &backup);
            for _ in 0..2 {
                Ran::of(&mut rig.daemon()).failed(1, &format!("process {pid} in "));
            }
            job.kill();
            job.ended();
            assert_eq!(rig.start().run("--gpus 8").opens(&rig.nodes()).len(), 8);
            rig.until_idle();
        }
    });
}

#[test]
fn store_that_knows_a_running_job_only_as_a_waiter_grants_nothing_until_that_has_ended() {
    on(ENFORCING, |rig| {
        let holder = rig.start().run("--gpus 8");
        let mut job = rig.submit_as(Some(ALICE), "--gpus 2");
        rig.stop(Signal::TERM);
        rig.open_store().execute("VACUUM", []).unwrap();
        let backup = fs::read(rig.path(STORE)).unwrap();
        let nodes = rig.start().nodes();
        drop(holder);
        let (pid, held) = (job.ask("echo $$"), job.opens(&nodes));
        rig.stop(Signal::KILL);
        remove_log(rig);
        fs::write(rig.path(STORE), backup).unwrap();
        for _ in 0..2 {
            Ran::of(&mut rig.daemon()).failed(1, &format!("process {pid} in "));
        }
        assert_eq!(job.opens(&nodes), held);
        job.kill();
        job.ended();
        assert_eq!(rig.start().run("--gpus 8").opens(&nodes).len(), 8);
    });
}

#[test]
fn cgroup_that_a_user_names_like_a_job_does_not_keep_the_daemon_from_starting() {
    on(ENFORCING, |rig| {
        let job = rig.start().run_as(ALICE, "--gpus 1");
        let own = rig.client_cgroup().children().pop().unwrap();
        let forged = own.with_file_name(format!("{}00", own.file_name().unwrap().display()));
        fs::create_dir(&forged).unwrap();
        std::os::unix::fs::chown(&forged, Some(ALICE), None).unwrap();
        let inhabitant = Job::spawn(rig.shell(Some(ALICE), "sh"));
        fs::write(forged.join("cgroup.procs"), inhabitant.ask("echo $$")).unwrap();
        rig.crash_and_restart();
        assert_eq!(job.opens(&rig.nodes()).len(), 1);
    });
}

#[test]
fn damaged_store_is_named_and_left_as_it_is_and_a_sound_copy_goes_on() {
    on(ANY, |rig| {
        let job = rig.start().run("--gpus 8");
        rig.stop(Signal::TERM);
        rig.open_store().execute("VACUUM", []).unwrap();
        let sound = fs::read(rig.path(STORE)).unwrap();
        let overwritten = |from: usize| [&sound[..from], &vec![0x5a; sound.len() - from]].concat();
        for damaged in [overwritten(0), overwritten(4096), sound[..sound.len() / 2].to_vec()] {
            remove_log(rig);
            fs::write(rig.path(STORE), &damaged).unwrap();
            Ran::of(&mut rig.daemon()).failed(1, "hostler.db: it is damaged");
            assert!(fs::read(rig.path(STORE)).unwrap() == damaged);
        }
        remove_log(rig);
        fs::write(rig.path(STORE), sound).unwrap();
        assert_eq!(rig.start().lease_of(&job).devices.len(), 8);
    });
}

#[test]
fn read_only_state_folder_is_named_and_jobs_stay_confined() {
    on(NEW_V2, |rig| {
        let job = rig.start().run_as(ALICE, "--device 3");
        let (nodes, state) = (rig.nodes(), rig.path("state"));
        rig.stop(Signal::KILL);
        mount_bind(&state, &state).unwrap();
        mount_remount(&state, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
        Ran::of(&mut rig.daemon()).failed(1, "state/lock: Read-only file system");
        assert_eq!(job.opens(&nodes), [3]);
        rustix::mount::unmount(&state, rustix::mount::UnmountFlags::DETACH).unwrap();
        rig.start().hostler("run --device 3 --no-wait -- true").failed(75, "held by lease 1");
    });
}

#[test]
fn clock_that_jumps_by_years_ends_no_lease_and_drops_no_history() {
    on(ANY, |rig| {
        rig.move_clock(0).start().hostler("run --gpus 1 -- true").succeeded();
        let job = rig.run("--gpus 7 --time 1h");
        let waiter = rig.submit("--gpus 8 --wait 1h");
        for years in [3, -3] {
            rig.move_clock(years * YEAR);
            rig.hostler("run --gpus 0 -- true").succeeded();
            rig.until("that lease has ended", |status| status.leases.len() == 2);
            // A daemon tidies the history when it starts.
            rig.crash_and_restart();
            let ahead = rig.status().configuration.loaded.elapsed().is_err();
            assert_eq!(ahead, years > 0);
            assert_eq!(rig.lease_of(&job).state, hostler_core::LeaseState::Active);
            assert!(rig.outcome(hostler_core::LeaseId(1)).starts_with("lease 1 has ended: it "));
            rig.hostler("status").succeeded();
            rig.hostler("usage").succeeded();
            rig.scrape();
        }
        drop(job);
        assert_eq!(waiter.ask("echo $HOSTLER_LEASE"), "3");
    });
}

#[test]
fn step_of_the_clock_changes_neither_who_passes_nor_past_use() {
    on(ANY, |rig| {
        let job = rig.move_clock(0).start().run("--gpus 7 --time 10m");
        let _waiter = rig.submit("--gpus 8");
        let ends = rig.lease_of(&job).ends.unwrap();
        let past = |rig: &Rig| rig.status().queues[0].accounts[0].recent_seconds["nvidia.com/gpu"];
        for (hours, restart) in [(-2, false), (2, false), (-48, true), (48, true)] {
            let before = past(rig);
            rig.move_clock(hours * 3600);
            if restart {
                rig.crash_and_restart();
            }
            rig.lease_when(&job, |lease| {
                let moved = lease.ends.unwrap().duration_since(ends);
                let moved =
                    moved.map_or_else(|back| -back.duration().as_secs_f64(), |it| it.as_secs_f64());
                (moved - 3600.0 * hours as f64).abs() < 1.0
            });
            rig.hostler("run --gpus 1 --time 1h --no-wait -- true").failed(75, "lease 2");
            rig.hostler("run --gpus 1 --time 1m --no-wait -- true").succeeded();
            rig.until("that lease has ended", |status| status.leases.len() == 2);
            assert!((before..7.0 * 600.0).contains(&past(rig)), "{before} {}", past(rig));
        }
    });
}
