//! A cluster of one node: starting and stopping its programs, and asking them.

use std::path::Path;

use anyhow::{Context, Result};
use hostler_api::Lease;
use hostler_core::Scope;
use serde_json::Value;

use super::cgroups::Hierarchies;
use super::site::{self, CGROUPS, CLASSPATH, CONTAINER_LOGS, GPU, JVM, RECOVERING, Settings};
use super::{docker, eventually};
use crate::checks::same;
use crate::guest::Guest;

pub const DAEMON: &str = "daemon";
pub const NODE_MANAGER: &str = "nodemanager";
pub const RESOURCE_MANAGER: &str = "resourcemanager";
pub const ADMINS: &str = "manager,yarn";
const SERVER: &str = "org.apache.hadoop.yarn.server";

pub struct Cluster {
    pub guest: Guest,
    /// Hadoop's name for the container executor.
    executor: &'static str,
    java_home: String,
    /// Whether YARN's own cgroups are on.
    pub has_limits: bool,
}

impl Cluster {
    /// Sets up the cluster, but does not start the daemon.
    pub fn boot(
        hostler: &Path,
        adapter: &Path,
        java_home: &Path,
        container_executor: Option<&Path>,
        hierarchies: Option<&Hierarchies>,
    ) -> Result<Self> {
        let guest = Guest::new(hostler)?;
        guest.boot_idle()?;
        site::install(&guest, adapter, container_executor)?;
        hierarchies.map(|it| it.mount(&guest)).transpose()?;
        site::configure_daemon(&guest, "off")?;
        let executor =
            container_executor.map_or("DefaultContainerExecutor", |_| "LinuxContainerExecutor");
        let java_home = site::java(&guest, java_home)?;
        let cluster = Self { guest, executor, java_home, has_limits: hierarchies.is_some() };
        cluster.configure(RECOVERING, ADMINS)?;
        // The fence needs these before Docker has made them.
        cluster.guest.sh(&format!("cd {} && mkdir docker hadoop-yarn", cluster.unified()))?;
        if cluster.has_linux_executor() {
            docker::install(&cluster)?;
        }
        cluster.start_resource_manager()?;
        cluster.start_node_manager(RECOVERING)?;
        Ok(cluster)
    }

    fn configure(&self, settings: Settings, admins: &str) -> Result<()> {
        let limits = if self.has_limits { CGROUPS } else { &[] };
        site::configure_yarn(&self.guest, self.executor, &[settings, limits], admins)
    }

    /// Where cgroup v2 is mounted.
    fn unified(&self) -> &'static str {
        if self.has_limits { "/sys/fs/cgroup/unified" } else { "/sys/fs/cgroup" }
    }

    pub fn has_linux_executor(&self) -> bool {
        self.executor.starts_with("Linux")
    }

    pub fn containers_account(&self) -> &'static str {
        if self.has_linux_executor() { "alice" } else { "yarn" }
    }

    /// Starts a program in the background, with a cgroup and a log of this name.
    pub fn start(&self, name: &str, user: &str, command: &[&str]) -> Result<()> {
        let script = r#"mkdir -p "$1/$0" && echo 0 > "$1/$0/cgroup.procs" && shift &&
            { setsid "$@" </dev/null >>"/var/log/$0.log" 2>&1 & echo $! > "/run/$0.pid"; }"#;
        let user = ["setpriv", "--init-groups", "--reuid", user, "--regid", user];
        self.guest
            .run(&[&["sh", "-c", script, name, self.unified()][..], &user, command].concat())
            .map(drop)
    }

    pub fn start_java(&self, name: &str, user: &str, arguments: &[&str]) -> Result<()> {
        let home = &self.java_home;
        let (variable, java) = (format!("JAVA_HOME={home}"), format!("{home}/bin/java"));
        let mut command = vec!["env", &variable, &java, "-Xmx256m", "-classpath", CLASSPATH];
        command.extend(JVM.split(' '));
        // Hadoop's web servers need this option on Java 17, and Java 8 rejects it.
        command.push("-XX:+IgnoreUnrecognizedVMOptions");
        command.push("--add-opens=java.base/java.lang=ALL-UNNAMED");
        self.start(name, user, &[&command, arguments].concat())
    }

    pub fn start_resource_manager(&self) -> Result<()> {
        let main = format!("{SERVER}.resourcemanager.ResourceManager");
        self.start_java(RESOURCE_MANAGER, "manager", &[&main])
    }

    pub fn set_admins(&self, admins: &str) -> Result<()> {
        self.configure(RECOVERING, admins)?;
        let rmadmin = ["org.apache.hadoop.yarn.client.cli.RMAdminCLI", "-refreshAdminAcls"];
        self.start_java("rmadmin", "manager", &rmadmin)?;
        self.await_end("rmadmin")
    }

    /// Returns once the NodeManager has registered.
    pub fn start_node_manager(&self, settings: Settings) -> Result<()> {
        self.configure(settings, ADMINS)?;
        let count = || -> Result<usize> {
            Ok(self.log(NODE_MANAGER)?.matches("Registered with ResourceManager").count())
        };
        let before = count().unwrap_or(0);
        self.start_java(NODE_MANAGER, "yarn", &[&format!("{SERVER}.nodemanager.NodeManager")])?;
        eventually(|| same("registered", count()? > before, true))
            .inspect_err(|_| eprintln!("{}", self.logs()))
    }

    pub fn start_daemon(&self) -> Result<()> {
        self.start(DAEMON, "root", &["hostler", "daemon", "--simulate", "dgx1-v100"])?;
        eventually(|| same("has GPUs", self.guest.status()?.devices.len() >= 8, true))
    }

    /// Signals that program alone, and returns when it has ended.
    pub fn stop(&self, name: &str, signal: &str) -> Result<()> {
        self.signal(&self.pid(name)?, signal)?;
        self.await_end(name)
    }

    pub fn pid(&self, name: &str) -> Result<String> {
        self.guest.run(&["cat", &format!("/run/{name}.pid")])
    }

    fn await_end(&self, name: &str) -> Result<()> {
        let pid = self.pid(name)?;
        eventually(|| self.guest.run(&["test", "!", "-e", &format!("/proc/{pid}")]).map(drop))
    }

    pub fn signal(&self, pid: &str, signal: &str) -> Result<()> {
        self.guest.run(&["sh", "-c", r#"kill -s "$0" "$1""#, signal, pid]).map(drop)
    }

    pub fn hostler(&self, arguments: &[&str]) -> Result<String> {
        self.guest.run(&[&["hostler"], arguments].concat())
    }

    pub fn leases(&self) -> Result<Vec<Lease>> {
        Ok(self.guest.status()?.leases)
    }

    /// Each GPU's id and own node, by index.
    pub fn gpus(&self) -> Result<Vec<(String, String)>> {
        let gpus = self.guest.status()?.devices.into_iter().filter(|device| device.class == "gpu");
        let named = gpus.map(|gpu| {
            let node = gpu.nodes.iter().find(|node| node.scope == Scope::Exclusive);
            Ok((gpu.id.to_string(), node.context("a GPU has no node")?.path.display().to_string()))
        });
        named.collect()
    }

    /// Asks the ResourceManager's REST API.
    pub fn rest(&self, route: &str, flags: &[&str]) -> Result<Value> {
        let url = format!("http://localhost:8088/ws/v1/cluster/{route}?user.name=manager");
        let answer = self.guest.run(&[&["curl", "-sS", "--fail", &url], flags].concat())?;
        Ok(serde_json::from_str(&answer)?)
    }

    /// One of the cluster's metrics.
    pub fn figure(&self, name: &str) -> Result<Value> {
        Ok(self.rest("metrics", &[])?["clusterMetrics"][name].take())
    }

    /// The cluster's capacity, as the scheduler sees it.
    pub fn capacity(&self, kind: &str) -> Result<u64> {
        let total = self.figure("totalClusterResourcesAcrossPartition")?;
        let all = total["resourceInformations"]["resourceInformation"].as_array();
        let found = all.into_iter().flatten().find(|it| it["name"] == kind);
        found.and_then(|it| it["value"].as_u64()).with_context(|| format!("no {kind} in {total}"))
    }

    pub fn capacity_becomes(&self, kind: &str, wanted: u64) -> Result<()> {
        eventually(|| same(kind, self.capacity(kind)?, wanted))
    }

    /// Waits for a round of the adapter, in which it releases any lease that it does not know.
    pub fn await_round(&self) -> Result<()> {
        self.hostler(&["drain", "5"])?;
        let lowered = self.capacity_becomes(GPU, 5);
        self.hostler(&["undrain", "5"])?;
        lowered.and(self.capacity_becomes(GPU, 6))
    }

    pub fn applications(&self) -> Result<Vec<Value>> {
        Ok(self.rest("apps", &[])?["apps"]["app"].as_array().cloned().unwrap_or_default())
    }

    pub fn kill(&self, application: &str) -> Result<()> {
        let body = ["-XPUT", "-HContent-Type: application/json", r#"-d{"state": "KILLED"}"#];
        self.rest(&format!("apps/{application}/state"), &body).map(drop)
    }

    pub fn kill_applications(&self) -> Result<()> {
        for application in self.applications()?.iter().filter(|it| it["finishedTime"] == 0) {
            self.kill(application["id"].as_str().context("an application has no id")?)?;
        }
        eventually(|| same("containers", self.figure("containersAllocated")?, 0))
    }

    pub fn log(&self, name: &str) -> Result<String> {
        self.guest.run(&["cat", &format!("/var/log/{name}.log")])
    }

    /// The latest lines of each program and container, to explain a failure.
    pub fn logs(&self) -> String {
        let script = r#"for log in /var/log/*.log $(ls -t "$0"/*/*/*err "$0"/*/*/*.stdout | head -n 6)
            do echo "== $log"; grep -v '^\sat ' "$log" | tail -n 15 | cut -c -300; done"#;
        let lines = self.guest.run(&["sh", "-c", script, CONTAINER_LOGS]);
        lines.unwrap_or_else(|error| format!("{error:#}"))
    }
}
