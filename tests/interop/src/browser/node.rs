//! A daemon with a TCP port on a simulated node, and its jobs.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hostler_api::{Client, NewJobs, NewLease};
use hostler_test_support::programs::{Running, output};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checks::eventually;

pub struct Node {
    /// The daemon keeps its port across a restart.
    address: String,
    daemon: Option<Running>,
    jobs: Vec<Running>,
    binary: PathBuf,
    folder: TempDir,
}

impl Node {
    pub fn new(binary: &Path, config: &str) -> Result<Self> {
        let (address, folder) = ("127.0.0.1:0".into(), tempfile::tempdir()?);
        let node = Self { address, daemon: None, jobs: Vec::new(), binary: binary.into(), folder };
        fs::create_dir(node.path("plugins"))?;
        fs::set_permissions(node.path("plugins"), Permissions::from_mode(0o755))?;
        node.configure(config)?;
        Ok(node)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn url(&self) -> String {
        format!("http://{}/", self.address.replace("0.0.0.0", "127.0.0.1"))
    }

    /// Has the daemon listen beyond loopback, where its port hides names.
    pub fn hide_names(&mut self) {
        self.address = "0.0.0.0:0".into();
    }

    /// Leases are advisory, so that the suite needs no root and touches no cgroup.
    pub fn configure(&self, more: &str) -> Result<()> {
        let cache = self.binary.with_file_name("browser-cache");
        let usual = "isolation.mode = 'advisory'\nhealth.interval = '1s'\n\
                     leases = { enter-within = '1h', per-user = 5000 }";
        self.write("hostler.toml", &format!("cache-dir = {cache:?}\n{usual}\n{more}"))
    }

    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        let (draft, path) = (self.path("draft"), self.path(file));
        fs::create_dir_all(path.parent().context("it has no folder")?)?;
        fs::write(&draft, text)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
        Ok(fs::rename(draft, path)?)
    }

    /// Makes a folder to simulate: eight AMD cards of eight partitions, all joined by XGMI.
    pub fn fit_64_partitions(&self, folder: &str, model: &str) -> Result<()> {
        let write = |file: String, text: &str| self.write(&format!("{folder}/sys/{file}"), text);
        let kfd = |node: u32| format!("class/kfd/kfd/topology/nodes/{node}");
        write(format!("{}/properties", kfd(0)), "simd_count 0\n")?;
        fs::create_dir_all(self.path(&format!("{folder}/sys/bus/pci/devices")))?;
        for card in 0..8 {
            let (bus, numa) = (0x10 + card, (card / 4).to_string());
            let address = format!("0000:{bus:02x}:00.0");
            let function = format!("devices/pci0000:{bus:02x}/{address}");
            let busy = (card * 14).to_string();
            for (file, text) in
                [("product_name", model), ("numa_node", &numa), ("gpu_busy_percent", &busy)]
            {
                write(format!("{function}/{file}"), text)?;
            }
            let link = self.path(&format!("{folder}/sys/bus/pci/devices/{address}"));
            symlink(format!("../../../{function}"), link)?;
            for partition in 0..8 {
                let node = 1 + card * 8 + partition;
                let (location, minor) = (bus << 8 | partition, 127 + node);
                let properties = format!(
                    "simd_count 152\nlocation_id {location}\ndrm_render_minor {minor}\n\
                     unique_id {bus}\n"
                );
                write(format!("{}/properties", kfd(node)), &properties)?;
                for other in 0..card {
                    let link = format!("type 11\nnode_to {}\n", 1 + other * 8 + partition);
                    write(format!("{}/io_links/{other}/properties", kfd(node)), &link)?;
                }
            }
        }
        Ok(())
    }

    /// Returns once every plugin has looked at the node.
    pub fn start(&mut self, simulated: &str) -> Result<()> {
        let flags = "daemon --config hostler.toml --state-dir state --plugin-dir plugins";
        let mut command = self.command(&format!("{flags} --log-format json --listen"));
        command.args([&self.address, "--simulate", simulated]);
        self.daemon = Some(Running(command.stderr(File::create(self.path("log"))?).spawn()?));
        self.address = eventually(|| {
            let log = fs::read_to_string(self.path("log"))?;
            let mut lines = log.lines().flat_map(serde_json::from_str::<Value>);
            let address = lines.find_map(|line| line["address"].as_str().map(String::from));
            address.with_context(|| format!("the daemon does not listen: {log}"))
        })?;
        eventually(|| {
            let status = self.hostler("status --json", &[])?;
            ensure!(!status.contains("still looking"), "a plugin is still looking");
            Ok(())
        })
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let daemon = self.daemon.as_ref().context("no daemon runs")?;
        Ok(kill_process(Pid::from_child(&daemon.0), signal)?)
    }

    /// `more` are arguments that may have spaces.
    pub fn hostler(&self, arguments: &str, more: &[&str]) -> Result<String> {
        output(self.command(arguments).args(more))
    }

    /// What `hostler doctor` says to do about a device.
    pub fn doctors_advice(&self, label: &str) -> Result<String> {
        // Its exit code depends on the machine.
        let findings = self.command("doctor --json").output()?.stdout;
        let findings: Vec<Value> = serde_json::from_slice(&findings)?;
        let is_about = |it: &&Value| it["text"].as_str().is_some_and(|it| it.starts_with(label));
        let remedy = findings.iter().find(is_about).and_then(|it| it["remedy"].as_str());
        Ok(remedy.with_context(|| format!("the doctor says nothing of {label}"))?.into())
    }

    /// Starts a job, and returns its pid once it has a lease.
    pub fn submit(&mut self, flags: &str) -> Result<u32> {
        self.start_job(flags, "sleep 3600")
    }

    /// Starts a job that ignores SIGTERM, and so uses all of its grace time.
    pub fn submit_deaf(&mut self, flags: &str) -> Result<()> {
        let pid = self.start_job(flags, "env --ignore-signal=TERM sleep 3600")?;
        eventually(|| {
            ensure!(fs::read_to_string(format!("/proc/{pid}/comm"))? == "sleep\n", "it starts");
            Ok(())
        })
    }

    fn start_job(&mut self, flags: &str, command: &str) -> Result<u32> {
        let pid = self.keep(self.command(&format!("run {flags} -- {command}")))?;
        eventually(|| {
            let leases: Vec<Value> = serde_json::from_str(&self.hostler("leases --json", &[])?)?;
            ensure!(leases.iter().any(|lease| lease["pid"] == pid), "the job has no lease");
            Ok(pid)
        })
    }

    /// Starts a process that has this name and no lease.
    pub fn unleased_process(&mut self, name: &str) -> Result<u32> {
        symlink("/bin/sh", self.path(name))?;
        let mut command = Command::new(self.path(name));
        command.stdin(Stdio::piped());
        self.keep(command)
    }

    fn keep(&mut self, mut command: Command) -> Result<u32> {
        let job = Running(command.stderr(Stdio::null()).spawn()?);
        let pid = job.0.id();
        self.jobs.push(job);
        Ok(pid)
    }

    /// Asks for leases that have no process.
    pub fn ask(&self, times: usize, request: Value) -> Result<()> {
        let request: NewLease = serde_json::from_value(request)?;
        let mut client = Client::new(&self.path("socket"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        // Devices are busy until their first check.
        (0..times).try_for_each(|_| {
            eventually(|| Ok(runtime.block_on(client.lease(&request))?)).map(drop)
        })
    }

    /// Submits an array that no runner serves, so that none of its jobs gets a lease.
    pub fn queue_array(&self, name: &str, jobs: u32, hold: bool) -> Result<()> {
        let jobs: NewJobs = serde_json::from_value(json!({
            "resources": { "nvidia.com/gpu": 1 }, "array": Vec::from_iter(0..jobs), "hold": hold,
            "name": name, "command": ["true"], "runner": "none", "key": name,
        }))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(Client::new(&self.path("socket")).submit(&jobs))?;
        Ok(())
    }

    fn command(&self, arguments: &str) -> Command {
        let mut hostler = Command::new(&self.binary);
        hostler.args(arguments.split(' ')).current_dir(&self.folder).stdin(Stdio::null());
        hostler.env("HOSTLER_SOCKET", self.path("socket"));
        hostler
    }
}
