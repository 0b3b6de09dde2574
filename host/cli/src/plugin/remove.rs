//! `hostler plugin remove`.

use anyhow::{Context, bail, ensure};
use clap::Args;
use hostler_api::Plugin;

use super::archive::Archive;
use super::installation::{Installation, Paths};
use super::permit::Permit;
use crate::connection::Socket;
use crate::output::note;

#[derive(Args)]
pub struct Remove {
    /// The plugin's name, as `hostler plugin list` shows it
    name: String,
    #[command(flatten)]
    paths: Paths,
}

pub async fn remove(flags: Remove, socket: &Socket) -> anyhow::Result<()> {
    let name = flags.name.trim_end_matches(".wasm");
    let mut installation = Installation::find(&flags.paths, socket).await?;
    let files = installation.files_of(name)?;
    if files.is_empty() {
        ensure!(
            hostler_sandbox::bundled(name).is_none(),
            "{name} is bundled, and cannot be removed"
        );
        bail!("{} has no plugin named {name}", installation.folder.display());
    }
    let archive = Archive::lock(&installation.folder, name)?;
    installation.config.reload()?;
    for file in &files {
        std::fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    // The pinned digests stay, because they only restrict. The settings stay too.
    let before = installation.config.permit(name);
    let bare = Permit { pins: before.pins.clone(), ..Default::default() };
    let held = installation.config.save(name, &bare)?;
    archive.delete()?;
    let is_ours = |plugin: &Plugin| files.iter().any(|file| plugin.is_file(file));
    installation.until(|plugins| (!plugins.iter().any(is_ours)).then_some(())).await?;
    let revoked = if before != bare && held.is_empty() { ", with its grant" } else { "" };
    note(format!("{name} is removed{revoked}"));
    held.into_iter().for_each(note);
    Ok(())
}
