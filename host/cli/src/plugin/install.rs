//! `hostler plugin install`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use hostler_core::{and_list, printable};
use hostler_linux::program::Programs;
use hostler_sandbox::Source;

use super::archive::Archive;
use super::history::{History, Version};
use super::inspect::describe;
use super::installation::{Installation, Paths};
use super::permit::Permit;
use super::registry::{self, Access, Download};
use super::signers::Signatures;
use super::upgrade::{Difference, confirmed};
use crate::atomic_write::replace;
use crate::connection::Socket;
use crate::output::{note, print, warning};

#[derive(Args)]
pub struct Install {
    /// The plugin's .wasm file, or oci://REGISTRY/REPOSITORY:TAG, or @sha256:DIGEST for :TAG
    #[arg(value_name = "PLUGIN")]
    file: PathBuf,
    /// Refuse the file unless it has this SHA-256 digest
    #[arg(long, value_name = "DIGEST")]
    sha256: Option<String>,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Refuse an unknown plugin, or a version that asks for anything new, even with --yes
    #[arg(long)]
    no_new_requests: bool,
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    access: Access,
}

pub async fn install(flags: Install, socket: &Socket) -> anyhow::Result<()> {
    let (source, origin) = match registry::download(&flags.file, &flags.access)? {
        Some(Download { bytes, origin }) => (Source::from_bytes(bytes), origin),
        None => (Source::read(&flags.file), flags.file.display().to_string()),
    };
    let failed = || format!("cannot install {origin}");
    let source = source.with_context(failed)?;
    let (name, digest) = (source.manifest().name.as_str(), source.digest());
    if let Some(typed) = &flags.sha256 {
        let expected = typed.trim().trim_start_matches("sha256:");
        let matches = expected.eq_ignore_ascii_case(digest);
        ensure!(matches, "{origin} has the digest {digest}, not {expected}");
    }
    let mut installation = Installation::find(&flags.paths, socket).await?;
    installation.config.rules.trusted_keys.verify(name, source.bytes()).with_context(failed)?;
    let target = installation.target(name)?;
    let permit = agree(&installation, &source, &origin, &target, &flags)?;

    let archive = Archive::lock(&installation.folder, name)?;
    installation.config.require_unchanged(name)?;
    installation.ask_again().await?;
    let old = [installation.running(name), installation.placed(name, &target)];
    let mut history = keep_old_version(&installation, &archive, &source, &target)?;
    archive.keep(&source)?;
    // The grant is saved first, so that the daemon never sees the file without it.
    installation.config.save(name, &permit)?;
    replace(&target, source.bytes())?;

    match installation.until_judged(&target).await? {
        None => {
            note(format!("{name} is installed; no daemon is running to load it"));
            let config = installation.config.rules.plugins.get(name).cloned().unwrap_or_default();
            let missing =
                source.manifest().missing_programs(&config.programs, &Programs::Installed);
            missing.iter().for_each(|it| warn_of_program(name, &it.problem, &it.remedy));
        }
        Some(plugin) if plugin.digest.as_deref() == Some(digest) => {
            let files = old.iter().flatten().filter(|old| !old.is_bundled());
            let old = files.map(Source::manifest);
            installation
                .narrow(name, |it| it.after_upgrade(old.clone(), source.manifest()))
                .await?;
            note(format!("{name} is loaded"));
            let missing = plugin.missing_programs.iter();
            missing.for_each(|it| warn_of_program(name, &it.problem, &it.remedy));
        }
        Some(plugin) => {
            let undo = if history.last().is_some() { "rollback" } else { "remove" };
            bail!(
                "{name} is installed, but does not run: {}\n  \
                 help: `hostler plugin {undo} {name}` undoes the installation",
                plugin.error.unwrap_or_default()
            )
        }
    }
    history.finish(Version::new(&source, installation.config.permit(name)));
    archive.save(&history)
}

/// Shows the plugin and what would change, and returns the permit that the operator has agreed to.
fn agree(
    installation: &Installation,
    source: &Source,
    origin: &str,
    target: &Path,
    flags: &Install,
) -> anyhow::Result<Permit> {
    let (config, manifest) = (&installation.config, source.manifest());
    let name = manifest.name.as_str();
    print(&describe(source, &Signatures::of(source, &config.rules.trusted_keys)))?;
    let verb = if target.exists() { "replaces" } else { "goes to" };
    print(&format!("\nIt comes from {}, and {verb} {}.\n", printable(origin), target.display()))?;

    let present = config.permit(name);
    let permit = present.admitting(source, config.rules.only_pinned_plugins);
    let mut asks_for_more = permit.grant != present.grant;
    let old = installation.running(name).or_else(|| installation.placed(name, target));
    if let Some(old) = &old {
        let difference = Difference::between(old, source, &present);
        print(&difference.describe(old))?;
        asks_for_more |= !difference.added.is_empty();
    }
    print(&config.preview(name, &permit)?)?;
    let broad = permit.broad_entries(manifest);
    if !broad.is_empty() {
        print(&format!(
            "A file that is copied into the folder is not asked about, and gets whatever it \
             requests under {}.\n",
            and_list(broad.iter().map(|entry| format!("{entry:?}")))
        ))?;
    }
    ensure!(
        !(asks_for_more && flags.no_new_requests),
        "nothing was installed: {name} {} has new requests, and --no-new-requests forbids that",
        manifest.version
    );
    // Keys and pins go by name, so a registry could get past them by serving another name.
    let is_expected = old.is_some()
        || config.rules.plugins.contains_key(name)
        || config.rules.trusted_keys.verify(name, source.bytes()).is_ok_and(|by| !by.is_empty());
    ensure!(
        is_expected || !flags.no_new_requests,
        "nothing was installed: {name} is new to this node, and --no-new-requests forbids that"
    );
    let question =
        if asks_for_more { "Allow these requests, and install it?" } else { "Install it?" };
    ensure!(flags.yes || confirmed(question)?, "nothing was installed; answer y, or pass --yes");
    Ok(permit)
}

/// Stores the version that `new` replaces, with its permit, before anything else changes.
fn keep_old_version(
    installation: &Installation,
    archive: &Archive,
    new: &Source,
    target: &Path,
) -> anyhow::Result<History> {
    let (name, mut history) = (new.manifest().name.as_str(), archive.history()?);
    // A file that has not run is worth returning to only if there is nothing better.
    let is_doubtful = history.is_unsettled() || installation.is_refused(target);
    let has_better = is_doubtful && history.digests().next().is_some();
    let placed = if has_better { None } else { installation.placed(name, target) };
    let old = installation.running(name).or(placed);
    history.begin(old.as_ref());
    if let Some(old) = old.filter(|old| old.is_bundled() || old.digest() != new.digest()) {
        archive.keep(&old)?;
        history.push(Version::new(&old, installation.config.permit(name)));
    }
    archive.save(&history).map(|()| history)
}

fn warn_of_program(plugin: &str, problem: &str, remedy: &str) {
    warning(&format!("{plugin} may not work: {problem}\n  help: {remedy}"));
}
