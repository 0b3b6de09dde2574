//! A reservation gives back some of its devices, and keeps the rest.
//!
//! The devices move to a new lease that is already over, in one stored change. At every instant
//! each device therefore has one lease, and it becomes free as any other does: after a teardown.
//! Both leases date from the same grant, so each device's time is charged once.

use std::collections::BTreeSet;

use super::{Change, State, Transition};
use crate::{
    DeviceId, Event, EventDetails, Grant, Lease, LeaseId, LeaseKind, LeaseState, Outcome, Request,
    Reservation, and_list,
};

impl State {
    /// `None` unless the lease is an active reservation that gives back something and keeps
    /// something. One with a job on it keeps all, since that job has numbered its devices.
    pub(super) fn giving_back(
        &self,
        id: LeaseId,
        devices: &[DeviceId],
        why: String,
    ) -> Option<Transition> {
        let old = self.ledger.get(id).filter(|it| it.state() == LeaseState::Active)?;
        let (reservation, grant) = (old.reservation()?, old.grant.as_ref()?);
        let (given, kept): (Vec<_>, Vec<_>) =
            grant.devices.iter().cloned().partition(|held| devices.contains(&held.id));
        if given.is_empty() || kept.is_empty() || self.ledger.inner(id).next().is_some() {
            return None;
        }
        let ids = Vec::from_iter(given.iter().map(|held| held.id.clone()));
        let split = Lease {
            id: self.next_id(),
            kind: LeaseKind::Reservation(Reservation {
                split_from: Some(id),
                ..Reservation::default()
            }),
            request: Request {
                devices: BTreeSet::from_iter(ids.clone()),
                part: old.request.part,
                ..Request::default()
            },
            key: None,
            grant: Some(Grant { devices: given, ..grant.clone() }),
            outcome: Some(Outcome::Idle),
            detail: Some(why),
            ..old.clone()
        };

        let (mut request, mut reservation) = (old.request.clone(), reservation.clone());
        request.devices.retain(|device| !ids.contains(device));
        request.resources.retain(|key, count| {
            let left = kept.iter().filter(|held| held.class == *key || held.resource == *key);
            *count = (*count).min(left.count() as u32);
            *count > 0
        });
        reservation.given_back.extend(ids.clone());
        if let Some(booking) = &mut reservation.booking {
            booking.devices.retain(|device, _| !ids.contains(device));
        }
        let given = Vec::from_iter(ids.iter().map(|id| self.ledger.inventory().label_of(id)));
        let reason = format!("{}; it then gave back {}", grant.reason, and_list(&given));
        let lease = Lease {
            kind: LeaseKind::Reservation(reservation),
            request,
            grant: Some(Grant { devices: kept, reason, ..grant.clone() }),
            ..old.clone()
        };
        let details = EventDetails::LeaseShrunk { given, releasing: split.id };
        let event = Some(Event::of_lease(old, details).on(&ids));
        Some(Transition { lease, change: Change::Split(Box::new(split)), event })
    }
}
