//! The tables that say who gets which devices, and when.

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scheduling {
    pub placement: String,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self { placement: "topology".into() }
    }
}
