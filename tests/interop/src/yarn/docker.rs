//! Containers of YARN's Docker runtime, under a real dockerd.

use anyhow::{Context, Result, ensure};
use hostler_core::LeaseState;
use hostler_test_support::workspace;
use serde_json::Value;

use super::application::{Application, Container};
use super::cluster::{Cluster, DAEMON, NODE_MANAGER};
use super::eventually;
use super::site::{self, CONTAINER_LOGS, GPU, RECOVERING};
use super::slow_exit::Freezer;
use crate::checks::{Checks, same};
use crate::debian;
use crate::image::Image;
use crate::namespaces::myself;
use crate::podman::{DOCKER, DOCKER_PACKAGES, DRIVER_VERSION, dockerd, install_driver};
use crate::probe::{Access, Probe};

const DOCKERD: &str = "dockerd";
const IMAGE: &str = "localhost/probe:1";

/// The table `[docker]` of `container-executor.cfg`. Only the first two keys are for Hostler.
pub const EXECUTOR_SETTINGS: &str = "[docker]
  docker.binary=/usr/local/bin/hostler-yarn-docker
  docker.allowed.devices=hostler
  module.enabled=true
  docker.trusted.registries=localhost
  docker.allowed.networks=none
  docker.allowed.ro-mounts=/usr/local/bin/harness,/var/lib/hostler-simulated
  docker.allowed.rw-mounts=/var/lib/yarn/local,/var/log/yarn/containers,/tmp
";

/// Installs and starts Docker, and loads an image in which a probe can run.
pub fn install(cluster: &Cluster) -> Result<()> {
    let guest = &cluster.guest;
    debian::install(guest, &DOCKER_PACKAGES)?;
    guest.hide(&["/etc/cdi", "/etc/docker"])?;
    guest.write("/etc/docker/daemon.json", r#"{"features": {"cdi": true}}"#)?;
    guest.install(&workspace().join("host/yarn/bin/hostler-yarn-docker"), "hostler-yarn-docker")?;
    // container-executor knows only the usual socket. The guest's /run is its own.
    let socket = DOCKER.trim_start_matches("unix://");
    guest.sh(&format!("test /var/run -ef /run && ln -s {socket} /run/docker.sock"))?;
    let config = "driver.root = '/var/lib/driver'\nyarn.docker = true\n";
    guest.write("/etc/hostler/conf.d/docker.toml", config)?;

    let image = Image::busybox()?;
    image.add_program("/bin/bash".as_ref(), "/bin/bash")?;
    image.add_libraries(&myself())?;
    install_driver(guest, &image)?;
    let archive = image.save(guest, IMAGE)?;
    cluster.start(DOCKERD, "root", &Vec::from_iter(dockerd().split_whitespace()))?;
    eventually(|| ask(cluster, &["load", "--input", &archive])).map(drop)
}

fn ask(cluster: &Cluster, arguments: &[&str]) -> Result<String> {
    cluster.guest.run(&[&["docker", "--host", DOCKER], arguments].concat())
}

/// Each container's first process is a shell, which ignores SIGTERM as the first of its namespace.
/// It fails when its probe ends.
pub fn submit<'a>(
    cluster: &'a Cluster,
    name: &str,
    gpus: u32,
    flags: &[&str],
) -> Result<Application<'a>> {
    let probe = Probe::command("$CONTAINER_ID").join(" ");
    let command = format!("rm -f /tmp/probe-$CONTAINER_ID; {probe}; exit 3");
    submit_command(cluster, name, gpus, &command, flags)
}

fn submit_command<'a>(
    cluster: &'a Cluster,
    name: &str,
    gpus: u32,
    command: &str,
    flags: &[&str],
) -> Result<Application<'a>> {
    // With every GPU's node in sight, a probe can show that it opens only its own.
    let (_, node) = cluster.gpus()?.remove(0);
    let (nodes, _) = node.rsplit_once('/').context("a node is in no folder")?;
    let [harness, ..] = Probe::command("");
    let mounts = format!("/tmp:/tmp:rw,{harness}:{harness}:ro,{nodes}:{nodes}:ro");
    let runtime = [
        "-shell_env=YARN_CONTAINER_RUNTIME_TYPE=docker",
        &format!("-shell_env=YARN_CONTAINER_RUNTIME_DOCKER_MOUNTS={mounts}"),
    ];
    let resources = if gpus > 0 { format!("{GPU}={gpus}") } else { String::new() };
    Application::run(cluster, name, &resources, command, &[&runtime, flags].concat())
}

/// Keeps dockerd from answering until it is dropped. Its containers run on.
struct Stall<'a>(&'a Cluster);

impl<'a> Stall<'a> {
    fn begin(cluster: &'a Cluster) -> Result<Self> {
        cluster.signal(&cluster.pid(DOCKERD)?, "STOP").map(|()| Self(cluster))
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        let _ = self.0.pid(DOCKERD).and_then(|pid| self.0.signal(&pid, "CONT"));
    }
}

pub fn devices(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    site::configure_daemon(&cluster.guest, "enforce")?;
    let checked = fenced_devices(cluster, checks);
    site::configure_daemon(&cluster.guest, "off").and(checked)
}

fn fenced_devices(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let gpus = cluster.gpus()?;
    let own_choice = "-shell_env=CUDA_VISIBLE_DEVICES=7";
    let retry = ["-container_retry_policy=1", "-container_max_retries=1", "-num_containers=2"];
    let pairs = submit(cluster, "docker-pairs", 2, &[&retry[..], &[own_choice]].concat())?;
    let [first, second] = pairs.containers()?;

    checks.check("behind the fence, each of two containers opens its own two GPUs only", || {
        let status: Value = serde_json::from_str(&cluster.hostler(&["status", "--json"])?)?;
        same("fence", status["fence"]["mode"].as_str(), Some("enforce"))?;
        let table = cluster.guest.run(&["cat", &format!("/proc/{}/cgroup", first.pid()?)])?;
        ensure!(table.contains("0::/docker/") || table.contains("0::/hadoop-yarn/"), "{table}");
        first.opens_only_its_own(&gpus, 2).and(second.opens_only_its_own(&gpus, 2))?;
        let others = second.gpus(cluster)?;
        same("shared", first.gpus(cluster)?.iter().any(|at| others.contains(at)), false)
    });
    checks.check("its /dev has their nodes, and the driver's control node", || {
        let own = first.gpus(cluster)?.into_iter().map(|at| format!("/dev/nvidia{at}"));
        let listed = ask(cluster, &["exec", &first.id, "sh", "-c", "ls /dev/nvidia[0-9]"])?;
        same("nodes", Vec::from_iter(listed.lines()), Vec::from_iter(own))?;
        let mut nodes = listed.lines().chain(["/dev/nvidiactl"]);
        nodes.try_for_each(|node| first.probe.expect(node, Access::Allowed))
    });
    checks.check("a program of the image loads the node's driver", || {
        same("version", ask(cluster, &["exec", &first.id, "driver-version"])?, DRIVER_VERSION)
    });
    checks.check("the vendor's variables replace the user's, and prelaunch.out says why", || {
        same("CUDA_VISIBLE_DEVICES", first.variable(cluster, "CUDA_VISIBLE_DEVICES")?, "0,1")?;
        let log = format!("{CONTAINER_LOGS}/{}/{}/prelaunch.out", pairs.id, first.id);
        let log = cluster.guest.run(&["cat", &log])?;
        ensure!(log.contains(&format!("is granted: {}", first.lease.reason)), "{log}");
        Ok(())
    });
    checks.check("the lease is alice's, and its process is the container's first", || {
        let pid = ask(cluster, &["inspect", "--format={{.State.Pid}}", &first.id])?;
        same("lease", (first.lease.user.as_str(), first.pid()?), ("alice", pid.parse()?))
    });
    checks.check(
        "a container that is relaunched gets a new lease, on other GPUs if need be",
        || {
            let drained = first.gpus(cluster)?[0];
            cluster.hostler(&["drain", &drained.to_string()])?;
            first.probe.spawn(&["kill", &first.probe.pid.to_string()])?;
            let again = relaunched(&pairs, &first);
            cluster.hostler(&["undrain", &drained.to_string()])?;
            let again = again?;
            same("has the drained GPU", again.gpus(cluster)?.contains(&drained), false)?;
            same("lease", again.variable(cluster, "HOSTLER_LEASE")?, again.lease.id.to_string())?;
            again.opens_only_its_own(&gpus, 2)
        },
    );
    checks.check("containers that ignore SIGTERM give their devices back once killed", || {
        ask(cluster, &["kill", "--signal=TERM", &second.id])?;
        second.opens_only_its_own(&gpus, 2)?;
        pairs.kill()?;
        eventually(|| same("leases", pairs.leases()?.len(), 0))?;
        same("alive", second.probe.is_alive(), false)
    });

    // Such a container runs no launch script, and container-executor splits its command at commas.
    let command = format!("bash,-c,exec {}", Probe::command("entry").join(" "));
    let flags = ["-shell_env=YARN_CONTAINER_RUNTIME_DOCKER_RUN_OVERRIDE_DISABLE=true", own_choice];
    let entry = submit_command(cluster, "docker-entry", 2, &command, &flags)?;
    let modest = submit(cluster, "docker-modest", 0, &[])?;
    checks.check("a container that runs its image's entry point gets the same", || {
        let [(id, lease)] = entry.running()?;
        let container = Container { id, lease, probe: Probe::find(&cluster.guest, "entry")? };
        container.opens_only_its_own(&gpus, 2)?;
        same("CUDA_VISIBLE_DEVICES", container.variable(cluster, "CUDA_VISIBLE_DEVICES")?, "0,1")
    });
    checks.check("one that asked for no GPU opens none", || {
        let probe = Probe::find(&cluster.guest, &modest.container_id(2))?;
        gpus.iter().try_for_each(|(_, node)| probe.expect(node, Access::Denied))
    });
    checks.check("one whose image is not trusted fails, and its lease is released", || {
        let image = ["-shell_env=YARN_CONTAINER_RUNTIME_DOCKER_IMAGE=untrusted/probe:1"];
        let untrusted = submit(cluster, "docker-untrusted", 2, &image)?;
        untrusted.logs("Disable devices for untrusted image")?;
        eventually(|| same("leases", untrusted.leases()?.len(), 0))
    });
    Ok(())
}

fn relaunched(application: &Application<'_>, earlier: &Container) -> Result<Container> {
    eventually(|| {
        let again = application.containers::<2>()?.into_iter().find(|it| it.id == earlier.id);
        again.filter(|it| it.lease.id != earlier.lease.id).context("it has no new lease")
    })
}

pub fn slow_to_stop(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let gpus = cluster.gpus()?;
    let dying = submit(cluster, "docker-dying", 6, &[])?;
    let [stuck] = dying.containers()?;
    let state = || -> Result<Option<LeaseState>> {
        Ok(cluster.leases()?.iter().find(|it| it.id == stuck.lease.id).map(|it| it.state))
    };
    checks.check(
        "a container keeps its lease while the daemon and the NodeManager restart",
        || {
            cluster.stop(DAEMON, "KILL")?;
            cluster.stop(NODE_MANAGER, "KILL")?;
            cluster.start_daemon()?;
            cluster.start_node_manager(RECOVERING)?;
            cluster.await_round()?;
            same("state", state()?, Some(LeaseState::Active))?;
            stuck.opens_only_its_own(&gpus, 6)
        },
    );
    let stall = Stall::begin(cluster)?;
    dying.kill()?;
    checks.check("and for as long as Docker does not act on YARN's kill", || {
        eventually(|| same("leases, without the master's", dying.leases()?.len(), 1))?;
        cluster.await_round()?;
        same("state", state()?, Some(LeaseState::Active))?;
        stuck.opens_only_its_own(&gpus, 6)
    });

    // A NodeManager that restarts reports a killed container as done, and its GPUs as free.
    let freezer = Freezer::hold(stuck.probe.outer_pid()?)?;
    cluster.stop(NODE_MANAGER, "KILL")?;
    cluster.start_node_manager(RECOVERING)?;
    let next = submit(cluster, "docker-next", 6, &[])?;
    let waits = || -> Result<()> {
        let waiter = next.leases()?.into_iter().find(|(id, _)| *id == next.container_id(2));
        let (_, lease) = waiter.context("the next container has no lease")?;
        same(
            "its lease",
            (lease.state, lease.holders),
            (LeaseState::Waiting, vec![stuck.lease.id]),
        )?;
        same("the last one's", state()?, Some(LeaseState::Releasing))
    };
    checks.check("once YARN has given up on a container that cannot die, the next waits", || {
        eventually(waits)
    });
    drop(stall);
    checks.check("it goes on waiting when Docker answers again and the daemon restarts", || {
        cluster.stop(DAEMON, "KILL")?;
        cluster.start_daemon()?;
        let running = ask(cluster, &["ps", "--format={{.Names}}"])?;
        same("Docker's containers", running, stuck.id.as_str()).and(waits())
    });
    drop(freezer);
    checks.check("that same container starts once the last one is gone", || {
        let [container] = next.containers()?;
        same("container", &container.id, &next.container_id(2))?;
        same("the last one's lease", state()?, None)?;
        container.opens_only_its_own(&gpus, 6)
    });
    Ok(())
}

pub fn slow_to_start(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    // YARN counts an earlier container's GPUs until Docker has given its exit code.
    let node = || anyhow::Ok(cluster.rest("nodes", &[])?["nodes"]["node"][0].take());
    eventually(|| same("containers", node()?["numContainers"].take(), 0))?;
    let stall = Stall::begin(cluster)?;
    let late = submit(cluster, "docker-late", 6, &[])?;
    let id = late.container_id(2);
    // container-executor's first question to Docker is about the network. The brackets keep the
    // search from finding itself.
    eventually(|| {
        cluster.guest.sh(r"cat /proc/[0-9]*/cmdline | tr '\0' ' ' | grep 'network [i]ns'")
    })?;
    late.kill()?;
    let next = Application::submit(cluster, "after-late", &format!("{GPU}=6"), &[])?;
    checks.check("a container that is killed before Docker starts it gives its GPUs back", || {
        let [container] = next.containers()?;
        container.opens_only_its_own(&cluster.gpus()?, 6)
    });
    drop(stall);
    checks.check("when Docker gets round to it, it does not start", || {
        let refusal = format!("unresolvable CDI devices hostler.local/yarn={id}");
        eventually(|| same("Docker refuses", cluster.log(DOCKERD)?.contains(&refusal), true))?;
        same("Docker's containers", ask(cluster, &["ps", "--quiet"])?, "")
    });
    Ok(())
}
