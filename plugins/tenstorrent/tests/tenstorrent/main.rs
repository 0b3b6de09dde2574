//! The plugin on machines that are written here, with the files that tt-kmd makes.

#![allow(clippy::unwrap_used)]

mod clusters;
mod discovery;
mod health;
mod machine;
mod reset;
