//! Stores each change to a reset together with its event, and what a reset means for health.

use std::collections::BTreeSet;
use std::time::SystemTime;

use hostler_core::{
    Condition, Device, DeviceId, Event, EventDetails, Fault, Health, HealthRecord, Reach, Refusal,
    Remedy, Reset, ResetMethod, ResetStage, Verdict,
};
use hostler_linux::boot;

use super::NodeState;
use crate::devices::ResetHistory;
use crate::plugins::locations::Location;

impl NodeState {
    /// Whether a step has the device at a position, so that not even a pod may be given it.
    pub fn is_being_reset(&self, position: usize) -> bool {
        self.devices.outages.has_begun(&self.ledger().inventory().devices()[position])
    }

    /// What a card's reset waits for.
    pub fn reset_waits_for(&self, card: &DeviceId) -> Option<String> {
        let (outage, _) = self.devices.resets.running.get(card)?;
        self.devices.outages.entries.get(outage)?.waits_for.clone()
    }

    /// Whether every plugin that judges these devices has checked them.
    pub(crate) fn is_checked(&self, reach: &Reach) -> bool {
        self.judged(reach).iter().all(|(id, plugin)| self.devices.health.is_checked(id, plugin))
    }

    /// Each of these devices, with each plugin that judges it.
    fn judged(&self, reach: &Reach) -> Vec<(DeviceId, String)> {
        let inventory = self.ledger().inventory();
        let judges = |at| self.plugins.health_plugins_for(inventory.plugin(at));
        let pairs = reach.within(inventory).flat_map(|(at, device)| {
            judges(at).map(|plugin| (device.id.clone(), plugin.to_owned()))
        });
        pairs.collect()
    }

    /// Counts the kernel's log as read for these devices, up to the record with this number.
    pub(crate) fn skip_log_lines(&mut self, reach: &Reach, last: u64) {
        for (id, plugin) in self.judged(reach) {
            let log_read = Some((self.devices.health.boot().into(), last));
            let record = HealthRecord { log_read, ..self.devices.health.record(&id, &plugin) };
            self.set_health_record(&id, &plugin, record, Vec::new());
        }
    }

    /// The faults of these devices that time does not heal, each with its source.
    pub(crate) fn lasting_faults(&self, reach: &Reach) -> Vec<(&str, &Fault)> {
        let records = &self.devices.health.records;
        let devices = reach.within(self.ledger().inventory());
        let records = devices.flat_map(|(_, device)| records.get(&device.id)).flatten();
        records.filter_map(|(source, it)| Some((source.as_str(), it.lasting.as_ref()?))).collect()
    }

    /// The gravest fault of a card, if a reset could end all that it has.
    pub(crate) fn fault_to_reset(&self, card: &Device) -> Option<Fault> {
        Fault::to_reset(&self.lasting_faults(&Reach::of([card])))
    }

    pub(crate) fn order_reset(
        &mut self,
        method: ResetMethod,
        user: Option<String>,
    ) -> Result<(), Refusal> {
        let companions = method.companions.iter().map(Device::label).collect();
        let details = EventDetails::ResetOrdered { user: user.clone(), companions };
        let reset = Reset {
            method,
            user,
            stage: ResetStage::Waiting,
            since: boot::wall_clock(),
            boot: self.devices.health.boot().into(),
            error: None,
        };
        self.save_reset(self.devices.resets.history.clone(), reset, details)
    }

    /// Records that the step is about to run. An automatic reset counts from here, so that one which
    /// hangs the machine is not tried for ever.
    pub(crate) fn begin_reset(&mut self, reset: Reset) -> Result<(), Refusal> {
        let (mut history, now) = (self.devices.resets.history.clone(), boot::wall_clock());
        self.count_attempt(&mut history, &reset, now);
        for id in self.reached(&reset.method) {
            let forgotten = self.preparations.take(&id, self.journal.store());
            forgotten.map_err(crate::error::failed)?;
        }
        let reset = Reset { stage: ResetStage::Resetting, since: now, ..reset };
        self.save_reset(history, reset, EventDetails::ResetBegun)
    }

    /// Tells the plugins, at their next check, that these devices were reset.
    pub(crate) fn count_reset(&mut self, method: &ResetMethod) {
        for id in self.reached(method) {
            let records = self.devices.health.records.get(&id).cloned().unwrap_or_default();
            for (source, mut record) in records {
                record.count_reset();
                self.set_health_record(&id, &source, record, Vec::new());
            }
        }
    }

    /// The reset is over even if the store fails. The next daemon would then repeat it.
    pub(crate) fn end_reset(&mut self, card: &DeviceId, error: Option<String>) {
        let Some(reset) = self.devices.resets.get(card).cloned() else { return };
        let (mut history, now) = (self.devices.resets.history.clone(), boot::wall_clock());
        self.count_attempt(&mut history, &reset, now);
        if reset.user.is_none() {
            // The pause before the next attempt runs from the end of this one.
            let counted = history.attempts.values_mut().filter(|it| it.last == Some(reset.since));
            counted.for_each(|attempts| attempts.last = Some(now));
        }
        let stage = if error.is_some() { ResetStage::Failed } else { ResetStage::Done };
        let reset = Reset { stage, since: now, error: error.clone(), ..reset };
        self.counters.reset_ended(&reset);
        history.latest.insert(card.clone(), reset.clone());
        self.devices.resets.history = history.clone();
        self.devices.resets.running.remove(card);
        drop(self.save_reset(history, reset, EventDetails::ResetEnded { error }));
    }

    /// Drops a reset that has not begun. Without a `user`, the daemon no longer wants it, and leaves
    /// no record that would keep it from ordering another.
    pub(crate) fn cancel_reset(&mut self, reset: Reset, user: Option<&str>) -> Result<(), Refusal> {
        let (mut history, card) =
            (self.devices.resets.history.clone(), reset.method.card.id.clone());
        let details = EventDetails::ResetCancelled { user: user.map(Into::into) };
        let event = self.reset_event(&reset.method, details);
        let cancelled = Reset { stage: ResetStage::Cancelled, since: boot::wall_clock(), ..reset };
        match user {
            Some(_) => history.latest.insert(card.clone(), cancelled),
            None => history.latest.remove(&card),
        };
        self.save_resets(history, &[event])?;
        if let Some((_, task)) = self.devices.resets.running.remove(&card) {
            task.abort();
        }
        Ok(())
    }

    /// Gives a card a fault that only an operator clears.
    pub(crate) fn give_up_resetting(&mut self, card: &Device, fault: &Fault) {
        let resets = match self.devices.resets.attempts(card, fault.since) {
            1 => "1 automatic reset has".into(),
            count => format!("{count} automatic resets have"),
        };
        let reason = format!("{resets} not cured it, so it needs repair: {}", fault.verdict.reason);
        let verdict = Verdict::new(fault.verdict.condition, reason, Remedy::Repair);
        let lasting = Some(Fault { verdict, since: boot::wall_clock() });
        let record = HealthRecord { lasting, ..HealthRecord::default() };
        self.set_health_record(&card.id, Health::RESET, record, Vec::new());
    }

    /// Lets the daemon try anew with devices whose faults an operator clears.
    pub(super) fn forget_resets(&mut self, devices: &[DeviceId]) -> Result<(), Refusal> {
        let mut history = self.devices.resets.history.clone();
        history.attempts.retain(|card, _| !devices.contains(card));
        if history.attempts == self.devices.resets.history.attempts {
            return Ok(());
        }
        self.save_resets(history, &[])
    }

    /// Why a card is not well after its reset, if it is not. One that `was_split` may have lost its
    /// partitions, and be withheld for that.
    pub(crate) fn doubt_after_reset(&self, card: &Device, was_split: bool) -> Option<String> {
        let (reach, inventory) = (Reach::of([card]), self.ledger().inventory());
        if reach.within(inventory).next().is_none() {
            return Some("it has not been found again".into());
        }
        if !self.is_checked(&reach) {
            return Some("its health checks have not answered since".into());
        }
        let faults = self.lasting_faults(&reach);
        if let Some((_, fault)) = faults.iter().max_by_key(|(_, it)| it.verdict.severity()) {
            return Some(format!("it still has a fault: {}", fault.verdict.reason));
        }
        reach.within(inventory).find_map(|(at, _)| match self.devices.health.of(at) {
            Health { condition: Condition::Unknown, reason, .. } => reason.clone(),
            Health { condition: Condition::Unhealthy, remedy: None, reason, .. } if !was_split => {
                reason.clone()
            }
            _ => None,
        })
    }

    /// Counts an automatic reset that had not begun against each of its cards that needs one.
    fn count_attempt(&self, history: &mut ResetHistory, reset: &Reset, now: SystemTime) {
        if reset.user.is_some() || reset.stage != ResetStage::Waiting {
            return;
        }
        // A plan need not name the other devices at a card's address, and each could order a reset.
        let (reach, inventory) = (reset.method.reach(), self.ledger().inventory());
        let is_card =
            |it: &&Device| it.parent.as_ref().is_none_or(|id| inventory.get(id).is_none());
        for card in reach.within(inventory).map(|(_, device)| device).filter(is_card) {
            if let Some(fault) = self.fault_to_reset(card) {
                let attempts = history.attempts.entry(card.id.clone()).or_default();
                *attempts = attempts.and_another(fault.since, now);
            }
        }
    }

    /// The ids of all that a reset takes down, whether or not it is listed now.
    pub(crate) fn reached(&self, method: &ResetMethod) -> Vec<DeviceId> {
        let reach = method.reach();
        let listed = reach.within(self.ledger().inventory()).map(|(_, it)| it.id.clone());
        let is_there = |(_, at): &(_, &Location)| {
            at.boot == self.devices.health.boot()
                && at.pci.as_ref().is_some_and(|address| reach.covers_address(address))
        };
        let seen = self.devices.discovered.locations.iter().filter(is_there).map(|it| it.0.clone());
        let named = method.devices().into_iter().map(|device| device.id);
        BTreeSet::from_iter(listed.chain(seen).chain(named)).into_iter().collect()
    }

    fn reset_event(&self, method: &ResetMethod, details: EventDetails) -> Event {
        Event::new(method.card.label(), details).on(&self.reached(method)).by(&*method.plugin)
    }

    fn save_reset(
        &mut self,
        mut history: ResetHistory,
        reset: Reset,
        details: EventDetails,
    ) -> Result<(), Refusal> {
        let event = self.reset_event(&reset.method, details);
        history.latest.insert(reset.method.card.id.clone(), reset);
        self.save_resets(history, &[event])
    }

    fn save_resets(&mut self, history: ResetHistory, events: &[Event]) -> Result<(), Refusal> {
        self.journal.commit(events, |store| history.save(store))?;
        self.devices.resets.history = history;
        Ok(())
    }
}
