//! A suite's handle on its private namespaces: running commands and writing files in them.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use hostler_api::Status;
use hostler_test_support::programs::output;

use super::checks::PATIENCE;
use super::namespaces::{BOOT, PATH, RESTRAINED, cgroup_of, myself};

pub const NEEDS: &[(&str, &str)] = &[
    ("/usr/bin/unshare", "util-linux"),
    ("/usr/bin/nsenter", "util-linux"),
    ("/usr/bin/setpriv", "util-linux"),
    ("/bin/mount", "mount"),
];
const LOG: &str = "/var/log/interop";

/// Dropping it ends every process inside, and removes the cgroups.
pub struct Guest {
    supervisor: Child,
    /// The pid of the guest's PID 1, outside the guest.
    init: u32,
    cgroup: PathBuf,
}

impl Guest {
    /// Makes the namespaces, with `hostler` on their PATH, and this program as `harness`. PID 1
    /// waits for `boot`.
    pub fn new(hostler: &Path) -> Result<Self> {
        let guest = Self::empty()?;
        guest.install(hostler, "hostler")?;
        Ok(guest)
    }

    /// Makes the namespaces without installing `hostler`.
    pub fn empty() -> Result<Self> {
        let mut supervisor = Command::new(myself())
            .arg("supervise")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the supervisor")?;
        let mut line = String::new();
        BufReader::new(supervisor.stdout.take().context("no pipe")?).read_line(&mut line)?;
        let init = line.trim().parse().context("cannot make the private namespaces")?;
        let guest = Self { supervisor, init, cgroup: cgroup_of(init)? };
        guest.install(&myself(), "harness")?;
        guest.hide(&["/etc/hostler"])?;
        Ok(guest)
    }

    /// Makes this command PID 1.
    pub fn boot(&self, command: &[&str]) -> Result<()> {
        self.write(BOOT, &serde_json::to_string(command)?)
    }

    /// Boots a PID 1 that only reaps orphans.
    pub fn boot_idle(&self) -> Result<()> {
        self.boot(&["bash", "-c", "while sleep 3600; do :; done"])
    }

    /// Joins two guests' networks with a cable, which has this name in both.
    pub fn connect(&self, other: &Self, name: &str) -> Result<()> {
        let (own, other) = (self.init.to_string(), other.init.to_string());
        let near = ["link", "add", "name", name, "netns", &own, "type", "veth"];
        let far = ["peer", "name", name, "netns", &other];
        output(Command::new("/usr/sbin/ip").args(near).args(far)).map(drop)
    }

    /// Runs a command inside as root, and returns its trimmed output.
    pub fn run(&self, command: &[&str]) -> Result<String> {
        self.run_with(command, Stdio::null())
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.run(&["sh", "-c", script])
    }

    /// Starts a command line in the background, and returns its pid. Its output goes to `log`.
    pub fn spawn(&self, line: &str) -> Result<String> {
        self.sh(&format!("{line} >>{LOG} 2>&1 & echo $!"))
    }

    /// Runs a command line in a folder for as long as it takes, and returns whether it succeeded.
    /// `show` is called four times a second, with the lines that are new, if any.
    pub fn follow(&self, folder: &str, line: &str, mut show: impl FnMut(&str)) -> Result<bool> {
        self.sh(&format!("cd {folder}; : >output; ({line}; echo $? >status) >>output 2>&1 &"))?;
        let read = |name| std::fs::read_to_string(self.path(&format!("{folder}/{name}")));
        let mut shown = 0;
        loop {
            let status = read("status").ok().filter(|status| !status.is_empty());
            let output = read("output").context("the namespaces have ended")?;
            let complete = output.rfind('\n').map_or(0, |at| at + 1);
            show(&output[std::mem::replace(&mut shown, complete)..complete]);
            match status {
                Some(status) => return Ok(status.trim() == "0"),
                None => std::thread::sleep(std::time::Duration::from_millis(250)),
            }
        }
    }

    /// Returns the log's latest lines, to explain a failure.
    pub fn log(&self) -> String {
        self.run(&["tail", "-n", "40", LOG]).unwrap_or_default()
    }

    /// Returns the status of the daemon on the default socket.
    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_str(&self.run(&["hostler", "status", "--json"])?)?)
    }

    fn run_with(&self, command: &[&str], input: Stdio) -> Result<String> {
        // Once init has died, its number may be that of a process on the machine itself.
        let cgroup = cgroup_of(self.init)?;
        ensure!(cgroup.starts_with(&self.cgroup), "PID 1 of the namespaces has ended");
        // A namespace does not bring its cgroup along, so join that of PID 1 first.
        let output = Command::new("/bin/sh")
            .args(["-c", r#"echo 0 > "$0" && exec "$@""#])
            .arg(cgroup.join("cgroup.procs"))
            .args(["nsenter", "--all", "--target", &self.init.to_string()])
            .args(RESTRAINED)
            .args(["timeout", "--verbose", &PATIENCE.as_secs().to_string()])
            .args(command)
            .env_clear()
            .env("PATH", PATH)
            .stdin(input)
            .output()
            .context("cannot run nsenter")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{}` failed: {}", command.join(" "), complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        let mut file = tempfile::tempfile()?;
        file.write_all(text.as_bytes())?;
        file.rewind()?;
        self.copy(file, path)
    }

    /// Puts one of this machine's programs on the PATH.
    pub fn install(&self, program: &Path, name: &str) -> Result<()> {
        let file = File::open(program);
        let file = file.with_context(|| format!("cannot read {}", program.display()))?;
        let path = format!("/usr/local/bin/{name}");
        self.copy(file, &path)?;
        self.run(&["chmod", "755", &path]).map(drop)
    }

    /// Adds what one of this machine's folders holds to a folder inside.
    pub fn copy_folder(&self, folder: &Path, path: &str) -> Result<()> {
        let mut tar = Command::new("tar");
        tar.args(["--create", "--mode=a+rX", "."]).current_dir(folder).stdout(Stdio::piped());
        let mut tar = tar.spawn().with_context(|| format!("cannot pack {}", folder.display()))?;
        let script =
            r#"umask 022 && mkdir -p "$0" && tar --extract --keep-directory-symlink -C "$0""#;
        let archive = tar.stdout.take().context("no pipe")?;
        let copied = self.run_with(&["sh", "-c", script, path], archive.into());
        let packed = tar.wait()?.success();
        copied?;
        ensure!(packed, "cannot pack {}", folder.display());
        Ok(())
    }

    // The copy runs inside, because through /proc/PID/root an absolute symlink would lead to this
    // machine's files.
    fn copy(&self, file: File, path: &str) -> Result<()> {
        let script = r#"umask 022 && mkdir -p "${0%/*}" && cat > "$0""#;
        self.run_with(&["sh", "-c", script, path], file.into()).map(drop)
    }

    /// Covers those of these folders that exist with empty, writable ones.
    pub fn hide(&self, folders: &[&str]) -> Result<()> {
        let script = r#"[ ! -d "$0" ] || mount -t tmpfs -o mode=755 tmpfs "$0""#;
        folders.iter().try_for_each(|folder| self.run(&["sh", "-c", script, folder]).map(drop))
    }

    /// The pid of the guest's PID 1, outside the guest.
    pub fn init(&self) -> u32 {
        self.init
    }

    /// Where the suite finds a socket or a file that is inside.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Waiting closes the supervisor's input. It prints its own errors.
        let _ = self.supervisor.wait();
    }
}
