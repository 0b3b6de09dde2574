//! Packs what plugin authors need into the binary: the WIT, the SDK, templates and C bindings.
//!
//! The C bindings are made here so that the daemon's binary carries no generator.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use wit_bindgen_core::Files;
use wit_bindgen_core::wit_parser::Resolve;

const WIT: &str = "../../wit";

/// The sets of interfaces that a plugin in C can export. Each gets a header of its name.
const C_WORLDS: &[&[&str]] = &[
    &["discovery"],
    &["health"],
    &["discovery", "health"],
    &["discovery", "health", "recovery"],
    &["placement"],
    &["informed-placement"],
    &["ordering"],
    &["informed-ordering"],
    &["admission"],
];

fn main() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").context("cargo sets OUT_DIR")?);
    let mut files = Vec::new();
    for (name, folder) in
        [("wit", WIT), ("sdk", "../../plugins/sdk/src"), ("templates", "templates")]
    {
        println!("cargo::rerun-if-changed={folder}");
        collect(name, &fs::canonicalize(folder)?, &mut files)?;
    }
    for interfaces in C_WORLDS {
        for (name, bytes) in c_bindings(interfaces)? {
            fs::write(out.join(&name), bytes)?;
            files.push((format!("c/{name}"), out.join(name)));
        }
    }
    files.sort();
    let rows = files.iter().map(|(name, path)| format!("({name:?}, include_bytes!({path:?})),\n"));
    Ok(fs::write(out.join("assets.rs"), format!("&[\n{}]\n", String::from_iter(rows)))?)
}

/// Collects only known kinds of file, so that editors' backup files stay out.
fn collect(name: &str, folder: &Path, files: &mut Vec<(String, PathBuf)>) -> Result<()> {
    const KINDS: [&str; 9] = ["c", "h", "in", "md", "rs", "scenario", "sh", "toml", "wit"];
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (name, path) = (format!("{name}/{}", entry.file_name().display()), entry.path());
        if path.is_dir() {
            collect(&name, &path, files)?;
        } else if path.is_file() && KINDS.iter().any(|kind| name.ends_with(&format!(".{kind}"))) {
            files.push((name, path));
        }
    }
    Ok(())
}

/// A header, its source, and an object file that describes the world to the linker.
fn c_bindings(interfaces: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
    let mut resolve = Resolve::default();
    let (ours, _) = resolve.push_dir(WIT)?;
    let version = resolve.packages[ours].name.version.clone().context("the WIT has no version")?;
    let include = |name| format!("include hostler:plugin/{name}-plugin@{version};");
    let mut includes = String::from_iter(interfaces.iter().map(include));
    // Only a plugin that has steps can change a device.
    if interfaces.contains(&"discovery") {
        includes += &format!("include hostler:plugin/control-imports@{version};");
    }
    let text = format!("package hostler:c; world hostler {{ {includes} }}");
    let package = resolve.push_source("world.wit", &text)?;
    let world = resolve.select_world(&[package], None)?;

    let mut files = Files::default();
    wit_bindgen_c::Opts::default().build().generate(&mut resolve, world, &mut files)?;
    let stem = interfaces.join("-");
    let rename = |(name, bytes): (&str, &[u8])| {
        let extension = name.rsplit('.').next().unwrap_or_default();
        let bytes = match extension {
            "c" => String::from_utf8_lossy(bytes).replace("hostler.h", &format!("{stem}.h")).into(),
            _ => bytes.to_vec(),
        };
        (format!("{stem}.{extension}"), bytes)
    };
    Ok(files.iter().map(rename).collect())
}
