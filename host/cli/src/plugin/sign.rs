//! `hostler plugin keygen` and `sign`.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use hostler_sandbox::Source;
use hostler_sandbox::signing::{self, PublicKey, SecretKey};
use tempfile::NamedTempFile;

use super::inspect;
use super::signers::read_start;
use crate::atomic_write::replace;
use crate::output::{note, print, warning};

#[derive(Args)]
pub struct Keygen {
    /// Writes the private key to NAME.key, and the public key to NAME.pub
    name: PathBuf,
}

#[derive(Args)]
pub struct Sign {
    /// The plugin's .wasm file
    file: PathBuf,
    /// The private key, from `hostler plugin keygen`, wasmsign2 or OpenSSL
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Where to write the signed plugin [default: in place]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn keygen(flags: &Keygen) -> anyhow::Result<()> {
    let mut base = std::path::absolute(&flags.name).context("the key needs a name")?;
    if base.extension().is_some_and(|it| it == "key" || it == "pub") {
        base.set_extension("");
    }
    let [private, public] = ["key", "pub"].map(|ending| base.with_added_extension(ending));
    for file in [&private, &public] {
        let shown = file.display();
        ensure!(file.symlink_metadata().is_err(), "{shown} exists, and no key is ever replaced");
    }
    let key = SecretKey::generate();
    create(&private, &key.to_bytes(), 0o600)?;
    create(&public, &key.public().to_bytes(), 0o644)?;
    note(format!("the private key is in {}; keep it secret", private.display()));
    note(format!("the public key is in {}; operators trust it with:", public.display()));
    let name = base.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    print(&trust_lines(&name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"), &key.public()))
}

/// The draft is private from the start, and the file appears whole or not at all.
fn create(file: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        let mut draft = NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        draft.write_all(content)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        Ok(draft.persist_noclobber(file).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", file.display()))
}

fn trust_lines(plugin: &str, key: &PublicKey) -> String {
    format!("[trusted-keys.{plugin}]\nkey = \"{key}\"\nplugins = [\"{plugin}\"]\n")
}

pub fn sign(flags: &Sign) -> anyhow::Result<()> {
    let source = inspect::read(&flags.file)?;
    let key = SecretKey::from_bytes(&read_start(&flags.key)?)
        .with_context(|| format!("cannot sign with {}", flags.key.display()))?;
    if flags.key.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o077 != 0) {
        let file = flags.key.display();
        warning(&format!("others can use the private key\n  help: chmod 600 {file}"));
    }
    let output = flags.output.as_ref().unwrap_or(&flags.file);
    // If the path is a symbolic link, its target is replaced and the link stays.
    let target = output.canonicalize().unwrap_or_else(|_| output.clone());
    // A slip of the hand could otherwise replace a key.
    let is_plugin = |start: Vec<u8>| start.is_empty() || start.starts_with(b"\0asm");
    let is_replaceable = !target.exists() || target.is_file() && is_plugin(read_start(&target)?);
    ensure!(is_replaceable, "{} exists and is not a plugin, so it stays", output.display());

    let failed = || format!("cannot sign {}", flags.file.display());
    let signed = signing::sign(source.bytes(), &key).with_context(failed)?;
    let signed = Source::from_bytes(signed).with_context(failed)?;
    replace(&target, signed.bytes())?;
    let (manifest, public) = (signed.manifest(), key.public());
    note(format!("{} {} is signed by key {}", manifest.name, manifest.version, public.id()));
    note(format!("{} has the digest {}", output.display(), signed.digest()));
    note("operators trust the key with:");
    print(&trust_lines(&manifest.name, &public))
}
