//! Which keys the operator trusts for which plugins.

use std::collections::BTreeMap;

use hostler_core::{and_list, excerpt};
use serde::{Deserialize, Deserializer, de};

use super::keys::PublicKey;
use super::section::{SignatureError, SignedFile};
use crate::grant::matches;
use crate::text::is_name;

/// The operator's `[trusted-keys]`, by the names that the operator gave them.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct TrustedKeys(pub BTreeMap<String, TrustedKey>);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrustedKey {
    pub key: PublicKey,
    /// Plugin names. One `*` stands for any part of a name.
    #[serde(deserialize_with = "names")]
    pub plugins: Vec<String>,
}

/// A trusted key whose signature has been verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signer {
    pub name: String,
    pub key: PublicKey,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{problem}, and {plugin} must be signed by a key in {}\n  \
     help: get the signed file from its publisher, or sign it with `hostler plugin sign`",
    and_list(keys.iter().map(|name| format!("[trusted-keys.{name}]")))
)]
pub struct Untrusted {
    pub problem: SignatureError,
    plugin: String,
    keys: Vec<String>,
}

/// A name that no plugin can have would protect nothing, and nobody would notice.
fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(from)?;
    match names.iter().find(|name| !is_name(&name.replacen('*', "x", 1))) {
        Some(name) => Err(de::Error::custom(format!(
            "\"{}\" is not a plugin's name: small letters, digits, - and _, with at most one *",
            excerpt(name, 64)
        ))),
        None if names.is_empty() => {
            Err(de::Error::custom("it is empty; name the plugins, or write [\"*\"] for all"))
        }
        None => Ok(names),
    }
}

impl TrustedKeys {
    fn named_for(&self, plugin: &str) -> Vec<Signer> {
        let applies = |it: &TrustedKey| it.plugins.iter().any(|pattern| matches(pattern, plugin));
        let keys = self.0.iter().filter(|(_, trusted)| applies(trusted));
        keys.map(|(name, it)| Signer { name: name.clone(), key: it.key.clone() }).collect()
    }

    /// Returns the keys named for this plugin that have signed its file. Unless no key is named for
    /// it, at least one must have.
    pub fn verify(&self, plugin: &str, file: &[u8]) -> Result<Vec<Signer>, Untrusted> {
        let named = self.named_for(plugin);
        if named.is_empty() {
            return Ok(named);
        }
        let untrusted = |problem| {
            let keys = named.iter().map(|signer| signer.name.clone()).collect();
            Untrusted { problem, plugin: plugin.into(), keys }
        };
        let file = SignedFile::read(file).map_err(untrusted)?;
        let signers = Vec::from_iter(named.iter().filter(|it| file.is_signed_by(&it.key)).cloned());
        if signers.is_empty() { Err(untrusted(SignatureError::OtherKey)) } else { Ok(signers) }
    }

    /// Whether a plugin that was verified earlier, and had these signers, may go on running.
    pub fn still_accept(&self, plugin: &str, signers: &[Signer]) -> bool {
        let named = self.named_for(plugin);
        named.is_empty() || named.iter().any(|it| signers.iter().any(|signer| signer.key == it.key))
    }
}
