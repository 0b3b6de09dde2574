//! Lists the code of others that is in the binary, with the texts of its licences.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use hostler_test_support::programs::output;
use hostler_test_support::workspace;
use serde_json::Value;

use super::arch::Arch;
use super::tree::source;

pub const FILE: &str = "THIRD-PARTY-LICENSES.txt";

const PLUGIN_TARGET: &str = "wasm32-wasip2";
/// A file that holds a licence or a notice has a name that starts with one of these.
const NAMES: [&str; 6] = ["LICENSE", "LICENCE", "UNLICENSE", "COPYING", "COPYRIGHT", "NOTICE"];
/// A crate's folders whose code is never linked.
const UNUSED: [&str; 4] = ["tests", "examples", "benches", "sqlcipher"];

struct Crate {
    /// Its name and version, as `cargo tree` prints them.
    title: String,
    licence: String,
    /// Its authors, or else its repository.
    origin: String,
    folder: PathBuf,
}

/// Returns the text of `FILE`, which is the same for every architecture.
pub fn list() -> Result<String> {
    let mut list = source("packaging/licenses.txt")?;
    // Most texts are shared by many crates.
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for it in crates()? {
        writeln!(list, "{}\n    Licence: {}\n    From: {}", it.title, it.licence, it.origin)?;
        let files = licence_files(&it.folder)?;
        if files.is_empty() {
            writeln!(list, "    It is published without a text, so the standard text applies.")?;
        }
        for file in files {
            let text = String::from_utf8_lossy(&fs::read(&file)?).trim().replace("\r\n", "\n");
            let user = format!("{} ({})", it.title, file.strip_prefix(&it.folder)?.display());
            texts.entry(text).or_default().push(user);
        }
    }
    let mut texts = Vec::from_iter(texts.into_iter().map(|(text, users)| (users, text)));
    texts.sort();
    let rule = "=".repeat(80);
    for (users, text) in texts {
        write!(list, "\n{rule}\n{}\n{rule}\n\n{text}\n", users.join("\n"))?;
    }
    Ok(list)
}

/// The crates from a registry that are linked into the binary or into a plugin.
fn crates() -> Result<Vec<Crate>> {
    let mut targets = Vec::from_iter(Arch::value_variants().iter().map(|arch| arch.rust_target()));
    let mut linked = linked_into("hostler", &targets)?;
    linked.extend(linked_into("hostler-plugin-*", &[PLUGIN_TARGET.into()])?);
    targets.push(PLUGIN_TARGET.into());

    let mut metadata = cargo("metadata");
    metadata.arg("--format-version=1");
    metadata.args(targets.iter().map(|target| format!("--filter-platform={target}")));
    let metadata: Value = serde_json::from_str(&output(&mut metadata)?)?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let packages = metadata["packages"].as_array().context("cargo lists no packages")?;
    let title = |it: &Value| format!("{} v{}", text(&it["name"]), text(&it["version"]));
    let packages = BTreeMap::from_iter(packages.iter().map(|it| (title(it), it)));

    let mut crates = Vec::new();
    for title in linked {
        let package = packages.get(&title).with_context(|| format!("cannot find {title}"))?;
        if package["source"].is_null() {
            continue;
        }
        let licence = package["license"].as_str();
        let licence = licence.with_context(|| format!("{title} names no licence"))?.into();
        let authors = package["authors"].as_array().into_iter().flatten().map(text);
        let mut origin = Vec::from_iter(authors).join(", ");
        if origin.is_empty() {
            origin = package["repository"].as_str().unwrap_or("crates.io").into();
        }
        let folder = Path::new(&text(&package["manifest_path"])).with_file_name("");
        crates.push(Crate { title, licence, origin, folder });
    }
    Ok(crates)
}

/// Unlike `cargo metadata`, `cargo tree` applies only the features that these packages ask for.
fn linked_into(packages: &str, targets: &[String]) -> Result<BTreeSet<String>> {
    let mut tree = cargo("tree");
    tree.args(["--package", packages, "--edges=normal,no-proc-macro", "--prefix=none"]);
    let tree = output(tree.args(targets.iter().map(|target| format!("--target={target}"))))?;
    let titles = tree.lines().filter_map(|line| line.split(" (").next());
    Ok(titles.filter(|title| !title.is_empty()).map(String::from).collect())
}

fn cargo(verb: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([verb, "--locked", "--color=never"]).current_dir(workspace());
    cargo
}

/// It searches subfolders too, since a crate like ring holds others' code under their own licences.
fn licence_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_dir() {
            if !UNUSED.contains(&&*name) {
                files.extend(licence_files(&path)?);
            }
        } else if NAMES.iter().any(|it| name.to_uppercase().starts_with(it))
            && !name.ends_with(".rs")
        {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_has_what_is_linked_and_no_tool_of_the_build() {
        let list = list().unwrap();
        let has = |name: &str| list.contains(&format!("\n{name} v"));
        for name in ["wasmtime", "libsqlite3-sys", "ring", "wit-bindgen"] {
            assert!(has(name), "{name}");
        }
        for name in ["proptest", "cc", "serde_derive", "hostler-core"] {
            assert!(!has(name), "{name}");
        }
        for text in
            ["(third_party/fiat/LICENSE)", "LLVM Exceptions", "Permission is hereby granted"]
        {
            assert!(list.contains(text), "{text}");
        }
    }
}
