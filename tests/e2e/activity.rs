//! Processes that compute without a lease, and what leases really use.

mod giving_back;
mod idle;
mod shares;

use hostler_api::{Occupant, Status};
use hostler_core::LeaseState;
use rustix::process::Signal;

use crate::rig::*;

fn occupants(status: &Status, device: usize) -> Vec<i32> {
    status.devices[device].occupants.iter().map(|occupant| occupant.pid).collect()
}

/// With the fake library's line for a process on GPU 0.
fn listing(pid: i32) -> [FakeGpu; 1] {
    [gpu("a", 1, 0).with(&format!("process {pid} 100"))]
}

#[test]
fn occupied_device_is_named_passed_over_and_served_when_its_process_ends() {
    on(NEW_V2, |rig| {
        // So that nothing but the end of the process can free the device.
        rig.configure("health.interval = '1d'\ndiscovery.interval = '1d'").start();
        let mut outsider = rig.login(Some(BOB));
        rig.compute(0, outsider.pid(), "");
        let (user, program) = (Some(BOB.to_string()), Some("sh".into()));
        assert_eq!(
            rig.status().devices[0].occupants,
            [Occupant { pid: outsider.pid(), user, program }]
        );
        let said = format!("occupied without a lease by process {} (sh, {BOB})", outsider.pid());
        assert!(rig.status_text().contains(&format!("gpu 0 is {said}")));

        let others = rig.run("--gpus 7 --no-wait");
        assert_eq!(others.opens(&rig.nodes()), [1, 2, 3, 4, 5, 6, 7]);
        let waiter = rig.submit("--gpus 1");
        assert_eq!(rig.lease_of(&waiter).state, LeaseState::Waiting);
        waiter.await_stderr(&format!("gpu 0 is {said}"));
        outsider.kill();
        assert_eq!(waiter.opens(&rig.nodes()), [0]);
        let events = rig.hostler("events").stdout;
        assert!(events.contains(&said) && events.contains("gpu 0 is no longer occupied"));
    });
}

#[test]
fn grant_avoids_work_that_began_after_the_last_round() {
    on(NEW_V2, |rig| {
        rig.configure("health.interval = '1d'\ndiscovery.interval = '1d'").use_fake_nvml();
        rig.plug_in(&[gpu("a", 1, 0)]).start();
        let free = r#"{"resources": {"gpu": 1}}"#;
        until("it is counted", || rig.http("POST", "/v1/placements", free).0 == 200);
        let outsider = rig.login(Some(BOB));
        rig.plug_in(&listing(outsider.pid()));
        rig.hostler("run --gpus 1 --no-wait -- true").failed(75, "is occupied without a lease");
    });
}

#[test]
fn first_grant_after_a_start_already_avoids_running_work() {
    on(ANY, |rig| {
        let outsider = rig.start().login(None);
        rig.compute(0, outsider.pid(), "--utilisation 0% --no-figures");
        let waiter = rig.submit("--device 0");
        rig.stop(Signal::KILL);
        assert_eq!(rig.launch().lease_of(&waiter).state, LeaseState::Waiting);
        assert_eq!(occupants(&rig.status(), 0), [outsider.pid()]);
        rig.compute(0, outsider.pid(), "--stop");
        waiter.started();
    });
}

#[test]
fn jobs_processes_are_its_own_on_its_device_and_strangers_on_another() {
    on(EVERY, |rig| {
        let (job, outsider) = (rig.start().run("--device 1"), rig.login(None));
        let child = job.detach("sleep 600");
        rig.compute(1, job.pid(), "--utilisation 25% --memory 1GiB");
        rig.compute(1, child, "--utilisation 50% --memory 2GiB");
        assert_eq!(
            (occupants(&rig.status(), 1), rig.lease_of(&job).usage[0].utilisation),
            (vec![], Some(0.75))
        );

        rig.compute(1, outsider.pid(), "--utilisation 10% --memory 4GiB");
        rig.compute(2, child, "");
        let (status, lease) = (rig.status(), rig.lease_of(&job));
        assert_eq!([occupants(&status, 1), occupants(&status, 2)], [[outsider.pid()], [child]]);
        assert_eq!(status.devices[1].readings["utilisation"], 0.85);
        assert_eq!(
            (lease.usage[0].utilisation, lease.usage[0].memory),
            (Some(0.75), Some(3 << 30))
        );
        assert!(lease.warnings.iter().any(|warning| warning.starts_with("gpu 1 is occupied")));
        drop(job);
        rig.until_idle();
    });
}

#[test]
fn peak_memory_outlasts_a_restart_and_is_stored_when_a_short_job_ends() {
    on(ANY, |rig| {
        let job = rig.start().run("--device 1");
        rig.compute(1, job.pid(), "--memory 3GiB");
        rig.compute(1, job.pid(), "--memory 1GiB");
        rig.stop(Signal::TERM);
        let lease = rig.start().lease_when(&job, |lease| lease.usage[0].memory.is_some());
        let used = &lease.usage[0];
        assert_eq!((used.memory, used.peak_memory), (Some(1 << 30), Some(3 << 30)));

        rig.hostler("run --device 0 -- sh -c 'hostler sim use 0 --pid $$ --memory 2GiB'");
        rig.outcome(hostler_core::LeaseId(2));
        let query = "SELECT peak_memory FROM uses WHERE lease = 2";
        assert_eq!(rig.open_store().query_row(query, [], |row| row.get(0)), Ok(2_i64 << 30));
    });
}

#[test]
fn jobs_that_come_and_go_are_never_taken_for_strangers() {
    on(&[Kernel::V2, Kernel::V1], |rig| {
        rig.configure("health.interval = '10ms'").start();
        for _ in 0..10 {
            rig.hostler("run --device 0 -- sh -c 'hostler sim use 0 --pid $$'").succeeded();
        }
        rig.until_idle();
        let events = rig.hostler("events").stdout;
        assert!(events.contains("lease 10") && !events.contains("occupied"), "{events}");
    });
}

#[test]
fn monitor_occupies_a_device_only_where_the_driver_lists_no_processes() {
    on(NEW_V2, |rig| {
        let _terminal = rig.use_fake_nvml().make_openable_node();
        let monitor = rig.login(Some(BOB));
        monitor.hold_open(&rig.nvidia(0));
        rig.configure("health.interval = '50ms'").plug_in(&[gpu("a", 1, 0)]).start();
        rig.hostler("run --gpus 1 --no-wait -- true").succeeded();
        rig.until_idle();

        rig.plug_in(&[gpu("a", 1, 0).with(UNLISTED)]);
        rig.until("it counts", |status| occupants(status, 0) == [monitor.pid()]);
        let waiter = rig.submit("--gpus 1");
        assert_eq!(rig.lease_of(&waiter).state, LeaseState::Waiting);
        assert_eq!(monitor.ask("exec 7<&-"), "");
        waiter.started();
    });
}

#[test]
fn process_that_the_daemon_cannot_see_occupies_and_a_system_service_does_not() {
    on(NEW_V2, |rig| {
        // The largest pid there can be.
        let (hidden, service) = ((1 << 22) - 1, rig.login(None));
        let program = std::fs::read_link(format!("/proc/{}/exe", service.pid())).unwrap();
        rig.configure(&format!("isolation.system-services = [{:?}]", program.file_name().unwrap()));
        rig.configure("health.interval = '50ms'").use_fake_nvml().plug_in(&listing(hidden)).start();
        assert_eq!(
            rig.status().devices[0].occupants,
            [Occupant { pid: hidden, user: None, program: None }]
        );
        let refused = rig.hostler("run --gpus 1 --no-wait -- true").stderr;
        assert!(refused.contains(&format!("{hidden} (not visible to the daemon)")), "{refused}");

        rig.plug_in(&listing(service.pid())).run("--gpus 1");
        let namesake = rig.login(Some(ALICE));
        rig.plug_in(&listing(namesake.pid()));
        rig.until("a user's counts", |status| occupants(status, 0) == [namesake.pid()]);
    });
}

#[test]
fn use_is_tallied_without_figures_by_process_and_outlasts_the_daemon_and_the_lease() {
    on(ANY, |rig| {
        let job = rig.configure("health.interval = '20ms'").start().run("--device 0");
        rig.compute(0, job.pid(), "--utilisation 50% --no-figures");
        let tally = |more_than: f64| {
            rig.lease_when(&job, |lease| lease.usage[0].used_seconds > more_than).usage.remove(0)
        };
        let first = tally(0.0);
        let later = tally(first.used_seconds + 0.2);
        let measured = later.measured_seconds - first.measured_seconds;
        assert!((later.used_seconds - first.used_seconds - measured / 2.0).abs() < 1e-6);
        let usage = &rig.http("GET", "/v1/leases", "").1[0]["usage"][0];
        assert_eq!([usage.get("utilisation"), usage.get("memory")], [None, None]);

        rig.stop(Signal::TERM);
        let resumed = rig.start().lease_of(&job).usage.remove(0).used_seconds;
        assert!(resumed >= later.used_seconds);
        rig.lease_when(&job, |lease| lease.usage[0].used_seconds > resumed);
        drop(job);
        rig.until_idle();
        let store = rig.open_store();
        let stored = store
            .query_row("SELECT used FROM uses WHERE lease = 1", [], |row| row.get::<_, f64>(0));
        assert!(stored.unwrap() > resumed);
    });
}

#[test]
fn work_that_no_hardware_could_do_is_refused() {
    on(ANY, |rig| {
        let pid = std::process::id();
        rig.start();
        for (flags, code, why) in [
            (format!("0 --pid {pid} --utilisation 60"), 2, "from 0% to 100%, including the % sign"),
            (format!("0 --pid {pid} --utilisation 101%"), 2, "from 0% to 100%"),
            (format!("0 --pid {pid} --memory 1TiB"), 1, "MiB of memory free"),
            (format!("9 --pid {pid}"), 1, "no device has"),
            ("0 --pid 0".into(), 1, "there is no process 0"),
        ] {
            rig.hostler(&format!("sim use {flags}")).failed(code, why);
        }
        assert!(rig.status().devices[0].occupants.is_empty());
    });
}
