//! The guest as a machine: its logins, its hardware and its power.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hostler_test_support::programs::output;
use tempfile::TempDir;

use super::cards::{self, Card, End, Severity};
use super::kernel::{Kernel, Version};
use super::qemu::Qemu;
use super::shell::{Process, Shell};
use super::wait::eventually;
use crate::checks::same;
use crate::probe::Access::{Allowed, Denied};

/// This is long enough for the guest to compile the plugins itself, on a busy machine.
const BOOT: Duration = Duration::from_secs(600);

/// A guest that has booted and is ready, saved so that each case starts from it within seconds.
pub struct Snapshot {
    kernel: Kernel,
    disk: PathBuf,
    memory: PathBuf,
    _folder: TempDir,
}

impl Snapshot {
    pub fn take(version: Version, raw_disk: &Path) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let kernel = Kernel::prepare(version, folder.path())?;
        let (disk, memory) = (folder.path().join("booted.qcow2"), folder.path().join("memory"));
        overlay(raw_disk, "raw", &disk)?;
        let vm = Vm::new(Qemu::start(&kernel, &disk, None)?, &kernel, &disk);
        vm.finish_booting().inspect_err(|_| eprintln!("{}", vm.logs()))?;
        same("kernel", vm.sh("uname --kernel-release")?, kernel.release.as_str())?;
        println!("# it runs {}", kernel.release);
        // The folder of modules is as old as the boot.
        let compiled = vm.sh("find /var/cache/hostler -type f -newer /usr/lib/modules")?;
        if !compiled.is_empty() {
            println!(
                "# it was slow because it had to compile {} plugins",
                compiled.lines().count()
            );
        }
        vm.qemu.save(&memory)?;
        Ok(Self { kernel, disk, memory, _folder: folder })
    }

    /// Starts a guest whose changes to the disk go to a file of its own, named after `case`.
    pub fn resume(&self, case: &str) -> Result<Vm> {
        let disk = self.disk.with_file_name(format!("case-{case}.qcow2"));
        overlay(&self.disk, "qcow2", &disk)?;
        Ok(Vm::new(Qemu::start(&self.kernel, &disk, Some(&self.memory))?, &self.kernel, &disk))
    }
}

fn overlay(base: &Path, format: &str, image: &Path) -> Result<()> {
    let mut create = Command::new("qemu-img");
    output(create.args(["create", "-f", "qcow2", "-F", format, "-b"]).arg(base).arg(image))
        .map(drop)
}

pub struct Vm {
    qemu: Qemu,
    kernel: Kernel,
    disk: PathBuf,
    logins: Cell<usize>,
}

impl Vm {
    fn new(qemu: Qemu, kernel: &Kernel, disk: &Path) -> Self {
        Self { qemu, kernel: kernel.clone(), disk: disk.into(), logins: Cell::new(0) }
    }

    /// A shell in a system service, so outside `user.slice`.
    pub fn root(&self) -> Shell {
        Shell::root(&self.qemu.terminals[0])
    }

    /// Runs a script as root.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.root().sh(script)
    }

    /// Logs `alice` or `bob` in, on a terminal that has not been used in this boot.
    pub fn log_in(&self, user: &str) -> Result<Shell> {
        self.logins.set(self.logins.get() + 1);
        let terminal = self.qemu.terminals.get(self.logins.get());
        Shell::log_in(user, terminal.context("no terminal is left")?, &self.qemu.terminals[0])
    }

    /// Runs a command of qemu's monitor.
    pub fn monitor(&self, command: &str) -> Result<String> {
        self.qemu.monitor(command)
    }

    /// Every character device that reaches the card, as sysfs has them now. Hostler is not asked.
    pub fn nodes(&self, card: Card) -> Result<Vec<String>> {
        let nodes = self.sh(&format!("nodes-of {}", card.address()))?;
        ensure!(!nodes.is_empty(), "{} has no node", card.address());
        Ok(nodes.lines().map(String::from).collect())
    }

    /// The process opens every node of these cards, and is denied every node of the others.
    pub fn opens_only(&self, process: &impl Process, own: &[Card]) -> Result<()> {
        let (mut allowed, mut denied) = (Vec::new(), Vec::new());
        for card in cards::all() {
            if own.contains(&card) { &mut allowed } else { &mut denied }.extend(self.nodes(card)?);
        }
        for (nodes, access) in [(allowed, Allowed), (denied, Denied)] {
            if !nodes.is_empty() {
                process.expect(&nodes, access)?;
            }
        }
        Ok(())
    }

    /// Makes the hardware report a PCIe error. Returns whether the kernel then recovered from it.
    pub fn inject(&self, card: Card, end: End, severity: Severity) -> Result<bool> {
        let outcomes = || self.sh("dmesg | sed -n 's/.*AER: device recovery //p'");
        let earlier = outcomes()?.lines().count();
        // Older kernels leave it to a card's driver to turn reporting on, and these drivers do not.
        self.sh(&format!("setpci -s {} CAP_EXP+8.w=f:f", card.address()))?;
        let error = match severity {
            Severity::NonFatal => "POISON_TLP",
            Severity::Fatal => "MALF_TLP",
        };
        self.monitor(&format!("pcie_aer_inject_error {} {error}", card.id(end)))?;
        eventually(|| {
            let outcome = outcomes()?.lines().nth(earlier).map(|it| it == "successful");
            outcome.context("the kernel has not logged how its recovery ended")
        })
    }

    /// Shuts down cleanly and boots again. Earlier shells and jobs can no longer be used.
    pub fn reboot(&mut self) -> Result<()> {
        self.qemu.terminals[0].type_line("systemctl reboot")?;
        self.qemu.wait()?;
        self.boot()
    }

    /// Cuts the power and boots again, so the guest loses whatever it has not written to its disk.
    pub fn power_cut(&mut self) -> Result<()> {
        self.qemu.kill()?;
        self.boot()
    }

    fn boot(&mut self) -> Result<()> {
        *self = Self::new(Qemu::start(&self.kernel, &self.disk, None)?, &self.kernel, &self.disk);
        self.finish_booting()
    }

    fn finish_booting(&self) -> Result<()> {
        let root = &self.qemu.terminals[0];
        root.read_until("the shell is ready", BOOT)?;
        // On a busy machine the unit is active before the daemon answers. A unit that keeps
        // failing is not waited for.
        root.type_line(
            "until systemctl is-active --quiet hostler && hostler status >/dev/null 2>&1; do \
                 [ $(systemctl show --value --property=NRestarts hostler) -lt 5 ] || break; sleep 1; \
             done; echo the wait is over",
        )?;
        root.read_until("the wait is over", BOOT)?;
        self.wait_until_checked()
    }

    /// The logs that help to explain a failure.
    pub fn logs(&self) -> String {
        let console = self.qemu.console();
        if let Some(report) = first_kernel_report(&console) {
            return report;
        }
        // Ctrl-C ends any script that still runs.
        drop(self.qemu.terminals[0].type_line("\x03"));
        let script = "dmesg | grep -v -e drm -e systemd | tail -n 15
            journalctl --unit=hostler --output=cat | grep -v 'runs as' | tail -n 25
            journalctl --output=cat --grep='[Hh]ostler.runner' | tail -n 10
            tail -n 5 /home/*/.local/state/hostler/runners/*/log 2>/dev/null || true
            for task in $(grep -ls 'State:.D' /proc/*/task/*/status); do
                echo 'Blocked in the kernel:'; cat ${task%/*}/comm ${task%/*}/stack || true
            done
            timeout 20 hostler status 2>&1 | cat";
        self.sh(script).unwrap_or_else(|error| format!("{error:#}\n{console}"))
    }
}

/// The start of the kernel's first report of a lockup or a crash, which holds the stack. A kernel
/// that is locked up repeats its report without end, so the rest is left out.
fn first_kernel_report(console: &str) -> Option<String> {
    const HEADINGS: [&str; 4] = ["BUG: ", "rcu: INFO: ", "Oops", "Kernel panic"];
    let is_heading = |line: &str| HEADINGS.iter().any(|heading| line.contains(heading));
    let report = Vec::from_iter(console.lines().skip_while(|line| !is_heading(line)).take(80));
    if report.is_empty() { None } else { Some(report.join("\n")) }
}

#[cfg(test)]
mod tests {
    use super::first_kernel_report;

    #[test]
    fn a_repeated_lockup_is_shown_from_its_first_line() {
        let report = |seconds| format!("watchdog: BUG: soft lockup for {seconds}s\nCall Trace:\n");
        let console = format!("booting\n{}", String::from_iter((20..600).map(report)));
        let shown = first_kernel_report(&console).expect("there is a report");
        assert!(shown.starts_with(&report(20)), "{shown}");
        assert!(!shown.contains("599s"), "{shown}");
        assert_eq!(first_kernel_report("booting\n"), None);
    }
}
