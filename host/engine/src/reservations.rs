//! How far a reservation is enforced, and what its user must know.

use std::time::Duration;

use hostler_core::{Isolation, Lease, LeaseId, LeaseState, Ledger, and_list, short_list};
use hostler_linux::boot;

use crate::{Engine, clock};

/// The user is warned this long before the end, or for the last quarter if that is shorter.
const EXPIRY_WARNING: Duration = Duration::from_secs(15 * 60);

/// The result is never `fenced`: the fence covers only some of the cgroups that a user can use.
pub fn isolation(engine: &Engine, lease: &Lease) -> Isolation {
    match engine.fence.current().as_ref().is_some_and(|fence| fence.stops(lease.user.uid)) {
        true => Isolation::Confined,
        false => Isolation::Advisory,
    }
}

/// What a reservation's user must act on. Each alert reads well after "it".
pub fn alerts(engine: &Engine, ledger: &Ledger, lease: &Lease) -> Vec<String> {
    let (Some(reservation), LeaseState::Active) = (lease.reservation(), lease.state()) else {
        return Vec::from_iter(risk_to_booking(engine, ledger, lease));
    };
    let (id, mut alerts) = (lease.id, Vec::new());
    let lapses = ledger.lapse_of(lease).filter(|&time| Some(time) < lease.until());
    alerts.extend(lapses.map(|time| {
        let time = ledger.clock().show(clock::shown(time));
        format!(
            "has begun, and lapses at {time} unless it is used; to use it, \
             eval \"$(hostler reserve --show {id})\""
        )
    }));
    let ends = lease.grant.as_ref().and_then(|grant| grant.ends);
    if let (Some(time), Some(ends), Some(until)) = (lease.terms.time, ends, lease.until())
        && ends <= boot::uptime().after(EXPIRY_WARNING.min(time / 4))
    {
        alerts.push(format!(
            "ends soon, at {}, and with it what computes on its devices; for more time, \
             `hostler extend {id} --by 1h`",
            ledger.clock().show(clock::shown(until))
        ));
    }
    if !reservation.given_back.is_empty() {
        let given =
            and_list(reservation.given_back.iter().map(|it| ledger.inventory().label_of(it)));
        alerts.push(format!(
            "has given back {given}, so the variables that it exported before that are wrong; \
             for new ones, eval \"$(hostler reserve --show {id})\""
        ));
    }
    let is_fenced =
        |cgroups: &Vec<u64>| engine.fence.current().as_ref().is_some_and(|it| it.is_on(cgroups));
    let renumbered = match sibling(ledger, lease) {
        _ if reservation.numbered.is_empty() => None,
        _ if isolation(engine, lease) == Isolation::Advisory
            || !reservation.numbered.iter().all(is_fenced) =>
        {
            Some("the fence no longer hides the others".to_owned())
        }
        sibling => sibling.map(|other| format!("lease {other} adds to them")),
    };
    alerts.extend(renumbered.map(|why| {
        format!(
            "once gave numbers that may now select other devices, because {why}; for new ones, \
             eval \"$(hostler reserve --show {id})\""
        )
    }));
    alerts
}

/// Why a booking may begin late, or not at all.
fn risk_to_booking(engine: &Engine, ledger: &Ledger, lease: &Lease) -> Option<String> {
    const NAMED: usize = 8;
    let booking = lease.booking().filter(|_| lease.state() == LeaseState::Booked)?;
    let holders = ledger.in_the_way_of_booking(lease);
    let why = if ledger.maintenance().is_some() && booking.start <= boot::wall_clock() {
        "the node is in maintenance".into()
    } else if !engine.is_discovering() && ledger.has_lost_a_device(booking) {
        "one of its devices is out of use, and no equal one is free then".into()
    } else if holders.is_empty() {
        return None;
    } else {
        let names = short_list(holders.iter().map(|it| it.label()), NAMED);
        format!("{names} may still be running then, and will not be ended for it")
    };
    Some(format!("may begin late, because {why}"))
}

/// The warning for a reservation whose user can open other devices too.
pub fn advisory_warning(engine: &Engine, lease: &Lease) -> String {
    let Lease { id, user, .. } = lease;
    if engine.fence.current().as_ref().is_some_and(|fence| fence.hides_leased_from(user.uid)) {
        format!(
            "other users cannot open the reserved devices, but {}'s processes can also open free \
             ones; for a program or device that needs numbers, use `hostler run --lease {id}`",
            user.name
        )
    } else {
        format!(
            "this reservation is advisory: no fence keeps {}'s processes to its devices",
            user.name
        )
    }
}

/// Another of its user's reservations, to which the fence is open as well.
pub fn sibling(ledger: &Ledger, lease: &Lease) -> Option<LeaseId> {
    let adds = |other: &Lease| !other.numbers().is_subset(&lease.numbers());
    let mut own = ledger.reservations().filter(|other| other.user.uid == lease.user.uid);
    own.find(|other| other.outcome.is_none() && adds(other)).map(|other| other.id)
}
