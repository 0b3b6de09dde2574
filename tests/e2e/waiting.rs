//! Waiting in order.

mod estimates;

use hostler_core::{LeaseId, LeaseState};
use rustix::process::Signal;

use crate::rig::*;

#[test]
fn waiters_are_served_in_order_and_see_where_they_stand() {
    on(EVERY, |rig| {
        let holder = rig.start().run("--gpus 6");
        let (large, small) = (rig.submit("--gpus 8"), rig.submit("--gpus 1"));
        large.await_stderr("lease 2 waits for 8 GPUs at position 1: held by lease 1 (");
        assert!(
            small
                .await_stderr("lease 3 waits for 1 GPU at position 2")
                .contains("1 request is ahead")
        );
        assert_eq!(rig.lease_of(&small).holders, [LeaseId(1)]);
        assert!(rig.status_text().contains("\n2. lease 3 ("));
        rig.hostler("run --gpus 0 -- true").succeeded();

        drop(holder);
        let large = large.started();
        small.await_stderr("at position 1: held by lease 2");
        drop(large);
        small.started().await_stderr("lease 3 is granted: ");
    });
}

#[test]
fn waiter_is_told_when_the_kind_of_reason_changes_but_not_of_each_holder() {
    on(ANY, |rig| {
        let (first, _second) = (rig.start().run("--gpus 4"), rig.run("--gpus 4"));
        let waiter = rig.submit("--gpus 8");
        waiter.await_stderr("at position 1: held by lease 1");
        let before = rig.lease_of(&waiter).obstacle;
        drop(first);
        assert_eq!(rig.lease_when(&waiter, |lease| lease.holders.len() == 1).obstacle, before);
        rig.hostler("maintenance begin").succeeded();
        assert!(
            waiter.await_stderr("lease 3 waits").contains("position 1: the node is in maintenance")
        );
        rig.hostler("maintenance end").succeeded();
        waiter.await_stderr("at position 1: held by lease 2");
    });
}

#[test]
fn waiter_that_is_stopped_just_before_its_turn_is_passed_over_and_keeps_its_place() {
    on(EVERY, |rig| {
        let holder = rig.start().run("--gpus 8");
        let [stopped, second, third] = [(); 3].map(|()| rig.submit("--gpus 8"));
        signal(stopped.pid(), Signal::STOP);
        drop(holder);
        let second = second.started();
        assert!(
            rig.status_text().contains("for 8 GPUs: its process is stopped, so it keeps its place")
        );

        signal(stopped.pid(), Signal::CONT);
        rig.lease_when(&stopped, |lease| !lease.stopped);
        drop(second);
        let _first = stopped.started();
        assert_eq!(rig.lease_of(&third).state, LeaseState::Waiting);
    });
}

#[test]
fn stopped_reservation_holds_back_no_free_device_and_is_granted_when_it_runs_again() {
    on(ANY, |rig| {
        let holder = rig.start().run("--gpus 6");
        let asker = Job::spawn(rig.shell(None, "hostler reserve --gpus 8"));
        asker.await_stderr("lease 2 waits");
        let small = rig.submit("--gpus 1");
        signal(asker.pid(), Signal::STOP);
        drop((small.started(), holder));
        let left = rig.until("only it is left", |status| status.leases.len() == 1).leases;
        assert!(left[0].stopped && left[0].state == LeaseState::Waiting);
        signal(asker.pid(), Signal::CONT);
        asker.await_stderr("lease 2 reserves 8 GPUs");
    });
}

#[test]
fn waiter_in_a_frozen_cgroup_is_passed_over() {
    on(NEW_V2, |rig| {
        let _holder = rig.start().run("--gpus 6");
        let login = rig.client_cgroup().child("login");
        let frozen = Job::spawn(rig.shell_in(&login, None, "hostler run --gpus 8 -- sh"));
        frozen.await_stderr("lease 2 waits");
        let small = rig.submit("--gpus 1");
        login.write("cgroup.freeze", 1);
        let _small = small.started();
        login.write("cgroup.freeze", 0);
        rig.lease_when(&frozen, |lease| !lease.stopped);

        let small = rig.submit("--gpus 1");
        let Some(_freezer) = Freezer::hold(frozen.pid()) else { return };
        small.started();
    });
}

#[test]
fn waiter_that_goes_away_leaves_the_queue() {
    on(EVERY, |rig| {
        let _holder = rig.start().run("--gpus 6");
        let (gone, released, next) =
            (rig.submit("--gpus 8"), rig.submit("--gpus 8"), rig.submit("--gpus 2"));
        signal(gone.pid(), Signal::KILL);
        rig.lease_when(&next, |lease| lease.position == Some(2));

        rig.hostler("release 3").succeeded();
        released.await_stderr("error: lease 3 has ended: it was released");
        assert_eq!({ released }.ended().code(), Some(125));
        let _next = next.started();
        rig.until("only two leases are left", |status| status.leases.len() == 2);
        assert!(rig.client_cgroup.iter().all(|client_cgroup| client_cgroup.children().len() == 2));
    });
}

#[test]
fn request_that_may_not_wait_long_gives_up() {
    on(EVERY, |rig| {
        let _holder = rig.start().run("--gpus 8");
        rig.hostler("run --gpus 1 --no-wait -- true")
            .failed(75, "cannot lease 1 GPU now: held by lease 1");
        rig.hostler("run --gpus 1 --wait 200ms -- true").failed(75, "its time ran out");
        rig.hostler("run --gpus 1 -- no-such-program").failed(127, "it is not on the PATH");
        rig.until("only the holder is left", |status| status.leases.len() == 1);
    });
}

#[test]
fn impossible_request_is_refused_at_once() {
    on(ANY, |rig| {
        let _holder = rig.start().run("--gpus 8");
        for (flags, cause) in [
            ("--gpus 9", "error: cannot lease 9 GPUs: this node has 8\n"),
            ("--gpus 1 --resource fpga=1", "this node has no fpga, only nvidia.com/gpu (gpu)"),
            ("--device 8", "no device has the id, index or PCI address \"8\""),
            ("--gpus 1 --device 0,1", "it asks for 1 GPU but names 2"),
        ] {
            rig.hostler(&format!("run {flags} -- true")).failed(125, cause);
        }
        assert_eq!(rig.status().leases.len(), 1);
    });
}

#[test]
fn request_for_several_resources_takes_nothing_until_it_can_have_all() {
    on(ANY, |rig| {
        let board = "{ id = 'board', resource = 'acme.com/fpga', class = 'fpga' }";
        rig.configure(&format!(
            "plugins.unruly.settings = {{ discover = 'devices', devices = [{board}] }}"
        ));
        let holder = rig.add_unruly().start().run("--resource fpga=1");
        let both = rig.submit("--gpus 2 --resource acme.com/fpga=1");
        assert_eq!(rig.lease_of(&both).state, LeaseState::Waiting);
        assert_eq!(
            rig.status().devices.iter().filter(|device| !device.leases.is_empty()).count(),
            1
        );
        drop(holder);
        let devices = both.ask("echo $HOSTLER_DEVICES");
        assert!(devices.matches("GPU-").count() == 2 && devices.ends_with(",board"), "{devices}");
    });
}
