//! What an operator would install and configure.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hostler_test_support::workspace;

use super::docker::EXECUTOR_SETTINGS;
use crate::guest::Guest;

pub const HOME: &str = "/var/lib/hadoop";
pub const CLASSPATH: &str = "/var/lib/hadoop/etc/hadoop:/var/lib/hadoop/lib/*";
pub const CONTAINER_LOGS: &str = "/var/log/yarn/containers";
pub const SOCKET: &str = "/run/hostler/hostler.sock";
/// These options make the JVMs start quickly and stay small.
pub const JVM: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xshare:auto";

pub const GPU: &str = "yarn.io/gpu";
/// This resource comes from an added plugin.
pub const ACME: &str = "example.com/acme";
/// The site counts this resource itself.
pub const LICENCE: &str = "example.com/licence";

const LOG4J: &str = "log4j.rootLogger=INFO,out\n\
    log4j.logger.http.requests=WARN\n\
    log4j.logger.org.apache.hadoop.yarn.server.nodemanager.containermanager.monitor\
    .ContainersMonitorImpl.audit=DEBUG\n\
    log4j.appender.out=org.apache.log4j.ConsoleAppender\n\
    log4j.appender.out.layout=org.apache.log4j.PatternLayout\n\
    log4j.appender.out.layout.ConversionPattern=%d{ABSOLUTE} %p %c{1}: %m%n\n";

const SCHEDULER: &[(&str, &str)] = &[
    ("root.queues", "default"),
    ("root.default.capacity", "100"),
    ("maximum-am-resource-percent", "1"),
    ("resource-calculator", "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator"),
];

const YARN: &[(&str, &str)] = &[
    ("resourcemanager.hostname", "localhost"),
    ("resourcemanager.nodemanagers.heartbeat-interval-ms", "200"),
    ("resourcemanager.connect.retry-interval.ms", "500"),
    ("resourcemanager.am.max-attempts", "1"),
    // For this long, requests are not checked against the nodes' capacity. A master repeats a
    // served request at its next heartbeat, and would die if the capacity had been lowered by then.
    ("resourcemanager.work-preserving-recovery.scheduling-wait-ms", "86400000"),
    ("scheduler.minimum-allocation-mb", "128"),
    ("scheduler.maximum-allocation-vcores", "8"),
    ("application.classpath", CLASSPATH),
    ("acl.enable", "true"),
    ("nodemanager.hostler.program", "/usr/local/bin/hostler"),
    ("nodemanager.address", "localhost:8041"),
    ("nodemanager.local-dirs", "/var/lib/yarn/local"),
    ("nodemanager.log-dirs", CONTAINER_LOGS),
    ("nodemanager.recovery.dir", "/var/lib/yarn/recovery"),
    ("nodemanager.resource.memory-mb", "8192"),
    ("nodemanager.resource.cpu-vcores", "32"),
    ("nodemanager.resource-type.example.com/licence", "3"),
    // A disk that is nine tenths full would make the node unhealthy.
    ("nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage", "100"),
    ("nodemanager.pmem-check-enabled", "false"),
    ("nodemanager.vmem-check-enabled", "false"),
    ("nodemanager.admin-env.JAVA_TOOL_OPTIONS", JVM),
    ("nodemanager.linux-container-executor.path", "/var/lib/hadoop/bin/container-executor"),
    ("nodemanager.linux-container-executor.group", "yarn"),
    ("nodemanager.linux-container-executor.nonsecure-mode.limit-users", "false"),
    ("nodemanager.runtime.linux.allowed-runtimes", "default,docker"),
    ("nodemanager.runtime.linux.docker.image-name", "localhost/probe:1"),
    ("nodemanager.runtime.linux.docker.default-container-network", "none"),
    ("nodemanager.runtime.linux.docker.capabilities", "none"),
    // A Docker container that starts late must not fail merely because its folders have gone.
    ("nodemanager.delete.debug-delay-sec", "3600"),
    // That needs more of `find` than the image has.
    ("nodemanager.log-container-debug-info.enabled", "false"),
];

/// These settings turn YARN's own limits on.
pub const CGROUPS: Settings = &[
    ("nodemanager.resource.cpu.enabled", "true"),
    ("nodemanager.resource.memory.enabled", "true"),
    ("nodemanager.linux-container-executor.cgroups.strict-resource-usage", "true"),
];

/// What differs between the NodeManagers that are started. Each time limit is either one that a
/// check waits out, or one that a busy machine does not reach.
pub type Settings = &'static [(&'static str, &'static str)];

pub const RECOVERING: Settings = &[
    ("nodemanager.recovery.enabled", "true"),
    ("nodemanager.recovery.supervised", "true"),
    ("nodemanager.hostler.timeout", "2m"),
    ("nodemanager.hostler.withdraw-after", "1s"),
];

/// These settings are for starting containers while the daemon is down.
pub const FORGETFUL: Settings =
    &[("nodemanager.hostler.timeout", "3s"), ("nodemanager.hostler.withdraw-after", "1d")];

pub fn install(guest: &Guest, built: &Path, executor: Option<&Path>) -> Result<()> {
    guest.run(&["ip", "link", "set", "lo", "up"])?;
    guest.run(&["hostname", "localhost"])?;
    guest.write("/etc/hosts", "127.0.0.1 localhost\n")?;
    // The ResourceManager's own account is always an admin, so it is not the NodeManager's.
    for account in ["manager", "yarn", "alice"] {
        guest.run(&["useradd", "--no-log-init", "--create-home", account])?;
    }
    guest.run(&["install", "-d", "-o", "yarn", "-g", "yarn", "/var/lib/yarn", "/var/log/yarn"])?;

    let lib = format!("{HOME}/lib");
    guest.copy_folder(&built.join("hadoop"), &lib)?;
    put(guest, &built.join("hostler-yarn.jar"), &format!("{lib}/hostler-yarn.jar"))?;
    guest.write(&file("log4j.properties"), LOG4J)?;
    guest.write(&file("core-site.xml"), &xml("", &[]))?;
    guest.write(&file("capacity-scheduler.xml"), &xml("yarn.scheduler.capacity.", SCHEDULER))?;
    let types = [GPU, ACME, LICENCE].join(",");
    guest.write(&file("resource-types.xml"), &xml("yarn.", &[("resource-types", &types)]))?;

    if let Some(executor) = executor {
        let path = format!("{HOME}/bin/container-executor");
        put(guest, executor, &path)?;
        guest.run(&["chown", "-R", "root:yarn", HOME])?;
        guest.run(&["chmod", "6050", &path])?;
        let group = "yarn.nodemanager.linux-container-executor.group=yarn";
        guest.write(&file("container-executor.cfg"), &format!("{group}\n{EXECUTOR_SETTINGS}"))?;
    }
    Ok(())
}

/// Returns the path of that Java inside the guest. A Java under `/home` or `/tmp` is hidden there,
/// so it is copied.
pub fn java(guest: &Guest, home: &Path) -> Result<String> {
    const COPY: &str = "/var/lib/java";
    ensure!(home.join("bin/java").exists(), "{} has no bin/java", home.display());
    let path = home.canonicalize()?.display().to_string();
    if guest.run(&["test", "-x", &format!("{path}/bin/java")]).is_ok() {
        return Ok(path);
    }
    guest.copy_folder(home, COPY).map(|()| COPY.into())
}

pub fn configure_yarn(
    guest: &Guest,
    executor: &str,
    more: &[Settings],
    admins: &str,
) -> Result<()> {
    let class = format!("hostler.yarn.Hostler{executor}");
    let own = [("admin.acl", admins), ("nodemanager.container-executor.class", class.as_str())];
    guest.write(&file("yarn-site.xml"), &xml("yarn.", &[YARN, &more.concat(), &own].concat()))
}

/// GPUs 6 and 7 are kept for local users.
pub fn configure_daemon(guest: &Guest, fence: &str) -> Result<()> {
    let config = format!(
        "[yarn]\nusers = ['yarn']\ndevices = ['gpu', 'npu']\nexclude = [6, 7]\nwait = '1h'\n\
         [fence]\nmode = '{fence}'\ncgroups = ['nodemanager', 'docker', 'hadoop-yarn']\n"
    );
    guest.write("/etc/hostler/hostler.toml", &config)
}

pub fn drop_in_plugin(guest: &Guest, folder: &str) -> Result<()> {
    guest.run(&["mkdir", "-p", "/var/lib/hostler-simulated/sim/sys/class/acme/acme0"])?;
    let plugin = workspace().join("examples/plugins/dist/acme.wasm");
    put(guest, &plugin, &format!("{folder}/acme.wasm"))
}

fn put(guest: &Guest, source: &Path, path: &str) -> Result<()> {
    let (folder, (place, name)) = (tempfile::tempdir()?, path.rsplit_once('/').unwrap_or_default());
    let copied = fs::copy(source, folder.path().join(name));
    copied.with_context(|| format!("cannot read {}", source.display()))?;
    guest.copy_folder(folder.path(), place)
}

fn file(name: &str) -> String {
    format!("{HOME}/etc/hadoop/{name}")
}

fn xml(prefix: &str, settings: &[(&str, &str)]) -> String {
    let property = |(name, value): &(&str, &str)| {
        format!("<property><name>{prefix}{name}</name><value>{value}</value></property>\n")
    };
    format!(
        "<configuration>\n{}</configuration>\n",
        String::from_iter(settings.iter().map(property))
    )
}
