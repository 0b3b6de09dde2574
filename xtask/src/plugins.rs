//! Rebuilds the committed components, and stamps each with the sources that it was built from.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostler_test_support::programs::{built, cargo, output};
use hostler_test_support::workspace;
use sha2::{Digest, Sha256};

const TARGET: &str = "wasm32-wasip2";

/// The crate `hostler-plugin-NAME` in `FOLDER/NAME`, built into `FOLDER/dist/NAME.wasm`.
struct Component {
    folder: &'static str,
    name: &'static str,
}

const COMPONENTS: &[Component] = &[
    Component { folder: "plugins", name: "nvidia" },
    Component { folder: "plugins", name: "amd" },
    Component { folder: "plugins", name: "intel" },
    Component { folder: "plugins", name: "nec-ve" },
    Component { folder: "plugins", name: "rdma" },
    Component { folder: "plugins", name: "pcie" },
    Component { folder: "plugins", name: "fpga" },
    Component { folder: "plugins", name: "generic" },
    Component { folder: "plugins", name: "vfio" },
    Component { folder: "plugins", name: "gaudi" },
    Component { folder: "plugins", name: "accel" },
    Component { folder: "plugins", name: "tenstorrent" },
    Component { folder: "plugins", name: "neuron" },
    Component { folder: "plugins", name: "fifo" },
    Component { folder: "plugins", name: "fair-share" },
    Component { folder: "plugins", name: "topology" },
    Component { folder: "plugins", name: "spread" },
    Component { folder: "examples/plugins", name: "acme" },
    Component { folder: "examples/plugins", name: "require-time" },
    Component { folder: "examples/plugins", name: "keep-gpu" },
    Component { folder: "examples/plugins", name: "night-only" },
    Component { folder: "examples/plugins", name: "coolest" },
    Component { folder: "examples/plugins", name: "spread-user" },
    Component { folder: "tests/plugins", name: "boards" },
    Component { folder: "tests/plugins", name: "mender" },
    Component { folder: "tests/plugins", name: "splitter" },
    Component { folder: "tests/plugins", name: "meddler" },
    Component { folder: "tests/plugins", name: "slicer" },
    Component { folder: "tests/plugins", name: "unruly" },
    Component { folder: "tests/plugins", name: "wayward" },
];

/// Rebuilds the named components, or all of them if there are no names.
pub fn rebuild(names: &[String]) -> Result<()> {
    for name in names {
        ensure!(COMPONENTS.iter().any(|it| it.name == name), "there is no plugin {name}");
    }
    let libraries = rustc_print(&["target-libdir", "--target", TARGET])?;
    ensure!(
        libraries.exists(),
        "the {TARGET} target is missing\n  help: rustup target add {TARGET}"
    );
    let remaps = remaps()?;
    let wanted = |it: &&Component| names.is_empty() || names.iter().any(|name| name == it.name);
    for component in COMPONENTS.iter().filter(wanted) {
        let built = component.build(&remaps)?;
        let bytes = fs::read(&built).with_context(|| format!("cannot read {}", built.display()))?;
        let file = component.dist("wasm");
        write(&file, &bytes)?;
        write(&component.dist("stamp"), component.stamp(workspace())?.as_bytes())?;
        println!("{} ({} KiB)", file.display(), bytes.len() / 1024);
    }
    Ok(())
}

impl Component {
    /// Returns a path relative to the workspace.
    fn dist(&self, extension: &str) -> PathBuf {
        format!("{}/dist/{}.{extension}", self.folder, self.name).into()
    }

    fn build(&self, remaps: &[String]) -> Result<PathBuf> {
        let package = format!("hostler-plugin-{}", self.name);
        // The crate type is given here, so that native builds link no shared library.
        let mut rustc = cargo("rustc", &package);
        rustc.args(["--crate-type", "cdylib", "--profile", "plugin", "--target", TARGET]);
        built(rustc.env("CARGO_ENCODED_RUSTFLAGS", remaps.join("\x1f")))
    }

    /// One digest over the component and its sources.
    fn stamp(&self, root: &Path) -> Result<String> {
        let mut files = vec![self.dist("wasm")];
        collect(root, "wit".as_ref(), &mut files)?;
        let own = Path::new(self.folder).join(self.name);
        let is_policy =
            fs::read_to_string(root.join(&own).join("Cargo.toml"))?.contains("hostler-fabric");
        let shared = is_policy.then(|| "plugins/fabric".into());
        for package in ["plugins/sdk".into(), own].into_iter().chain(shared) {
            files.push(package.join("Cargo.toml"));
            collect(root, &package.join("src"), &mut files)?;
        }
        files.sort();
        let mut digest = Sha256::new();
        for file in files {
            let bytes = fs::read(root.join(&file));
            let bytes = bytes.with_context(|| format!("cannot read {}", file.display()))?;
            digest.update(format!("{:x} {}\n", Sha256::digest(bytes), file.display()));
        }
        Ok(format!("{:x}\n", digest.finalize()))
    }
}

/// Adds the sources below a folder, and passes over what editors leave there.
fn collect(root: &Path, folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = fs::read_dir(root.join(folder));
    for entry in entries.with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        let path = folder.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            collect(root, &path, files)?;
        } else if path.extension().is_some_and(|kind| kind == "rs" || kind == "wit") {
            files.push(path);
        }
    }
    Ok(())
}

/// Flags that keep this machine's paths out of panic messages. The last that matches wins.
fn remaps() -> Result<Vec<String>> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let home = home.context("cannot find cargo's folder; set CARGO_HOME")?;
    let mut places = vec![
        (workspace().to_owned(), "/hostler"),
        (rustc_print(&["sysroot"])?, "/rust"),
        (home.clone(), "/cargo"),
    ];
    // These folders are named after the registry's host.
    let registries = fs::read_dir(home.join("registry/src")).into_iter().flatten().flatten();
    places.extend(registries.map(|registry| (registry.path(), "/crates")));
    let flag = |(from, to): (PathBuf, _)| format!("--remap-path-prefix={}={to}", from.display());
    Ok(places.into_iter().map(flag).collect())
}

fn rustc_print(what: &[&str]) -> Result<PathBuf> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    Ok(output(rustc.arg("--print").args(what))?.trim_end().into())
}

/// Leaves an unchanged file alone, so that what embeds it is not rebuilt.
fn write(file: &Path, bytes: &[u8]) -> Result<()> {
    let path = workspace().join(file);
    if fs::read(&path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    fs::write(path, bytes).with_context(|| format!("cannot write {}", file.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn committed_components_were_built_from_the_present_sources() {
        for component in COMPONENTS {
            let stamp = fs::read_to_string(workspace().join(component.dist("stamp"))).unwrap();
            assert!(
                stamp == component.stamp(workspace()).unwrap(),
                "the sources of {} have changed; run `cargo xtask plugins`",
                component.dist("wasm").display()
            );
        }
    }

    #[test]
    fn a_change_to_the_wit_the_sdk_or_the_plugin_changes_the_stamp() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            "wit/types.wit",
            "plugins/sdk/Cargo.toml",
            "plugins/sdk/src/lib.rs",
            "plugins/fabric/Cargo.toml",
            "plugins/fabric/src/lib.rs",
            "plugins/acme/Cargo.toml",
            "plugins/acme/src/deep/links.rs",
            "plugins/dist/acme.wasm",
        ]
        .map(|file| root.path().join(file));
        for file in &files {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "old hostler-fabric").unwrap();
        }
        let stamp = || Component { folder: "plugins", name: "acme" }.stamp(root.path()).unwrap();
        for file in &files {
            let before = stamp();
            fs::write(file, "new hostler-fabric").unwrap();
            assert_ne!(stamp(), before, "{}", file.display());
        }
    }

    #[test]
    fn committed_components_hold_no_path_of_a_build_machine() {
        for component in COMPONENTS {
            let bytes = fs::read(workspace().join(component.dist("wasm"))).unwrap();
            let text = String::from_utf8_lossy(&bytes);
            for path in [".cargo/registry", ".rustup/toolchains", "/home/", "/root/"] {
                assert!(!text.contains(path), "{} holds {path}", component.name);
            }
        }
    }
}
