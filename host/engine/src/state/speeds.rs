//! Keeps the inventory's slow links in step with the devices' readings.

use hostler_core::{DeviceId, Inventory, Speeds};

use super::NodeState;
use crate::devices::CheckTrigger;

/// The utilisation at which a device has surely stopped saving power.
const BUSY: f64 = 0.5;

impl NodeState {
    /// Takes in the readings of a device that a plugin has just reported.
    pub(super) fn follow_link_readings(&mut self, id: &DeviceId, source: &str, why: CheckTrigger) {
        let (inventory, health) = (self.leases.ledger.inventory(), &self.devices.health);
        let Some(at) = inventory.position(id) else { return };
        let Some((_, readings)) = health.current_readings(id).find(|(by, _)| *by == source) else {
            return;
        };
        let is_busy = || {
            (why == CheckTrigger::Scheduled).then(|| {
                let all = health.readings(inventory, at);
                all.get("utilisation").or(all.get("card-utilisation")) >= Some(&BUSY)
            })
        };
        let gauges = &mut self.devices.link_gauges;
        let is_new = gauges.get(id).is_none_or(|it| it.agree_with(&Default::default()));
        if !gauges.entry(id.clone()).or_default().update(readings, is_busy) {
            return;
        }
        // At the start every device gets here, and must not cost a look at all the others.
        let devices = inventory.devices();
        let is_like_the_last = devices[..at].last().is_some_and(|last| {
            last.resource == devices[at].resource
                && inventory.speeds() == &Speeds::default()
                && gauges.get(&last.id).is_some_and(|it| it.agree_with(&gauges[id]))
        });
        if !(is_new && is_like_the_last) && self.assess_speeds(inventory) != *inventory.speeds() {
            self.refresh_inventory();
        }
    }

    pub(super) fn assess_speeds(&self, inventory: &Inventory) -> Speeds {
        Speeds::assess(inventory, &self.devices.link_gauges, &self.settings.measurements(inventory))
    }
}
