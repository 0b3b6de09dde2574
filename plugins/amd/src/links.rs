//! How the GPUs reach each other.

use std::collections::BTreeMap;

use hostler_sdk::{Attributes, Device, Link};

use crate::kfd::{Node, PCIE, XGMI};

/// `devices` are in the order of `nodes`. Partitions of one card get no link: their parent says more.
pub fn between(nodes: &[Node], devices: &[Device]) -> Vec<Link> {
    let positions: BTreeMap<u32, usize> = nodes.iter().map(|node| node.number).zip(0..).collect();
    let has_path = |at: usize| devices[at].attributes.text("pci-path").is_some();
    // Each end lists the link, and either is enough.
    let mut links = BTreeMap::new();
    for (a, node) in nodes.iter().enumerate() {
        for link in &node.links {
            let Some(&b) = positions.get(&link.to) else { continue };
            if a == b || devices[a].parent.is_some() && devices[a].parent == devices[b].parent {
                continue;
            }
            let kind = match (link.kind, node.cpu.zip(nodes[b].cpu)) {
                (XGMI, _) => "xgmi",
                // KFD knows of no switches, so a policy learns more from the two paths.
                (PCIE, _) if has_path(a) && has_path(b) => continue,
                (PCIE, Some((near, far))) if near == far => "numa-node",
                (PCIE, Some(_)) => "system",
                _ => continue,
            };
            let bandwidth = links.entry((a.min(b) as u32, a.max(b) as u32, kind)).or_insert(None);
            *bandwidth = link.bandwidth.max(*bandwidth);
        }
    }
    let link = |((a, b, kind), bandwidth): ((_, _, &str), _)| Link {
        a,
        b,
        kind: kind.into(),
        count: 1,
        bandwidth,
    };
    links.into_iter().map(link).collect()
}
