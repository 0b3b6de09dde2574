//! `hostler plugin rollback`.

use std::fs;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::Args;
use hostler_api::Plugin;
use hostler_core::and_list;
use hostler_sandbox::Source;

use super::archive::Archive;
use super::history::{History, Version};
use super::installation::{Installation, Paths, bundled};
use super::permit::Permit;
use super::upgrade::{confirmed, title};
use crate::atomic_write::replace;
use crate::connection::Socket;
use crate::output::{note, print};

#[derive(Args)]
pub struct Rollback {
    /// The plugin's name, as `hostler plugin list` shows it
    name: String,
    /// Do not ask before restoring a grant or a pin that has been taken away
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    paths: Paths,
}

pub async fn rollback(flags: Rollback, socket: &Socket) -> anyhow::Result<()> {
    let name = flags.name.trim_end_matches(".wasm");
    let mut installation = Installation::find(&flags.paths, socket).await?;
    require_one_file(&installation, name)?;
    let archive = Archive::lock(&installation.folder, name)?;
    installation.config.reload()?;
    installation.ask_again().await?;

    let (file, before) = (installation.target(name)?, archive.history()?);
    let mut history = with_unrecorded_versions(&installation, &archive, name, &file)?;
    let Some(last) = history.last().cloned() else {
        bail!("{name} has no earlier version to return to");
    };
    let failed = || format!("cannot roll back {name}");
    let source = archive.read(&last).with_context(failed)?;
    let config = &mut installation.config;
    if !source.is_bundled() {
        let refused = || format!("cannot roll back {name} to {}", title(&source));
        config.rules.trusted_keys.verify(name, source.bytes()).with_context(refused)?;
    }
    let present = config.permit(name);
    let permit = present.admitting(&source, config.rules.only_pinned_plugins);
    if permit != present {
        let lines = config.preview(name, &permit)?;
        print(&format!("{name} returns to {}, which needs more.\n{lines}", title(&source)))?;
        let is_agreed = flags.yes || confirmed("Allow that, and roll back?")?;
        ensure!(is_agreed, "nothing was changed; answer y, or pass --yes");
        config.require_unchanged(name)?;
    }

    archive.save(&history)?;
    let replaced = if file.is_file() {
        Some(fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?)
    } else {
        None
    };
    let other = replaced.as_deref().filter(|bytes| *bytes != source.bytes());
    let kept = other.map(|bytes| archive.keep_replaced(bytes)).transpose()?;
    // The version that runs now stays allowed until the other has passed its trial.
    config.save(name, &permit)?;
    place(&file, (!source.is_bundled()).then(|| source.bytes()))?;

    let judged = until_judged(&mut installation, &source, &file).await?;
    if let Some(plugin) = &judged
        && plugin.digest.as_deref() != Some(source.digest())
        // The daemon may be another release, whose bundled plugins have other digests.
        && !(source.is_bundled() && plugin.digest.is_some())
    {
        place(&file, replaced.as_deref())?;
        installation.narrow(name, |_| present.clone()).await?;
        archive.save(&before)?;
        let (version, why) = (title(&source), plugin.error.as_deref().unwrap_or_default());
        bail!("{name} stays as it was, because {version} does not run: {why}");
    }
    installation.narrow(name, |now| now.after_rollback(&last.permit, &source)).await?;
    history.finish(Version::new(&source, installation.config.permit(name)));
    archive.save(&history)?;

    let offline = if judged.is_none() { "; no daemon is running to load it" } else { "" };
    note(format!("{name} is back at {}{offline}", title(&source)));
    kept.iter().for_each(|it| note(format!("the file that it replaced is now {}", it.display())));
    Ok(())
}

fn require_one_file(installation: &Installation, name: &str) -> anyhow::Result<()> {
    let files = installation.files_of(name)?;
    // The name becomes part of a path.
    let has_history = !name.contains(['/', '.']) && Archive::exists(&installation.folder, name);
    if files.is_empty() && !has_history {
        ensure!(bundled(name).is_none(), "{name} is bundled, and no file has replaced it");
        bail!("{} has no plugin named {name}", installation.folder.display());
    }
    let shown = and_list(files.iter().map(|file| file.display()));
    ensure!(files.len() < 2, "{shown} all hold {name}; first delete those that you do not want");
    Ok(())
}

/// The history, with the versions that somebody has replaced by copying a file into the folder.
fn with_unrecorded_versions(
    installation: &Installation,
    archive: &Archive,
    name: &str,
    file: &Path,
) -> anyhow::Result<History> {
    let (mut history, placed) = (archive.history()?, installation.placed(name, file));
    let is_placed = |version: &Version| placed.as_ref().is_some_and(|source| version.is(source));
    if history.last().is_some_and(is_placed) {
        // A command was interrupted, and all that is left to restore is the permit.
        return Ok(history);
    }
    history.begin(placed.as_ref());
    let present = installation.config.permit(name);
    let version_of = |source: &Source| {
        let bare = Permit { pins: present.pins.clone(), ..Default::default() };
        Version::new(source, if source.is_bundled() { bare } else { present.clone() })
    };
    // If the daemon has refused the file, what it runs is the last version that worked.
    if let Some(running) = installation.running(name).filter(|it| !is_placed(&version_of(it)))
        && (!running.is_bundled() || history.last().is_none())
    {
        archive.keep(&running)?;
        history.push(version_of(&running));
    }
    if history.last().is_none()
        && let Some(bundled) = bundled(name).map(|it| version_of(&it)).filter(|it| !is_placed(it))
    {
        history.push(bundled);
    }
    Ok(history)
}

/// Puts these bytes in the plugin's file, or deletes the file.
fn place(file: &Path, bytes: Option<&[u8]>) -> anyhow::Result<()> {
    match bytes {
        Some(bytes) => replace(file, bytes),
        None if file.symlink_metadata().is_err() => Ok(()),
        None => fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display())),
    }
}

async fn until_judged(
    installation: &mut Installation,
    source: &Source,
    file: &Path,
) -> anyhow::Result<Option<Plugin>> {
    if !source.is_bundled() {
        return installation.until_judged(file).await;
    }
    let is_back = |it: &Plugin| it.name == source.manifest().name && !it.pending;
    let settled = |all: Vec<Plugin>| {
        if all.iter().any(|it| it.is_file(file)) { None } else { all.into_iter().find(is_back) }
    };
    installation.until(settled).await
}
