//! The daemon's side of YARN, through the commands that the Java adapter runs.

mod docker;
mod offering;

use hostler_api::FrontEnd;
use hostler_core::{Isolation, LeaseId, LeaseState};
use rustix::process::Signal;

use crate::rig::*;

const KEY: &str = "env HOSTLER_YARN_KEY=0123456789abcdef";
const NODE_MANAGER: u32 = 61003;

/// GPUs 6 and 7 stay the people's.
fn serve(rig: &mut Rig) -> &mut Rig {
    rig.configure(&format!("yarn.exclude = [6, 7]\nyarn.users = [{NODE_MANAGER}]"))
}

fn ask_as(rig: &Rig, uid: Option<u32>, key: &str, container: &str, flags: &str) -> Ran {
    let names = format!("--container {container} --application application_1_0001 --user carol");
    Ran::of(&mut rig.shell(uid, &format!("{key} hostler yarn --timeout 30s lease {names} {flags}")))
}

#[track_caller]
fn lease(rig: &Rig, container: &str, flags: &str) -> LeaseId {
    LeaseId(ask_as(rig, None, KEY, container, flags).succeeded().stdout.trim().parse().unwrap())
}

/// A launch script that ends in a shell, once it has set a variable of its user's.
fn launch_with(rig: &Rig, uid: Option<u32>, command: &str) -> Job {
    rig.put("launch.sh", "export CUDA_VISIBLE_DEVICES=7\neval \"$1\" >&2\nexec sh\n", 0o644);
    Job::spawn(rig.shell(uid, &format!("{command} launch.sh")))
}

fn launch(rig: &Rig, uid: Option<u32>, lease: LeaseId) -> Job {
    launch_with(rig, uid, &format!("{KEY} hostler yarn --timeout 30s launch --lease {lease}"))
}

fn container(rig: &Rig, name: &str, gpus: u32) -> Job {
    launch(rig, None, lease(rig, name, &format!("--resource yarn.io/gpu={gpus}")))
}

#[test]
fn container_opens_its_own_devices_and_one_without_opens_none() {
    on(ENFORCING, |rig| {
        let nodes = serve(rig).start().nodes();
        let id = ask_as(rig, Some(NODE_MANAGER), KEY, "c1", "--resource yarn.io/gpu=6").succeeded();
        let mut six = launch(rig, Some(BOB), LeaseId(id.stdout.trim().parse().unwrap()));
        assert_eq!(six.opens(&nodes), [0, 1, 2, 3, 4, 5]);
        assert_eq!(six.ask("echo $CUDA_VISIBLE_DEVICES $HOSTLER_YARN_KEY"), "0,1,2,3,4,5");
        assert_eq!(container(rig, "c2", 0).opens(&nodes), NONE);
        let below = format!("{}/hostler-", rig.client_cgroup().name);
        assert!(six.ask("cat /proc/self/cgroup").contains(&below));

        rig.crash_and_restart();
        let lease = rig.lease_of(&six);
        let workload = lease.workload.unwrap();
        assert_eq!((lease.user.as_str(), lease.queue.as_str()), ("carol", "yarn"));
        assert_eq!(workload.front_end, FrontEnd::Yarn);
        assert_eq!(workload.to_string(), "application_1_0001/c1");
        six.kill();
        rig.until_idle();
    });
}

#[test]
fn default_fence_keeps_a_containers_devices_for_it_whatever_its_uid() {
    on(V2, |rig| {
        let nodes = serve(rig).own_root().start().nodes();
        let id = ask_as(rig, Some(NODE_MANAGER), KEY, "c1", "--resource yarn.io/gpu=6").succeeded();
        let mut six = launch(rig, Some(BOB), LeaseId(id.stdout.trim().parse().unwrap()));
        let alice = rig.login(Some(ALICE));
        assert_eq!(six.opens(&nodes), [0, 1, 2, 3, 4, 5]);
        assert_eq!(alice.opens(&nodes), [6, 7]);
        // With none, the adapter starts no container while the daemon is down.
        assert!(offering::offer(rig, "").nodes.is_empty());

        rig.crash_and_restart();
        assert_eq!((six.opens(&nodes).len(), alice.opens(&nodes)), (6, vec![6, 7]));
        six.kill();
        rig.until_idle();
        assert_eq!(alice.opens(&nodes).len(), 8);
    });
}

#[test]
fn status_metrics_and_usage_name_the_container_and_its_application() {
    on(ANY, |rig| {
        let _running = container(serve(rig).start(), "container_1_0001_01_000002", 2).started();
        let name = "application_1_0001/container_1_0001_01_000002";
        rig.hostler("status").printed(&[name]);
        rig.hostler("usage --by workload").printed(&[name]);
        rig.hostler("usage --by application").printed(&["application_1_0001"]);
        let labels = "application=application_1_0001 container=container_1_0001_01_000002";
        rig.scrape().has(&[(&format!("lease_held_ratio user=carol queue=yarn {labels}"), 2.0)]);
    });
}

#[test]
fn only_the_node_manager_asks_and_only_the_key_enters() {
    on(ENFORCING, |rig| {
        rig.start().hostler("yarn offer").failed(1, "add a [yarn] table");
        serve(rig).crash_and_restart();
        let refusal = "may not speak for the NodeManager";
        ask_as(rig, Some(ALICE), KEY, "c1", "").failed(1, refusal);
        let id = lease(rig, "c1", "--resource yarn.io/gpu=1");
        rig.hostler_as(ALICE, "yarn offer").failed(1, refusal);
        rig.hostler_as(ALICE, &format!("yarn release {id}")).failed(1, refusal);
        let guess = format!("{KEY}0 hostler yarn launch --lease {id}");
        launch_with(rig, Some(ALICE), &guess).await_stderr("not the key");
        rig.hostler(&format!("run --lease {id} -- true")).failed(125, "only c1 may enter");

        let inside = launch(rig, Some(NODE_MANAGER), id).started();
        let more = format!("{KEY} hostler yarn lease --container c2 --application a --user u");
        assert!(inside.ask(&more).contains("cannot speak for the NodeManager from within"));
        let person = rig.run("--gpus 1");
        let other = format!("yarn release {}", rig.lease_of(&person).id);
        rig.hostler_as(NODE_MANAGER, &other).failed(1, "no YARN container's");
        rig.hostler_as(NODE_MANAGER, &format!("yarn release {id}")).succeeded();
        assert!(rig.outcome(id).contains("was released"));
    });
}

#[test]
fn request_that_makes_no_sense_is_refused_with_why() {
    on(ANY, |rig| {
        serve(rig).start();
        let refused = |key, name, flags, why| ask_as(rig, None, key, name, flags).failed(1, why);
        refused(KEY, "c1", "--resource yarn.io/gpu=7", "not given to YARN");
        refused(KEY, "c1", "--resource example.com/none=1", "example.com/none");
        refused(KEY, "''", "", "one line of 1 to 128 bytes");
        refused("env HOSTLER_YARN_KEY=short", "c1", "", "a key has 16");
        let policy = "--resource yarn.io/gpu=2 --variable NVIDIA_TOPO_POLICY=wide";
        refused(KEY, "c1", policy, "PACK or SPREAD");
        assert!(rig.status().leases.is_empty());
        lease(rig, "master", "--variable NVIDIA_TOPO_POLICY=wide");
    });
}

#[test]
fn container_chooses_its_placement_by_yarns_variable() {
    on(ANY, |rig| {
        let devices = serve(rig).start().status().devices;
        for (policy, sockets) in [("", 1), ("pack", 1), ("SPREAD", 2)] {
            let flags = format!("--resource yarn.io/gpu=2 --variable NVIDIA_TOPO_POLICY={policy}");
            let id = lease(rig, "c1", &flags);
            let held = rig.status().leases.remove(0).devices;
            let mut used = Vec::from_iter(devices.iter().filter(|it| held.contains(&it.id)));
            used.dedup_by_key(|device| device.numa_node);
            assert_eq!(used.len(), sockets, "{policy}");
            rig.hostler(&format!("yarn release {id}")).succeeded();
        }
    });
}

#[test]
fn container_starts_on_the_fpga_image_that_it_names_or_not_at_all() {
    on(ANY, |rig| {
        crate::fpga::add_fpgas(rig).configure("yarn.exclude = []").start();
        let image =
            |name| format!("--resource yarn.io/fpga=1 --variable REQUESTED_FPGA_IP_ID={name}");
        let running = launch(rig, None, lease(rig, "c1", &image("fft")));
        assert_eq!(running.ask("cat aocl/programmed"), "acl0 fft.aocx");
        assert!(rig.status().devices.iter().all(|device| device.class != "gpu"));
        container(rig, "master", 0).started();
        let mut refused = launch(rig, None, lease(rig, "c2", &image("missing")));
        refused.await_stderr("missing");
        assert_eq!(refused.ended().code(), Some(1));
    });
}

#[test]
fn request_sent_twice_makes_one_lease_and_a_relaunch_replaces_it() {
    on(ANY, |rig| {
        let all = "--resource yarn.io/gpu=6";
        let first = lease(serve(rig).start(), "c1", all);
        assert_eq!(lease(rig, "c1", all), first);
        ask_as(rig, None, &format!("{KEY}0"), "c1", all).succeeded();
        assert!(rig.outcome(first).contains("was released"));
        assert_eq!(rig.status().leases[0].state, LeaseState::Active);
    });
}

#[test]
fn container_waits_for_a_killed_one_that_is_slow_to_die() {
    on(ENFORCING, |rig| {
        let nodes = serve(rig).start().nodes();
        let mut dying = container(rig, "c1", 6).started();
        let Some(freezer) = Freezer::hold(dying.pid()) else { return };
        dying.kill();
        rig.lease_when(&dying, |lease| lease.state == LeaseState::Releasing);
        let next = container(rig, "c2", 2);
        next.await_stderr("waits for 2 GPUs at position 1: held by lease 1");
        assert_eq!(container(rig, "c3", 0).opens(&nodes), NONE);
        rig.crash_and_restart();
        assert_eq!(rig.lease_of(&next).state, LeaseState::Waiting);
        drop(freezer);
        assert_eq!(next.opens(&nodes).len(), 2);
    });
}

#[test]
fn container_fails_at_once_unless_its_devices_are_being_given_back() {
    on(ANY, |rig| {
        let (one, six) = ("--resource yarn.io/gpu=1", "--resource yarn.io/gpu=6");
        let _earlier = rig.start().run("--device 0");
        serve(rig).crash_and_restart();
        ask_as(rig, None, KEY, "c1", six).failed(1, "held by lease 1");

        let _holder = container(rig, "c2", 5).started();
        for (gpus, order, why) in [
            (5, "drain 1", "held by lease"),
            (1, "maintenance begin", "the node is in maintenance"),
        ] {
            let mut waiter = container(rig, "c3", gpus);
            waiter.await_stderr("waits for");
            rig.hostler(order).succeeded();
            assert!(waiter.await_stderr("could not start").contains(why));
            assert_eq!(waiter.ended().code(), Some(1));
        }
        ask_as(rig, None, KEY, "c4", one).failed(1, "the node is in maintenance");
        container(rig, "master", 0).started();
    });
}

#[test]
fn wait_is_bounded() {
    on(ANY, |rig| {
        serve(rig).configure("yarn.wait = '200ms'").start();
        let _holder = container(rig, "c1", 6).started();
        let mut waiter = container(rig, "c2", 1);
        waiter.await_stderr("still waiting when its time ran out");
        assert_eq!(waiter.ended().code(), Some(1));
    });
}

#[test]
fn daemon_that_is_down_or_hangs_costs_only_the_deadline() {
    on(ANY, |rig| {
        let id = lease(serve(rig).start(), "c1", "");
        let commands = [
            "offer".into(),
            "lease --container c2 --application a --user u".into(),
            format!("launch --lease {id} launch.sh"),
            format!("release {id}"),
        ];
        let unanswered = |rig: &Rig, why| {
            for command in &commands {
                let line = format!("{KEY} hostler yarn --timeout 300ms {command}");
                Ran::of(&mut rig.shell(None, &line)).failed(69, why);
            }
        };
        signal(rig.daemon_pid(), Signal::STOP);
        unanswered(rig, "does not answer: no reply came within");
        rig.stop(Signal::KILL);
        unanswered(rig, "does not answer: Connection refused");
    });
}

#[test]
fn without_the_daemon_a_container_starts_only_behind_the_fence() {
    on(V2, |rig| {
        let nodes = serve(rig).own_root().configure("fence.mode = 'off'").start().nodes();
        let flags = offering::offer(rig, "").nodes.into_iter();
        let flags = String::from_iter(flags.map(|node| format!(" --denied {}", node.display())));
        let unleased =
            |rig: &Rig| launch_with(rig, Some(BOB), &format!("hostler yarn launch{flags}"));
        rig.stop(Signal::KILL);
        unleased(rig).await_stderr("no fence would stop this container");

        rig.reconfigure("fence.mode = 'off'", "").fence_clients().start();
        assert_eq!(offering::offer(rig, "").nodes.len(), flags.matches("--denied").count());
        let leased = launch(rig, Some(BOB), lease(rig, "c1", "--resource yarn.io/gpu=1")).started();
        assert_eq!(rig.lease_of(&leased).isolation, Isolation::Fenced);
        rig.stop(Signal::KILL);
        assert_eq!(unleased(rig).opens(&nodes), NONE);
    });
}
