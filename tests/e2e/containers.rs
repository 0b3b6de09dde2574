//! Leases for containers, as their runtime's hooks take them.

mod cgroups;
mod refusals;
pub mod runtime;
mod within;

use std::time::{Duration, Instant};

use hostler_api::{FrontEnd, Workload};
use hostler_core::{Isolation, LeaseState};
use rustix::process::Signal;

use crate::rig::*;
use runtime::{Container, enable_containers};

#[test]
fn container_has_one_lease_of_all_its_devices_until_it_stops() {
    on(EVERY, |rig| {
        let devices = enable_containers(rig).start().status().devices;
        let by_id = format!("--device {}", devices[0].id);
        let mut container =
            Container::create(rig).start(rig, &["--device 0", "--device 3", &by_id]);
        let [lease] = &rig.status().leases[..] else { panic!("{:#?}", rig.status().leases) };
        assert_eq!(lease.devices, [devices[0].id.clone(), devices[3].id.clone()]);
        let container_id = Some(container.id[..12].to_owned());
        let workload =
            Workload { container: container_id, ..Workload::unnamed(FrontEnd::Containers) };
        assert_eq!((lease.state, &lease.workload), (LeaseState::Active, &Some(workload)));
        if rig.kernel == Kernel::Advisory {
            assert_eq!(lease.isolation, Isolation::Advisory);
        } else {
            assert_eq!(lease.isolation, Isolation::Confined);
            assert_eq!(container.shell.opens(&rig.nodes()), [0, 3]);
            assert_eq!(container.exec(rig).opens(&rig.nodes()), [0, 3]);
        }

        let waiter = rig.submit("--device 3");
        assert_eq!(rig.lease_of(&waiter).state, LeaseState::Waiting);
        container.stop();
        waiter.started();
        let ended = rig.outcome(lease.id);
        assert!(ended.ends_with("(SIGKILL)") || ended.ends_with("unknown exit status"), "{ended}");
    });
}

#[test]
fn release_ends_every_process_of_a_container_and_leaves_its_cgroup_to_the_runtime() {
    on(ENFORCING, |rig| {
        enable_containers(rig).configure("leases.kill-after = '50ms'").start();
        let mut container = Container::create(rig).start(rig, &["--device 0"]);
        let mut later = container.exec(rig);
        later.ask("trap '' TERM");
        rig.hostler("release 1").succeeded();
        assert!(!container.shell.ended().success() && !later.ended().success());
        rig.until_idle();
        assert_eq!(rig.client_cgroup().children(), [container.cgroup.clone().unwrap().path]);
        if rig.kernel != Kernel::V1 {
            let next = container.exec(rig);
            until("our program is off it", || next.opens(&rig.nodes()).len() == 8);
        }
    });
}

#[test]
fn next_daemon_keeps_a_container_that_runs_and_frees_the_devices_of_one_that_stopped() {
    on(ENFORCING, |rig| {
        let nodes = enable_containers(rig).start().nodes();
        let mut stays = Container::create(rig).start(rig, &["--device 0"]);
        let mut goes = Container::create(rig).start(rig, &["--device 1"]);
        rig.stop(Signal::KILL);
        goes.stop();
        assert_eq!(goes.poststop(rig).succeeded().stderr, "");
        assert_eq!(stays.shell.opens(&nodes), [0]);
        Container::create(rig).hooks(rig, &["--device 2"]).failed(1, "while the daemon is down");

        let next = Container::create(rig.start()).start(rig, &["--device 1"]);
        assert_eq!((stays.exec(rig).opens(&nodes), next.shell.opens(&nodes)), (vec![0], vec![1]));
        assert!(stays.lease(rig).workload.is_some());
        rig.hostler("release 1").succeeded();
        stays.shell.ended();
        rig.outcome(hostler_core::LeaseId(1));
        assert!(stays.cgroup.unwrap().path.exists());
    });
}

#[test]
fn restarted_container_waits_for_its_last_lease_to_go() {
    on(NEW_V2, |rig| {
        enable_containers(rig).configure("leases.kill-after = '1s'").start();
        let mut first = Container::create(rig).start(rig, &["--device 0"]);
        let straggler = first.exec(rig);
        straggler.ask("trap '' TERM");
        first.shell.kill();
        first.shell.ended();
        let again = Container::around(rig.login(None), &first.id, None);
        let again = again.start(rig, &["--device 0"]);
        assert!(!is_alive(straggler.pid()));
        assert_eq!(again.shell.opens(&rig.nodes()), [0]);

        // Late, and about the container's earlier life.
        first.poststop(rig).succeeded();
        assert_eq!(again.lease(rig).state, LeaseState::Active);
    });
}

#[test]
fn stop_returns_once_the_devices_are_free_or_it_has_waited_its_time() {
    on(NEW_V2, |rig| {
        enable_containers(rig).configure("leases.kill-after = '500ms'").start();
        let mut container = Container::create(rig).start(rig, &["--device 0"]);
        let straggler = container.exec(rig);
        straggler.ask("trap '' TERM");
        container.shell.kill();
        container.shell.ended();
        let began = Instant::now();
        container.poststop(rig).succeeded();
        assert!(rig.status().leases.is_empty() || began.elapsed() >= Duration::from_secs(2));
    });
}

#[test]
fn podmans_name_and_a_refusal_get_past_a_runtime_that_passes_on_neither() {
    on(ANY, |rig| {
        let container = Container::create(enable_containers(rig).start());
        container.hooks(rig, &["--device 6"]).failed(1, "leaves it out");
        let id = &container.id;
        let hook = format!("hostler hook create-runtime --device 0 <{id}/state 2>/dev/null");
        rig.put("crun", format!("(exec {hook})\nexit $?"), 0o644);
        rig.put("conmon", "sh crun --log oci-log\nexit $?", 0o644);
        let log = rig.put("oci-log", "", 0o644);
        let start = || Ran::of(&mut rig.shell(None, &format!("sh conmon -c {id} -n trainer")));
        start().failed(1, "cannot have gpu 6");
        assert!(std::fs::read_to_string(log).unwrap().contains("cannot have gpu 6"));

        rig.put(&format!("{id}/config.json"), "{}", 0o644);
        start().succeeded();
        assert_eq!(container.lease(rig).workload.unwrap().application.unwrap(), "trainer");
    });
}

#[test]
fn vendors_steps_run_before_and_after_a_container() {
    for (step, message) in [("prepare", "failed in prepare"), ("clean-up", "was not cleaned after")]
    {
        on(ANY, |rig| {
            enable_containers(rig)
                .add_unruly_device(&format!("steps = true, {step} = 'fail'"))
                .start();
            if step == "clean-up" {
                Container::create(rig).start(rig, &["--device own"]).stop();
            }
            Container::create(rig).hooks(rig, &["--device own"]).failed(1, message);
            rig.until_idle();
        });
    }
}
