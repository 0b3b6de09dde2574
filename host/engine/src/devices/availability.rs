//! Derives each device's availability from its health, its drain, its occupants and the settings.

use std::collections::BTreeSet;

use hostler_core::{Availability, Condition, DeviceId, Event, Health, Ledger, Remedy};

use super::Devices;
use crate::plugins::InlinePlugins;
use crate::settings::Settings;
use crate::wakers::Wakers;

impl Devices {
    /// Keeps these devices from new leases until they have been checked and counted again.
    pub(crate) fn recheck(&mut self, is_selected: impl Fn(&DeviceId) -> bool) {
        self.health.readings.retain(|id, _| !is_selected(id));
        self.occupants.0.retain(|id, _| !is_selected(id));
    }

    /// Sets each device's availability in the ledger, and returns an event for each change of
    /// health. `only` limits this to a device and its partitions, which keeps a round of checks
    /// linear.
    pub(crate) fn assess(
        &mut self,
        only: Option<&DeviceId>,
        ledger: &mut Ledger,
        plugins: &InlinePlugins,
        settings: &Settings,
        wakers: &mut Wakers,
    ) -> Vec<Event> {
        let inventory = ledger.inventory().clone();
        let devices = inventory.devices();
        let listed = |names: &[String]| {
            BTreeSet::from_iter(names.iter().flat_map(|name| inventory.all_named(name)))
        };
        let allowed = settings.devices.allow.as_deref().map(listed);
        let excluded = listed(&settings.devices.exclude);
        let (mut availability, mut events) = (Vec::new(), Vec::new());
        self.health.current.resize_with(devices.len(), Health::default);
        for (at, device) in devices.iter().enumerate() {
            if only.is_some_and(|id| *id != device.id && Some(id) != device.parent.as_ref()) {
                availability.push(ledger.availability(at).clone());
                continue;
            }
            let card = device.parent.as_ref().and_then(|id| inventory.position(id));
            let health = self.health.combined(&inventory, at, card);
            events.extend(self.health.announcement(device, &health));

            // What holds for a card holds for its partitions.
            let with_card = || [at].into_iter().chain(card);
            let is_in = |list: &BTreeSet<usize>| with_card().any(|at| list.contains(&at));
            let is_unchecked = |at: usize| {
                plugins
                    .health_plugins_for(inventory.plugin(at))
                    .any(|checker| !self.health.is_checked(&devices[at].id, checker))
            };
            let drain =
                [&device.id].into_iter().chain(&device.parent).find_map(|id| self.drains.get(id));
            let occupants = self.occupants.of(&device.id);
            let outage = self.outages.of(device);
            // Requests wait for a reset that may cure the device, and are not refused meanwhile.
            let may_heal =
                outage.is_some_and(|it| it.has_begun) && health.remedy != Some(Remedy::Repair);
            availability.push(match (health.condition, &device.withheld, drain) {
                (Condition::Unhealthy, ..) if !may_heal => {
                    Availability::Unhealthy(health.reason.clone().unwrap_or_default())
                }
                (_, Some(why), _) => Availability::Withheld(why.clone()),
                (.., Some(drain)) => Availability::Drained(drain.clone()),
                _ if is_in(&excluded) => Availability::Excluded,
                _ if !allowed.as_ref().is_none_or(is_in) => Availability::NotAllowed,
                _ if let Some(outage) = outage => Availability::Resetting(outage.describe()),
                _ if !occupants.is_empty() => Availability::Occupied(occupants.to_vec()),
                _ if self.partitions.holds(device) => {
                    Availability::Resetting("about to be repartitioned".into())
                }
                _ if self.unclean.is_due(ledger, at) => Availability::Cleaning,
                _ if with_card().any(is_unchecked) || !self.occupants.is_counted(&device.id) => {
                    Availability::Checking
                }
                (Condition::Healthy, ..) => Availability::Ready,
                _ => Availability::Degraded,
            });

            // Nothing is wrong with a card whose partitions are leased in its place.
            let is_card = || devices.iter().any(|it| it.parent.as_ref() == Some(&device.id));
            self.health.current[at] = match &device.withheld {
                Some(why) if health.condition != Condition::Unhealthy && !is_card() => Health {
                    condition: Condition::Unhealthy,
                    reason: Some(why.clone()),
                    source: Some(inventory.plugin(at).into()),
                    ..Default::default()
                },
                _ => health,
            };
        }
        if self.unclean.next_due(ledger).is_some() {
            wakers.cleaning.notify_one();
        }
        if ledger.set_availability(availability) {
            wakers.availability.send_replace(());
            wakers.wake_waiters(ledger);
        }
        events
    }
}
