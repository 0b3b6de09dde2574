//! What `/metrics` says of devices, leases and queues.

mod format;
mod plugins;

use std::time::{Instant, UNIX_EPOCH};

use crate::nvidia::{TWO_INSTANCES, make_capabilities};
use crate::rig::*;

const SHARING: &str = "sharing.allow = true";
const GIB: f64 = (1 << 30) as f64;

#[track_caller]
fn totals(scrape: &Scrape, of: &str) -> [f64; 3] {
    let total = |what| scrape.sum(&format!("resource_{what}_devices {of}")).unwrap();
    ["capacity", "allocated", "available"].map(total)
}

#[test]
fn totals_follow_leases_shares_faults_drains_strangers_and_maintenance() {
    on(ANY, |rig| {
        rig.configure(SHARING).configure("devices.exclude = [7]").start();
        let gpus = || totals(&rig.scrape(), "resource=nvidia.com/gpu class=gpu");
        assert_eq!(gpus(), [7.0, 0.0, 7.0]);
        let (pair, _share) = (rig.run("--device 0,1"), rig.run("--device 2 --share 0.25"));
        pair.ask("hostler run --gpus 1 -- sleep 600 >/dev/null &");
        rig.until("the inner lease is listed", |status| status.leases.len() == 3);
        assert_eq!(gpus(), [7.0, 2.25, 4.75]);

        rig.hostler("sim fault 3 lost").succeeded();
        rig.hostler("drain 0").succeeded();
        let stranger = rig.login(None);
        rig.compute(4, stranger.pid(), "");
        assert_eq!(gpus(), [5.0, 2.25, 2.75]);
        let scrape = rig.scrape();
        scrape.has(&[
            ("device_state index=0 state=drained", 1.0),
            ("device_state index=3 state=unhealthy", 1.0),
            ("device_state index=4 state=occupied", 1.0),
            ("device_state index=7 state=excluded", 1.0),
            ("resource_devices state=usable", 4.0),
            ("device_allocated_ratio index=2", 0.25),
            ("lease_held_ratio", 2.25),
            ("queue_held_devices", 2.25),
            ("leases state=active", 2.0),
        ]);
        let line = "\nhostler_devices{resource=\"nvidia.com/gpu\",health=\"healthy\"} 7\n";
        assert!(scrape.text.contains(line), "{}", scrape.text);

        rig.hostler("maintenance begin").succeeded();
        assert_eq!(gpus(), [0.0, 2.25, 0.0]);
        rig.scrape().has(&[("maintenance", 1.0)]);
    });
}

#[test]
fn two_jobs_on_one_gpu_each_read_their_own_use_or_nothing() {
    on(ANY, |rig| {
        rig.configure(SHARING).start();
        let [light, heavy] = [(); 2].map(|()| rig.run("--device 0 --share 0.5"));
        rig.compute(0, light.pid(), "--utilisation 10% --memory 1GiB");
        rig.compute(0, heavy.pid(), "--utilisation 60% --memory 2GiB");
        rig.scrape().has(&[
            ("device_utilisation_ratio index=0", 0.7),
            ("resource_utilisation_ratio", 0.7 / 8.0),
            ("lease_utilisation_ratio lease=1", 0.1),
            ("lease_utilisation_ratio lease=2", 0.6),
            ("lease_memory_used_bytes lease=2", 2.0 * GIB),
            ("lease_memory_booked_bytes lease=2", 16.0 * GIB),
        ]);

        rig.compute(0, light.pid(), "--utilisation 10% --no-figures");
        rig.compute(0, heavy.pid(), "--utilisation 60% --no-figures");
        rig.scrape()
            .has(&[("device_utilisation_ratio index=0", 0.7), ("lease_held_ratio", 1.0)])
            .lacks(&["lease_utilisation_ratio", "lease_memory_used_bytes"]);
    });
}

#[test]
fn every_vendors_resource_has_its_totals_and_one_with_no_capacity_spoils_none() {
    on(ANY, |rig| {
        rig.simulate("mixed").configure("devices.exclude = ['nic']").start();
        let _job = rig.run("--resource amd.com/gpu=1");
        let scrape = rig.scrape();
        assert_eq!(totals(&scrape, "class=nic"), [0.0; 3]);
        assert_eq!(totals(&scrape, "resource=amd.com/gpu"), [2.0, 1.0, 1.0]);
        assert_eq!(totals(&scrape, "class=gpu"), [6.0, 1.0, 5.0]);
        scrape.has(&[("resource_measured_devices class=nic", 0.0)]);
        scrape.lacks(&["resource_utilisation_ratio class=nic"]);
        assert!(scrape.samples.iter().all(|sample| sample.value.is_finite()));
    });
}

#[test]
fn partitions_count_in_place_of_their_card() {
    on(NEW_V2, |rig| {
        let extra = format!("memory 40960\npower 70500\n{TWO_INSTANCES}");
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0).with(&extra), gpu("b", 2, 1)]);
        make_capabilities(rig, 0);
        let _job = rig.start().run("--device MIG-x");
        let scrape = rig.scrape();
        assert_eq!(totals(&scrape, "class=mig"), [2.0, 1.0, 1.0]);
        assert_eq!(totals(&scrape, "class=gpu"), [1.0, 0.0, 1.0]);
        scrape.has(&[
            ("devices", 3.0),
            ("device_state device=GPU-a state=partitioned", 1.0),
            ("device_allocated_ratio", 1.0),
            ("device_memory_size_bytes", 20.0 * GIB),
            ("device_power_watts device=GPU-a", 70.5),
        ]);
    });
}

#[test]
fn scrape_is_answered_while_the_driver_hangs_and_that_gpus_readings_go() {
    on(NEW_V2, |rig| {
        let marker = rig.path("hang");
        let warm =
            |extra: String, gpu| FakeGpu { extra: format!("temperature 40\n{extra}"), ..gpu };
        let a = warm(format!("hang {}", marker.display()), gpu("a", 1, 0));
        rig.use_fake_nvml().plug_in(&[a, warm(String::new(), gpu("b", 2, 1))]);
        rig.configure("health.interval = '50ms'").start();
        rig.scrape_when("device_temperature_celsius", 80.0).lacks(&["device_power_watts"]);

        std::fs::write(&marker, "").unwrap();
        until("a call hangs", || !std::fs::read(&marker).unwrap().is_empty());
        rig.scrape_when("devices health=unhealthy", 1.0)
            .has(&[("device_temperature_celsius device=GPU-b", 40.0)])
            .lacks(&["device_temperature_celsius device=GPU-a"]);
    });
}

#[test]
fn queue_shows_its_limits_its_waiters_and_what_became_of_its_leases() {
    on(ANY, |rig| {
        rig.configure("queues.lab = { guaranteed = { gpu = 2 }, maximum = { gpu = 4 } }");
        let holder = rig.configure(SHARING).start().run("--queue lab --gpus 4");
        let waiters = ["--gpus 1", "--gpus 2 --share 0.25", "--gpu-memory 8GiB", "--device 7"]
            .map(|flags| rig.submit(&format!("--queue lab {flags}")));
        rig.hostler("run --queue lab --gpus 1 --wait 10ms -- true").failed(75, "");
        let waiting = rig.scrape_when("leases_ended_total queue=lab outcome=timed-out", 1.0);
        waiting.has(&[
            ("queue_guaranteed_devices queue=lab key=gpu", 2.0),
            ("queue_maximum_devices queue=lab key=gpu", 4.0),
            ("queue_counted_devices queue=lab key=gpu", 4.0),
            ("queue_wanted_devices queue=lab class=gpu", 2.75),
            ("leases queue=lab state=waiting", 4.0),
            ("lease_wait_seconds_count queue=lab", 1.0),
            ("queue_held_devices queue=default", 0.0),
            ("queue_longest_wait_seconds queue=default", 0.0),
        ]);
        let waited = waiting.sum("queue_longest_wait_seconds queue=lab").unwrap();

        drop(holder);
        let _jobs = waiters.map(Job::started);
        let served = rig.scrape();
        served.lacks(&["lease_held_ratio lease=1"]).has(&[
            ("leases_ended_total outcome=exited", 1.0),
            ("lease_wait_seconds_count queue=lab", 5.0),
            ("lease_allocation_seconds_count", 5.0),
            ("queue_wanted_devices", 0.0),
        ]);
        assert!(waited > 0.0 && served.sum("lease_wait_seconds_sum").unwrap() > waited);
    });
}

#[test]
fn queues_use_outlasts_its_leases_and_an_idle_one_is_marked() {
    on(ANY, |rig| {
        rig.configure(QUICK_IDLE).configure(SHARING).start();
        let job = rig.run("--device 0 --share 0.5");
        rig.scrape_when("lease_idle lease=1", 1.0).has(&[("queue_used_seconds_total", 0.0)]);
        rig.compute(0, job.pid(), "--utilisation 40%");
        rig.lease_when(&job, |lease| lease.usage[0].used_seconds > 0.1);
        let scrape = rig.scrape();
        let of_lease = |what| scrape.sum(&format!("lease_{what}_seconds_total")).unwrap();
        scrape.has(&[
            ("lease_idle", 0.0),
            ("queue_used_seconds_total", of_lease("used")),
            ("queue_measured_seconds_total", of_lease("measured") / 2.0),
        ]);

        drop(job);
        let after = rig.scrape_when("leases_ended_total", 1.0);
        assert!(after.sum("queue_used_seconds_total").unwrap() >= of_lease("used"));
    });
}

#[test]
fn booking_is_no_waiter_even_when_it_is_late() {
    on(ANY, |rig| {
        let holder = rig.move_clock(0).start().run("--device 0");
        rig.scrape().lacks(&["maintenance_start_timestamp_seconds"]);
        rig.hostler("reserve --device 0 --at 'in 1h' --for 4h").succeeded();
        rig.hostler("maintenance schedule --at 'in 9h'").succeeded();
        let start = rig.status().scheduled_maintenance.unwrap().start;
        rig.scrape().lacks(&["maintenance_end_timestamp_seconds"]).has(&[
            ("leases state=booked", 1.0),
            ("queue_late_bookings", 0.0),
            ("maintenance", 0.0),
            (
                "maintenance_start_timestamp_seconds",
                start.duration_since(UNIX_EPOCH).unwrap().as_secs_f64(),
            ),
        ]);

        rig.move_clock(2 * 3600).scrape_when("queue_late_bookings", 1.0).has(&[
            ("leases state=waiting", 0.0),
            ("queue_longest_wait_seconds", 0.0),
            ("queue_wanted_devices", 0.0),
        ]);
        drop(holder);
        rig.scrape_when("leases state=booked", 0.0).has(&[
            ("leases state=active", 1.0),
            ("queue_late_bookings", 0.0),
            ("lease_wait_seconds_count", 1.0),
        ]);
    });
}

#[test]
fn preemption_is_counted_with_the_device_seconds_that_it_ended() {
    on(ANY, |rig| {
        rig.configure("preemption.min-run-time = '1s'\nqueues.urgent.priority = 10").start();
        rig.hostler("run --gpus 8 --preemptible -- true").succeeded();
        rig.scrape_when("leases_ended_total", 1.0).has(&[("queue_preempted_seconds_total", 0.0)]);
        let began = Instant::now();
        let _victim = rig.run("--gpus 8 --preemptible");
        let _urgent = rig.run("--gpus 1 --queue urgent");
        let scrape = rig.scrape_when("leases_ended_total queue=default outcome=preempted", 1.0);
        let ended = scrape.sum("queue_preempted_seconds_total queue=default").unwrap();
        assert!((8.0..8.0 * began.elapsed().as_secs_f64()).contains(&ended), "{ended}");
    });
}

#[test]
fn configuration_that_is_not_in_force_is_flagged() {
    on(ANY, |rig| {
        let base = rig.start().config.clone();
        rig.scrape().has(&[("config_refused", 0.0), ("config_needs_restart", 0.0)]);
        rig.configure("no-such-key = 1").save_config().scrape_when("config_refused", 1.0);
        rig.config = base;
        rig.configure("nvml.library = '/lib/other.so'").save_config();
        rig.scrape_when("config_needs_restart", 1.0).has(&[("config_refused", 0.0)]);
    });
}
