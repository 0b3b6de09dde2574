//! The operator's `[plugins.amd.settings]`.

use hostler_sdk::{Result, settings};

const INTEGRATED: &str = "integrated-as-gpu";

/// Whether an integrated GPU has the class `gpu` even beside a card.
pub fn integrated_as_gpu() -> Result<bool> {
    Ok(settings::flag(INTEGRATED)?.unwrap_or(false))
}

/// A note for each setting that means nothing.
pub fn unknown() -> Vec<String> {
    settings::unknown(&[INTEGRATED])
}
