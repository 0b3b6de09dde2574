//! Reservations that give back their idle GPUs, and keep the rest.

use std::io::Read;
use std::os::unix::fs::fchown;

use hostler_api::Lease;
use hostler_core::{LeaseId, LeaseState};
use rustix::process::Signal;

use crate::rig::*;

const OFTEN: &str = "health.interval = '20ms'";
const RECLAIM: &str = "idle = { window = '400ms', action = 'reclaim', grace = '300ms' }";

fn reservation(rig: &Rig) -> Lease {
    rig.status().leases.remove(0)
}

/// Waits until the reservation has this many devices, and returns their indexes.
#[track_caller]
fn keeps(rig: &Rig, count: usize) -> Vec<usize> {
    let status = rig.until("it has given back", |it| it.leases[0].devices.len() == count);
    let is_kept = |&at: &usize| status.leases[0].devices.contains(&status.devices[at].id);
    (0..status.devices.len()).filter(is_kept).collect()
}

#[track_caller]
fn until_warned(rig: &Rig, text: &str) {
    rig.until(text, |status| status.leases[0].warnings.iter().any(|it| it.contains(text)));
}

#[test]
fn idle_gpus_go_to_a_waiter_and_the_fence_and_the_variables_follow() {
    on(V2, |rig| {
        let nodes = rig.fence_clients().configure(OFTEN).start().nodes();
        let (shell, (mut master, terminal)) = (rig.login(Some(ALICE)), pseudo_terminal());
        fchown(&terminal, Some(ALICE), None).unwrap();
        let mut reserve = rig.shell(Some(ALICE), "hostler reserve --device 1,2,3");
        Ran::of(reserve.stderr(terminal)).succeeded();
        let [worker, notebook] = [(); 2].map(|()| shell.detach("sleep 600"));
        rig.compute(2, worker, "--utilisation 90%");
        rig.compute(1, notebook, "--utilisation 0% --memory 1GiB");
        let waiter = rig.submit_as(Some(BOB), "--device 1,3");

        rig.configure(RECLAIM).save_config();
        assert_eq!(waiter.opens(&nodes), [1, 3]);
        assert_eq!((keeps(rig, 1), shell.opens(&nodes)), (vec![2], vec![2]));
        assert_eq!([worker, notebook].map(is_alive), [true, false]);
        assert_eq!(reservation(rig).wants, "gpu 2");
        let mut shown = Vec::new();
        until("the terminal is told before and after", || {
            // It fails once there is no more to read.
            let _ = master.read_to_end(&mut shown);
            let shown = String::from_utf8_lossy(&shown);
            shown.contains("it gives back gpu 1 and gpu 3 in") && shown.contains("reserve --show 1")
        });
        let variables =
            "eval \"$(hostler reserve --show 2>/dev/null)\"; echo $CUDA_VISIBLE_DEVICES";
        assert_eq!(shell.ask(variables), "0");
        signal(worker, Signal::KILL);
    });
}

#[test]
fn gpu_stays_while_a_job_or_a_command_has_it_together_with_one_in_use() {
    on(NEW_V2, |rig| {
        let shell = rig.configure(OFTEN).start().login(Some(ALICE));
        rig.hostler_as(ALICE, "reserve --device 0,1,2,3").succeeded();
        let job = rig.run_as(ALICE, "--lease 1");
        let sibling: i32 = shell.ask("sleep 600 >/dev/null 2>&1 & echo $!").parse().unwrap();
        rig.compute(0, shell.pid(), "--utilisation 90%");
        rig.compute(1, shell.pid(), "--utilisation 0%");
        rig.compute(2, sibling, "--utilisation 0%");
        rig.configure(RECLAIM).save_config();
        until_warned(rig, "it keeps gpu 1, gpu 2 and gpu 3 while a job runs on the reservation");
        rig.until_measured_again(&job);

        drop(job.started());
        assert_eq!(keeps(rig, 3), [0, 1, 2]);
        until_warned(rig, "it keeps gpu 1 and gpu 2 while a command");
        rig.compute(1, shell.pid(), "--stop");
        assert_eq!(keeps(rig, 2), [0, 2]);
        assert!(is_alive(sibling) && is_alive(shell.pid()));
        signal(sibling, Signal::KILL);
    });
}

#[test]
fn teardown_outlasts_the_daemon_and_spares_a_process_that_turns_to_a_kept_gpu() {
    on(NEW_V2, |rig| {
        rig.configure(OFTEN).configure("leases.kill-after = '1h'");
        let shell = rig.start().login(Some(ALICE));
        rig.hostler_as(ALICE, "reserve --device 0,1").succeeded();
        let worker = shell.detach("sleep 600");
        shell.ask("trap '' TERM");
        rig.compute(0, worker, "--utilisation 90%");
        rig.compute(1, shell.pid(), "--utilisation 0%");
        let waiter = rig.submit("--device 1");
        rig.configure(RECLAIM).save_config();
        let blocked = |rig: &Rig, outside: bool| {
            rig.until("the process keeps the device", |status| {
                let split = status.leases.iter().find(|it| it.id == LeaseId(3));
                split.is_some_and(|it| it.blockers.iter().any(|it| it.outside == outside))
            })
        };
        blocked(rig, false);
        rig.compute(0, shell.pid(), "--utilisation 5%");
        blocked(rig, true);

        rig.stop(Signal::KILL);
        let status =
            blocked(rig.reconfigure("kill-after = '1h'", "kill-after = '0s'").start(), true);
        let leases = status.leases.iter().map(|it| (it.state, it.devices.len()));
        let expected =
            [(LeaseState::Active, 1), (LeaseState::Waiting, 0), (LeaseState::Releasing, 1)];
        assert_eq!(Vec::from_iter(leases), expected);
        rig.compute(1, shell.pid(), "--stop");
        drop([waiter, shell].map(Job::started));
        signal(worker, Signal::KILL);
    });
}

#[test]
fn use_of_a_given_gpu_is_reported_once_and_containers_no_longer_get_it() {
    on(NEW_V2, |rig| {
        let shell =
            rig.configure(OFTEN).configure("containers.spec-dir = 'cdi'").start().login(None);
        rig.hostler("reserve --device 0,1").succeeded();
        let folder = rig.path("cdi");
        let spec = || {
            let files = std::fs::read_dir(&folder).unwrap().flatten().map(|it| it.path());
            let mut of_lease = files.filter(|it| it.to_string_lossy().contains("lease.1"));
            of_lease.find_map(|it| std::fs::read_to_string(it).ok()).unwrap_or_default()
        };
        let ids = rig.device_ids();
        assert!(spec().contains(&ids[1]));
        rig.compute(0, shell.pid(), "--utilisation 90%");
        rig.compute(1, shell.pid(), "--utilisation 90%");
        rig.until("it has worked", |status| status.leases[0].usage[1].used_seconds > 0.1);
        rig.compute(1, shell.pid(), "--stop");
        let used = reservation(rig).usage[1].used_seconds;
        rig.configure(RECLAIM).save_config();
        assert!(rig.outcome(LeaseId(2)).contains("was reclaimed"));
        until("the spec has only the kept GPU", || {
            spec().contains(&ids[0]) && !spec().contains(&ids[1])
        });

        let rows = |by: &str| rig.hostler(&format!("usage --by {by} --json")).json()["rows"].take();
        assert_eq!(rows("user")[0]["leases"], 1);
        let devices = rows("device");
        let row =
            |id: &str| devices.as_array().unwrap().iter().find(|it| it["name"] == id).unwrap();
        let seconds = |id, field: &str| row(id)[field].as_f64().unwrap() * 3600.0;
        assert!((seconds(&ids[1], "used_hours") - used).abs() < 1e-6);
        assert!(seconds(&ids[1], "held_hours") < seconds(&ids[0], "held_hours"));
        assert_eq!(row(&ids[1])["leases"], 1);
    });
}
