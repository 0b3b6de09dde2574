//! The node as a live view shows it.

mod kept;
mod search;

use std::collections::BTreeMap;

use hostler_api as api;
use hostler_core::{
    Inventory, Lease, LeaseId, LeaseState, Link, Measurement, QueuePosition, SlowLink,
};
use hostler_engine::{Snapshot, clock};
use hostler_linux::boot;

pub use self::search::{submissions_of, waiters};
use super::{Report, status};
use crate::daemon::Daemon;

/// Limits each list: the waiters, the submissions, the bookings, and the leases that have no device.
const MAX_LISTED: usize = 100;

type Placed<'a> = (&'a Lease, QueuePosition);

pub fn overview(daemon: &Daemon, name: String) -> impl FnOnce() -> api::Overview + use<> {
    let config_stamp = daemon.config_stamp();
    let state = daemon.engine.state();
    let (node, report) = (status::of_node(daemon, &state), Report::new(daemon, &state));
    let plugins = super::plugins(daemon, &state, config_stamp);
    move || build(&report, node, plugins, name)
}

fn build(
    report: &Report,
    node: api::Status,
    plugins: Vec<api::Plugin>,
    name: String,
) -> api::Overview {
    let (mut waiters, mut bookings, mut granted) = (Vec::new(), Vec::new(), Vec::new());
    for lease in report.ledger().leases() {
        match lease.state() {
            LeaseState::Waiting => waiters.push(lease),
            LeaseState::Booked => bookings.push(lease),
            _ => granted.push(lease),
        }
    }
    bookings.sort_by_key(|lease| lease.booking().map(|booking| booking.start));
    let queue = by_position(report.snapshot(), &waiters);
    let kept = kept::devices(report.snapshot(), &queue);
    let first = queue.into_iter().take(MAX_LISTED).map(|(lease, place)| (lease, Some(place)));

    let holding = granted.iter().filter(|lease| !lease.devices().is_empty());
    let others = granted.iter().filter(|lease| lease.devices().is_empty()).take(MAX_LISTED);
    let next = bookings.iter().take(MAX_LISTED);
    let listed = holding.chain(others).chain(next).map(|lease| (*lease, None)).chain(first);
    let leases = Vec::from_iter(listed.map(|(it, place)| report.lease(it, place)));
    let mut status = status::with_leases(node, report, leases);
    let backlog = api::BacklogTotals {
        submissions: status.backlog.len(),
        waiting: status.backlog.iter().map(|it| u64::from(it.waiting)).sum(),
        held: status.backlog.iter().map(|it| u64::from(it.held)).sum(),
    };
    let submitted = status.backlog.iter().filter(|it| it.waiting > 0).map(|it| it.created);
    let waiting_since = waiters.iter().map(|it| clock::shown(it.created)).chain(submitted).min();
    status.backlog.truncate(MAX_LISTED);
    let advice = status.devices.iter().filter_map(|it| Some((it.id.clone(), it.advice()?)));
    api::Overview {
        time: boot::wall_clock(),
        node: name,
        wants: wants(report.ledger().inventory(), &status.leases, &status.backlog),
        waiting: waiters.len(),
        waiting_since,
        granted: granted.len(),
        booked: bookings.len(),
        backlog,
        kept,
        advice: advice.collect(),
        plugins,
        status,
    }
}

fn by_position<'a>(snapshot: &Snapshot, waiters: &[&'a Lease]) -> Vec<Placed<'a>> {
    let mut positions = snapshot.positions();
    let place = |&lease: &&'a Lease| (lease, positions.remove(&lease.id).unwrap_or_default());
    let mut queue = Vec::from_iter(waiters.iter().map(place));
    queue.sort_by_key(|(lease, place)| (place.position, lease.id));
    queue
}

/// A submitted job shares its id with its first lease, which asks for the same.
fn wants(
    inventory: &Inventory,
    leases: &[api::Lease],
    backlog: &[api::Backlog],
) -> BTreeMap<LeaseId, String> {
    let submitted = backlog.iter().map(|it| (it.id, inventory.describe(&it.request)));
    leases.iter().map(|it| (it.id, it.wants.clone())).chain(submitted).collect()
}

pub fn topology(inventory: &Inventory) -> api::Topology {
    let link = |link: &Link| {
        let (Link { a, b, kind, count, bandwidth }, present_bandwidth) =
            (link.clone(), inventory.present_bandwidth(link));
        api::Link { a, b, kind, count, bandwidth, present_bandwidth }
    };
    let slow = |SlowLink { devices, percent, reason }| api::SlowLink { devices, percent, reason };
    let measured = |&Measurement { a, b, bandwidth }| api::Measurement { a, b, bandwidth };
    api::Topology {
        devices: inventory.devices().iter().map(|device| device.id.clone()).collect(),
        links: inventory.links().iter().map(link).collect(),
        slow: inventory.speeds().slow.iter().cloned().map(slow).collect(),
        measured: inventory.speeds().measured.iter().map(measured).collect(),
    }
}
