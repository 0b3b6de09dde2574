//! Containers of YARN's Docker runtime. The tests play Docker's part, as the lease's spec directs.

use std::fs;
use std::process::Command;

use hostler_api::NewYarnLease;
use hostler_core::{LeaseId, LeaseState};
use hostler_test_support::workspace;
use serde_json::{Value, json};

use super::{KEY, NODE_MANAGER, ask_as, container, lease, serve};
use crate::containers::runtime::{Container, enable_containers};
use crate::rig::*;

const DOCKER: &str = "yarn.docker = true\nyarn.spec-dir = 'cdi'";
const SIX: &str = "--docker --resource yarn.io/gpu=6";

fn serve_docker(rig: &mut Rig) -> &mut Rig {
    serve(rig).configure(DOCKER)
}

fn spec(rig: &Rig, id: LeaseId) -> Option<Value> {
    let text = fs::read(rig.path(&format!("cdi/hostler-yarn.{id}.json"))).ok()?;
    Some(serde_json::from_slice(&text).unwrap())
}

/// Waits as the adapter does, and returns the command line of the spec's hook.
fn ready(rig: &Rig, id: LeaseId) -> String {
    rig.hostler(&format!("yarn ready {id}")).succeeded();
    let hook = spec(rig, id).unwrap()["devices"][0]["containerEdits"]["hooks"][0].take();
    assert_eq!(hook["hookName"], "createRuntime");
    let words: Vec<String> = serde_json::from_value(hook["args"].clone()).unwrap();
    words[1..].join(" ")
}

fn start(rig: &Rig, hook: &str) -> Container {
    let container = Container::create(rig);
    container.call(rig, hook, container.shell.pid()).succeeded();
    container
}

#[test]
fn container_gets_its_nodes_and_variables_and_is_the_job_of_its_lease() {
    on(ENFORCING, |rig| {
        let nodes = serve_docker(rig).start().nodes();
        let id = lease(rig, "container_1", SIX);
        let hook = ready(rig, id);
        rig.hostler(&format!("yarn ready {id}")).printed(&["CUDA_VISIBLE_DEVICES=", "is granted"]);
        let written = spec(rig, id).unwrap();
        assert_eq!(written["kind"], "hostler.local/yarn");
        assert_eq!(written["devices"][0]["name"], "container_1");
        let edits = written["devices"][0]["containerEdits"].to_string();
        assert!(edits.contains("\"/dev/nvidia5\"") && !edits.contains("nvidia6"), "{edits}");
        assert!(edits.contains("\"CUDA_VISIBLE_DEVICES=0,1,2,3,4,5\""), "{edits}");

        let mut running = start(rig, &hook);
        running.call(rig, &hook, running.shell.pid()).succeeded();
        assert_eq!(running.exec(rig).opens(&nodes), [0, 1, 2, 3, 4, 5]);
        let second = Container::create(rig);
        second.call(rig, &hook, second.shell.pid()).failed(1, "Hostler cannot start");

        rig.crash_and_restart();
        assert_eq!((running.lease(rig).id, running.lease(rig).user.as_str()), (id, "carol"));
        running.stop();
        rig.until_idle();
        until("its spec is gone", || spec(rig, id).is_none());
    });
}

#[test]
fn fence_lets_a_container_through_to_its_own_devices() {
    on(V2, |rig| {
        let nodes = serve_docker(rig).own_root().fence_clients().start().nodes();
        let hook = ready(rig, lease(rig, "c1", SIX));
        let container = Container::create(rig);
        assert_eq!(container.shell.opens(&nodes), NONE);
        container.call(rig, &hook, container.shell.pid()).succeeded();
        assert_eq!(container.shell.opens(&nodes), [0, 1, 2, 3, 4, 5]);
    });
}

#[test]
fn next_container_waits_until_the_kernel_says_that_the_last_is_gone() {
    on(ENFORCING, |rig| {
        serve_docker(rig).configure("leases.kill-after = '50ms'").start();
        let id = lease(rig, "c1", SIX);
        let dying = start(rig, &ready(rig, id));
        dying.shell.ask("trap '' TERM");
        let Some(freezer) = Freezer::hold(dying.shell.pid()) else { return };
        rig.hostler(&format!("yarn release {id}")).succeeded();

        let next = lease(rig, "c2", SIX);
        let mut adapter =
            Job::spawn(rig.shell(None, &format!("hostler yarn --timeout 1m ready {next}")));
        adapter.await_stderr(&format!("held by lease {id}"));
        rig.crash_and_restart();
        let states = Vec::from_iter(rig.status().leases.iter().map(|it| it.state));
        assert!(states.contains(&LeaseState::Waiting) && spec(rig, next).is_none(), "{states:?}");
        drop(freezer);
        assert!(adapter.ended().success() && spec(rig, next).is_some());
    });
}

#[test]
fn container_that_docker_starts_after_its_lease_has_ended_is_refused() {
    on(ANY, |rig| {
        let id = lease(serve_docker(rig).start(), "c1", SIX);
        let hook = ready(rig, id);
        rig.hostler(&format!("yarn release {id}")).succeeded();
        let _next = container(rig, "c2", 6).started();
        let late = Container::create(rig);
        late.call(rig, &hook, late.shell.pid()).failed(1, "was released");
    });
}

#[test]
fn lease_outlasts_a_slow_pull_only_while_the_node_manager_asks() {
    on(ANY, |rig| {
        serve_docker(rig).configure("leases.enter-within = '6s'").start();
        let pulling = lease(rig, "c1", "--docker --resource yarn.io/gpu=1");
        let later = lease(rig, "c2", "--resource yarn.io/gpu=1");
        let left = until("the later lease has expired", || {
            let leases = Vec::from_iter(super::offering::offer(rig, "").containers.into_values());
            (!leases.contains(&later)).then_some(leases)
        });
        assert_eq!(left, [pulling]);
        rig.until_idle();
    });
}

#[test]
fn only_an_admin_attaches_and_only_to_a_lease_that_is_for_docker() {
    on(ENFORCING, |rig| {
        serve(rig).start();
        ask_as(rig, Some(NODE_MANAGER), KEY, "c1", SIX).failed(1, "yarn.docker = true");
        rig.configure(DOCKER).crash_and_restart();
        ask_as(rig, None, KEY, "c=1", SIX).failed(1, "letters and digits");

        let id = lease(rig, "c1", "--docker --resource yarn.io/gpu=1");
        rig.hostler_as(ALICE, &format!("yarn ready {id}")).failed(1, "may not speak");
        let own = Container::around(rig.login(Some(ALICE)), "own", Some(ALICE));
        own.call(rig, &ready(rig, id), own.shell.pid()).failed(1, "only the Docker daemon");

        let (plain, roots) = (lease(rig, "c2", ""), Container::create(rig));
        let attach = format!("yarn attach {plain}");
        roots.call(rig, &attach, roots.shell.pid()).failed(1, "not for YARN's Docker runtime");
    });
}

#[test]
fn no_container_outside_yarns_limits_joins_a_lease_of_yarns() {
    on(ENFORCING, |rig| {
        enable_containers(serve_docker(rig)).start();
        let process = container(rig, "c1", 1).started();
        let of_docker = lease(rig, "c2", "--docker --resource yarn.io/gpu=1");
        let _running = start(rig, &ready(rig, of_docker));
        for id in [rig.lease_of(&process).id, of_docker] {
            let hooks = Container::create(rig).hooks(rig, &[&format!("--lease {id}")]);
            hooks.failed(1, "the container does not run within it");
        }
    });
}

#[test]
fn container_whose_spec_cannot_be_written_is_told_why() {
    on(ANY, |rig| {
        serve_docker(rig).put("cdi", "not a folder", 0o644);
        let id = lease(rig.start(), "c1", SIX);
        rig.hostler(&format!("yarn ready {id}")).failed(1, "File exists");
    });
}

/// A daemon that has not been restarted since an upgrade refuses fields that it does not know.
#[test]
fn request_for_a_process_does_not_mention_docker() {
    let sent = json!({"container": "c", "application": "a", "user": "u", "key": "k"});
    let request: NewYarnLease = serde_json::from_value(sent).unwrap();
    assert_eq!(serde_json::to_value(request).unwrap().get("docker"), None);
}

#[test]
fn script_spells_out_the_cdi_name_whatever_variables_the_user_chose() {
    on(ANY, |rig| {
        let script = fs::read_to_string(workspace().join("host/yarn/bin/hostler-yarn-docker"));
        let script = script.unwrap().replace("/usr/bin/docker", "/usr/bin/printf '%s,'");
        rig.put("client", &script, 0o644);
        rig.put("start-up", "exit 3", 0o644);
        // Where /bin/sh is bash, it would heed these variables too.
        let shell = script.lines().next().unwrap().replace("#!", "").replace("/sh", "/bash");
        let mut words = shell.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg(rig.path("client"));
        command.args(["run", "--device=hostler:c_1", "--device=/dev/fuse:/dev/fuse", "a *", ""]);
        command.env("SHELLOPTS", "noexec").env("BASH_ENV", rig.path("start-up"));
        let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
        let expected = "run,--device=hostler.local/yarn=c_1,--device=/dev/fuse:/dev/fuse,a *,,";
        assert_eq!(printed, expected);
    });
}
