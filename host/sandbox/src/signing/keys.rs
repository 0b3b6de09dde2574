//! Ed25519 keys. Files are written as the signature format defines them, and OpenSSL's are read too.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, de};

/// No message quotes the key, because it may be a private one and every user sees the
/// configuration's errors.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("it is not an Ed25519 public key, as `hostler plugin keygen` prints it")]
    NotPublic,
    #[error(
        "it is not an Ed25519 private key without a password, as `hostler plugin keygen` makes"
    )]
    NotPrivate,
    #[error("it is a private key, which must stay with whoever signs; use the public key")]
    Private,
    #[error("it is a public key, and signing needs the private key")]
    Public,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(pub(super) wasmsign2::PublicKey);

pub struct SecretKey(pub(super) wasmsign2::SecretKey);

impl PublicKey {
    /// Reads the content of a key's file, or that content in base64.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        let decoded = BASE64_STANDARD.decode(bytes.trim_ascii());
        let bytes = decoded.as_deref().unwrap_or(bytes);
        if wasmsign2::SecretKey::from_any(bytes).is_ok() {
            return Err(KeyError::Private);
        }
        let key = wasmsign2::PublicKey::from_any(bytes).map_err(|_| KeyError::NotPublic)?;
        key.pk.validate().map_err(|_| KeyError::NotPublic)?;
        Ok(Self(key))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    /// What a signature calls this key, in hexadecimal.
    pub fn id(&self) -> String {
        hex::encode(self.raw_id())
    }

    pub(super) fn raw_id(&self) -> Vec<u8> {
        self.0.clone().attach_default_key_id().key_id.unwrap_or_default()
    }
}

/// The spelling in the configuration.
impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&BASE64_STANDARD.encode(self.to_bytes()))
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        Self::from_bytes(text.as_bytes())
    }
}

impl<'de> Deserialize<'de> for PublicKey {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}

impl SecretKey {
    pub fn generate() -> Self {
        Self(wasmsign2::KeyPair::generate().sk)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        let Ok(key) = wasmsign2::SecretKey::from_any(bytes) else {
            let is_public = PublicKey::from_bytes(bytes).is_ok();
            return Err(if is_public { KeyError::Public } else { KeyError::NotPrivate });
        };
        // The file holds both halves, and a signature made with a wrong public half can reveal the
        // private one.
        key.sk.validate_public_key(&key.sk.public_key()).map_err(|_| KeyError::NotPrivate)?;
        Ok(Self(key))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(wasmsign2::PublicKey { pk: self.0.sk.public_key(), key_id: None })
    }
}
