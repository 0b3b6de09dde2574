//! Makes the container image with umoci. That takes no daemon, no root and no emulator, because
//! nothing is run inside the image.

mod base;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::dist::Arch;

/// CDI hooks name the daemon's own path, and this is where the manual installs it on a node.
const PROGRAM: &str = "/usr/local/bin/hostler";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
/// Every time in the image is this one, so the same files always give the same digest.
const EPOCH: &str = "1970-01-01T00:00:00Z";

#[derive(clap::Args)]
pub struct Flags {
    /// The `hostler` to pack
    #[arg(long, value_name = "FILE")]
    binary: PathBuf,
    /// Where to put the archive
    #[arg(long, value_name = "FOLDER")]
    output: PathBuf,
}

/// Builds an image for testing, which lacks the list of the crates' licences, and prints its path.
pub fn run(flags: Flags) -> Result<()> {
    let binaries = [(Arch::of(&flags.binary)?, flags.binary)];
    println!("{}", pack(&binaries, None, env!("CARGO_PKG_VERSION"), &flags.output)?.display());
    Ok(())
}

/// Returns the path of an OCI archive in `folder`, which has one image for all the architectures.
pub fn build(
    binaries: &[(Arch, PathBuf)],
    licences: &Path,
    version: &str,
    folder: &Path,
) -> Result<PathBuf> {
    pack(binaries, Some(licences), version, folder)
}

fn pack(
    binaries: &[(Arch, PathBuf)],
    licences: Option<&Path>,
    version: &str,
    folder: &Path,
) -> Result<PathBuf> {
    let scratch = tempfile::tempdir()?;
    let layout = scratch.path().join("layout");
    output(Command::new("umoci").args(["init", "--layout"]).arg(&layout))
        .context("cannot start an image; is the package umoci installed?")?;
    for (arch, binary) in binaries {
        let (base, own) = (tempfile::tempdir()?, tempfile::tempdir()?);
        base::unpack(arch.debian(), base.path())?;
        add_own_files(binary, licences, own.path())?;
        add_image(&layout, arch.debian(), [base.path(), own.path()], version)?;
    }
    // Each step has left a manifest of its own.
    output(Command::new("umoci").args(["gc", "--layout"]).arg(&layout))?;
    join_images(&layout, version)?;
    fs::create_dir_all(folder)?;
    let file = folder.join(format!("hostler-{version}-image.tar"));
    archive(&layout, &file)?;
    Ok(file)
}

fn add_own_files(binary: &Path, licences: Option<&Path>, root: &Path) -> Result<()> {
    let put = |source: &Path, path: &Path, mode: u32| -> Result<()> {
        let file = root.join(path.strip_prefix("/")?);
        fs::create_dir_all(file.parent().unwrap_or(root))?;
        fs::copy(source, &file).with_context(|| format!("cannot copy {}", source.display()))?;
        Ok(fs::set_permissions(file, Permissions::from_mode(mode))?)
    };
    put(binary, PROGRAM.as_ref(), 0o755)?;
    for source in [&*workspace().join("LICENSE")].into_iter().chain(licences) {
        let name = source.file_name().context("the licences are not a file")?;
        put(source, &Path::new("/usr/share/doc/hostler").join(name), 0o644)?;
    }
    Ok(())
}

/// Adds one architecture's image to the layout, with the architecture as its tag.
fn add_image(layout: &Path, arch: &str, layers: [&Path; 2], version: &str) -> Result<()> {
    let umoci = |verb: &[&str]| {
        let mut umoci = Command::new("umoci");
        umoci.args(verb).arg("--image").arg(format!("{}:{arch}", layout.display()));
        umoci
    };
    output(&mut umoci(&["new"]))?;
    for folder in layers {
        let layer = tempfile::NamedTempFile::new()?;
        archive(folder, layer.path())?;
        output(umoci(&["raw", "add-layer"]).args(["--history.created", EPOCH]).arg(layer.path()))?;
    }
    let mut config = umoci(&["config"]);
    config.args(["--no-history", "--created", EPOCH, "--os=linux", "--architecture", arch]);
    config.args(["--config.entrypoint", PROGRAM, "--config.cmd=daemon"]);
    config.arg("--config.env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin");
    for (key, value) in [("title", "Hostler"), ("version", version)] {
        config.arg(format!("--config.label=org.opencontainers.image.{key}={value}"));
    }
    output(&mut config).map(drop)
}

/// Replaces the architectures' tags with the version's, which names an index of their images.
/// umoci has no command for that.
fn join_images(layout: &Path, version: &str) -> Result<()> {
    const TAG: &str = "org.opencontainers.image.ref.name";
    let top = layout.join("index.json");
    let tagged: Value = serde_json::from_slice(&fs::read(&top)?)?;
    let with_platform = |image: &Value| {
        json!({
            "mediaType": image["mediaType"],
            "digest": image["digest"],
            "size": image["size"],
            "platform": {"os": "linux", "architecture": image["annotations"][TAG]},
        })
    };
    let index = |manifests: Vec<Value>| {
        json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).to_string()
    };
    let images = tagged["manifests"].as_array().context("umoci has made no image")?;
    let joined = index(images.iter().map(with_platform).collect());
    let digest = format!("{:x}", Sha256::digest(&joined));
    fs::write(layout.join("blobs/sha256").join(&digest), &joined)?;
    // A tag cannot hold a `+`. The chart writes it in the same way.
    let tag = version.replace('+', "_");
    let entry = json!({
        "mediaType": INDEX,
        "digest": format!("sha256:{digest}"),
        "size": joined.len(),
        // The second is the name that `ctr images import` gives it.
        "annotations": {TAG: tag, "io.containerd.image.name": format!("localhost/hostler:{tag}")},
    });
    Ok(fs::write(top, index(vec![entry]))?)
}

/// The result depends on neither the user, the umask nor the time.
fn archive(folder: &Path, file: &Path) -> Result<()> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.push(entry?.file_name());
    }
    names.sort();
    let mut tar = Command::new("tar");
    tar.args(["--create", "--sort=name", "--mtime", EPOCH, "--mode=a+rX,go-w"]);
    tar.args(["--owner=0", "--group=0", "--numeric-owner", "--file"]).arg(file);
    output(tar.arg("--directory").arg(folder).args(names)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_with_a_plus_gets_a_tag_that_a_runtime_accepts() {
        let layout = tempfile::tempdir().unwrap();
        let top = layout.path().join("index.json");
        fs::create_dir_all(layout.path().join("blobs/sha256")).unwrap();
        fs::write(&top, r#"{"manifests": []}"#).unwrap();
        join_images(layout.path(), "1.2.3+site1").unwrap();
        let index = fs::read_to_string(top).unwrap();
        assert!(index.contains(r#""localhost/hostler:1.2.3_site1""#), "{index}");
        assert!(!index.contains("+site1"), "{index}");
    }
}
