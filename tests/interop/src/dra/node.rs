//! One node of the cluster: its kubelet, its containerd, and the daemon as its operator sees it.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use hostler_api::{Device, Lease};
use hostler_test_support::workspace;

use super::until;
use crate::checks::same;
use crate::guest::Guest;
use crate::kubernetes::programs;
use crate::kubernetes::release::Build;

/// Holds the files of both suites' `setup/`, and the examples.
pub const FOLDER: &str = "/var/lib/cluster";
/// The folders of `/var/lib` that outlast a reboot.
const KEPT: [&str; 3] = ["containerd", "kubelet", "hostler"];

pub struct Spec {
    pub name: &'static str,
    pub address: &'static str,
    /// The built-in node that its daemon simulates.
    pub hardware: &'static str,
    /// A drop-in file, which adds to the chart's configuration.
    pub settings: &'static str,
}

pub struct Node {
    pub guest: Guest,
    pub spec: &'static Spec,
}

/// The `/var/lib` of a node that has lost power. The open folder keeps its tmpfs alive.
pub struct Disk(File);

impl Node {
    /// Starts everything but kubelet.
    pub fn boot(spec: &'static Spec, build: &Build, disk: Option<Disk>) -> Result<Self> {
        let guest = Guest::new(&build.hostler)?;
        guest.boot_idle()?;
        programs::install_node(&guest, &[])?;
        let suites = workspace().join("tests/interop/src");
        let examples = workspace().join("examples/kubernetes/dra");
        for files in [suites.join("kubernetes/setup"), suites.join("dra/setup"), examples] {
            guest.copy_folder(&files, FOLDER)?;
        }
        if let Some(Disk(disk)) = &disk {
            for name in KEPT {
                let kept = format!("/proc/{}/fd/{}/{name}", std::process::id(), disk.as_raw_fd());
                guest.copy_folder(kept.as_ref(), &format!("/var/lib/{name}"))?;
            }
        }
        guest.sh(&format!(
            "set -e; cd {FOLDER}; . ./node.sh
             cat /proc/sys/kernel/random/uuid >/run/boot-id
             echo --simulate={} >/run/hardware
             for user in admin {}; do sed s/TOKEN/$user/ kubeconfig.yaml >$user.kubeconfig; done",
            spec.hardware, spec.name
        ))?;
        guest.write("/etc/hostler/conf.d/node.toml", spec.settings)?;
        if disk.is_none() {
            build.load_images(&guest)?;
        }
        Ok(Self { guest, spec })
    }

    /// Ends every process of the node at once.
    pub fn cut_power(self) -> Result<Disk> {
        Ok(Disk(File::open(self.guest.path("/var/lib"))?))
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.guest.sh(script)
    }

    pub fn spawn(&self, program: &str, flags: &str) -> Result<()> {
        let line =
            format!("{program} {flags} >>/var/log/{program} 2>&1 & echo $! >/run/{program}.pid");
        self.sh(&line).map(drop)
    }

    /// Sends a signal to a program that `spawn` has started.
    pub fn signal(&self, program: &str, signal: &str) -> Result<()> {
        self.sh(&format!("kill -{signal} $(cat /run/{program}.pid)")).map(drop)
    }

    pub fn kill(&self, program: &str) -> Result<()> {
        self.signal(program, "KILL")?;
        until(|| self.sh(&format!("[ ! -e /proc/$(cat /run/{program}.pid) ]")).map(drop))
    }

    pub fn start_kubelet(&self, gates: &str) -> Result<()> {
        let Spec { name, address, .. } = self.spec;
        let flags = format!(
            "--kubeconfig={FOLDER}/{name}.kubeconfig --config={FOLDER}/kubelet.yaml \
             --hostname-override={name} --node-ip={address} --feature-gates={gates}"
        );
        self.spawn("kubelet", &flags)
    }

    pub fn hostler(&self, arguments: &[&str]) -> Result<String> {
        self.guest.run(&[&["hostler"], arguments].concat())
    }

    pub fn devices(&self) -> Result<Vec<Device>> {
        Ok(self.guest.status()?.devices)
    }

    pub fn gpu(&self, index: usize) -> Result<Device> {
        let mut gpus = self.devices()?.into_iter().filter(|device| device.class == "gpu");
        gpus.nth(index).with_context(|| format!("there is no GPU {index}"))
    }

    pub fn leases(&self) -> Result<Vec<Lease>> {
        Ok(self.guest.status()?.leases)
    }

    pub fn until_idle(&self) -> Result<()> {
        until(|| same(&format!("leases on node {}", self.spec.name), self.leases()?.len(), 0))
    }

    /// Returns the latest log lines, to explain a failure.
    pub fn logs(&self) -> String {
        // kubelet keeps complaining that it cannot measure a tmpfs, and that there is no network.
        let tails = "tail -n 25 /var/log/pods/*hostler*/*/*
                     grep '\"err\"' /var/log/kubelet | grep -v -e 'filesystem info' -e cni | tail -n 6";
        self.sh(tails).unwrap_or_else(|error| error.to_string())
    }
}
