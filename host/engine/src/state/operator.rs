//! An operator's commands: drains, clearing faults, and maintenance. No recovery undoes one.

use std::collections::BTreeSet;

use hostler_core::{DeviceId, Drain, Event, EventDetails, Input, Maintenance, Refusal};
use hostler_linux::boot;

use super::{MAINTENANCE, NodeState, WINDOW};

impl NodeState {
    /// Keeps devices from new leases, or with `None` lets them be leased again.
    pub fn set_drain(
        &mut self,
        devices: &[DeviceId],
        user: &str,
        drain: Option<Drain>,
    ) -> Result<(), Refusal> {
        let (mut drains, mut events) = (self.devices.drains.clone(), Vec::new());
        for id in devices {
            if let Some(drain) = &drain {
                drains.insert(id.clone(), drain.clone());
                events.push(self.device_event(id, EventDetails::Drained { drain: drain.clone() }));
            } else if drains.remove(id).is_some() {
                events.push(self.device_event(id, EventDetails::Undrained { user: user.into() }));
            }
        }
        self.journal.commit(&events, |store| store.set_drains(&drains))?;
        self.devices.drains = drains;
        self.reassess(None);
        Ok(())
    }

    /// Forgets the faults of devices. One that is still there is found again.
    pub fn clear_faults(&mut self, devices: &[DeviceId], user: &str) -> Result<(), Refusal> {
        self.forget_resets(devices)?;
        for id in devices {
            let mut records = self.devices.health.records.get(id).cloned().unwrap_or_default();
            records.values_mut().for_each(|record| record.clear(boot::wall_clock()));
            let events = [self.device_event(id, EventDetails::FaultsCleared { user: user.into() })];
            self.journal.commit(&events, |store| {
                records.iter().try_for_each(|(source, it)| store.save_health_record(id, source, it))
            })?;
            self.devices.health.records.insert(id.clone(), records);
            self.reassess(None);
        }
        Ok(())
    }

    pub(crate) fn begin_maintenance(&mut self, maintenance: Maintenance) -> Result<(), Refusal> {
        if self.ledger().maintenance().is_none() {
            let begun = EventDetails::MaintenanceBegun { user: maintenance.user.clone() };
            let fact = (Some(maintenance), self.devices.health.maintenance_count);
            self.journal.commit(&[Event::new("maintenance", begun)], |store| {
                store.set_json_fact(MAINTENANCE, &fact)
            })?;
            self.usage.forget_readings();
            self.pause(fact.0);
        }
        Ok(())
    }

    /// Grants stay paused until [`resume`](Self::resume). The operator may call this again after
    /// the maintenance, to name more devices that were `reset`.
    pub(crate) fn end_maintenance(
        &mut self,
        user: &str,
        reset: &BTreeSet<DeviceId>,
    ) -> Result<(), Refusal> {
        let was_on = self.ledger().maintenance().is_some();
        if !was_on && reset.is_empty() {
            return Ok(());
        }
        let mut not_reset = Vec::new();
        let records = &self.devices.health.records;
        for (id, by_plugin) in records.iter().filter(|(id, _)| !reset.contains(id)) {
            for (source, mut record) in by_plugin.clone() {
                if record.miss_reset() {
                    not_reset.push((id.clone(), source, record));
                }
            }
        }
        let reported =
            |id| self.device_event(id, EventDetails::ResetReported { user: user.into() });
        let mut events = Vec::from_iter(reset.iter().map(reported));
        if was_on {
            let ended = EventDetails::MaintenanceEnded { user: user.into() };
            events.push(Event::new("maintenance", ended));
        }
        let count = self.devices.health.maintenance_count + 1;
        let window = if self.window_has_begun() {
            None
        } else {
            self.ledger().maintenance_window().cloned()
        };
        // One commit holds all, because the new count alone would clear every fault.
        self.journal.commit(&events, |store| {
            not_reset.iter().try_for_each(|(id, by, it)| store.save_health_record(id, by, it))?;
            store.set_json_fact(WINDOW, &window)?;
            store.set_json_fact(MAINTENANCE, &(None::<Maintenance>, count))
        })?;
        self.leases.ledger.set_maintenance_window(window);
        for (id, source, record) in not_reset {
            self.devices.health.records.entry(id).or_default().insert(source, record);
        }
        self.devices.health.maintenance_count = count;
        if was_on {
            self.pause(None);
            self.reassess(None);
        }
        Ok(())
    }

    /// No device is granted until it has been checked again.
    fn pause(&mut self, maintenance: Option<Maintenance>) {
        self.devices.recheck(|_| true);
        self.leases.ledger.pause(maintenance);
        self.wakers.wake_waiters(&self.leases.ledger);
    }

    /// Resumes granting once the devices have been checked, unless maintenance is on.
    pub(crate) fn resume(&mut self) {
        self.leases.ledger.resume();
        self.send(Input::Reconsider);
    }

    fn device_event(&self, id: &DeviceId, details: EventDetails) -> Event {
        Event::new(self.ledger().inventory().label_of(id), details).on([id])
    }
}
