//! Puts Kubernetes in a guest, and builds the example Containerfile there.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;

use crate::debian;
use crate::guest::Guest;

/// Busybox and glibc: the pods' image, and the Containerfile's base.
pub const BASE: &str = "localhost/base:1";

const VERSION: &str = "1.34";
const CONTROL_PLANE: [&str; 5] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];
// Bookworm's containerd ignores CDI.
const RUNTIME: [&str; 3] = ["containerd/trixie", "runc/bookworm", "libseccomp2/bookworm"];
pub const BUILDAH: [&str; 5] = [
    "buildah/bookworm",
    "libassuan0/bookworm",
    "libdevmapper1.02.1/bookworm",
    "libgpg-error0/bookworm",
    "libgpgme11/bookworm",
];

pub fn install_control_plane(guest: &Guest) -> Result<()> {
    let folder = from_conda()?;
    CONTROL_PLANE.iter().try_for_each(|name| guest.install(&folder.join(name), name))
}

/// Installs kubelet, its runtime, and these packages of Debian's.
pub fn install_node(guest: &Guest, packages: &[&str]) -> Result<()> {
    guest.hide(&["/etc/containers", "/etc/cdi", "/etc/cni", "/etc/kubernetes", "/var/cache"])?;
    guest.install(&from_conda()?.join("kubelet"), "kubelet")?;
    debian::install(guest, &[&RUNTIME, packages].concat())
}

/// The programs are downloaded only once.
fn from_conda() -> Result<PathBuf> {
    let prefix = workspace().join(format!("target/conda/kubernetes-{VERSION}"));
    let folder = prefix.join("bin");
    if !CONTROL_PLANE.iter().chain(&["kubelet"]).all(|name| folder.join(name).exists()) {
        let micromamba = which::which("micromamba")
            .context("cannot find micromamba, which fetches Kubernetes from conda-forge")?;
        eprintln!("fetching Kubernetes {VERSION}");
        let parts = ["node", "server", "client"].map(|part| format!("kubernetes-{part}={VERSION}"));
        let create = ["create", "--yes", "--override-channels", "--channel=conda-forge", "etcd"];
        output(Command::new(micromamba).args(create).args(parts).arg("--prefix").arg(prefix))?;
    }
    Ok(folder)
}

/// Builds it on the image in `archive`, and gives the result to containerd.
pub fn build_containerfile(guest: &Guest, archive: &str, containerfile: &str) -> Result<()> {
    guest.write(
        "/etc/containers/policy.json",
        r#"{"default":[{"type":"insecureAcceptAnything"}]}"#,
    )?;
    let tag = concat!("localhost/containerfile:", env!("CARGO_PKG_VERSION"));
    let script = format!(
        "set -e
         buildah pull --quiet docker-archive:{archive}
         buildah build --quiet --pull-never --build-arg BASE={BASE} --file {containerfile} \
             --tag {tag} /usr/local/bin
         buildah push --quiet {tag} docker-archive:/tmp/hostler.tar:{tag}
         ctr -n k8s.io images import /tmp/hostler.tar
         rm /tmp/hostler.tar"
    );
    guest.sh(&script).map(drop)
}
