//! Says why a set was chosen, in words that follow the names of its devices.

use hostler_fabric::{Fabric, Pcie, Pool, Route, WHOLE};

use crate::rings::Rings;
use crate::table::Table;

/// Without a table, not every set was tried. `is_near` says that the request has other demands.
pub fn explain(
    fabric: &Fabric,
    table: Option<&Table>,
    pool: &Pool,
    cards: &[usize],
    is_near: bool,
) -> String {
    let is_shared =
        pool.is_share && pool.fixed.iter().chain(&pool.open).any(|each| each.free < WHOLE);
    if pool.count() == 1 {
        let device = pool.open.iter().find(|each| each.card == cards[0]);
        let why = match device.is_some_and(|each| fabric.devices()[each.device].parent.is_some()) {
            _ if is_shared && is_near => " is shared already, which leaves whole devices free",
            _ if is_shared => " is the fullest that has room, which leaves whole devices free",
            _ if is_near => " is as near to the job's other devices as any that is free",
            true => " is on the fullest card that has a partition free",
            false => " is free, and taking it keeps the best-linked sets whole",
        };
        return why.into();
    }
    if cards.len() == 1 {
        return " are partitions of one card".into();
    }

    let rank = if pool.offered.len() == pool.count() { "only" } else { "fastest" };
    let among = match table {
        None => "found",
        Some(_) if is_shared => "that leaves the most whole devices free",
        Some(_) if pool.named > 0 => "free with what was asked for by name",
        Some(_) if !pool.last_resort && pool.eligible().count() < pool.offered.len() => {
            "free that is known to be healthy"
        }
        Some(_) => "free",
    };
    let subject = match cards.len() < pool.count() {
        true => format!(" are on {} cards, the fewest that hold them, which", cards.len()),
        false => String::new(),
    };
    let routes = cards
        .iter()
        .enumerate()
        .flat_map(|(at, &card)| cards[..at].iter().map(move |&other| fabric.route(card, other)));
    let is_known = |route: &Route| route.is_linked() || route.pcie.is_some();
    let slowest = |route: &Route| route.speed;
    let rings = table.map(|table| table.row(table.set(cards.iter().copied())).rings);
    let hop = match rings {
        Some(Rings { gaps: 0, .. }) => routes.filter(|route| route.is_linked()).min_by_key(slowest),
        Some(Rings { speed, .. }) => {
            let hops = routes.filter(|route| !route.is_linked() && route.speed >= speed);
            hops.min_by_key(|route| (route.speed, !is_known(route))).filter(is_known)
        }
        None => routes.min_by_key(slowest).filter(is_known),
    };
    let Some(hop) = hop else { return subject + " are free, and no link joins them all" };

    let way = words(fabric, hop);
    let said = match rings {
        _ if cards.len() == 2 => format!(" are joined by {way}, the {rank} pair {among}"),
        None => format!(" are the {rank} set {among}, with no pair slower than {way}"),
        Some(Rings { gaps, .. }) if gaps > 0 && usize::from(gaps) < cards.len() => {
            let hops = if gaps == 1 { "hop" } else { "hops" };
            format!(
                " form the {rank} ring {among}, with {gaps} {hops} over PCIe and none slower than {way}"
            )
        }
        Some(_) => format!(" form the {rank} ring {among}, with no hop slower than {way}"),
    };
    subject + &said
}

fn words(fabric: &Fabric, route: Route) -> String {
    if let Some(link) = fabric.link(route) {
        let (count, s) = (link.count, if link.count == 1 { "" } else { "s" });
        return match link.kind.as_str() {
            "nvlink" => format!("{count} NVLink{s}"),
            "nvswitch" => format!("{count} NVLink{s} through NVSwitch"),
            "xgmi" => format!("{count} XGMI link{s}"),
            kind => format!("{count} {kind} link{s}"),
        };
    }
    let path = match route.path() {
        Pcie::SameBoard => "PCIe on one board",
        Pcie::Switch => "one PCIe switch",
        Pcie::Switches => "several PCIe switches",
        Pcie::HostBridge => "a PCIe host bridge",
        Pcie::NumaNode => "PCIe within one NUMA node",
        Pcie::System => "the link between CPUs",
    };
    path.into()
}
