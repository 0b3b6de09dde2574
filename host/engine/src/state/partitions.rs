//! Stores the cards' layouts and parts, and says what keeps a card from being changed.

use std::collections::BTreeSet;
use std::time::Duration;

use hostler_core::partitions::{Aim, Card, Layout, OnDemand, Part};
use hostler_core::{
    Condition, DeviceId, DeviceNumber, Event, EventDetails, Input, LeaseId, LeaseState, Policies,
    Refusal, Repartition, and_list,
};

use super::NodeState;
use crate::clock;
use crate::devices::partitions::{CardRecord, Partitions, Progress, card_device, family};

/// For how long a waiter goes first once a card has been changed for it. It needs only a moment,
/// unless something else has come in its way meanwhile.
const SERVED_FOR: Duration = Duration::from_mins(1);

impl NodeState {
    /// Denies these nodes like those of a device that nobody has leased, until the next boot.
    pub(crate) fn guard_also(&mut self, nodes: BTreeSet<DeviceNumber>) -> Result<(), String> {
        if nodes.is_subset(self.isolation.guarded()) {
            return Ok(());
        }
        let (ledger, store) = (&self.leases.ledger, self.journal.store());
        let guarded = self.isolation.guard(ledger.inventory(), nodes.into_iter(), ledger, store);
        guarded.map_err(|error| error.to_string())
    }

    /// Changes a card's record, if that can be stored together with the events.
    pub(crate) fn record_card(
        &mut self,
        card: &DeviceId,
        events: &[Event],
        change: impl FnOnce(&mut CardRecord),
    ) -> Result<(), Refusal> {
        let mut records = self.devices.partitions.records.clone();
        let boot = self.devices.health.boot().into();
        change(records.entry(card.clone()).or_insert(CardRecord { boot, ..Default::default() }));
        // The record of a split card stays, to show that we may have split it.
        let is_whole = self.devices.partitions.card(card).is_some_and(Card::is_whole);
        let is_empty = |it: &CardRecord| it.layout.is_none() && it.made.is_empty() && !it.in_step;
        if is_whole && records.get(card).is_some_and(is_empty) {
            records.remove(card);
        }
        if records != self.devices.partitions.records || !events.is_empty() {
            self.journal.commit(events, |store| store.set_json_fact(Partitions::FACT, &records))?;
            self.devices.partitions.records = records;
        }
        Ok(())
    }

    pub(crate) fn card_event(&self, card: &DeviceId, details: EventDetails) -> Event {
        Event::new(self.card_label(card), details).on([card])
    }

    pub(crate) fn card_label(&self, card: &DeviceId) -> String {
        self.ledger().inventory().label_of(card)
    }

    /// Gives a card a layout, or with `None` leaves it as it is from now on.
    pub(crate) fn set_layout(
        &mut self,
        card: &DeviceId,
        layout: Option<Layout>,
        user: &str,
    ) -> Result<(), Refusal> {
        let details = EventDetails::LayoutSet {
            layout: layout.as_ref().map(Layout::to_string),
            user: user.into(),
        };
        let (event, is_set) = (self.card_event(card, details), layout.is_some());
        self.record_card(card, &[event], |record| {
            record.layout = layout;
            record.lent.clear();
        })?;
        let partitions = &mut self.devices.partitions;
        partitions.failures.retain(|(id, _), _| id != card);
        partitions.blocked.remove(card);
        partitions.progress.remove(card);
        partitions.progress.extend(is_set.then(|| (card.clone(), Progress::Changing)));
        partitions.descriptions.entry(card.clone()).and_modify(|it| it.is_settled = false);
        partitions.wake.notify_one();
        self.follow_on_demand();
        Ok(())
    }

    /// Keeps these devices of a card from new leases, in place of those that were kept before.
    pub(crate) fn hold_for_change(&mut self, card: &DeviceId, devices: Vec<DeviceId>) {
        let held = &mut self.devices.partitions.held;
        let before = held.remove(card).unwrap_or_default();
        let changed = before != devices;
        held.extend((!devices.is_empty()).then(|| (card.clone(), devices)));
        if changed {
            self.reassess(None);
        }
    }

    /// Puts a card back into use once its description shows what an interrupted step has left.
    pub(crate) fn end_interruption(&mut self, card: &DeviceId) {
        if self.devices.partitions.interrupted.remove(card) {
            self.reassess(None);
        }
    }

    /// The cards that the configuration lets be changed for requests, and that have no layout.
    pub(crate) fn on_demand_ids(&self) -> BTreeSet<DeviceId> {
        let (inventory, names) = (self.ledger().inventory(), &self.settings.partitioning.on_demand);
        let named = names.iter().flat_map(|name| inventory.all_named(name));
        let cards = named.map(|at| &inventory.devices()[at]).filter(|it| it.parent.is_none());
        let ids = cards.map(|it| &it.id).filter(|id| self.devices.partitions.layout(id).is_none());
        ids.cloned().collect()
    }

    /// Tells the ledger which cards it can count on being changed, and for whom some have been.
    pub(crate) fn follow_on_demand(&mut self) {
        let cards = self.on_demand_ids().iter().filter_map(|id| self.on_demand(id)).collect();
        let (ledger, served) = (&mut self.leases.ledger, &mut self.devices.partitions.served);
        served.retain(|&id, (since, _)| {
            ledger.state(id) == Some(LeaseState::Waiting) && since.elapsed() < SERVED_FOR
        });
        let served = served.iter().map(|(&id, (_, claimed))| (id, claimed.clone()));
        let reordered = ledger.set_repartitioned_for(served.collect());
        if ledger.set_on_demand(cards) || reordered {
            self.wakers.wake_waiters(&self.leases.ledger);
            self.send(Input::Reconsider);
        }
    }

    fn on_demand(&self, id: &DeviceId) -> Option<OnDemand> {
        let (ledger, partitions) = (self.ledger(), &self.devices.partitions);
        let (inventory, description) = (ledger.inventory(), partitions.descriptions.get(id)?);
        let (card, device) = (description.card.clone()?, inventory.get(id)?);
        let is_changing = partitions.progress.get(id) == Some(&Progress::Changing);
        if self.is_managed(id)
            || (card.is_whole() && device.withheld.is_some() && !is_changing)
            || self.devices.drain_of(id).is_some()
            || self.is_left_out(id)
            || self.fault_among([id]).is_some()
        {
            return None;
        }
        let positions = |part: &Part| {
            Vec::from_iter(part.devices.iter().filter_map(|it| inventory.position(it)))
        };
        let is_out =
            |part: &&Part| positions(part).iter().any(|&at| ledger.availability(at).is_out());
        let mut removable = partitions.made(id);
        removable.retain(|site| card.part(site).filter(is_out).is_none());
        let own = Vec::from_iter(family(inventory, id).map(|(_, it)| it.id.clone()));
        let obstacle = self
            .booking_among(&own)
            .or_else(|| if is_changing { None } else { self.outage_of(id) });
        let pause = |aim| {
            let failure = partitions.recent_failure(id, aim).or(description.error.as_deref());
            let why = failure.map(|why| format!("that has failed and will be tried again: {why}"));
            Some((aim, why.or_else(|| obstacle.clone())?))
        };
        let pauses = Aim::ALL.into_iter().filter_map(pause).collect();
        let links = partitions.records.get(id).map(|it| it.links.clone()).unwrap_or_default();
        Some(OnDemand { id: id.clone(), card, removable, links, pauses })
    }

    pub(crate) fn next_repartition(&mut self) -> Option<Repartition> {
        self.follow_on_demand();
        let policies = self.placement();
        self.ledger().next_repartition(clock::now(), &mut |queue, it| policies.rank(queue, it))
    }

    /// Whether the cards that are split on demand have been described since the daemon started.
    pub fn has_described_cards(&self) -> bool {
        self.settings.partitioning.on_demand.is_empty()
            || *self.devices.partitions.is_known.borrow()
    }

    /// Whether a cluster manager owns a card or any of its parts.
    pub(crate) fn is_managed(&self, card: &DeviceId) -> bool {
        let inventory = self.ledger().inventory();
        family(inventory, card).any(|(at, _)| inventory.owner(at).is_some())
    }

    /// Whether `[devices]` keeps Hostler from a card.
    pub(crate) fn is_left_out(&self, card: &DeviceId) -> bool {
        let inventory = self.ledger().inventory();
        let is_card = |at: usize| {
            let device = &inventory.devices()[at];
            device.id == *card
                || (inventory.get(card).is_none() && device.parent.as_ref() == Some(card))
        };
        let is_in =
            |names: &[String]| names.iter().flat_map(|it| inventory.all_named(it)).any(is_card);
        is_in(&self.settings.devices.exclude)
            || !self.settings.devices.allow.as_deref().is_none_or(is_in)
    }

    /// Why a card must be left as it is for now, if these devices are in the way of its change.
    /// There is no point in keeping them from other leases meanwhile.
    pub(crate) fn why_not_to_change(
        &self,
        card: &DeviceId,
        devices: &[DeviceId],
    ) -> Option<String> {
        let maintenance = self.ledger().maintenance().map(|_| "the node is in maintenance".into());
        maintenance
            .or_else(|| self.is_left_out(card).then(|| "[devices] leaves the card out".into()))
            // A fault would be forgotten together with its part.
            .or_else(|| self.fault_among(devices.iter().chain([card])))
            .or_else(|| self.booking_among(devices))
            .or_else(|| self.outage_of(card))
    }

    fn fault_among<'a>(&self, devices: impl IntoIterator<Item = &'a DeviceId>) -> Option<String> {
        devices.into_iter().find_map(|id| {
            let records = self.devices.health.records.get(id)?.values();
            let mut verdicts = records.filter_map(|record| record.worst_verdict());
            let verdict = verdicts.find(|it| it.condition == Condition::Unhealthy)?;
            Some(format!("{} is unhealthy ({})", self.card_label(id), verdict.reason))
        })
    }

    pub(crate) fn booking_among(&self, devices: &[DeviceId]) -> Option<String> {
        self.ledger().bookings().find_map(|lease| {
            let id = lease.booking()?.devices.keys().find(|id| devices.contains(id))?;
            Some(format!("{} has booked {}", lease.label(), self.card_label(id)))
        })
    }

    pub(super) fn outage_of(&self, card: &DeviceId) -> Option<String> {
        let (device, _) = card_device(self.ledger().inventory(), card)?;
        Some(format!("the card is {}", self.devices.outages.of(&device)?.describe()))
    }

    pub(crate) fn holders_of(&self, devices: &[DeviceId]) -> BTreeSet<LeaseId> {
        let positions = devices.iter().filter_map(|id| self.ledger().inventory().position(id));
        positions.flat_map(|at| self.ledger().holders(at)).collect()
    }

    /// Who still uses these devices, if anybody does.
    pub(crate) fn users_of(&self, devices: &[DeviceId]) -> Option<String> {
        let (ledger, inventory) = (self.ledger(), self.ledger().inventory());
        let holders = self.holders_of(devices).into_iter().filter_map(|id| ledger.get(id));
        let leases = and_list(holders.map(|lease| lease.label()));
        let unclean = |id: &DeviceId| {
            let at = inventory.position(id)?;
            self.awaits_clean_up(at).then(|| format!("{} is being cleaned", inventory.label_of(id)))
        };
        (!leases.is_empty())
            .then(|| format!("{leases} must end first"))
            .or_else(|| devices.iter().find_map(|id| self.devices.occupants.note(inventory, id)))
            .or_else(|| devices.iter().find_map(unclean))
    }

    /// A note for each card that is not as it should be.
    pub fn partition_notes(&self) -> Vec<String> {
        let partitions = &self.devices.partitions;
        let note = |(id, progress): (&DeviceId, &Progress)| {
            let (Progress::Waiting(why) | Progress::Failed(why)) = progress else { return None };
            Some(match (self.card_label(id), partitions.layout(id)) {
                (card, Some(layout)) => {
                    format!("{card} does not have its layout {layout} yet: {why}")
                }
                (card, None) => format!("{card} could not be repartitioned: {why}"),
            })
        };
        partitions.progress.iter().filter_map(note).collect()
    }
}
