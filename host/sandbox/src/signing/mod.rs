//! Signatures inside a plugin's file, in the format of the WebAssembly tool conventions.

mod keys;
mod section;
#[cfg(test)]
mod tests;
mod trust;

pub use keys::{KeyError, PublicKey, SecretKey};
pub use section::{SignatureError, sign, signing_key_ids};
pub use trust::{Signer, TrustedKey, TrustedKeys, Untrusted};
