//! Pushes plugins to OCI registries and pulls them, in the CNCF's layout for WebAssembly.
//!
//! Only the command line uses this crate. The daemon never talks to a registry.

mod artifact;
mod auth;
mod client;
pub mod credentials;
mod digest;
mod error;
mod proxy;
mod reference;
mod session;
#[cfg(test)]
mod tests;
mod tls;
mod transport;

pub use artifact::Component;
pub use client::{Client, Progress, Pulled};
pub use credentials::Credentials;
pub use digest::Digest;
pub use error::Error;
pub use reference::{Reference, SCHEME};
pub use transport::Options;
