//! Processes that compute on devices without a lease.

use std::collections::BTreeSet;

use hostler_api::{Event, Occupant};
use hostler_core::{Device, DeviceId, EventKind, LeaseId, Part, Reading, WHOLE, and_list};
use hostler_linux::boot;

use super::{Books, Notice};
use crate::activity::Claimant;

/// How many occupants a sentence names.
const NAMED: usize = 3;

/// What a census found on one device.
pub struct Sighting {
    pub device: DeviceId,
    pub occupants: Vec<Occupant>,
    pub parts: Vec<(LeaseId, Part)>,
}

impl Books {
    /// A plugin's devices that can be used now, and whether one of them has yet to be counted.
    /// The processes of a partitioned card are counted with its partitions.
    pub fn to_count(&self, plugin: &str) -> (Vec<Device>, bool) {
        let inventory = self.ledger.inventory();
        let all = inventory.devices().iter().enumerate().filter(|_| self.maintenance.is_none());
        let own = all.filter(|&(at, _)| inventory.plugin(at) == plugin).map(|(_, device)| device);
        let parents = BTreeSet::from_iter(own.clone().filter_map(|device| device.parent.as_ref()));
        let devices = Vec::from_iter(own.filter(|device| !parents.contains(&device.id)).cloned());
        let any_new = devices.iter().any(|device| !self.occupants.contains_key(&device.id));
        (devices, any_new)
    }

    /// From one plugin's last check, those of processes included.
    pub fn readings_by(&self, device: &DeviceId, plugin: &str) -> Vec<Reading> {
        let own = self.current_readings(device).find(|&(source, _)| source == plugin);
        own.map(|(_, readings)| readings.to_vec()).unwrap_or_default()
    }

    /// The leases that have a device or a share of it, inner ones included.
    pub fn claimants(&self, device: &DeviceId) -> Vec<Claimant> {
        let Some(at) = self.ledger.inventory().position(device) else { return Vec::new() };
        let share = |id| {
            let held = self.ledger.get(id)?.devices().iter().find(|held| held.id == *device)?;
            Some(held.share)
        };
        let mut ids = Vec::from_iter(self.ledger.holders(at));
        let mut next = 0;
        while let Some(&outer) = ids.get(next) {
            ids.extend(self.ledger.inner(outer).filter(|&inner| share(inner).is_some()));
            next += 1;
        }
        let claimant = |&lease: &LeaseId| Claimant {
            lease,
            job: self.jobs.get(&lease).cloned(),
            reserved_by: self
                .ledger
                .get(lease)
                .filter(|it| it.is_reservation())
                .map(|it| it.user.uid),
            is_pod: self.pods.contains(&lease),
            within: self.ledger.get(lease).and_then(|it| it.within),
            has_neighbours: ids.len() > 1 && share(lease) != Some(WHOLE),
        };
        ids.iter().map(claimant).collect()
    }

    pub fn occupants(&self, device: &DeviceId) -> &[Occupant] {
        self.occupants.get(device).map_or(&[], Vec::as_slice)
    }

    /// To follow "it is".
    pub(super) fn occupation(&self, device: &DeviceId) -> Option<String> {
        let occupants = Some(self.occupants(device)).filter(|all| !all.is_empty())?;
        let named = occupants.iter().take(NAMED).map(ToString::to_string);
        let names = and_list(named.chain((occupants.len() > NAMED).then(|| "others".into())));
        let noun = if occupants.len() == 1 { "process" } else { "processes" };
        Some(format!("occupied without a lease by {noun} {names}"))
    }

    /// A sentence, if a process without a lease computes on the device.
    pub fn occupied(&self, device: &DeviceId) -> Option<String> {
        let occupation = self.occupation(device)?;
        Some(format!("{} is {occupation}", self.ledger.inventory().get(device)?.label()))
    }

    /// Takes in a census. It is `measured` if its readings are new.
    pub fn counted(&mut self, sightings: Vec<Sighting>, measured: bool) -> Vec<Notice> {
        let (mut changed, mut events, mut parts) = (false, Vec::new(), Vec::new());
        for Sighting { device, occupants, parts: found } in sightings {
            // Either may have come about while the census was taken.
            let listed = self.ledger.inventory().get(&device);
            let Some(label) = listed.filter(|_| self.maintenance.is_none()).map(Device::label)
            else {
                continue;
            };
            let before = self.occupants.insert(device.clone(), occupants.clone());
            changed |= before.as_ref() != Some(&occupants);
            let before = before.unwrap_or_default();
            let is_new = |now: &Occupant| before.iter().all(|was| was.pid != now.pid);
            let text = match occupants.is_empty() && !before.is_empty() {
                true => Some(format!("{label} is no longer occupied")),
                false => self.occupied(&device).filter(|_| occupants.iter().any(is_new)),
            };
            let event =
                |text| Event::new(EventKind::Device, boot::wall_clock(), text).on([&device]);
            events.extend(text.map(event));
            parts.extend(found.into_iter().map(|(lease, part)| (lease, device.clone(), part)));
        }
        if changed {
            self.announce(&events);
            self.reassess();
        }
        if measured { self.measure(parts) } else { Vec::new() }
    }
}
