//! `hostler plugin push`, and the download behind `install` and `inspect`.

mod login;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use hostler_registry::{Client, Component, Error, Options, Reference};
use hostler_sandbox::Source;

use crate::output::{note, print};
use crate::progress::Transfer;
pub use login::{WORKER, worker};

/// How to reach a registry.
#[derive(Args)]
#[command(next_help_heading = "Registry")]
pub struct Access {
    #[command(flatten)]
    login: login::Login,
    /// Also trust the certificate authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Use HTTP without TLS, which shows any credentials to the network
    #[arg(long)]
    plain_http: bool,
    /// Give up if the registry is silent for this long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = timeout)]
    timeout: Duration,
}

fn timeout(text: &str) -> Result<Duration, String> {
    match hostler_core::duration::parse(text) {
        Ok(Duration::ZERO) => Err("expected a duration above zero".into()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

impl Access {
    fn with_client<T>(
        &self,
        reference: &Reference,
        work: impl FnOnce(Client) -> Result<T, Error>,
    ) -> anyhow::Result<T> {
        let (plain_http, ca_file, timeout) = (self.plain_http, self.ca_file.clone(), self.timeout);
        let options = &Options { plain_http, ca_file, timeout };
        Ok(work(Client { reference, options, credentials: &|| self.login.credentials(reference) })?)
    }
}

pub struct Download {
    pub bytes: Vec<u8>,
    /// The reference, with the digest that it had.
    pub origin: String,
}

/// Downloads `plugin` if it is a reference, and returns `None` if it is a file's path.
pub fn download(plugin: &Path, access: &Access) -> anyhow::Result<Option<Download>> {
    let text = plugin.to_string_lossy();
    if !text.contains("://") {
        return Ok(None);
    }
    let reference: Reference = text.parse()?;
    let bar = Transfer::new("downloading");
    let pulled = access
        .with_client(&reference, |client| {
            client.pull(Source::MAX_BYTES, &|done, size| bar.show(done, size))
        })
        .with_context(|| format!("cannot download {reference}"))?;
    let origin = reference.with_digest(pulled.digest).to_string();
    Ok(Some(Download { bytes: pulled.bytes, origin }))
}

#[derive(Args)]
pub struct Push {
    /// The plugin's .wasm file
    pub file: PathBuf,
    /// Where it goes, as oci://REGISTRY/REPOSITORY[:TAG]; the default tag is the plugin's version
    reference: String,
    #[command(flatten)]
    access: Access,
}

/// Prints the reference with its digest, alone, on stdout.
pub fn push(flags: &Push, source: &Source) -> anyhow::Result<()> {
    let manifest = source.manifest();
    let mut reference: Reference = flags.reference.parse()?;
    ensure!(reference.digest().is_none(), "a push goes to a tag; leave out the @ and the digest");
    if reference.tag().is_none() {
        // A tag cannot hold the `+` of a version. Helm replaces it in the same way.
        let tagged = reference.with_tag(&manifest.version.replace('+', "_"));
        reference = tagged.context("cannot use the plugin's version as the tag")?;
    }
    let component = Component {
        bytes: source.bytes(),
        name: &manifest.name,
        version: &manifest.version,
        description: &manifest.description,
        // With the file's time, pushing one file twice gives the same digest.
        created: fs::metadata(&flags.file)?.modified()?,
    };
    let bar = Transfer::new("uploading");
    let digest = flags
        .access
        .with_client(&reference, |client| {
            client.push(&component, &|done, size| bar.show(done, size))
        })
        .with_context(|| format!("cannot push to {reference}"))?;
    drop(bar);
    note(format!("{} {} is pushed", manifest.name, manifest.version));
    print(&format!("{}\n", reference.with_digest(digest)))
}
