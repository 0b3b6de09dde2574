//! The table `[partitioning]`.

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Partitioning {
    /// The cards that are split and joined for requests.
    #[serde(deserialize_with = "super::names")]
    pub on_demand: Vec<String>,
}
