//! What each device is spoken for, and from when until when.

use std::time::{Duration, SystemTime};

use hostler_api::{Device, Lease, Status};
use hostler_core::{Amount, LeaseId, LeaseState};

use crate::planned;

/// If several of these fall into one column, the chart shows the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Free,
    Unavailable,
    Preemptible,
    /// A waiter gets the device once the jobs that it has preempted are gone.
    Kept,
    HeldInPart,
    Held,
    Unlimited,
    Maintenance,
    BookedInPart,
    Booked,
    /// It is booked or in maintenance, and a lease that will not be ended may still have it.
    Contested,
}

#[derive(Clone, Copy, Debug)]
pub struct Period {
    pub what: Use,
    pub lease: Option<LeaseId>,
    pub start: SystemTime,
    pub end: Option<SystemTime>,
}

pub struct Track<'a> {
    pub label: &'a str,
    pub periods: Vec<Period>,
}

impl Period {
    /// The time in which a holder stands in this period's way, if there is any.
    fn contested_by(self, holder: &Lease) -> Option<Self> {
        let end = self.end.into_iter().chain(holder.ends).min();
        end.is_none_or(|end| end > self.start).then_some(Self { what: Use::Contested, end, ..self })
    }
}

pub fn by_device(status: &Status, now: SystemTime) -> Vec<Track<'_>> {
    let tracks = status.leaf_devices().map(|it| (&*it.label, of_device(status, it, now)));
    tracks.map(|(label, periods)| Track { label, periods }).collect()
}

fn of_device(status: &Status, device: &Device, now: SystemTime) -> Vec<Period> {
    let holders = Vec::from_iter(status.leases.iter().filter(|it| device.leases.contains(&it.id)));
    let mut all = Vec::from_iter(holders.iter().map(|lease| held(status, lease, device, now)));
    if device.withheld.is_some() || device.owner.is_some() || !device.occupants.is_empty() {
        all.push(Period { what: Use::Unavailable, lease: None, start: now, end: None });
    }
    for waiter in planned::kept_for(status, device) {
        let start = waiter.estimated_start.unwrap_or(now).max(now);
        let end = waiter.time_ms.and_then(|ms| start.checked_add(Duration::from_millis(ms)));
        let end = earliest(end, gives_way(status, waiter));
        all.push(Period { what: Use::Kept, lease: Some(waiter.id), start: now, end });
    }
    for (lease, booking) in planned::bookings(status).filter(|it| it.1.devices.contains(&device.id))
    {
        let is_share = booking.shares.contains_key(&device.id);
        let what = if is_share { Use::BookedInPart } else { Use::Booked };
        let period =
            Period { what, lease: Some(lease.id), start: booking.start, end: Some(booking.end) };
        let in_the_way = holders.iter().filter(|it| booking.in_the_way.contains(&it.id));
        all.extend(in_the_way.filter_map(|it| period.contested_by(it)).chain([period]));
    }
    let scheduled = status.scheduled_maintenance.iter().map(|it| (it.start, it.end));
    // Maintenance that an admin began does not end with a window.
    let is_scheduled = |since| status.scheduled_maintenance.iter().any(|it| it.start == since);
    let begun = status.maintenance.iter().filter(|it| !is_scheduled(it.since));
    for (start, end) in scheduled.chain(begun.map(|it| (it.since, None))) {
        let period = Period { what: Use::Maintenance, lease: None, start, end };
        let firm = holders.iter().filter(|it| planned::is_firm(it));
        all.extend(firm.filter_map(|it| period.contested_by(it)).chain([period]));
    }
    all
}

fn held(status: &Status, lease: &Lease, device: &Device, now: SystemTime) -> Period {
    let is_share = lease.shares.contains_key(&device.id);
    let is_ending = lease.state == LeaseState::Releasing;
    let what = match lease.ends {
        _ if lease.preemptible => Use::Preemptible,
        _ if is_share => Use::HeldInPart,
        None if !is_ending => Use::Unlimited,
        _ => Use::Held,
    };
    // A lease that is over, or overdue, still has the device now.
    let soon = now + Duration::from_millis(1);
    let end = if is_ending { Some(soon) } else { earliest(lease.ends, gives_way(status, lease)) };
    Period { what, lease: Some(lease.id), start: now, end: end.map(|end| end.max(soon)) }
}

/// When a booking of any of its devices, or the maintenance, is sure to end a preemptible job.
fn gives_way(status: &Status, lease: &Lease) -> Option<SystemTime> {
    if !lease.preemptible {
        return None;
    }
    let bookings = planned::bookings(status).map(|(_, booking)| booking).filter(|booking| {
        booking.devices.iter().any(|id| {
            let [held, booked] =
                [&lease.shares, &booking.shares].map(|it| it.get(id).unwrap_or(&Amount::ONE).0);
            (lease.devices.contains(id) || lease.promised.contains(id))
                && held + booked > Amount::ONE.0
        })
    });
    bookings.map(|it| it.start).chain(status.scheduled_maintenance.iter().map(|it| it.start)).min()
}

/// `None` is never.
fn earliest(one: Option<SystemTime>, other: Option<SystemTime>) -> Option<SystemTime> {
    one.into_iter().chain(other).min()
}
