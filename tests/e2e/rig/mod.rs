//! A daemon in a scratch folder, and the means to be its users.

mod boards;
mod components;
mod fake_gpus;
mod job;
mod kernel;
mod scrape;

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use hostler_api::{Device, Lease, Plugin, Status};
use hostler_core::{LeaseId, Scope};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub use components::{UNRULY, grafted, replaced, unruly_as};
pub use fake_gpus::{FakeGpu, gpu};
pub use job::Job;
pub use kernel::{ANY, Cgroup, ENFORCING, EVERY, Freezer, Kernel, V2, mount, on, skip};
pub use scrape::Scrape;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Users that need not exist.
pub const ALICE: u32 = 61001;
pub const BOB: u32 = 61002;

pub struct Rig {
    pub kernel: Kernel,
    /// Where clients start. The daemon is outside it.
    pub arena: Option<Cgroup>,
    /// The daemon's flags, beside those for its folders.
    pub flags: Vec<String>,
    /// For the daemon.
    pub variables: Vec<(&'static str, PathBuf)>,
    /// Dotted keys, so that lines can be added in any order.
    pub config: String,
    daemon: Option<Child>,
    folder: TempDir,
}

/// What a command that has ended printed.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn failed(self, code: i32, message: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(message),
            "{code} {message:?}: {self:#?}"
        );
    }
}

#[track_caller]
pub fn until<T>(what: &str, mut reached: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = reached() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: i32) -> bool {
    hostler_linux::Process::open(pid).unwrap().is_some()
}

impl Rig {
    fn new(kernel: Kernel, arena: Option<Cgroup>, config: &str) -> Self {
        // Unlike /tmp, it is rarely `nodev`.
        let base = Some("/var/tmp".into()).filter(|_| kernel != Kernel::Advisory);
        let folder = tempfile::Builder::new()
            .prefix("hostler-test-")
            .tempdir_in(base.unwrap_or_else(std::env::temp_dir))
            .unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        // Other users may not be able to reach the checkout.
        let (built, binary) = (env!("CARGO_BIN_EXE_hostler"), folder.path().join("hostler"));
        if fs::hard_link(built, &binary).is_err() {
            Ran::of(Command::new("cp").arg(built).arg(&binary)).succeeded();
        }
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin-cache");
        let config = format!("cache-dir = {cache:?}\n{config}");
        let flags = vec!["--simulate".into(), "dgx1-v100".into()];
        Self { kernel, arena, flags, variables: Vec::new(), config, daemon: None, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn arena(&self) -> &Cgroup {
        self.arena.as_ref().unwrap()
    }

    pub fn configure(&mut self, line: &str) -> &mut Self {
        self.config += &format!("{line}\n");
        self
    }

    pub fn simulate(&mut self, node: &str) -> &mut Self {
        self.flags = vec!["--simulate".into(), node.into()];
        self
    }

    /// Drops the plugin that misbehaves on request into the plugin folder.
    pub fn add_unruly(&mut self) -> &mut Self {
        self.add_plugin("unruly.wasm", UNRULY)
    }

    pub fn add_plugin(&mut self, file: &str, bytes: &[u8]) -> &mut Self {
        let (folder, file) = (self.path("plugins"), self.path("plugins").join(file));
        fs::create_dir_all(&folder).unwrap();
        fs::write(&file, bytes).unwrap();
        fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(file, Permissions::from_mode(0o644)).unwrap();
        self
    }

    /// For a daemon that is running.
    pub fn save_config(&mut self) -> &mut Self {
        self.write_config();
        self
    }

    fn write_config(&self) {
        fs::write(self.path("hostler.toml.new"), &self.config).unwrap();
        fs::rename(self.path("hostler.toml.new"), self.path("hostler.toml")).unwrap();
    }

    /// `hostler daemon` as configured so far.
    pub fn daemon(&self) -> Command {
        self.write_config();
        let mut daemon = self.outside(&self.path("hostler"));
        daemon
            .args("daemon --config hostler.toml --state-dir state --plugin-dir plugins".split(' '));
        daemon.args(&self.flags).env("FAKE_NVML", self.path("fake-nvml"));
        daemon.envs(self.variables.clone());
        daemon
    }

    /// Returns when it answers.
    pub fn launch(&mut self) -> &mut Self {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut daemon = self.daemon().stderr(log).spawn().unwrap();
        until("the daemon answers", || {
            assert_eq!(daemon.try_wait().unwrap(), None, "the daemon has ended");
            UnixStream::connect(self.path("socket")).ok()
        });
        self.daemon = Some(daemon);
        self
    }

    /// Returns when it has also heard from every plugin.
    pub fn start(&mut self) -> &mut Self {
        self.launch().until("every plugin has answered", |s| {
            !s.notes.iter().any(|n| n.contains("still looking"))
        });
        self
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
        fs::write(self.path("boot_id"), "0b5e55ed-0000-4000-8000-000000000002\n").unwrap();
        rustix::mount::mount_bind(self.path("boot_id"), "/proc/sys/kernel/random/boot_id").unwrap();
        self
    }

    pub fn crash_and_restart(&mut self) {
        self.stop(Signal::KILL);
        self.start();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// The log, once it has this in it.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        until("it is logged", || {
            Some(self.log()).filter(|log| log.contains(text) && log.ends_with('\n'))
        })
    }

    fn outside(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}:{}", self.folder.path().display(), std::env::var("PATH").unwrap());
        command.env("PATH", path).env("LC_ALL", "C").env("HOSTLER_SOCKET", self.path("socket"));
        command.current_dir(&self.folder).stdin(Stdio::null());
        command
    }

    /// A shell command that starts in the arena, as this user or as the one who runs the tests.
    pub fn shell(&self, user: Option<u32>, line: &str) -> Command {
        let mut command = self.outside("sh".as_ref());
        command.arg("-c").arg(format!("exec {line}"));
        if let Some(uid) = user {
            command.uid(uid).gid(uid);
        }
        if let Some(arena) = &self.arena {
            arena.start_in(&mut command);
        }
        command
    }

    /// Runs `hostler` to its end.
    pub fn hostler(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.shell(None, &format!("hostler {arguments}")))
    }

    /// What `hostler status` prints, with each sentence on one line.
    pub fn shown(&self) -> String {
        self.hostler("status").succeeded().stdout.replace("\n    ", " ")
    }

    pub fn hostler_as(&self, uid: u32, arguments: &str) -> Ran {
        Ran::of(&mut self.shell(Some(uid), &format!("hostler {arguments}")))
    }

    /// `hostler run FLAGS -- sh`, once its lease is listed.
    pub fn submit(&self, flags: &str) -> Job {
        self.submit_as(None, flags)
    }

    pub fn submit_as(&self, user: Option<u32>, flags: &str) -> Job {
        let job = Job::spawn(self.shell(user, &format!("hostler run {flags} -- sh")));
        self.until("the job's lease is listed", |s| {
            s.leases.iter().any(|l| l.pid == Some(job.pid()))
        });
        job
    }

    /// The same, once it runs.
    pub fn run(&self, flags: &str) -> Job {
        self.submit(flags).started()
    }

    pub fn run_as(&self, uid: u32, flags: &str) -> Job {
        self.submit_as(Some(uid), flags).started()
    }

    /// The status code and the body.
    pub fn http(&self, method: &str, route: &str, body: &str) -> (u16, Value) {
        exchange(UnixStream::connect(self.path("socket")).unwrap(), method, route, body)
    }

    pub fn plugins(&self) -> Vec<Plugin> {
        serde_json::from_value(self.http("GET", "/v1/plugins", "").1).unwrap()
    }

    pub fn status(&self) -> Status {
        serde_json::from_value(self.http("GET", "/v1/status", "").1).unwrap()
    }

    #[track_caller]
    pub fn until(&self, what: &str, reached: impl Fn(&Status) -> bool) -> Status {
        until(what, || Some(self.status()).filter(&reached))
    }

    #[track_caller]
    pub fn until_idle(&self) {
        self.until("no lease is left", |status| status.leases.is_empty());
    }

    /// The job's first lease, once it is as wanted.
    #[track_caller]
    pub fn lease_when(&self, job: &Job, wanted: impl Fn(&Lease) -> bool) -> Lease {
        let find = || self.status().leases.into_iter().find(|lease| lease.pid == Some(job.pid()));
        until("the job's lease is as wanted", || find().filter(&wanted))
    }

    #[track_caller]
    pub fn lease_of(&self, job: &Job) -> Lease {
        self.lease_when(job, |_| true)
    }

    /// The sentence that says how a lease ended, once it has.
    #[track_caller]
    pub fn fate(&self, id: LeaseId) -> String {
        let ask = || {
            Some(self.http("GET", &format!("/v1/leases/{id}"), "")).filter(|answer| answer.0 == 410)
        };
        until("the lease has ended", ask).1["error"].as_str().unwrap().into()
    }

    /// Each device's own node, by index.
    pub fn nodes(&self) -> Vec<PathBuf> {
        let own =
            |device: Device| device.nodes.into_iter().find(|node| node.scope == Scope::Exclusive);
        self.status().devices.into_iter().map(|device| own(device).unwrap().path).collect()
    }
}

pub fn exchange(
    mut stream: impl Read + Write,
    method: &str,
    route: &str,
    body: &str,
) -> (u16, Value) {
    let head = format!("Host: test\r\nConnection: close\r\nContent-Length: {}", body.len());
    let request = format!("{method} {route} HTTP/1.1\r\n{head}\r\n\r\n{body}");
    // The daemon may refuse a long body, and hang up, before it is all sent.
    let _ = stream.write_all(request.as_bytes());
    let mut response = Vec::new();
    let _ = stream.read_to_end(&mut response);
    let response = String::from_utf8(response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), serde_json::from_str(body).unwrap())
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("on {:?}, the daemon's log:\n{}", self.kernel, self.log());
        }
        if let Some(mut daemon) = self.daemon.take() {
            let _ = (daemon.kill(), daemon.wait());
        }
        self.arena.iter().for_each(Cgroup::destroy);
        kernel::unmount(&self.path("root/dev/pts"));
    }
}
