//! The digests that name a registry's content.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::error::{Error, quoted};

/// `sha256:` and 64 hexadecimal digits, so it is safe in a URL and on a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{:x}", Sha256::digest(bytes)))
    }

    pub(crate) fn check(&self, what: &'static str, bytes: &[u8]) -> Result<(), Error> {
        let found = Self::of(bytes);
        if found == *self {
            return Ok(());
        }
        Err(Error::WrongDigest { what, found: found.0, expected: self.0.clone() })
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        match lower.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && hex.bytes().all(|it| it.is_ascii_hexdigit()) => {
                Ok(Self(lower))
            }
            _ => Err(format!("a digest is sha256: and 64 hex digits, not `{}`", quoted(&text))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
