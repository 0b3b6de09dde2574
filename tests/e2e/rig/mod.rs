//! Runs a daemon in a scratch folder, and commands as its users.

mod api;
mod api_server;
mod boards;
mod components;
mod fake_gpus;
mod files;
mod job;
mod jobs;
mod kernel;
mod memory_limits;
mod polling;
mod ran;
mod scrape;
mod shortage;
mod terminal;
mod threads;
mod users;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub use api::exchange;
pub use api_server::{ApiServer, Cluster, Mood};
pub use components::{UNRULY, replaced, unruly_as, with_module};
pub use fake_gpus::{FakeGpu, UNLISTED, gpu};
pub use files::make_node;
use files::shared_library;
pub use job::{Job, NONE};
pub use kernel::{
    ANY, Cgroup, ENFORCING, EVERY, Freezer, Kernel, NEW_V2, V2, has_root, mount, on, skip,
};
pub use polling::{TIMEOUT, until};
pub use ran::Ran;
pub use scrape::Scrape;
pub use shortage::DescriptorShortage;
pub use terminal::pseudo_terminal;
pub use users::{ALICE, BOB};

pub const STORE: &str = "state/hostler.db";

/// Settings under which a lease is found idle within half a second.
pub const QUICK_IDLE: &str = "health.interval = '20ms'\nidle.window = '400ms'";

pub struct Rig {
    pub kernel: Kernel,
    /// Where clients start. The daemon is outside it.
    pub client_cgroup: Option<Cgroup>,
    /// The cgroup above the client cgroup. Only a rig on cgroup v2 has one.
    root: Option<kernel::Root>,
    /// The daemon's flags, beside those for its folders.
    pub flags: Vec<String>,
    /// Environment variables for the daemon.
    variables: Vec<(&'static str, PathBuf)>,
    /// Dotted keys, so that lines can be added in any order.
    pub config: String,
    daemon: Option<Child>,
    folder: TempDir,
}

/// The line of configuration that gives a daemon the compile cache which all tests share.
pub fn shared_cache() -> String {
    format!("cache-dir = {:?}", Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin-cache"))
}

pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: i32) -> bool {
    hostler_linux::Process::open(pid).unwrap().is_some()
}

impl Rig {
    fn new(kernel: Kernel, client_cgroup: Option<Cgroup>, config: &str) -> Self {
        // Device nodes must open there, and /tmp is often mounted `nodev`.
        let base =
            if kernel == Kernel::Advisory { std::env::temp_dir() } else { "/var/tmp".into() };
        let folder = tempfile::Builder::new().prefix("hostler-test-").tempdir_in(base).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        // Other users may not be able to reach the checkout.
        let (built, binary) = (env!("CARGO_BIN_EXE_hostler"), folder.path().join("hostler"));
        if fs::hard_link(built, &binary).is_err() {
            Ran::of(Command::new("cp").arg(built).arg(&binary)).succeeded();
        }
        let config = format!("{}\n{config}", shared_cache());
        let flags = vec!["--simulate".into(), "dgx1-v100".into()];
        let variables = Vec::new();
        Self { kernel, client_cgroup, root: None, flags, variables, config, daemon: None, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn client_cgroup(&self) -> &Cgroup {
        self.client_cgroup.as_ref().unwrap()
    }

    pub fn configure(&mut self, line: &str) -> &mut Self {
        self.config += &format!("{line}\n");
        self
    }

    /// Changes what is configured so far.
    #[track_caller]
    pub fn reconfigure(&mut self, old: &str, new: &str) -> &mut Self {
        assert!(self.config.contains(old), "no {old:?} in:\n{}", self.config);
        self.config = self.config.replace(old, new);
        self
    }

    /// Makes a cgroup of the test's the root for all that it starts, so that a daemon can fence.
    /// Without this, the fence is off.
    #[track_caller]
    pub fn own_root(&mut self) -> &mut Self {
        if let Some(root) = self.root.as_mut().filter(|root| !root.is_in_place()) {
            assert!(self.daemon.is_none(), "the running daemon knows the machine's root");
            root.put_in_place();
            self.client_cgroup
                .iter_mut()
                .for_each(|client_cgroup| client_cgroup.name = "clients".into());
        }
        self
    }

    /// Removes the test's cgroups while that can still be done, and makes their mount read-only.
    pub fn make_cgroups_read_only(&mut self) {
        let client_cgroup = self.client_cgroup.take().unwrap();
        client_cgroup.destroy();
        self.root.take().iter().for_each(kernel::Root::destroy);
        let point = client_cgroup.path.to_str().unwrap().strip_suffix(&client_cgroup.name).unwrap();
        mount_remount(point, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    }

    #[track_caller]
    pub fn fence(&mut self, cgroup: &str) -> &mut Self {
        let above = self.own_root().root.as_ref().map(|root| format!("{}/", root.cgroup.name));
        let cgroup = above.and_then(|above| cgroup.strip_prefix(&above)).unwrap_or(cgroup);
        self.configure(&format!("fence.mode = 'enforce'\nfence.cgroups = ['{cgroup}']"))
    }

    pub fn fence_clients(&mut self) -> &mut Self {
        self.fence(&self.client_cgroup().name.clone())
    }

    pub fn simulate(&mut self, node: &str) -> &mut Self {
        self.flags = vec!["--simulate".into(), node.into()];
        self
    }

    /// Writes the configuration, which a running daemon then reloads.
    pub fn save_config(&mut self) -> &mut Self {
        self.write_config();
        self
    }

    fn write_config(&self) {
        let config = format!("{}{}", self.config, self.fence_off_unless_private());
        fs::write(self.path("hostler.toml.new"), config).unwrap();
        fs::rename(self.path("hostler.toml.new"), self.path("hostler.toml")).unwrap();
    }

    /// Settings that keep the default fence off the machine's root cgroup. They come last, so that
    /// the line numbers in errors do not change.
    fn fence_off_unless_private(&self) -> &'static str {
        let cannot_reach_it = self.kernel == Kernel::V1
            || self.config.contains("isolation.mode = 'advisory'")
            || self.root.as_ref().is_some_and(kernel::Root::is_in_place);
        if cannot_reach_it || self.config.contains("fence.mode = 'off'") {
            return "";
        }
        if self.config.contains("fence") {
            assert!(self.root.is_none(), "a test that fences must call `own_root` first");
            return "";
        }
        "\n[fence]\nmode = 'off'\n"
    }

    /// `hostler daemon` as configured so far.
    pub fn daemon(&self) -> Command {
        self.write_config();
        let mut daemon = self.command(&self.path("hostler"));
        daemon
            .args("daemon --config hostler.toml --state-dir state --plugin-dir plugins".split(' '));
        daemon.args(&self.flags).env("FAKE_NVML", self.path("fake-nvml"));
        daemon.envs(self.variables.clone());
        if let Some(root) = self.root.as_ref().filter(|root| root.is_in_place()) {
            root.cgroup.start_in(&mut daemon);
        }
        daemon
    }

    /// Starts the daemon, and returns once it accepts connections.
    pub fn launch(&mut self) -> &mut Self {
        self.launch_as(self.daemon())
    }

    pub fn launch_as(&mut self, mut daemon: Command) -> &mut Self {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let (daemon, socket) = (daemon.stderr(log).spawn().unwrap(), self.path("socket"));
        // Kept at once, so that it is ended even if it never answers.
        let daemon = self.daemon.insert(daemon);
        until("the daemon answers", || {
            assert_eq!(daemon.try_wait().unwrap(), None, "the daemon has ended");
            UnixStream::connect(&socket).ok()
        });
        self
    }

    /// Starts the daemon, and returns once every plugin has finished its discovery.
    pub fn start(&mut self) -> &mut Self {
        self.launch().until("every plugin has answered", |s| {
            !s.notes.iter().any(|n| n.contains("still looking"))
        });
        self
    }

    /// Starts it with a TCP port and a log in JSON, and gives the port's address.
    pub fn listen(&mut self) -> String {
        self.listen_on("127.0.0.1:0")
    }

    pub fn listen_on(&mut self, address: &str) -> String {
        self.flags.extend(["--listen", address, "--log-format", "json"].map(String::from));
        let log = self.start().logged("listening");
        let mut lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.find_map(|line| line["address"].as_str().map(String::from)).unwrap()
    }

    pub fn daemon_pid(&self) -> i32 {
        self.daemon.as_ref().unwrap().id() as i32
    }

    pub fn stop(&mut self, how: Signal) -> std::process::ExitStatus {
        signal(self.daemon_pid(), how);
        self.daemon.take().unwrap().wait().unwrap()
    }

    /// Gives the next daemon another boot id. It needs the test's own namespace.
    pub fn reboot(&mut self) -> &mut Self {
        self.boot_as("0b5e55ed-0000-4000-8000-000000000002")
    }

    pub fn boot_as(&mut self, id: &str) -> &mut Self {
        assert!(self.kernel != Kernel::Advisory, "this rig shares the machine's mounts");
        fs::write(self.path("boot_id"), format!("{id}\n")).unwrap();
        rustix::mount::mount_bind(self.path("boot_id"), "/proc/sys/kernel/random/boot_id").unwrap();
        self
    }

    /// Sets the daemon's wall clock so many seconds ahead. The first call needs a restart.
    pub fn move_clock(&mut self, seconds: i64) -> &mut Self {
        static LIBRARY: LazyLock<PathBuf> =
            LazyLock::new(|| shared_library("fake-clock", "clock.c"));
        let clock = self.put("clock", seconds.to_string(), 0o644);
        self.variables = vec![("LD_PRELOAD", LIBRARY.clone()), ("FAKE_CLOCK", clock)];
        self
    }

    /// The next daemon's syncs fail while a file of this name exists.
    pub fn disk_that_fails_with(&mut self, name: &str) -> PathBuf {
        static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| shared_library("fake-disk", "disk.c"));
        self.variables = vec![("LD_PRELOAD", LIBRARY.clone()), ("FAILING_DISK", self.path(name))];
        self.path(name)
    }

    /// The next daemon sees DRM counters for each process that has a file in `fake-drm/`.
    pub fn use_fake_drm(&mut self) -> &mut Self {
        static LIBRARY: LazyLock<PathBuf> =
            LazyLock::new(|| shared_library("fake-drm", "fdinfo.c"));
        self.variables = vec![("LD_PRELOAD", LIBRARY.clone()), ("FAKE_DRM", self.path("fake-drm"))];
        self
    }

    /// Waits for the daemon to end by itself.
    #[track_caller]
    pub fn ended(&mut self) -> std::process::ExitStatus {
        until("the daemon has ended", || self.daemon.as_mut().unwrap().try_wait().unwrap());
        self.daemon.take().unwrap().wait().unwrap()
    }

    pub fn crash_and_restart(&mut self) {
        self.stop(Signal::KILL);
        self.start();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Waits until the log contains this text, and returns the log.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        until("it is logged", || {
            Some(self.log()).filter(|log| log.contains(text) && log.ends_with('\n'))
        })
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}:{}", self.folder.path().display(), std::env::var("PATH").unwrap());
        command.env("PATH", path).env("LC_ALL", "C").env("HOSTLER_SOCKET", self.path("socket"));
        command.current_dir(&self.folder).stdin(Stdio::null());
        command
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("on {:?}, the daemon's log:\n{}", self.kernel, self.log());
        }
        if let Some(mut daemon) = self.daemon.take() {
            let _ = (daemon.kill(), daemon.wait());
        }
        self.client_cgroup.iter().for_each(Cgroup::destroy);
        self.root.iter().for_each(kernel::Root::destroy);
        kernel::unmount(&self.path("root/dev/pts"));
    }
}
