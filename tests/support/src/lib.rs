//! Code that the tests, the benchmarks and `cargo xtask` share. It imports no host crate.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod captures;
mod fake_mig;
pub mod fake_nvml;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod helm;
pub mod programs;

use std::path::Path;

/// The variable in which `cargo xtask fuzz` gives a test libFuzzer's arguments, one on each line.
/// The last is the folder of the corpus.
pub const FUZZ_ARGUMENTS: &str = "HOSTLER_FUZZ_ARGUMENTS";

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).expect("this package is two folders below the root")
}
