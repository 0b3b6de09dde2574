//! A fenced, simulated node with podman and Docker, and a driver of one small library.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use hostler_core::Scope;
use hostler_test_support::programs::output;

use crate::checks::{eventually, same};
use crate::debian;
use crate::guest::Guest;
use crate::image::Image;

pub const IMAGE: &str = "localhost/busybox:1";
/// The client is always given this socket, so that it can reach no other engine.
pub const DOCKER: &str = "unix:///run/interop-docker.sock";
/// The driver version that a simulated node reports.
pub const DRIVER_VERSION: &str = "580.105.08";

pub const DOCKER_PACKAGES: [&str; 5] = [
    "runc/bookworm",
    "libseccomp2/bookworm",
    // Bookworm's versions do not support CDI.
    "containerd/trixie",
    "docker.io/trixie",
    "docker-cli/trixie",
];

const PODMAN_PACKAGES: [&str; 11] = [
    "podman/bookworm",
    "conmon/bookworm",
    "crun/bookworm",
    "uidmap/bookworm",
    "libassuan0/bookworm",
    "libdevmapper1.02.1/bookworm",
    "libglib2.0-0/bookworm",
    "libgpgme11/bookworm",
    "libsubid4/bookworm",
    "libyajl2/bookworm",
    "libpcre2-8-0/bookworm",
];

const CONFIG: &str = r#"
driver.root = "/var/lib/driver"
containers.exclude = ["6"]
kubernetes = { devices = ["7"], pass = "cdi" }
leases.kill-after = "500ms"
fence = { mode = "enforce", cgroups = ["user.slice", "libpod_parent", "docker"] }
"#;

/// These settings suit a guest, which has no network, no systemd and no cgroup controllers.
const CONTAINERS_CONF: &str = r#"
[containers]
netns = "none"
pids_limit = 0
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
"#;

/// Alice has a tree of cgroups as systemd would give her, and Bob has none. A user namespace may
/// mount `proc` only if one is mounted whole, and the guest's is partly read-only.
const USERS: &str = r#"
set -e
cd /sys/fs/cgroup
mkdir -p libpod_parent docker user.slice/alice/login user.slice/bob/login
for user in alice bob; do
    useradd --create-home $user
    install -d -o $user /run/user/$user
done
chown -R alice user.slice/alice
mkdir -m 700 /run/whole
mkdir /run/whole/proc
mount -t proc proc /run/whole/proc
"#;

pub struct Node {
    pub guest: Guest,
    /// The path of the image's archive.
    pub archive: String,
}

impl Node {
    pub fn start(hostler: &Path) -> Result<Self> {
        let guest = Guest::new(hostler)?;
        guest.boot_idle()?;
        debian::install(&guest, &[&PODMAN_PACKAGES[..], &DOCKER_PACKAGES].concat())?;
        guest.hide(&["/etc/containers", "/etc/cdi", "/etc/docker", "/var/cache"])?;
        guest.write("/etc/containers/containers.conf", CONTAINERS_CONF)?;
        let policy = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;
        guest.write("/etc/containers/policy.json", policy)?;
        guest.write("/etc/docker/daemon.json", r#"{"features": {"cdi": true}}"#)?;
        guest.write("/etc/hostler/hostler.toml", CONFIG)?;

        let image = Image::busybox()?;
        install_driver(&guest, &image)?;
        let node = Self { archive: image.save(&guest, IMAGE)?, guest };
        node.sh(USERS)?;
        node.start_daemon()?;
        // The nodes are in /dev, as on a real machine, because rootless runtimes bind them from
        // there and `--privileged` copies them.
        for device in node.guest.status()?.devices {
            for it in &device.nodes {
                let name = it.path.file_name().context("no name")?.display();
                if it.scope == Scope::Exclusive || device.index == 0 {
                    node.sh(&format!("cp -a {} /dev/{name}", it.path.display()))?;
                }
            }
        }
        Ok(node)
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.guest.sh(script)
    }

    pub fn start_daemon(&self) -> Result<()> {
        let pid = self.guest.spawn("hostler daemon --simulate dgx1-v100")?;
        self.guest.write("/run/daemon.pid", &pid)?;
        eventually(|| {
            self.sh("grep -l hostler.local/gpu /run/cdi/*").and(self.guest.status()).map(drop)
        })
    }

    pub fn kill_daemon(&self) -> Result<()> {
        self.sh("kill -KILL $(cat /run/daemon.pid)")?;
        eventually(|| same("the daemon answers", self.guest.status().is_ok(), false))
    }

    pub fn start_docker(&self) -> Result<()> {
        self.sh("ip link set lo up")?;
        self.guest.spawn(&dockerd())?;
        eventually(|| self.sh(&format!("docker --host {DOCKER} version")).map(drop))
    }

    pub fn until_idle(&self) -> Result<()> {
        eventually(|| same("leases", self.guest.status()?.leases.len(), 0))
    }
}

/// The command line of a Docker daemon that suits a guest.
pub fn dockerd() -> String {
    format!(
        "dockerd --host {DOCKER} --data-root /var/lib/interop-docker --storage-driver vfs \
         --bridge none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false"
    )
}

/// Puts a library in the driver's root, and in the image a program that needs it by its soname.
pub fn install_driver(guest: &Guest, image: &Image) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let library = format!("const char *version(void) {{ return \"{DRIVER_VERSION}\"; }}");
    fs::write(folder.path().join("library.c"), library)?;
    let program =
        "#include <stdio.h>\nconst char *version(void);\nint main(void) { puts(version()); }";
    fs::write(folder.path().join("program.c"), program)?;
    let build = format!(
        "mkdir -p root/usr/lib64 && cd root/usr/lib64 && for name in cuda nvidia-ml; do \
         cc -shared -fPIC -Wl,-soname,lib$name.so.1 -o lib$name.so.{DRIVER_VERSION} ../../../library.c \
         && ln -s lib$name.so.{DRIVER_VERSION} lib$name.so.1; done \
         && cc -o ../../../program ../../../program.c libcuda.so.1 && chmod -R a+rX ../.."
    );
    output(Command::new("sh").args(["-c", &build]).current_dir(&folder))?;
    guest.copy_folder(&folder.path().join("root"), "/var/lib/driver")?;
    image.add_program(&folder.path().join("program"), "/bin/driver-version")
}
