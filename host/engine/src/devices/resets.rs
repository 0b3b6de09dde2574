//! Each card's latest reset, and how often the daemon has reset it by itself.

use std::collections::BTreeMap;
use std::time::SystemTime;

use hostler_core::{Device, DeviceId, Reset, ResetAttempts};
use tokio::task::AbortHandle;

use super::OutageId;
use crate::store::{self, Store};

const FACT: &str = "resets";

/// The part that is stored. It outlasts a reboot.
#[derive(Clone, Default)]
pub(crate) struct ResetHistory {
    pub latest: BTreeMap<DeviceId, Reset>,
    pub attempts: BTreeMap<DeviceId, ResetAttempts>,
}

impl ResetHistory {
    pub fn save(&self, store: &Store) -> Result<(), store::Error> {
        store.set_json_fact(FACT, &(self.latest.clone(), self.attempts.clone()))
    }
}

/// Each map is keyed by a card's id.
#[derive(Default)]
pub struct Resets {
    pub(crate) history: ResetHistory,
    /// The outage and the task of each reset that is not over.
    pub(crate) running: BTreeMap<DeviceId, (OutageId, AbortHandle)>,
    /// The last call for a plan that was given up. It may still be in the kernel.
    pub(crate) late_plans: BTreeMap<DeviceId, AbortHandle>,
    /// For the cards with a fault, the plugin that can reset each.
    pub(crate) resetters: BTreeMap<DeviceId, String>,
    /// For the cards with a fault, why the reset of each is refused.
    pub(crate) refusals: BTreeMap<DeviceId, String>,
    /// When the daemon will order a reset by itself.
    pub(crate) due: BTreeMap<DeviceId, SystemTime>,
}

fn by_card<'a, T>(cards: &'a BTreeMap<DeviceId, T>, device: &Device) -> Option<&'a T> {
    cards.get(&device.id).or_else(|| cards.get(device.parent.as_ref()?))
}

impl Resets {
    pub(super) fn restore(store: &Store) -> Result<Self, store::Error> {
        let (latest, attempts) = store.json_fact(FACT)?;
        Ok(Self { history: ResetHistory { latest, attempts }, ..Self::default() })
    }

    /// The latest reset of each card.
    pub fn all(&self) -> impl Iterator<Item = &Reset> {
        self.history.latest.values()
    }

    pub fn get(&self, card: &DeviceId) -> Option<&Reset> {
        self.history.latest.get(card)
    }

    /// A reset that is not over, and takes this device down.
    pub fn pending(&self, device: &Device) -> Option<&Reset> {
        let reaches = |it: &&Reset| !it.stage.is_over() && it.method.reach().covers(device);
        self.all().filter(reaches).max_by_key(|it| it.method.card.id == device.id)
    }

    /// The plugin that can reset a device. It is known only while the device has a fault.
    pub fn resetter(&self, device: &Device) -> Option<&String> {
        by_card(&self.resetters, device)
    }

    /// Why a reset of a device would be refused. It is known only while the device has a fault.
    pub fn refusal(&self, device: &Device) -> Option<&String> {
        by_card(&self.refusals, device)
    }

    pub fn due(&self, device: &Device) -> Option<SystemTime> {
        by_card(&self.due, device).copied()
    }

    /// The automatic resets that would count against a fault which began at `since`.
    pub fn attempts(&self, device: &Device, since: SystemTime) -> u32 {
        by_card(&self.history.attempts, device).map_or(0, |it| it.against(since).count)
    }
}
