//! Tells who has signed a plugin's file.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use hostler_daemon::Options;
use hostler_sandbox::Source;
use hostler_sandbox::signing::{self, PublicKey, SignatureError, TrustedKey, TrustedKeys};
use serde::Serialize;

use super::configuration::Configuration;
use crate::connection::Socket;
use crate::runtime::block_on;

const MAX_KEY_BYTES: u64 = 16 << 10;
const DAEMON_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct Signatures {
    /// The names of the trusted keys whose signatures are valid.
    pub signed_by: Vec<String>,
    /// The key ids that the other signatures claim.
    pub unverified: Vec<Option<String>>,
    /// What is wrong with the file's signature, or why these keys do not let the file run.
    pub problem: Option<String>,
}

impl Signatures {
    pub fn of(source: &Source, keys: &TrustedKeys) -> Self {
        let verified = keys.verify(&source.manifest().name, source.bytes());
        let claimed = signing::signing_key_ids(source.bytes());
        let problem = match (&verified, &claimed) {
            (Err(untrusted), _) => untrusted.to_string().lines().next().map(String::from),
            (_, Ok(_) | Err(SignatureError::Unsigned)) => None,
            (_, Err(problem)) => Some(problem.to_string()),
        };
        let (signers, mut unverified) = (verified.unwrap_or_default(), claimed.unwrap_or_default());
        for signer in &signers {
            // A signature need not give its key's id.
            let position = |id: Option<String>| unverified.iter().position(|it| *it == id);
            if let Some(at) = position(Some(signer.key.id())).or_else(|| position(None)) {
                unverified.remove(at);
            }
        }
        Self { signed_by: signers.into_iter().map(|it| it.name).collect(), unverified, problem }
    }

    pub fn lines(&self) -> Vec<String> {
        let valid = self.signed_by.iter().map(|name| format!("by {name}, verified"));
        let unverified = self.unverified.iter().map(|id| match id {
            Some(id) => format!("claims to be by key {id}, not verified"),
            None => "by a key that it does not name, not verified".into(),
        });
        let lines = Vec::from_iter(valid.chain(unverified).chain(self.problem.clone()));
        if lines.is_empty() { vec!["none".into()] } else { lines }
    }
}

/// The keys of this node's configuration. An author's machine has none, so nothing here is an error.
pub fn trusted_here(socket: &Socket) -> TrustedKeys {
    let ask = async { Ok(tokio::time::timeout(DAEMON_TIMEOUT, socket.client().status()).await??) };
    let config = match block_on(ask) {
        Ok(status) => Some(status.config),
        Err(_) if socket.named().is_some() => None,
        Err(_) => hostler_daemon::paths(&Options::default()).ok().map(|paths| paths.config),
    };
    let config = config.and_then(|file| Configuration::read(&file).ok());
    config.map(|config| config.rules.trusted_keys).unwrap_or_default()
}

/// Trusts the public key in this file for every plugin, under the file's name.
pub fn trusting(file: &Path) -> anyhow::Result<TrustedKeys> {
    let shown = file.display().to_string();
    let key = PublicKey::from_bytes(&read_start(file)?)
        .with_context(|| format!("cannot verify with {shown}"))?;
    Ok(TrustedKeys([(shown, TrustedKey { key, plugins: vec!["*".into()] })].into()))
}

/// Reads as much of a file as a key can have. It may be a pipe.
pub fn read_start(file: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|opened| opened.take(MAX_KEY_BYTES).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", file.display()))?;
    Ok(bytes)
}
