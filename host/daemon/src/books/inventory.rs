//! Opening the books, and keeping them in step with what the plugins find.

use std::collections::HashMap;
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
        let mut books = Self {
            ledger: Default::default(),
            findings: store.findings()?,
            last_id: store.last_id()?,
            store,
            isolator,
            advisers,
            guarded: Default::default(),
            enter_within,
            jobs,
            entering: Default::default(),
            blockers: Default::default(),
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
        tracing::info!(plugin, "found {} devices", findings.devices.len());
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
        if self.take_stock().is_err() {
            self.stall();
        }
        self.serve_waiters();
    }

    /// What the plugins have to say.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let notes = self.findings.iter().map(|(plugin, findings)| (plugin, &findings.notes));
        notes.flat_map(|(plugin, notes)| notes.iter().map(move |note| format!("{plugin}: {note}")))
    }

    /// Joins the findings into the inventory. A device is guarded before it can be granted.
    pub(super) fn take_stock(&mut self) -> Result<(), hostler_linux::Error> {
        let mut findings = self.findings.clone();
        for (plugin, findings) in
            findings.iter_mut().filter(|(plugin, _)| self.advisers.rank(plugin).is_none())
        {
            findings.notes.clear();
            for device in &mut findings.devices {
                device.withheld = Some(format!("its plugin, {plugin}, is not loaded"));
            }
        }
        let mut findings =
            Vec::from_iter(findings.iter().map(|(plugin, found)| (plugin.as_str(), found)));
        findings.sort_by_key(|(plugin, _)| self.advisers.rank(plugin).unwrap_or(usize::MAX));
        let inventory = Arc::new(Inventory::join(findings));

        // A leased device stays guarded though it has left the inventory.
        let mut guarded = inventory.guarded();
        guarded.extend(self.ledger.leases().flat_map(Lease::numbers));
        self.isolator.guard(&guarded).inspect_err(|error| tracing::error!("{error}"))?;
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
