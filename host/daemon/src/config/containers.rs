//! The table `[containers]`.

use std::path::PathBuf;

use serde::Deserialize;

use super::tables::{names, some_names};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Containers {
    #[serde(deserialize_with = "some_names")]
    pub devices: Option<Vec<String>>,
    #[serde(deserialize_with = "names")]
    pub exclude: Vec<String>,
    pub spec_dir: PathBuf,
}

impl Default for Containers {
    fn default() -> Self {
        Self { devices: None, exclude: Vec::new(), spec_dir: "/var/run/cdi".into() }
    }
}
