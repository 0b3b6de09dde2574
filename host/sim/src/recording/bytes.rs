//! What a file held or a program printed: text where it is text, so that people can review it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Bytes(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected text, or {\"hex\": …}")]
enum Stored {
    Text(String),
    Binary { hex: String },
}

impl From<Bytes> for Stored {
    fn from(Bytes(bytes): Bytes) -> Self {
        String::from_utf8(bytes)
            .map_or_else(|binary| Self::Binary { hex: hex::encode(binary.as_bytes()) }, Self::Text)
    }
}

impl TryFrom<Stored> for Bytes {
    type Error = hex::FromHexError;

    fn try_from(stored: Stored) -> Result<Self, Self::Error> {
        match stored {
            Stored::Text(text) => Ok(Self(text.into())),
            Stored::Binary { hex } => hex::decode(hex).map(Self),
        }
    }
}

impl Bytes {
    /// Rewrites each stretch of text, and leaves the bytes between them.
    pub(crate) fn edit(&mut self, rewrite: impl Fn(&str) -> String) {
        let chunks = self.0.utf8_chunks();
        self.0 =
            chunks.flat_map(|c| [rewrite(c.valid()).as_bytes(), c.invalid()].concat()).collect();
    }
}
