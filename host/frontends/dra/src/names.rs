//! The names under which Kubernetes knows devices, pools and slices.
//!
//! Allocated claims and stored leases contain these names, so they must never change.

use hostler_core::DeviceId;
use hostler_core::partitions::Site;
use hostler_kubernetes::is_node_name;
use sha2::{Digest, Sha256};

pub const DRIVER: &str = "hostler";

const LONGEST_LABEL: usize = 63;
const LONGEST_POOL: usize = 253;
/// A digest's bytes in a name that is unique on its node, and in one that is so in the cluster.
const NODE_DIGEST: usize = 4;
const CLUSTER_DIGEST: usize = 8;

pub fn device(id: &DeviceId) -> String {
    label(id.as_str(), id.as_str(), NODE_DIGEST)
}

/// A partition is named for its place, because it has no id until it is made.
pub fn site(card: &DeviceId, Site { profile, start }: &Site) -> String {
    let hint = &card.as_str()[..card.as_str().len().min(12)];
    // No id contains a slash, so this is never a device's digest.
    label(&format!("{hint}-{profile}-{start}"), &format!("{card}/{profile}/{start}"), NODE_DIGEST)
}

/// `group` is a resource, or the name of a card that is split on demand.
pub fn pool(node: &str, group: &str) -> String {
    let plain = format!("{node}/{group}");
    if plain.len() <= LONGEST_POOL && plain.split('/').all(is_node_name) {
        plain
    } else {
        label(&plain, &plain, CLUSTER_DIGEST)
    }
}

/// The scheduler tries a pool's slices in the order of their names.
pub fn slice(pool: &str, index: usize) -> String {
    format!("{DRIVER}-{}-{index:03}", label(pool, pool, CLUSTER_DIGEST))
}

/// How a claim's lease records a device that the scheduler has allocated to it.
pub fn unit(pool: &str, device: &str) -> String {
    format!("dra:{pool}/{device}")
}

/// A DNS label that resembles `hint`. The digest of `key` keeps apart what the label cannot spell.
fn label(hint: &str, key: &str, digest_bytes: usize) -> String {
    let digest = hex::encode(&Sha256::digest(key)[..digest_bytes]);
    let words = hint.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = Vec::from_iter(words).join("-").to_ascii_lowercase();
    stem.truncate(LONGEST_LABEL - digest.len() - 1);
    match stem.trim_end_matches('-') {
        "" => digest,
        stem => format!("{stem}-{digest}"),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ids_that_read_alike_get_different_labels() {
        let long = "x".repeat(127);
        let (first, second) = (format!("{long}1"), format!("{long}2"));
        let ids = ["GPU-0", "gpu-0", "gpu:0", "gpu_0", "::", "-", &first, &second];
        let names = BTreeSet::from_iter(ids.map(|id| device(&id.parse().unwrap())));
        assert_eq!(names.len(), ids.len());
        for name in names {
            assert!(name.len() <= 63 && is_node_name(&name) && !name.contains('.'), "{name}");
        }
    }

    #[test]
    fn names_are_those_that_stored_claims_have() {
        // SHA-256 of "abc" begins with ba7816bf.
        assert_eq!(device(&"abc".parse().unwrap()), "abc-ba7816bf");
        assert_eq!(pool("node1", "nvidia.com/gpu"), "node1/nvidia.com/gpu");
    }

    #[test]
    fn pool_of_any_resource_on_any_node_has_a_valid_name() {
        let long = "n".repeat(253);
        for name in [pool("node1", "nvidia.com/mig-1g.5gb_Me"), pool(&long, "acme.com/x")] {
            assert!(is_node_name(&name) && is_node_name(&slice(&name, 0)), "{name}");
        }
    }
}
