//! Keeps the inventory in step with what the plugins find, and the leases in step with that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostler_core::{Findings, Input, Inventory, Lease, Refusal};
use hostler_sandbox::Plugin;

use super::NodeState;
use crate::SettingWarning;
use crate::devices::{Discovered, rename_lease};
use crate::plugins::InlinePlugins;
use crate::settings::Settings;
use crate::store::Store;
use crate::{Error, preparations};

impl NodeState {
    /// Records the latest findings of the plugin that has this `fingerprint`.
    pub(crate) fn record_findings(
        &mut self,
        plugin: &str,
        fingerprint: String,
        findings: Findings,
    ) {
        let discovered = &mut self.devices.discovered;
        let before = discovered.fingerprints.insert(plugin.into(), fingerprint.clone());
        let may_be_awaited = self.plugins.plugin(plugin).is_some_and(Plugin::is_operators);
        if discovered.findings.get(plugin) != Some(&findings) {
            findings.notes.iter().for_each(|note| tracing::info!(plugin, "{note}"));
            let events = discovered.changes(plugin, &findings);
            // The devices must be guarded even if their findings cannot be stored.
            drop(self.journal.commit(&events, |store| store.save_findings(plugin, &findings)));
            discovered.findings.insert(plugin.into(), findings);
        } else if before == Some(fingerprint) || findings.devices.is_empty() && !may_be_awaited {
            return;
        }
        self.refresh_inventory();
    }

    /// Records why a plugin's latest discovery failed.
    pub(crate) fn record_discovery_error(&mut self, plugin: &str, error: String) {
        // A plugin that gives way may have waited for this first answer.
        if self.devices.discovered.errors.insert(plugin.into(), error).is_none() {
            self.refresh_inventory();
        }
    }

    /// Replaces the running plugins. No lease is disturbed.
    pub(crate) fn set_plugins(&mut self, mut plugins: InlinePlugins) {
        plugins.policies.get_mut().fallbacks = self.plugins.fallbacks();
        self.plugins = plugins;
        self.refresh_inventory();
    }

    /// No lease is disturbed, and no waiter is served by half of the new settings.
    pub(crate) fn set_settings(&mut self, settings: Arc<Settings>) {
        self.leases.enter_within = settings.leases.enter_within;
        self.leases.ledger.set_queues(settings.queues());
        self.devices.health.reading_lifetime = settings.reading_lifetime();
        self.usage.settings = settings.clone();
        self.settings = settings;
        self.wakers.inventory.send_replace(());
        self.refresh_inventory();
    }

    /// Sets the users who are logged in at the machine's own screens.
    pub(crate) fn set_console_users(&mut self, users: BTreeSet<u32>) {
        if self.isolation.console_users != users {
            self.isolation.console_users = users;
            if self.update_fence().is_err() {
                self.wakers.retry_later();
            }
        }
    }

    pub(crate) fn update_fence(&self) -> hostler_linux::Result<()> {
        let updated = self.isolation.update_fence(self.ledger(), None);
        updated.inspect_err(|error| tracing::error!("{error}"))
    }

    /// What the plugins say of their devices, and why a measured bandwidth does not count.
    pub fn device_notes(&self) -> Vec<String> {
        let inventory = self.ledger().inventory();
        let mut notes = self.devices.discovered.notes(&self.plugins, inventory);
        notes.extend(inventory.speeds().ignored.split_first().map(|(first, others)| {
            match others.len() {
                0 => first.clone(),
                more => format!("{first} (and {more} more)"),
            }
        }));
        notes
    }

    /// A note for each policy that the settings name, and that is not loaded.
    pub fn missing_policies(&self) -> Vec<SettingWarning> {
        self.settings.unknown_policies(
            |it| self.plugins.has_placement(it),
            |it| self.plugins.has_ordering(it),
            |it| self.plugins.has_admission(it),
        )
    }

    pub(super) fn refresh_inventory(&mut self) {
        self.leases.ledger.inform_orderings(self.plugins.policies.get_mut().informed_orderings());
        if self.rebuild_inventory().is_err() {
            self.wakers.retry_later();
        }
    }

    /// Joins the findings into the inventory. A device is guarded before it can be granted.
    ///
    /// No waiter is served before the last line, when the ledger is whole again.
    pub(super) fn rebuild_inventory(&mut self) -> Result<(), Error> {
        let discovered = &self.devices.discovered;
        let mut inventory = discovered.inventory(&self.plugins);
        self.settings.annotate(&mut inventory);
        self.devices.link_gauges.retain(|id, _| inventory.position(id).is_some());
        inventory.set_speeds(self.assess_speeds(&inventory));
        // A policy caches the topology of an inventory, so an unchanged inventory is reused.
        let known = self.ledger().inventory();
        let inventory = if **known == inventory { known.clone() } else { Arc::new(inventory) };

        self.isolation.displays = discovered.displays();
        let found = discovered.guarded(&inventory);
        let guarded =
            self.isolation.guard(&inventory, found, &self.leases.ledger, self.journal.store());
        guarded.inspect_err(|error| tracing::error!("{error}"))?;
        self.follow_renamed(&inventory).map_err(|refusal| Error::Unusable(refusal.error))?;

        let admission = &self.settings.scheduling.admission;
        self.plugins.policies.get_mut().warm(&inventory, self.leases.ledger.queues(), admission);
        // A device that vanishes and comes back is checked again before it is leased.
        self.devices.recheck(|id| inventory.position(id).is_none());
        self.leases.ledger.set_inventory(inventory);
        self.follow_renumbered();
        let fenced = self.update_fence();
        self.wakers.inventory.send_replace(());
        self.wakers.wake_waiters(&self.leases.ledger);
        self.reassess(None);
        Ok(fenced?)
    }

    /// Must succeed before the ledger gets this inventory, or a drained device could be leased.
    fn follow_renamed(&mut self, inventory: &Inventory) -> Result<(), Refusal> {
        let located @ (locations, renamings) = &self.devices.discovered.locate(inventory);
        if !renamings.is_empty() {
            let (mut leases, mut owed) = (Vec::new(), BTreeMap::new());
            for lease in self.ledger().leases() {
                let (renamed, clean_ups) = rename_lease(lease, renamings, inventory);
                leases.extend((renamed != *lease).then_some(renamed));
                owed.extend(clean_ups);
            }
            let mut prepared = self.preparations.options.clone();
            prepared
                .retain(|id, _| renamings.iter().all(|(old, new)| old != id && !new.contains(id)));
            let excluded = &self.settings.devices.exclude;
            let save = |store: &Store| {
                leases.iter().try_for_each(|lease| store.save(lease, None))?;
                store.set_json_fact(preparations::FACT, &prepared)
            };
            self.devices.rename(located, owed, excluded, inventory, &mut self.journal, save)?;
            self.preparations.options = prepared;
            self.correct(leases);
        } else if *locations != self.devices.discovered.locations {
            // If this fails, they are stored with the next change.
            self.journal.set_fact(Discovered::LOCATIONS, locations);
        }
        self.devices.discovered.set_locations(locations.clone(), renamings.clone());
        Ok(())
    }

    /// After a reboot or a driver's reload, a lease's old nodes may be those of another's device.
    fn follow_renumbered(&mut self) {
        // An advisory job keeps using the nodes that it was given, so its lease keeps those.
        if self.isolation.isolator.version().is_ok() {
            let mut leases = self.ledger().renumbered();
            // If a job's filter cannot be updated, its lease keeps holding the old nodes.
            leases.retain(|lease| {
                let allowed = self.isolation.allow(lease);
                allowed.inspect_err(|error| tracing::error!(lease = lease.id.0, "{error}")).is_ok()
            });
            self.correct(leases);
        }
        let reservations = self.ledger().reservations().filter(|lease| lease.outcome.is_none());
        let leases = reservations.filter_map(|it| it.rebound(self.ledger().inventory())).collect();
        self.correct(leases);
    }

    /// Updates leases and serves no waiter. If the store fails, the next start repeats the update.
    fn correct(&mut self, leases: Vec<Lease>) {
        self.run(None, |machine, cx| {
            leases.into_iter().for_each(|it| drop(machine.handle(Input::Correct(it), cx)))
        });
    }
}
