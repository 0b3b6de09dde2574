//! `hostler plugin install` and `remove`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::Args;
use hostler_api::Plugin;
use hostler_linux::program::Programs;
use hostler_sandbox::{BUNDLED, ProgramConfig, Source};
use toml_edit::{Array, Item};

use super::inspect::describe;
use super::installation::{Installation, Paths};
use crate::atomic_write::replace;
use crate::connection::Socket;
use crate::output::{note, print, warning};

#[derive(Args)]
pub struct Install {
    /// The plugin's .wasm file
    file: PathBuf,
    /// Refuse the file unless it has this SHA-256 digest
    #[arg(long, value_name = "DIGEST")]
    sha256: Option<String>,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    paths: Paths,
}

#[derive(Args)]
pub struct Remove {
    /// The plugin's name, as `hostler plugin list` shows it
    name: String,
    #[command(flatten)]
    paths: Paths,
}

pub async fn install(flags: Install, socket: &Socket) -> anyhow::Result<()> {
    let shown = flags.file.display();
    let source = Source::read(&flags.file).with_context(|| format!("cannot install {shown}"))?;
    let (name, digest) = (source.manifest().name.as_str(), source.digest());
    if let Some(typed) = &flags.sha256 {
        let expected = typed.trim().trim_start_matches("sha256:");
        let matches = expected.eq_ignore_ascii_case(digest);
        ensure!(matches, "{shown} has the digest {digest}, not {expected}");
    }
    let mut installation = Installation::find(&flags.paths, socket).await?;
    let target = target(&installation, name)?;

    print(&describe(&source))?;
    let verb = if target.exists() { "replaces" } else { "goes to" };
    print(&format!("\nIt {verb} {}.\n", target.display()))?;
    let recorded = add_grants(&mut installation, &source);
    if !recorded.is_empty() {
        let (config, lines) = (installation.config.display(), recorded.join("\n  "));
        print(&format!("These lines go under [plugins.{name}] in {config}:\n  {lines}\n"))?;
    }
    ensure!(flags.yes || confirmed()?, "nothing was installed; answer y, or pass --yes");

    // The grant is saved first, so that the daemon never sees the file without it.
    installation.save()?;
    replace(&target, source.bytes())?;
    let settled = |plugins: Vec<Plugin>| {
        plugins.into_iter().find(|plugin| plugin.is_file(&target) && !plugin.pending)
    };
    match installation.until(settled).await? {
        None => {
            note(format!("{name} is installed; no daemon is running to load it"));
            let configs = program_paths(&installation, &source);
            let missing = source.manifest().missing_programs(&configs, &Programs::Installed);
            missing.iter().for_each(|it| warn_of_program(name, &it.problem, &it.remedy));
        }
        Some(plugin) if plugin.digest.as_deref() == Some(digest) => {
            note(format!("{name} is loaded"));
            let missing = plugin.missing_programs.iter();
            missing.for_each(|it| warn_of_program(name, &it.problem, &it.remedy));
        }
        Some(plugin) => {
            bail!("{name} is installed, but does not run: {}", plugin.error.unwrap_or_default())
        }
    }
    Ok(())
}

fn warn_of_program(plugin: &str, problem: &str, remedy: &str) {
    warning(&format!("{plugin} may not work: {problem}\n  help: {remedy}"));
}

/// Where the configuration says that the plugin's programs are.
fn program_paths(installation: &Installation, source: &Source) -> BTreeMap<String, ProgramConfig> {
    let programs = installation.key(&source.manifest().name, "programs");
    let tables = programs.and_then(Item::as_table_like).into_iter().flat_map(|it| it.iter());
    let config = |(name, table): (&str, &Item)| {
        let path = table.get("path").and_then(Item::as_str).map(PathBuf::from);
        (name.into(), ProgramConfig { path, ..Default::default() })
    };
    tables.map(config).collect()
}

/// An upgrade overwrites the old version's file, so that the daemon can fall back to that version.
fn target(installation: &Installation, name: &str) -> anyhow::Result<PathBuf> {
    if let Some(old) = installation.files_of(name)?.into_iter().next() {
        return Ok(old);
    }
    let target = installation.folder.join(format!("{name}.wasm"));
    let shown = target.display();
    ensure!(!target.exists(), "{shown} holds another plugin; rename or remove that first");
    Ok(target)
}

/// Adds what the plugin needs to the configuration, and gives the lines that changed.
///
/// Nothing is taken away: the old version must still be allowed, in case the new one fails.
fn add_grants(installation: &mut Installation, source: &Source) -> Vec<String> {
    let name = source.manifest().name.as_str();
    let listed = |key| -> Vec<String> {
        let item = installation.key(name, key);
        let array = item.and_then(Item::as_array).into_iter().flatten();
        let values = array.chain(item.and_then(Item::as_value));
        values.filter_map(|value| value.as_str().map(Into::into)).collect()
    };
    let (grant, pins) = (listed("grant"), listed("sha256"));
    let pinning =
        (installation.only_pinned() || !pins.is_empty()).then(|| source.digest().to_owned());
    let mut lines = Vec::new();
    for (key, present, wanted) in [
        ("grant", grant, source.manifest().capabilities.requests()),
        ("sha256", pins, Vec::from_iter(pinning)),
    ] {
        let missing = Vec::from_iter(wanted.iter().filter(|entry| !present.contains(entry)));
        if !missing.is_empty() {
            let all = Array::from_iter(present.iter().chain(missing));
            lines.push(format!("{key} = {all}"));
            installation.set(name, key, all);
        }
    }
    if is_bundled(name)
        && installation.key(name, "replace-bundled").and_then(Item::as_bool) != Some(true)
    {
        lines.push("replace-bundled = true".into());
        installation.set(name, "replace-bundled", true);
    }
    lines
}

pub fn is_bundled(name: &str) -> bool {
    BUNDLED.iter().any(|(bundled, _)| *bundled == name)
}

fn confirmed() -> io::Result<bool> {
    io::stderr().write_all(b"Install it? [y/N] ")?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer)? == 0 {
        io::stderr().write_all(b"\n")?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

pub async fn remove(flags: Remove, socket: &Socket) -> anyhow::Result<()> {
    let name = flags.name.trim_end_matches(".wasm");
    let mut installation = Installation::find(&flags.paths, socket).await?;
    let files = installation.files_of(name)?;
    if files.is_empty() {
        ensure!(!is_bundled(name), "{name} is bundled, and cannot be removed");
        bail!("{} has no plugin named {name}", installation.folder.display());
    }
    for file in &files {
        std::fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    // The pinned digests stay, because they only restrict. The settings stay too.
    installation.unset(name, &["grant", "replace-bundled"]);
    let revoked = if installation.save()? { ", with its grant" } else { "" };
    let is_ours = |plugin: &Plugin| files.iter().any(|file| plugin.is_file(file));
    installation.until(|plugins| (!plugins.iter().any(is_ours)).then_some(())).await?;
    note(format!("{name} is removed{revoked}"));
    Ok(())
}
