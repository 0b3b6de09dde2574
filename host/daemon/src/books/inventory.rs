//! Opening the books, and keeping them in step with what the plugins find.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Findings, Inventory, Lease, LeaseId};
use hostler_linux::{Isolator, Job, boot};

use super::Books;
use crate::Error;
use crate::plugins::Advisers;
use crate::store::Store;

impl Books {
    /// Takes up what the store holds, and makes the kernel agree with it.
    pub fn restore(
        store: Store,
        isolator: Arc<Isolator>,
        advisers: Advisers,
        jobs: HashMap<LeaseId, Arc<Job>>,
        enter_within: Duration,
    ) -> Result<Self, Error> {
        let leases = store.live_leases()?;
        let mut guarded = store.guarded()?;
        guarded.extend(leases.iter().flat_map(Lease::numbers));
        let mut books = Self {
            ledger: Default::default(),
            findings: store.findings()?,
            last_id: store.last_id()?,
            store,
            isolator,
            advisers,
            guarded: Arc::new(guarded),
            enter_within,
            jobs,
            entering: Default::default(),
            blockers: Default::default(),
            warnings: Default::default(),
            watchers: Default::default(),
            alarm: Default::default(),
            alarm_set_for: None,
            stalled: false,
        };
        for lease in leases {
            // Its client could not enter it while the daemon was down, so the clock starts again.
            let expires =
                (!books.jobs.contains_key(&lease.id)).then(|| boot::uptime().after(enter_within));
            books.ledger.put(Lease { expires, ..lease });
        }
        books.take_stock()?;
        Ok(books)
    }

    /// Takes a plugin's latest findings.
    pub fn found(&mut self, plugin: &str, findings: Findings) {
        if self.findings.get(plugin) == Some(&findings) {
            return;
        }
        if !findings.devices.is_empty() || self.findings.contains_key(plugin) {
            tracing::info!(plugin, "found {} devices", findings.devices.len());
        }
        findings.notes.iter().for_each(|note| tracing::info!(plugin, "{note}"));
        for device in &findings.devices {
            device
                .withheld
                .iter()
                .for_each(|why| tracing::warn!(plugin, "{} is withheld: {why}", device.label()));
        }
        // Unrecorded devices are still better guarded than not.
        if let Err(error) = self.store.save_findings(plugin, &findings) {
            tracing::error!("{error}");
        }
        self.findings.insert(plugin.into(), findings);
        self.restock();
    }

    /// Takes the plugins that run now. No lease is disturbed.
    pub fn set_advisers(&mut self, advisers: Advisers) {
        self.advisers = advisers;
        self.restock();
    }

    fn restock(&mut self) {
        if self.take_stock().is_err() {
            self.stall();
        }
        self.serve_waiters();
    }

    /// What the plugins have to say.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for (plugin, findings) in &self.findings {
            let unclaimed = |node| !self.ledger.inventory().guarded().contains(&node);
            if self.advisers.rank(plugin).is_some() {
                notes.extend(findings.notes.iter().map(|note| format!("{plugin}: {note}")));
            } else if findings.guarded().any(unclaimed) {
                notes.push(format!(
                    "{plugin} is not loaded; its devices stay denied until a reboot"
                ));
            }
        }
        notes
    }

    pub fn missing_policy(&self) -> Option<String> {
        self.advisers.missing_policy()
    }

    /// Joins the findings into the inventory. A device is guarded before it can be granted.
    pub(super) fn take_stock(&mut self) -> Result<(), hostler_linux::Error> {
        let loaded = self.findings.iter().filter_map(|(plugin, findings)| {
            Some((self.advisers.rank(plugin)?, (plugin.as_str(), findings)))
        });
        let inventory = Arc::new(Inventory::join(BTreeMap::from_iter(loaded).into_values()));

        // Once guarded, always: a device that vanishes with its driver or its plugin comes back
        // before it is found again, and running jobs must not get at it in between.
        let mut guarded = (*self.guarded).clone();
        guarded.extend(self.findings.values().flat_map(Findings::guarded));
        self.isolator.guard(&guarded).inspect_err(|error| tracing::error!("{error}"))?;
        if guarded != *self.guarded
            && let Err(error) = self.store.set_guarded(&guarded)
        {
            tracing::error!("{error}");
        }
        self.guarded = Arc::new(guarded);
        for (id, job) in &self.jobs {
            let allowed = self.ledger.get(*id).map(Lease::numbers).unwrap_or_default();
            // A running job is not ended for this: it keeps the filter that it has.
            if let Err(error) = job.allow(&self.guarded, &allowed) {
                tracing::error!(lease = id.0, "{error}");
            }
        }
        self.advisers.warm(&inventory);
        self.ledger.set_inventory(inventory);
        Ok(())
    }
}
