//! Records health checks, counts of processes and clean-ups, and acts on what they change.

use std::collections::BTreeSet;

use hostler_core::{
    Condition, CountedUse, Device, DeviceId, Event, EventDetails, Health, HealthRecord, Input,
    Lease, LeaseId, LeaseShare, LeaseState, Now, Occupant, Outcome, Remedy, Report, Verdict, WHOLE,
};
use hostler_linux::{boot, is_suspended};

use super::NodeState;
use crate::devices::{Check, CheckTrigger};
use crate::notice::Notice;
use crate::store::Store;
use crate::usage::Response;

/// What a count of processes found on one device.
pub(crate) struct ProcessSample {
    pub device: DeviceId,
    pub occupants: Vec<Occupant>,
    /// Each lease's use of it, and for a reservation the process groups behind that.
    pub parts: Vec<(LeaseId, LeaseShare, BTreeSet<u32>)>,
    /// What the kernel has counted for all the processes that were looked at.
    pub total: CountedUse,
}

impl NodeState {
    /// Records one plugin's check of a device.
    pub(crate) fn record_check(&mut self, device: &Device, source: &str, check: Check) {
        // A round of checks can outlast a part. A later part with its id must not inherit a fault.
        if device.parent.is_some() && self.ledger().inventory().get(&device.id).is_none() {
            return;
        }
        let health = &mut self.devices.health;
        let clean_checks = self.settings.health.clean_checks.get();
        let record = health.after_check(&device.id, source, &check, clean_checks);
        let Report { events, readings, .. } = check.report.unwrap_or_default();
        // A check that was under way when maintenance began has readings that nothing will renew.
        let is_first = check.trigger != CheckTrigger::Event
            && self.leases.ledger.maintenance().is_none()
            && health.set_readings(&device.id, source, readings);
        let event = |note| {
            let details = EventDetails::HealthNote { note };
            Event::new(device.label(), details).on([&device.id]).by(source)
        };
        self.set_health_record(&device.id, source, record, events.into_iter().map(event).collect());
        if check.trigger != CheckTrigger::Event {
            self.follow_link_readings(&device.id, source, check.trigger);
        }
        if is_first {
            self.reassess(Some(&device.id));
        }
    }

    /// A fault counts even if it cannot be stored. Unlike a grant, that errs on the safe side.
    pub(super) fn set_health_record(
        &mut self,
        device: &DeviceId,
        source: &str,
        record: HealthRecord,
        mut events: Vec<Event>,
    ) {
        let by_plugin = self.devices.health.records.entry(device.clone()).or_default();
        let before = by_plugin.insert(source.into(), record.clone()).unwrap_or_default();
        if before == record && events.is_empty() {
            return;
        }
        events.extend(self.assess(Some(device)));
        // One commit holds both, so that a restart neither repeats an event nor loses one.
        let save = |store: &Store| store.save_health_record(device, source, &record);
        drop(self.journal.commit(&events, save));
        self.act_on_health();
    }

    fn assess(&mut self, only: Option<&DeviceId>) -> Vec<Event> {
        let ledger = &mut self.leases.ledger;
        self.devices.assess(only, ledger, &self.plugins, &self.settings, &mut self.wakers)
    }

    /// Works out the availability of every device again, or of `only` one and its partitions.
    pub(crate) fn reassess(&mut self, only: Option<&DeviceId>) {
        let events = self.assess(only);
        self.journal.announce(&events);
        self.act_on_health();
    }

    /// Evicts the leases of unhealthy devices if `health.evict` is set, and then serves the queue.
    fn act_on_health(&mut self) {
        let inventory = self.ledger().inventory().clone();
        for at in 0..inventory.devices().len() {
            // Only a verdict evicts. A job may be fine although a plugin cannot list its device.
            let Health { condition, remedy, .. } = self.devices.health.of(at);
            if self.settings.health.evict && *condition == Condition::Unhealthy && remedy.is_some()
            {
                let fault = self.devices.health.fault_of(&inventory, at);
                let is_evictable =
                    |id: &LeaseId| !self.ledger().get(*id).is_some_and(Lease::is_external);
                for id in Vec::from_iter(self.ledger().holders(at).filter(is_evictable)) {
                    self.send(Input::End(id, Outcome::Evicted, fault.clone()));
                }
            }
        }
        self.send(Input::Reconsider);
    }

    /// Records a count of processes. `measured` says whether its readings are new.
    pub(crate) fn record_processes(&mut self, samples: Vec<ProcessSample>, measured: bool) {
        // Maintenance may have begun, or a device may have gone, while they were counted.
        if self.ledger().maintenance().is_some() {
            return;
        }
        let inventory = self.ledger().inventory().clone();
        let (mut changed, mut events, mut leases) = (false, Vec::new(), BTreeSet::new());
        for ProcessSample { device, occupants, parts, total } in samples {
            let Some(device) = inventory.get(&device) else { continue };
            changed |= self.devices.occupants.set(device, occupants, &mut events);
            if measured {
                self.devices.health.set_counted(&device.id, total);
            }
            for (id, share, commands) in parts {
                let ledger = &self.leases.ledger;
                if measured
                    && let Some(lease) = ledger.get(id)
                    && lease.state() == LeaseState::Active
                {
                    let [before, after] = self.usage.record(lease, &device.id, share, commands);
                    self.counters.used(ledger, lease, &device.id, before, after);
                    leases.insert(id);
                }
            }
        }
        if changed {
            self.journal.announce(&events);
            self.reassess(None);
        }
        self.judge_use(leases);
    }

    /// Acts on the leases that use too much of their devices, or too little.
    fn judge_use(&mut self, leases: BTreeSet<LeaseId>) {
        let now = Now { uptime: boot::uptime(), time: boot::wall_clock() };
        let spare =
            if leases.is_empty() { Vec::new() } else { self.usage.spare(self.ledger(), now) };
        let is_stopped = |it: &Lease| self.isolation.waiting_process(it).is_some_and(is_suspended);
        let awaited = self.placement().needed_of(self.ledger(), spare, &is_stopped);
        for id in leases {
            let Ok(lease) = self.leases.live(id).cloned() else { continue };
            let ledger = &self.leases.ledger;
            let response = self.usage.judge_memory(&lease, ledger.inventory());
            match response.or_else(|| self.usage.judge_idleness(&lease, ledger, &awaited, now)) {
                Some(Response::Warn(cause, warning)) => {
                    self.warn_user(&lease, warning, Some(cause))
                }
                Some(Response::WarnIdle(warning, devices)) => {
                    let details =
                        EventDetails::LeaseWarning { warning, cause: Some(Outcome::Idle) };
                    let event = Event::of_lease(&lease, details).on(&devices);
                    Notice::new(ledger, &self.isolation, &lease, &event.to_string()).deliver();
                    self.journal.announce(&[event]);
                }
                Some(Response::End(outcome, why)) => {
                    self.send(Input::End(id, outcome, Some(format!("it {why}"))))
                }
                Some(Response::GiveBack(why, devices)) => {
                    self.send(Input::GiveBack { id, devices, why: format!("it {why}") })
                }
                None => {}
            }
        }
    }

    /// Clears the occupants of an external lease's devices. The lease was found already running, so
    /// its own processes had been counted as occupants.
    pub fn adopt_occupants(&mut self, id: LeaseId) {
        for held in self.leases.ledger.get(id).map_or(&[][..], Lease::devices) {
            self.devices.occupants.0.get_mut(&held.id).into_iter().for_each(Vec::clear);
        }
        self.reassess(None);
    }

    /// Whether nobody may have the device at a position before it is cleaned.
    pub fn awaits_clean_up(&self, position: usize) -> bool {
        self.devices.unclean.is_due(self.ledger(), position)
    }

    /// Notes that the devices which a lease shared must be cleaned once their last lease has gone.
    pub(crate) fn owe_clean_ups(&mut self, lease: &Lease) {
        for held in lease.devices().iter().filter(|it| it.steps.clean_up && it.share < WHOLE) {
            self.devices.unclean.0.insert(held.id.clone(), (lease.id, held.clone()));
            // If this write fails, the device is still cleaned unless the daemon dies too.
            drop(self.journal.commit(&[], |store| self.devices.unclean.save(store)));
        }
    }

    pub(crate) fn mark_clean(&mut self, device: &DeviceId) {
        self.devices.unclean.0.remove(device);
        drop(self.journal.commit(&[], |store| self.devices.unclean.save(store)));
        self.reassess(None);
    }

    /// Withholds a device until an operator clears it.
    pub(crate) fn clean_up_failed(&mut self, device: &DeviceId, why: String) {
        let verdict = Some(Verdict::new(Condition::Unhealthy, why, Remedy::Reset));
        let report = Report { verdict, ..Default::default() };
        let mut record = self.devices.health.record(device, Health::CLEAN_UP);
        record.record_check(&report, false, 0, boot::wall_clock());
        self.set_health_record(device, Health::CLEAN_UP, record, Vec::new());
    }
}
