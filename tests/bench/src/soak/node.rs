//! The soak's node: a daemon with a real NVML worker on the fake library, and its users.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hostler_interop::checks::{eventually, eventually_within};
use hostler_test_support::fake_nvml::{FakeNvml, GPUS};
use hostler_test_support::programs::Running;

pub const HOME: &str = "/run/soak";
pub const SOCKET: &str = "/run/hostler/hostler.sock";
pub const STATE: &str = "/var/lib/hostler";
/// The bundled plugins whose files are added to the plugin folder and removed again.
pub const SWAPPED: [&str; 2] = ["nvidia.wasm", "topology.wasm"];
/// A daemon that has to compile its plugins can take minutes to start on an overloaded machine.
const START: Duration = Duration::from_secs(300);

/// Each key turns on something that the load uses.
const CONFIG: &str = r#"
sharing.allow = true
queues.urgent.priority = 1
preemption.min-run-time = "0s"
booking.notice = "0s"
partitioning.on-demand = ["GPU-7"]
health.auto-reset = true
plugins.nvidia.programs.nvidia-smi.path = "/bin/true"
plugins.nvidia.replace-bundled = true
plugins.nvidia.grant = ["nvml", "mig", "nodes", "variables", "mounts", "driver-files", "kernel-log", "run"]
plugins.topology.replace-bundled = true
"#;

const SET_UP: &str = "
chmod 755 .
mkdir -p /etc/hostler/plugins /etc/hostler/conf.d
for user in alice bob carol dave; do
    id $user || useradd $user
    install -d -o $user /home/$user
    mkdir -p /sys/fs/cgroup/user.slice/$user
done";

pub struct Node {
    daemon: Running,
}

impl Node {
    /// Starts a daemon that keeps its history for `keep`, and waits until it has served a job.
    pub fn start(keep: Duration) -> Result<Self> {
        sh("root", SET_UP)?;
        let nvml = FakeNvml(HOME.as_ref());
        nvml.make_splittable(7)?;
        nvml.plug_in()?;
        let config = format!("{}history.keep = '{}s'{CONFIG}", nvml.config(), keep.as_secs());
        fs::write("/etc/hostler/hostler.toml", config)?;
        let (mut daemon, log) = (Command::new("hostler"), format!("{HOME}/daemon.log"));
        daemon.arg("daemon").envs([nvml.variable()]).stderr(File::create(log)?);
        let node = Self { daemon: Running(daemon.spawn()?) };
        let job = format!("hostler run --gpus {GPUS} --no-wait -- true");
        eventually_within(START, || sh("root", &job))?;
        eventually(|| sh("root", "! find /sys/fs/cgroup -name 'hostler-*' | grep ."))?;
        Ok(node)
    }

    pub fn pid(&self) -> i32 {
        self.daemon.0.id().cast_signed()
    }

    /// The processor time of all that runs in the namespaces.
    pub fn processor_time(&self) -> Result<Duration> {
        let stat = fs::read_to_string("/sys/fs/cgroup/cpu.stat")?;
        let micros = stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
        micros.map(Duration::from_micros).context("cpu.stat has no usage")
    }
}

/// Runs a script as root, or in a login's cgroup as another user.
pub fn sh(user: &str, script: &str) -> Result<()> {
    const LOGIN: &str = r#"echo 0 >/sys/fs/cgroup/user.slice/$0/cgroup.procs
        HOME=/home/$0 exec setpriv --reuid $0 --regid $0 --init-groups sh -ec "$1""#;
    let mut shell = Command::new("sh");
    match user {
        "root" => shell.args(["-ec", script]),
        _ => shell.args(["-ec", LOGIN, user, script]),
    };
    let output = shell.current_dir(HOME).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {}", output.status, complaint.trim());
    Ok(())
}
