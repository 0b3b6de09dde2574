//! `hostler backup` and `hostler restore`, and copies that are put back by hand.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::rig::*;

const RESTORE: &str = "restore copy.db --state-dir state";

pub fn drained(rig: &Rig) -> Vec<usize> {
    let devices = rig.status().devices.into_iter().enumerate();
    devices.filter_map(|(at, device)| device.drain.map(|_| at)).collect()
}

/// The folders of what has been replaced or set aside.
pub fn kept(rig: &Rig) -> Vec<PathBuf> {
    let entries = fs::read_dir(rig.path("state")).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.to_string_lossy().contains("/replaced-")).collect()
}

/// Enough to spread the store over other pages than a copy's.
fn grow(rig: &Rig) {
    for _ in 0..40 {
        let id = rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 1}}"#).1["id"].clone();
        assert_eq!(rig.http("DELETE", &format!("/v1/leases/{id}"), "").0, 200);
    }
}

fn next_id(rig: &Rig) -> u64 {
    rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 0}}"#).1["id"].as_u64().unwrap()
}

#[test]
fn restore_names_the_bookings_and_the_maintenance_that_it_changes() {
    on(ANY, |rig| {
        rig.start().hostler("reserve --gpus 1 --at 'in 2h'").succeeded();
        rig.hostler("maintenance schedule --at 'in 30h' --for 1h").succeeded();
        rig.hostler("backup copy.db").succeeded();
        rig.hostler("maintenance cancel").succeeded();
        rig.hostler("reserve --gpus 1 --at 'in 3h'").succeeded();
        rig.stop(Signal::TERM);
        let said = rig.hostler(RESTORE).succeeded().stderr;
        assert!(said.contains("the booking of lease 2 (") && !said.contains("lease 1"), "{said}");
        assert!(said.contains("maintenance is scheduled from "), "{said}");
    });
}

#[test]
fn backup_of_a_running_daemon_is_restored_after_a_crash_and_the_old_store_is_kept() {
    on(ANY, |rig| {
        let job = rig.start().run("--device 0");
        rig.hostler("drain 1").succeeded();
        rig.hostler("backup copy.db").succeeded();
        assert_eq!(rig.path("copy.db").metadata().unwrap().mode() & 0o777, 0o600);
        grow(rig);
        rig.hostler("drain 2").succeeded();
        rig.hostler("restore copy.db").failed(1, "the daemon is running");
        rig.hostler(RESTORE).failed(1, "another daemon is using the state folder");

        rig.stop(Signal::KILL);
        rig.hostler("restore copy.db").failed(1, "name the folder with --state-dir");
        rig.hostler(RESTORE).succeeded();
        assert_eq!(drained(rig.start()), [1]);
        assert_eq!(rig.lease_of(&job).devices.len(), 1);
        assert_eq!(next_id(rig), 42);

        rig.stop(Signal::TERM);
        let old = kept(rig).pop().unwrap().join("hostler.db");
        rig.hostler(&format!("restore {} --state-dir state", old.display())).succeeded();
        assert_eq!(drained(rig.start()), [1, 2]);
    });
}

#[test]
fn backup_without_a_daemon_has_what_a_crash_left_in_the_log_and_replaces_only_a_backup() {
    on(ANY, |rig| {
        rig.start().hostler("backup copy.db --state-dir state").succeeded();
        rig.hostler("drain 3").succeeded();
        rig.stop(Signal::KILL);
        rig.hostler("backup copy.db --state-dir state").succeeded();
        for file in [STORE, "hostler.toml", "state"] {
            rig.hostler(&format!("backup {file} --state-dir state")).failed(1, "is not a backup");
        }
        let files = || fs::read_dir(rig.path("")).unwrap().count();
        let before = files();
        rig.hostler("backup other.db --state-dir nowhere").failed(1, "nowhere/hostler.db");
        assert_eq!(files(), before);

        fs::remove_dir_all(rig.path("state")).unwrap();
        rig.hostler(RESTORE).succeeded();
        assert_eq!(drained(rig.start()), [3]);
    });
}

#[test]
fn only_admins_get_a_backup() {
    on(NEW_V2, |rig| {
        rig.start().put("open/file", "", 0o644);
        std::os::unix::fs::chown(rig.path("open"), Some(ALICE), None).unwrap();
        rig.hostler_as(ALICE, "backup open/copy.db").failed(1, "only root or the admin group");
        assert_eq!(fs::read_dir(rig.path("open")).unwrap().count(), 1);
    });
}

#[test]
fn copy_that_is_damaged_or_no_store_replaces_nothing_and_a_sound_one_replaces_a_damaged_store() {
    on(ANY, |rig| {
        grow(rig.start());
        rig.hostler("drain 4").succeeded();
        rig.hostler("backup sound.db").succeeded();
        rig.stop(Signal::TERM);
        let [sound, store] = ["sound.db", STORE].map(|file| fs::read(rig.path(file)).unwrap());
        let last_page_zeroed = [&sound[..sound.len() - 4096], &[0; 4096]].concat();
        for (copy, why) in [
            (&sound[..sound.len() / 2], "it is damaged"),
            (&last_page_zeroed, "it is damaged"),
            (b"text", "cannot restore copy.db"),
            (b"", "it is not Hostler's"),
        ] {
            rig.put("copy.db", copy, 0o600);
            rig.hostler(RESTORE).failed(1, why);
            assert!(fs::read(rig.path(STORE)).unwrap() == store && kept(rig).is_empty());
        }
        fs::write(rig.path(STORE), &store[..store.len() / 2]).unwrap();
        Ran::of(&mut rig.daemon()).failed(1, "`hostler restore FILE`");
        rig.hostler("restore sound.db --state-dir state").succeeded();
        assert_eq!(drained(rig.start()), [4]);
    });
}

#[test]
fn restore_waits_for_the_jobs_and_reservations_that_the_copy_does_not_know() {
    on(ANY, |rig| {
        rig.start().hostler("backup copy.db").succeeded();
        let mut job = rig.run("--gpus 4");
        rig.hostler("reserve --gpus 1").succeeded();
        rig.stop(Signal::KILL);
        rig.hostler(RESTORE).failed(1, "it does not know lease 1 (");
        job.kill();
        job.ended();
        rig.hostler(RESTORE).failed(1, "it does not know lease 2 (");
        rig.start().hostler("release 2").succeeded();
        rig.stop(Signal::TERM);
        rig.hostler(RESTORE).succeeded();
        assert_eq!(next_id(rig.start()), 3);
    });
}

/// A device `own` whose clean-up fails, which shows that it was made.
fn with_failing_clean_up(rig: &mut Rig) -> &mut Rig {
    rig.add_unruly_device("clean-up = 'fail'").start()
}

#[test]
fn restore_keeps_a_clean_up_that_is_owed_and_a_fault_from_after_the_backup() {
    on(ANY, |rig| {
        with_failing_clean_up(rig).hostler("backup copy.db").succeeded();
        let mut job = rig.run("--device own");
        rig.stop(Signal::TERM);
        job.kill();
        job.ended();
        // The first time the clean-up is owed, and the second time it has failed.
        for _ in 0..2 {
            rig.hostler(RESTORE).succeeded();
            rig.start().until("it is unhealthy", |status| {
                status.devices.get(8).is_some_and(|device| device.remedy.is_some())
            });
            let refused = rig.hostler("run --device own --no-wait -- true");
            refused.failed(125, "it was not cleaned after lease 1");
            rig.stop(Signal::TERM);
        }
    });
}

#[test]
fn restore_keeps_the_time_that_leases_were_given_after_the_backup() {
    on(ENFORCING, |rig| {
        rig.start().hostler("reserve --gpus 1 --for 1h").succeeded();
        let mut job = rig.run("--gpus 1 --time 1h");
        rig.hostler("backup copy.db").succeeded();
        let limits = |rig: &Rig| Vec::from_iter(rig.status().leases.iter().map(|it| it.time_ms));
        rig.hostler("extend 1 --by 1h").succeeded();
        rig.hostler("extend 2 --by 2h").succeeded();
        rig.stop(Signal::TERM);
        rig.hostler(RESTORE).succeeded();
        assert_eq!(limits(rig.start()), [Some(7_200_000), Some(10_800_000)]);

        rig.stop(Signal::TERM);
        job.kill();
        job.ended();
        rig.reboot().start().hostler("extend 1 --by 2h").succeeded();
        rig.stop(Signal::TERM);
        rig.hostler(RESTORE).succeeded();
        assert_eq!(limits(rig.start()), [Some(14_400_000)]);
    });
}

#[test]
fn log_of_a_crash_is_not_played_over_a_copy_that_was_put_back_by_hand() {
    on(ANY, |rig| {
        rig.start().hostler("drain 1").succeeded();
        rig.hostler("backup copy.db").succeeded();
        rig.stop(Signal::TERM);
        fs::copy(rig.path(STORE), rig.path("plain.db")).unwrap();
        for (earlier, copy) in ["plain.db", "copy.db"].into_iter().enumerate() {
            grow(rig.start());
            let last = next_id(rig);
            until("the last lease is noted", || {
                let note = fs::read_to_string(rig.path("socket.last-lease"));
                note.is_ok_and(|note| note.ends_with(&format!(" {last}")))
            });
            rig.hostler("drain 2").succeeded();
            rig.stop(Signal::KILL);
            fs::copy(rig.path(copy), rig.path(STORE)).unwrap();
            assert_eq!(drained(rig.start()), [1]);
            assert!(next_id(rig) > last);
            assert_eq!(kept(rig).len(), earlier + 1);
            rig.hostler("backup checked.db").succeeded();
            rig.stop(Signal::TERM);
        }
        rig.logged("hostler.db-wal does not belong to the hostler.db beside it");
    });
}

#[test]
fn log_that_a_crash_of_0_1_0_left_is_played() {
    on(ANY, |rig| {
        let old = rusqlite::Connection::open(rig.put("old/hostler.db", "", 0o600)).unwrap();
        old.execute_batch("PRAGMA journal_mode = WAL").unwrap();
        old.execute_batch(include_str!("../released/0.1.0/store.sql")).unwrap();
        let count = "SELECT count(*) FROM events";
        let events: usize = old.query_row(count, [], |row| row.get::<_, u32>(0)).unwrap() as usize;
        for name in ["hostler.db", "hostler.db-wal"] {
            let bytes = fs::read(rig.path(&format!("old/{name}"))).unwrap();
            rig.put(&format!("state/{name}"), bytes, 0o600);
        }
        let found = rig.start().http("GET", "/v1/events?after=0&limit=1000", "").1;
        assert!(events > 20 && found.as_array().unwrap().len() > events && kept(rig).is_empty());
        assert_eq!(found[0]["id"], 1);
    });
}
