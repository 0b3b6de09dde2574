//! Writes each change to the store together with its events, and notifies the subscribers.

mod subscribers;

use std::collections::BTreeMap;
use std::time::SystemTime;

use hostler_core::{DeviceId, Event, EventKind, LeaseId, Refusal};
use hostler_linux::boot;
use subscribers::Subscribers;
use tokio::sync::{oneshot, watch};

use crate::error::failed;
use crate::store::{self, Store, Stored, StoredEvent};

const PASSED: &str = "passed";

pub struct Journal {
    store: Store,
    subscribers: Subscribers,
    /// Whether something has been stored that should outlast a power cut, and is not synced yet.
    pub(crate) unsynced: bool,
    /// The stored copy of the times at which waiters were first passed over.
    pub(crate) passed: BTreeMap<LeaseId, SystemTime>,
}

impl Journal {
    pub(crate) fn new(store: Store) -> Result<Self, store::Error> {
        let passed = store.json_fact(PASSED)?;
        Ok(Self { store, subscribers: Subscribers::default(), unsynced: false, passed })
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    /// Why the latest write or sync failed, if it did.
    pub fn store_error(&self) -> Option<String> {
        self.store.last_error()
    }

    /// A value that is kept under a name, or the default if there is none.
    pub fn fact<T: Stored + Default>(&self, name: &str) -> Result<T, store::Error> {
        self.store.json_fact(name)
    }

    /// Stores a value under a name. On failure, it logs the error and returns false.
    pub fn set_fact(&self, name: &str, value: &impl Stored) -> bool {
        self.store.set_json_fact(name, value).map_err(failed).is_ok()
    }

    /// If this fails, a restart only makes those waiters wait their turn again.
    pub(crate) fn save_passed(&mut self, passed: &BTreeMap<LeaseId, SystemTime>) {
        if *passed != self.passed {
            self.set_fact(PASSED, passed);
            self.passed.clone_from(passed);
        }
    }

    /// Wakes whenever there is a new event.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.subscribers.subscribe_all()
    }

    /// Wakes at the next event of this kind that is about one of these devices.
    pub fn next_event(
        &mut self,
        kind: Option<EventKind>,
        devices: Option<Vec<DeviceId>>,
    ) -> oneshot::Receiver<()> {
        self.subscribers.subscribe(kind, devices)
    }

    /// Stores a change and its events, all or nothing, and logs the events.
    pub(crate) fn commit(
        &mut self,
        events: &[Event],
        change: impl FnOnce(&Store) -> Result<(), store::Error>,
    ) -> Result<(), Refusal> {
        let (store, now) = (&self.store, boot::wall_clock());
        let rows = events.iter().map(|it| StoredEvent::with_details(it, now, &it.details));
        let rows = Vec::from_iter(rows);
        let write =
            || change(store).and_then(|()| rows.iter().try_for_each(|row| store.save_event(row)));
        store.together(write).map_err(failed)?;
        for (event, StoredEvent { text, devices, lease, plugin, .. }) in events.iter().zip(rows) {
            let devices = Vec::from_iter(devices.iter().map(DeviceId::as_str)).join(",");
            let devices = Some(devices).filter(|ids| !ids.is_empty());
            tracing::info!(lease = lease.map(|id| id.0), devices, plugin, "{text}");
            self.unsynced |= event.kind() != EventKind::Lease;
            self.subscribers.notify(event);
        }
        Ok(())
    }

    /// Stores events that go with no change. They are lost if the store fails.
    pub fn announce(&mut self, events: &[Event]) {
        if !events.is_empty() {
            drop(self.commit(events, |_| Ok(())));
        }
    }
}
