//! Which devices a request will take, and which of them it will take together.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Comparison, Inventory, Labels, Link, and_list, bytes, size};

/// The kinds of link in `wit/types.wit` that are not a vendor's own fabric.
pub(crate) const OVER_PCIE: [&str; 6] =
    ["same-board", "pcie-switch", "pcie-switches", "host-bridge", "numa-node", "system"];

/// All but `same_numa` are about a request's GPUs, if it asks for any.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default, deny_unknown_fields)]
pub struct Selector {
    /// Any one of these, as whole words of the model's name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<String>,
    /// The least size of a device, in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_memory: Option<u64>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Conditions on the attributes that a device's plugin reports, like `compute-capability>=8.0`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<Comparison>,
    /// A kind of link, like `xgmi`, over which the devices reach each other without any other device.
    /// The kind `consecutive` asks for indexes without a gap, which any vendor's links connect too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connected_by: Option<String>,
    /// Every pair is joined by the vendor's fabric, or by the link that `connected_by` names.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub linked: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub same_numa: bool,
}

impl Link {
    /// Whether the link is a vendor's own fabric, and not a path over PCIe.
    pub fn is_fabric(&self) -> bool {
        !OVER_PCIE.contains(&self.kind.as_str())
    }
}

impl Selector {
    /// A kind of link that no plugin reports, because the indexes say it all.
    const CONSECUTIVE: &str = "consecutive";

    pub(crate) fn needs_consecutive(&self) -> bool {
        self.connected_by.as_ref().is_some_and(|kind| kind.eq_ignore_ascii_case(Self::CONSECUTIVE))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn needs_links(&self) -> bool {
        self.linked || self.connected_by.is_some()
    }

    pub(crate) fn takes(&self, inventory: &Inventory, at: usize) -> bool {
        let device = &inventory.devices()[at];
        let is_as_large_as = |least| device.memory().is_some_and(|it| size::suffices(it, least));
        (self.models.is_empty() || self.models.iter().any(|name| is_model(&device.model, name)))
            && self.min_memory.is_none_or(is_as_large_as)
            && self.attributes.iter().all(|it| it.holds_for(&device.attributes))
            && self.labels.iter().all(|(name, value)| inventory.labels(at).get(name) == Some(value))
    }

    /// The selector's conditions, each worded to follow "2 GPUs".
    pub(crate) fn conditions(&self) -> Vec<String> {
        let labels = and_list(self.labels.iter().map(|(name, value)| format!("{name}={value}")));
        let conditions = [
            (!self.models.is_empty()).then(|| format!("of model {}", self.models.join(" or "))),
            self.min_memory.map(|least| format!("of {} or more", bytes(least))),
            (!labels.is_empty()).then(|| format!("labelled {labels}")),
            (!self.attributes.is_empty()).then(|| format!("with {}", and_list(&self.attributes))),
            self.connected_by.as_ref().map(|kind| match self.needs_consecutive() {
                true => "with consecutive indexes".into(),
                false => format!("connected by {kind}"),
            }),
            self.linked.then(|| "all linked".into()),
            self.same_numa.then(|| "on one NUMA node".into()),
        ];
        conditions.into_iter().flatten().collect()
    }
}

/// Matches by whole words, so that `a10` does not match an A100. Case, punctuation and gaps between
/// words do not matter: `rtx4090` matches "RTX 4090".
fn is_model(model: &str, name: &str) -> bool {
    let words = |text: &str| -> Vec<String> {
        let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        words.map(str::to_lowercase).collect()
    };
    let (model, name) = (words(model), words(name).concat());
    (0..model.len()).any(|from| (from..model.len()).any(|to| model[from..=to].concat() == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn model_is_matched_by_whole_words_however_it_is_typed() {
        for name in ["a100", "A100 SXM4", "a100-sxm4-80gb", "NVIDIA A100-SXM4-80GB", "80GB"] {
            assert!(is_model("NVIDIA A100-SXM4-80GB", name), "{name}");
        }
        assert!(is_model("NVIDIA GeForce RTX 4090", "rtx4090"));
        for name in ["a10", "100", "a100 80gb", "", "-"] {
            assert!(!is_model("NVIDIA A100-SXM4-80GB", name), "{name}");
        }
    }
}
