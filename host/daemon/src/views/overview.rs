//! The node as a live view shows it.

use std::collections::BTreeMap;

use hostler_api as api;
use hostler_core::{Inventory, Lease, LeaseState, Link, Place};
use hostler_linux::boot;

use crate::books::Books;
use crate::node::Node;

/// Of the waiters, and of the leases that have no device.
const LISTED: usize = 100;

pub fn overview(node: &Node, books: &Books, name: String) -> api::Overview {
    let (waiters, granted): (Vec<&Lease>, Vec<&Lease>) =
        books.ledger().leases().partition(|lease| lease.state() == LeaseState::Waiting);
    let mut places = books.places();
    let place = |lease: &Lease| -> Place { places.remove(&lease.id).unwrap_or_default() };
    let mut line = Vec::from_iter(waiters.iter().copied().map(place).zip(&waiters));
    line.sort_by_key(|(place, lease)| (place.position, lease.id));
    let first = line.into_iter().take(LISTED).map(|(place, lease)| (*lease, Some(place)));

    let holding = granted.iter().filter(|lease| !lease.devices().is_empty());
    let others = granted.iter().filter(|lease| lease.devices().is_empty()).take(LISTED);
    let listed = holding.chain(others).map(|lease| (*lease, None)).chain(first);
    let leases = Vec::from_iter(listed.map(|(it, place)| super::view(node, books, it, place)));
    api::Overview {
        time: boot::wall_clock(),
        node: name,
        wants: BTreeMap::from_iter(leases.iter().map(|it| (it.id, it.request.to_string()))),
        status: super::status_with(node, books, leases),
        waiting: waiters.len(),
        granted: granted.len(),
        plugins: super::plugins(node, books),
    }
}

pub fn topology(inventory: &Inventory) -> api::Topology {
    let link = |Link { a, b, kind, count, bandwidth }| api::Link { a, b, kind, count, bandwidth };
    api::Topology {
        devices: inventory.devices().iter().map(|device| device.id.clone()).collect(),
        links: inventory.links().iter().cloned().map(link).collect(),
    }
}
