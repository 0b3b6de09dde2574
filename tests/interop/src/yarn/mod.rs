//! Hostler under a real ResourceManager and NodeManager, with Hadoop's distributed shell as the
//! application.

mod application;
mod cgroups;
mod cluster;
mod containers;
mod docker;
mod offering;
mod restarts;
mod site;
mod slow_exit;

use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use hostler_test_support::workspace;

use super::checks::{self, Checks, same};
use super::debian;
use cgroups::Hierarchies;
use cluster::Cluster;

#[derive(Args)]
pub struct Flags {
    /// Run LinuxContainerExecutor and Docker with this container-executor, from a Hadoop
    /// distribution. Maven has none, so the default is DefaultContainerExecutor
    #[arg(long, value_name = "FILE")]
    container_executor: Option<PathBuf>,
    /// Turn YARN's own CPU and memory cgroups on, which needs cgroup v1
    #[arg(long, requires = "container_executor")]
    yarn_cgroups: bool,
    /// Between the first group of checks and the last, run only those whose title has this text
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// The Java that runs Hadoop, if not the one on the PATH
    #[arg(long, value_name = "DIR")]
    java_home: Option<PathBuf>,
}

type Group = fn(&Cluster, &mut Checks) -> Result<()>;

/// The groups that can run on this cluster. The first starts the daemon.
fn groups(cluster: &Cluster, only: &str) -> Vec<(&'static str, Group)> {
    let (docker, limits) = (cluster.has_linux_executor(), cluster.has_limits);
    let all: [(&str, bool, Group); 11] = [
        ("containers and their devices", true, containers::isolation),
        ("YARN's limits on a process", limits, cgroups::of_a_process),
        ("YARN's limits on a container of Docker", limits, cgroups::of_docker),
        ("failed devices", true, offering::failures),
        ("a NodeManager that is no admin", true, offering::refused),
        ("a container that is slow to die", true, slow_exit::slow_to_die),
        ("Docker's containers and their devices", docker, docker::devices),
        ("a Docker that is slow to start a container", docker, docker::slow_to_start),
        ("a Docker that is slow to stop a container", docker, docker::slow_to_stop),
        ("restarts", true, restarts::restarts),
        ("with the daemon down", true, restarts::daemon_down),
    ];
    let chosen = all.into_iter().filter(|(title, can_run, _)| *can_run && title.contains(only));
    let mut groups: Vec<(_, Group)> = vec![("what the node offers", offering::at_start)];
    groups.extend(chosen.map(|(title, _, group)| (title, group)));
    groups.push(("what is left", leftovers));
    groups
}

const NEEDS: &[(&str, &str)] =
    &[("/usr/bin/curl", "curl"), ("/usr/sbin/ip", "iproute2"), ("/usr/sbin/useradd", "passwd")];

pub fn run(flags: &Flags) -> Result<()> {
    super::require(NEEDS)?;
    if flags.container_executor.is_some() {
        super::require(&[debian::NEEDS, &[("/usr/bin/cc", "gcc")]].concat())?;
    }
    let tools = which::which("mvn").and(which::which("javac"));
    tools
        .context("cannot find mvn or javac\n  help: apt-get install maven default-jdk-headless")?;
    let (adapter, hostler) = (build_adapter()?, crate::hostler()?);
    let java_home = flags.java_home.clone().map_or_else(usual_java_home, Ok)?;
    let mut checks = Checks::default();
    checks.group("boot", |checks| {
        let executor = flags.container_executor.as_deref();
        let hierarchies = flags.yarn_cgroups.then(Hierarchies::enter).transpose()?;
        let cluster =
            Cluster::boot(&hostler, &adapter, &java_home, executor, hierarchies.as_ref())?;
        for (title, group) in groups(&cluster, &flags.only) {
            checks.logged_group(title, || cluster.logs(), |checks| group(&cluster, checks));
            cluster.kill_applications()?;
        }
        Ok(())
    });
    checks.finish()
}

/// Builds the adapter, checks its format and runs its unit tests. Returns the folder that holds its
/// jar and Hadoop's jars.
fn build_adapter() -> Result<PathBuf> {
    let folder = workspace().join("host/yarn");
    // Jars of another version would end up on the classpath too.
    let _ = std::fs::remove_dir_all(folder.join("target/hadoop"));
    let built = Command::new("mvn")
        .args(["--batch-mode", "--quiet", "--activate-profiles=cluster", "verify"])
        .current_dir(&folder)
        .status()
        .context("cannot run mvn")?;
    ensure!(built.success(), "cannot build the adapter");
    Ok(folder.join("target"))
}

fn usual_java_home() -> Result<PathBuf> {
    let java = which::which("java").context("cannot find java")?.canonicalize()?;
    java.ancestors().nth(2).map(Into::into).context("java is in no JDK's folder")
}

/// Pauses between attempts, because each starts programs that compete with the JVMs for a core.
fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let look = || attempt().inspect_err(|_| sleep(Duration::from_millis(250)));
    // The wait is doubled, because several JVMs may be starting and the adapter may pause for a
    // minute.
    checks::eventually_within(2 * checks::PATIENCE, look)
}

fn leftovers(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    checks.check("no lease is left", || eventually(|| same("leases", cluster.leases()?.len(), 0)));
    checks.check("no lease's cgroup is left", || {
        same("cgroups", cluster.guest.run(&["find", "/sys/fs/cgroup", "-name", "hostler-*"])?, "")
    });
    Ok(())
}
