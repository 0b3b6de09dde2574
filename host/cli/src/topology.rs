//! `hostler topology`.

use std::collections::BTreeMap;

use hostler_api::{Client, Link, Topology};
use hostler_core::printable;

use crate::output::{self, lines, note, or_dash, table};

/// What is known of the way between two devices.
#[derive(Default)]
struct Pair<'a> {
    links: Vec<&'a Link>,
    measured: Option<u32>,
}

pub async fn topology(mut client: Client, json: bool) -> anyhow::Result<()> {
    let topology = client.topology().await?;
    if json {
        return output::json(&topology);
    }
    let status = client.status().await?;
    output::note_simulation(&status);
    let labels = BTreeMap::from_iter(status.devices.iter().map(|it| (&it.id, &it.label)));
    let label = |at: usize| {
        let id = topology.devices.get(at);
        or_dash(id.map(|id| labels.get(id).map_or(id.to_string(), |label| label.to_string())))
    };
    let rate = |megabytes: Option<u32>| {
        or_dash(megabytes.map(|it| format!("{:.1} GB/s", f64::from(it) / 1000.0)))
    };
    let pairs = pairs(&topology);
    let rows = pairs.iter().map(|(&(a, b), Pair { links, measured })| {
        let fastest = links.iter().max_by_key(|link| link.present_bandwidth);
        let kind = |link: &&Link| match link.count {
            1 => link.kind.clone(),
            count => format!("{count} {}", link.kind),
        };
        [
            label(a),
            label(b),
            output::joined_or_dash(links.iter().map(kind), ", "),
            rate(fastest.and_then(|link| link.bandwidth)),
            rate(*measured),
            rate(fastest.and_then(|link| link.present_bandwidth)),
        ]
    });
    if pairs.is_empty() {
        note("no plugin reports a link between two devices");
    } else {
        output::print(&table(["FROM", "TO", "LINKS", "CLAIMED", "MEASURED", "COUNTS AS"], rows)?)?;
    }
    let slow = topology.slow.iter().map(|slow| format!("slow: {}", printable(&slow.reason)));
    output::print(&lines(slow))
}

fn pairs(topology: &Topology) -> BTreeMap<(usize, usize), Pair<'_>> {
    let mut pairs = BTreeMap::<_, Pair>::new();
    for link in &topology.links {
        pairs.entry((link.a.min(link.b), link.a.max(link.b))).or_default().links.push(link);
    }
    for measured in &topology.measured {
        pairs.entry((measured.a, measured.b)).or_default().measured = Some(measured.bandwidth);
    }
    pairs
}
