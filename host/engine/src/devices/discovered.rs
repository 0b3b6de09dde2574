//! What each plugin has found, and where each device was last seen.

use std::collections::{BTreeMap, BTreeSet};

use hostler_core::{
    Device, DeviceId, DeviceNumber, Event, EventDetails, Findings, Inventory, Value, and_list,
};
use hostler_sandbox::{Interface, Plugin};

use crate::plugins::InlinePlugins;
use crate::plugins::locations::{self, Location, Locations, Renamings};
use crate::store::{self, Store};

pub struct Discovered {
    /// The latest findings of each plugin.
    pub(crate) findings: BTreeMap<String, Findings>,
    /// Why each plugin's latest discovery failed.
    pub(crate) errors: BTreeMap<String, String>,
    /// The fingerprints of the plugins that have reported since the daemon started.
    pub(crate) fingerprints: BTreeMap<String, String>,
    pub(crate) locations: Locations,
    /// The ids that have been renamed since the daemon started.
    former_ids: BTreeSet<DeviceId>,
    /// Rises whenever ids change in the store, so that a copy of them can be read again.
    pub times_renamed: u64,
    boot: String,
}

impl Discovered {
    pub(crate) const LOCATIONS: &str = "locations";

    pub(super) fn restore(store: &Store, boot: &str) -> Result<Self, store::Error> {
        let findings = store.findings()?;
        let mut locations: Locations = store.json_fact(Self::LOCATIONS)?;
        if locations.is_empty() {
            // A store from before locations were kept has only the findings of this boot.
            for (plugin, findings) in &findings {
                for device in &findings.devices {
                    locations.insert(device.id.clone(), Location::new(device, plugin, "", boot));
                }
            }
        }
        Ok(Self {
            findings,
            errors: BTreeMap::new(),
            fingerprints: BTreeMap::new(),
            locations,
            former_ids: BTreeSet::new(),
            times_renamed: 0,
            boot: boot.into(),
        })
    }

    /// Joins the loaded plugins' findings. If two claim a device, the earlier plugin keeps it,
    /// unless that plugin gives way.
    pub(crate) fn inventory(&self, plugins: &InlinePlugins) -> Inventory {
        let loaded = self.findings.iter().filter_map(|(plugin, findings)| {
            Some((plugins.rank(plugin)?, (plugin.as_str(), findings)))
        });
        let gives_way = |name: &str| plugins.plugin(name).is_some_and(Plugin::gives_way);
        let (last, first): (Vec<_>, Vec<_>) =
            BTreeMap::from_iter(loaded).into_values().partition(|(name, _)| gives_way(name));

        // An operator's plugin that has failed since the boot keeps the devices that it had before.
        let is_awaited = |name: &str| {
            plugins.rank(name).is_some() && !gives_way(name) && !self.findings.contains_key(name)
        };
        let awaited = Vec::from_iter(self.locations.values().filter(|it| is_awaited(&it.plugin)));
        let is_spoken_for = |device: &Device| awaited.iter().any(|it| it.matches(device));
        let others = Vec::from_iter(first.iter().map(|(_, findings)| *findings));
        let ready = last.iter().filter(|(name, _)| self.awaited_by(name, plugins).is_empty());
        let rest = Vec::from_iter(
            ready.map(|(name, found)| (*name, found.giving_way_to(&others, is_spoken_for))),
        );
        Inventory::join(first.into_iter().chain(rest.iter().map(|(name, found)| (*name, &**found))))
    }

    /// The operator's plugins that must answer before one that gives way first lists devices in this
    /// boot. Otherwise it could lease their devices, and what it guards stays denied until a reboot.
    fn awaited_by<'a>(&self, plugin: &str, plugins: &'a InlinePlugins) -> Vec<&'a str> {
        if self.locations.values().any(|it| it.plugin == plugin && it.boot == self.boot) {
            return Vec::new();
        }
        let own = plugins.exporting(Interface::Discovery).filter(|it| it.is_operators());
        // Stored findings do not count, because the settings may have changed since.
        let has_answered =
            |name: &str| self.fingerprints.contains_key(name) || self.errors.contains_key(name);
        own.map(|it| it.manifest().name.as_str()).filter(|name| !has_answered(name)).collect()
    }

    /// The nodes to guard: also those of plugins that are not loaded, but none that a plugin has
    /// left to another.
    pub(crate) fn guarded<'a>(
        &'a self,
        inventory: &'a Inventory,
    ) -> impl Iterator<Item = DeviceNumber> + 'a {
        let firm = self.findings.iter().filter(|(plugin, _)| !hostler_sandbox::gives_way(plugin));
        firm.flat_map(|(_, findings)| findings.guarded()).chain(inventory.guarded().iter().copied())
    }

    /// The devices that drive a display. After a restart they are known before the inventory is.
    pub(crate) fn displays(&self) -> BTreeSet<DeviceId> {
        let devices = self.findings.values().flat_map(|findings| &findings.devices);
        let drives = |it: &&Device| it.attributes.get("drives-display") == Some(&Value::Flag(true));
        devices.filter(drives).map(|device| device.id.clone()).collect()
    }

    /// The plugins' notes for the operator.
    pub(crate) fn notes(&self, plugins: &InlinePlugins, inventory: &Inventory) -> Vec<String> {
        let mut notes = Vec::new();
        for (plugin, findings) in &self.findings {
            if plugins.rank(plugin).is_some() {
                let mut own = findings.notes.clone();
                if plugins.plugin(plugin).is_some_and(Plugin::gives_way) {
                    own.extend(findings.notes_on_giving_way(plugin, inventory));
                    let awaited = self.awaited_by(plugin, plugins);
                    if !awaited.is_empty() && !findings.devices.is_empty() {
                        let awaited = and_list(awaited);
                        own.push(format!("its devices are listed after those of {awaited}"));
                    }
                }
                notes.extend(own.iter().map(|note| format!("{plugin}: {note}")));
            } else if !hostler_sandbox::gives_way(plugin)
                && findings.guarded().any(|node| !inventory.guarded().contains(&node))
            {
                notes.push(format!(
                    "{plugin} is not loaded; its devices stay denied until a reboot"
                ));
            }
        }
        notes
    }

    /// Why loaded plugins have yet to list their devices.
    pub(crate) fn pending_errors(&self, plugins: &InlinePlugins) -> impl Iterator<Item = &String> {
        let is_pending =
            |plugin: &str| plugins.rank(plugin).is_some() && !self.findings.contains_key(plugin);
        self.errors.iter().filter(move |(plugin, _)| is_pending(plugin)).map(|(_, error)| error)
    }

    /// How a plugin's devices differ from those that it found before in this boot.
    pub(crate) fn changes(&self, plugin: &str, now: &Findings) -> Vec<Event> {
        let about = |device: &Device, details| {
            Event::new(format!("{} ({})", device.label(), device.id), details).on([&device.id])
        };
        let old = self.findings.get(plugin).map_or(&[][..], |before| &before.devices);
        let mut events = Vec::new();
        if old.is_empty() && !now.devices.is_empty() {
            let found = Event::new(plugin, EventDetails::DevicesFound { count: now.devices.len() });
            events.push(found.on(now.devices.iter().map(|device| &device.id)));
        }
        let mut unmatched = BTreeMap::from_iter(old.iter().map(|device| (&device.id, device)));
        for device in &now.devices {
            let before = unmatched.remove(&device.id);
            if before.and_then(|before| before.withheld.as_ref()) != device.withheld.as_ref() {
                let reason = device.withheld.clone();
                events.push(about(device, EventDetails::DeviceWithheld { reason }));
            } else if before.is_none() && !old.is_empty() {
                events.push(about(device, EventDetails::DeviceAppeared));
            }
        }
        let gone = old.iter().filter(|before| unmatched.contains_key(&before.id));
        events.extend(gone.map(|device| about(device, EventDetails::DeviceVanished)));
        events.into_iter().map(|event| event.by(plugin)).collect()
    }

    /// The plugins that have listed devices which nothing has replaced, present or not.
    pub(crate) fn plugins_with_devices(&self) -> BTreeSet<String> {
        self.locations.values().map(|location| location.plugin.clone()).collect()
    }

    /// Returns a warning if a plugin finds none of the devices that its earlier version found.
    pub fn lost_devices(&self, plugin: &str) -> Option<String> {
        let fingerprint = self.fingerprints.get(plugin)?;
        let found = &self.findings.get(plugin)?.devices;
        let mut lost = locations::lost(&self.locations, plugin, fingerprint);
        if !found.is_empty() {
            // The old cards may have been replaced with the new ones while the machine was off.
            lost.retain(|(_, old)| old.boot == self.boot);
        }
        // A withheld device has not taken the old one's place yet.
        let is_found = |(id, old): &(&DeviceId, &Location)| {
            found.iter().any(|it| it.id == **id || old.matches(it))
        };
        if lost.is_empty() || lost.iter().any(is_found) {
            return None;
        }
        Some(format!(
            "it finds none of the devices that it found before its file or its settings changed, \
             such as {}; put the earlier version back, or remove it if they are gone for good",
            lost[0].0
        ))
    }

    /// Whether a device has another id now, to which any clean-up that it was owed has passed.
    pub(crate) fn is_renamed(&self, id: &DeviceId) -> bool {
        self.former_ids.contains(id)
    }

    /// Where the devices of a new inventory are, and which of them had other ids before.
    pub(crate) fn locate(&self, inventory: &Inventory) -> (Locations, Renamings) {
        let locate = |(at, device): (usize, &Device)| {
            let plugin = inventory.plugin(at);
            let location = match self.fingerprints.get(plugin) {
                Some(fingerprint) => Location::new(device, plugin, fingerprint, &self.boot),
                // These findings are from the store, and perhaps from another version.
                None => self.locations.get(&device.id)?.clone(),
            };
            Some((device.id.clone(), location))
        };
        let listed = inventory.devices().iter().enumerate().filter_map(locate).collect();
        locations::follow(&self.locations, listed)
    }

    /// For each old id, the ids that inherit its drain, its faults and its clean-up.
    pub(super) fn successors(&self, renamings: &Renamings, locations: &Locations) -> Renamings {
        let mut successors = renamings.clone();
        for (old, new) in &mut successors {
            // After a reboot this may be another card in the same slot, and the old may return.
            let may_return = self.locations[old].boot != self.boot && !locations.contains_key(old);
            new.extend(may_return.then(|| old.clone()));
        }
        successors
    }

    pub(crate) fn set_locations(&mut self, locations: Locations, renamings: Renamings) {
        self.former_ids.extend(renamings.into_keys());
        self.former_ids.retain(|id| !locations.contains_key(id));
        self.locations = locations;
    }
}
