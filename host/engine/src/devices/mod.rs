//! What is known of the node's devices, beyond who leases them.

mod availability;
mod cleaning;
mod discovered;
mod health;
mod occupancy;
mod outages;
pub(crate) mod partitions;
mod pauses;
mod readings;
mod renaming;
mod resets;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub(crate) use cleaning::Unclean;
pub use discovered::Discovered;
pub use health::HealthTable;
pub(crate) use health::{Check, CheckTrigger};
use hostler_core::{Code, Device, DeviceId, Drain, Inventory, LinkGauges, PciAddress, Refusal};
pub use occupancy::Occupants;
pub(crate) use outages::{OutageEntry, OutageId, Outages};
pub(crate) use pauses::PauseMark;
pub use pauses::{PauseCause, Pauses};
pub(crate) use renaming::rename_lease;
pub(crate) use resets::ResetHistory;
pub use resets::Resets;

use crate::settings::Settings;
use crate::store::{self, Store};

pub struct Devices {
    pub discovered: Discovered,
    pub health: HealthTable,
    pub(crate) drains: BTreeMap<DeviceId, Drain>,
    pub(crate) link_gauges: HashMap<DeviceId, LinkGauges>,
    pub occupants: Occupants,
    pub pauses: Pauses,
    pub(crate) outages: Outages,
    pub resets: Resets,
    pub(crate) partitions: partitions::Partitions,
    pub(crate) unclean: Unclean,
}

impl Devices {
    pub(crate) fn restore(
        store: &Store,
        boot: &str,
        maintenances: u32,
        settings: &Settings,
    ) -> Result<Self, store::Error> {
        let lifetime = settings.reading_lifetime();
        Ok(Self {
            discovered: Discovered::restore(store, boot)?,
            health: HealthTable::new(store.health_records()?, boot, maintenances, lifetime),
            drains: store.drains()?,
            link_gauges: HashMap::new(),
            occupants: Occupants::default(),
            pauses: Pauses::default(),
            outages: Outages::default(),
            resets: Resets::restore(store)?,
            partitions: partitions::Partitions::restore(store, boot)?,
            unclean: Unclean::restore(store)?,
        })
    }

    pub fn drain_of(&self, device: &DeviceId) -> Option<&Drain> {
        self.drains.get(device)
    }

    /// A device's own drain, or its card's if the card is listed only through its parts.
    pub fn shown_drain(&self, inventory: &Inventory, device: &Device) -> Option<&Drain> {
        let card = device.parent.as_ref().filter(|id| inventory.get(id).is_none());
        self.drain_of(&device.id).or_else(|| self.drain_of(card?))
    }

    /// The devices that a name stands for. A PCI address stands for all partitions of its card, and
    /// an id may name a device that has vanished.
    pub fn named(&self, inventory: &Inventory, name: &str) -> Result<Vec<DeviceId>, Refusal> {
        if let Ok(id) = name.parse()
            && (self.drains.contains_key(&id) || self.health.records.contains_key(&id))
        {
            return Ok(vec![id]);
        }
        let at_address = inventory.at_address(name);
        if !at_address.is_empty() {
            let devices = || at_address.iter().map(|&at| &inventory.devices()[at]);
            // A card that was drained before it was split may be listed only through its parts.
            let mut cards = devices().filter_map(|device| device.parent.as_ref());
            let card = cards.find(|id| inventory.get(id).is_none() && self.drains.contains_key(id));
            return Ok(devices().map(|device| &device.id).chain(card).cloned().collect());
        }
        let device = inventory.find(name).map_err(|why| Refusal::new(Code::NotFound, why))?;
        Ok(vec![device.id.clone()])
    }

    /// The PCI address of the card that a name stands for.
    pub fn address_of(&self, inventory: &Inventory, name: &str) -> Result<String, Refusal> {
        let known = self
            .named(inventory, name)
            .map(|ids| ids.iter().find_map(|id| inventory.get(id)?.pci.clone()));
        // A card that has left the bus may be known only by its address.
        let address = name.to_ascii_lowercase();
        match known {
            Err(_) if PciAddress::is_canonical(&address) => Ok(address),
            known => known?.ok_or_else(|| {
                Refusal::new(Code::Invalid, format!("{name} has no PCI address now; give that"))
            }),
        }
    }

    /// All that a reset of the named devices reaches: each one's card, and its partitions.
    pub fn cards_named(
        &self,
        inventory: &Inventory,
        names: &[&str],
    ) -> Result<BTreeSet<DeviceId>, Refusal> {
        let mut named = BTreeSet::new();
        for name in names {
            named.extend(self.named(inventory, name)?);
        }
        let card = |device: &Device| device.parent.clone().unwrap_or_else(|| device.id.clone());
        let cards = BTreeSet::from_iter(named.iter().filter_map(|id| inventory.get(id)).map(card));
        let parts = inventory.devices().iter().filter(|device| cards.contains(&card(device)));
        named.extend(parts.map(|device| device.id.clone()));
        Ok(named)
    }
}
