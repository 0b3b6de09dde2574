//! Which change of a card a waiter may have, given what the waiters before it hold back.

use std::collections::BTreeSet;

use super::Round;
use crate::alternatives::Alternative;
use crate::ledger::commitments::View;
use crate::ledger::precedence::Candidate;
use crate::partitions::Change;
use crate::{Availability, DeviceId, Ledger, WHOLE};

/// Takes out the waiters for which a card has been changed. The one with the first turn comes last.
pub(super) fn take_served<'a>(
    ledger: &Ledger,
    candidates: &mut Vec<Candidate<'a>>,
) -> Vec<Candidate<'a>> {
    let served = &ledger.repartitioning.served;
    if served.is_empty() {
        return Vec::new();
    }
    let taken = Vec::from_iter(candidates.extract_if(.., |it| served.contains_key(&it.lease.id)));
    let reason = || "a card has been repartitioned for it".into();
    taken.into_iter().rev().map(|it| Candidate { reason: reason(), ..it }).collect()
}

impl<'a> Round<'a> {
    /// The next waiter for which a card has been changed. Going first must not gain it what earlier
    /// waiters held back then, so that seems taken until the next call.
    pub(super) fn next_served(&mut self) -> Option<Candidate<'a>> {
        for (at, room) in self.hidden.drain(..) {
            self.room[at] = room;
        }
        let candidate = self.repartitioned_for.pop()?;
        let claimed = self.ledger.repartitioning.served.get(&candidate.lease.id)?;
        for at in claimed.devices.iter().filter_map(|id| self.ledger.inventory.position(id)) {
            self.hidden.push((at, std::mem::take(&mut self.room[at])));
        }
        Some(candidate)
    }

    pub fn held_back_devices(&self) -> BTreeSet<DeviceId> {
        let devices = self.ledger.inventory.devices().iter().zip(&self.held_back);
        devices.filter(|(_, held)| held.is_some()).map(|(device, _)| device.id.clone()).collect()
    }

    /// The best of the `allowed` changes, for a waiter that can start once such changes are made.
    pub fn change_for<'c>(
        &self,
        candidate: &'c Candidate<'_>,
        allowed: impl Fn(&Change) -> bool,
    ) -> Option<&'c Change> {
        let Candidate { lease, account, requirements, .. } = candidate;
        // A device that is being checked, such as a part that was just made, is about to be free.
        let is_coming = |&at: &usize| {
            matches!(self.ledger.availability[at], Availability::Checking | Availability::Cleaning)
        };
        if !candidate.fits
            || !requirements.needs_change()
            || requirements.usable.iter().any(is_coming)
            || self.eligible(candidate).is_some()
        {
            return None;
        }
        let until = self.needs_until(lease);
        let room = |at: usize| match self.held_back[at] {
            Some(_) => 0,
            None => self.room[at].min(self.unbooked(at, until)),
        };
        // A booking names its devices, so they must stay even if the waiter ends before it begins.
        let is_booked = |&at: &usize| self.calendar.as_ref().is_some_and(|it| it.is_booked(at));
        let allowed = |it: &Change| {
            allowed(it)
                && self.unbooked(it.card, until) == WHOLE
                && !it.in_the_way.iter().any(is_booked)
        };
        let is_within = |it: &&Alternative| {
            self.commitments.limited(lease, account, &it.wants, View::All).is_none()
                && self.booked_limit(candidate, it, until).is_none()
        };
        let alternatives = requirements.alternatives.iter().filter(is_within);
        alternatives.filter_map(|it| it.next_change(&room, &allowed)).min_by_key(|it| &it.cost)
    }
}
