//! `hostler plugin new` and `plugin wit`.

mod name;
mod node;
mod staging;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::{Args, ValueEnum};
use name::Name;

use super::assets;
use crate::output;

#[derive(Args)]
pub struct Flags {
    /// A new or empty folder
    dir: PathBuf,
    /// What the plugin does
    #[arg(long, default_value = "vendor")]
    kind: Kind,
    /// The programming language
    #[arg(long, default_value = "rust")]
    lang: Language,
    /// The plugin's name [default: the folder's name]
    #[arg(long)]
    name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// Finds one vendor's devices, and in Rust also judges their health
    Vendor,
    /// Finds one vendor's devices, judges their health and resets them (Rust only)
    Healing,
    /// Accepts, refuses or narrows each request, by a site's rules
    Admission,
    /// Chooses which devices a request gets
    Placement,
    /// Ranks the requests that wait in a queue
    Ordering,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Language {
    Rust,
    C,
}

pub fn new(flags: &Flags) -> anyhow::Result<()> {
    let name = match &flags.name {
        Some(name) => Name::from_words(name)?,
        None => Name::of_folder(&flags.dir)?,
    };
    ensure!(
        (flags.kind, flags.lang) != (Kind::Healing, Language::C),
        "there is no project in C for --kind healing\n  help: start with --kind vendor, and \
         include <hostler/discovery-health-recovery.h>"
    );
    let (kind, language) = (word(&flags.kind), word(&flags.lang));
    staging::fill(&flags.dir, |project| {
        render(&[&language, &kind, &format!("{language}-{kind}")], &name, project)?;
        assets::unpack("wit", &project.join("sdk/wit"))?;
        if flags.lang == Language::Rust {
            // The SDK's bindings look for the WIT two folders above the crate.
            assets::unpack("sdk", &project.join("sdk/rust/hostler-sdk/src"))?;
        }
        if matches!(flags.kind, Kind::Vendor | Kind::Healing) {
            node::write(&name, &project.join("node"))?;
        }
        Ok(())
    })?;
    if hostler_sandbox::BUNDLED.iter().any(|(bundled, _)| *bundled == name.as_str()) {
        output::note(format!("a bundled plugin is also named {name}; a daemon runs only one"));
    }
    let folder = flags.dir.display();
    output::print(&format!(
        "wrote the {kind} plugin {name} to {folder}; start with its README.md\n"
    ))
}

pub fn wit(dir: &Path) -> anyhow::Result<()> {
    staging::fill(dir, |folder| assets::unpack("wit", folder))
}

fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// Writes these folders of `templates`. A file that is in several of them gets their contents in
/// order.
fn render(layers: &[&str], name: &Name, project: &Path) -> anyhow::Result<()> {
    let mut files = BTreeMap::<_, String>::new();
    for layer in layers {
        for (path, bytes) in assets::files(&format!("templates/{layer}")) {
            // The suffix keeps cargo and git from acting on a template.
            let path = path.strip_suffix(".in").unwrap_or(path);
            *files.entry(path).or_default() += &name.substitute(&String::from_utf8_lossy(bytes));
        }
    }
    for (path, text) in files {
        let path = project.join(name.substitute(path));
        assets::write(&path, text.as_bytes())?;
        if text.starts_with("#!") {
            let mode = fs::metadata(&path)?.permissions().mode();
            fs::set_permissions(&path, Permissions::from_mode(mode | (mode & 0o444) >> 2))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_of_the_sdk_has_this_version() {
        let (_, template) = assets::files("templates/rust/sdk").next().unwrap();
        let version = concat!("\nversion = \"", env!("CARGO_PKG_VERSION"), "\"\n");
        assert!(String::from_utf8_lossy(template).contains(version));
    }

    #[test]
    fn projects_pin_the_wit_bindgen_that_the_sdk_is_tested_with() {
        let (_, template) = assets::files("templates/rust/sdk").next().unwrap();
        let template = String::from_utf8_lossy(template);
        let (_, rest) = template.split_once("wit-bindgen = { version = \"=").unwrap();
        let (version, features) = rest.lines().next().unwrap().split_once('"').unwrap();
        let locked = format!("name = \"wit-bindgen\"\nversion = \"{version}\"");
        assert!(include_str!("../../../../../Cargo.lock").contains(&locked), "{version}");
        assert!(include_str!("../../../../../Cargo.toml").contains(features), "{features}");
    }
}
