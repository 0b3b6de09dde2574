//! The table `[yarn]`.

use serde::Deserialize;

use super::tables::{names, some_names};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Yarn {
    #[serde(deserialize_with = "some_names")]
    pub devices: Option<Vec<String>>,
    #[serde(deserialize_with = "names")]
    pub exclude: Vec<String>,
}
