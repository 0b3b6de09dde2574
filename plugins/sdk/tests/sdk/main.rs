//! The SDK as a plugin's own tests use it. These are not under `src/`, which ships to authors.

#![allow(clippy::unwrap_used)]

mod baselines;
mod hardware;
mod machine;
mod policies;
mod vendors;
