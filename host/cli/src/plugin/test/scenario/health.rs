//! Hands the health plugins their checks and log lines, and keeps their records by core's rules.

use std::collections::{BTreeMap, HashMap};

use hostler_core::{
    Availability, Condition, Device, DeviceId, Health, HealthRecord, Inventory, Now, Occasion,
    PciSlot, Reach, Readings, Remedy, Report, Trigger, Verdict,
};
use hostler_linux::kernel_log::Record;
use hostler_sandbox::{Hardware, HealthChecker, Plugin};

use super::trace::Trace;

/// How often a plugin is given a line that it fails on, as in the daemon.
const MAX_TRIES: u32 = 3;

/// What one plugin has made of one device.
#[derive(Default)]
struct Case {
    record: HealthRecord,
    readings: BTreeMap<String, f64>,
    /// The position of the next line of the log, and how often the plugin has failed on it.
    next_line: usize,
    tries: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    /// Only such a round counts towards clearing a fault.
    Timed,
    Extra,
    /// Only the devices that a plugin has not seen yet.
    NewDevices,
}

pub struct Judges {
    checkers: Vec<(Plugin, HealthChecker)>,
    /// By device, and then by plugin.
    cases: HashMap<DeviceId, BTreeMap<String, Case>>,
    log: Vec<Record>,
    clean_checks: u32,
    trace: Trace,
}

impl Judges {
    pub fn new(plugins: &[Plugin], hardware: &Hardware, clean_checks: u32, trace: &Trace) -> Self {
        let checker = |it: &Plugin| Some((it.clone(), it.health_checker(hardware.clone())?));
        let checkers = plugins.iter().filter_map(checker).collect();
        Self {
            checkers,
            cases: HashMap::new(),
            log: Vec::new(),
            clean_checks,
            trace: trace.clone(),
        }
    }

    pub fn add_line(&mut self, record: Record) {
        self.log.push(record);
    }

    /// Has each plugin judge its devices' new lines, and then check the devices of the round.
    pub fn check(&mut self, inventory: &Inventory, round: Round, now: Now) {
        for (plugin, checker) in &mut self.checkers {
            let manifest = plugin.manifest();
            for (at, device) in inventory.devices().iter().enumerate() {
                if !manifest.capabilities.judge && inventory.plugin(at) != manifest.name {
                    continue;
                }
                let cases = self.cases.entry(device.id.clone()).or_default();
                let is_due = round != Round::NewDevices || !cases.contains_key(&manifest.name);
                let case = cases.entry(manifest.name.clone()).or_default();
                let (trace, clean_checks) = (&self.trace, self.clean_checks);
                let mut check = Check { checker, device, trace, clean_checks, now };

                let slot = device.pci.as_ref().and_then(|address| PciSlot::all_in(address).next());
                // A line that the plugin failed on waits for the next round.
                while let Some(line) = self.log.get(case.next_line)
                    && (is_due || case.tries == 0)
                {
                    let is_wanted = PciSlot::all_in(&line.text).any(|it| Some(it) == slot)
                        || manifest.capabilities.asks_for_line(&line.text);
                    let trigger = Trigger::KernelLog(line.text.clone());
                    if is_wanted && check.run(case, trigger, line.microseconds, false).is_none() {
                        case.tries += 1;
                        if case.tries < MAX_TRIES {
                            break;
                        }
                    }
                    (case.next_line, case.tries) = (case.next_line + 1, 0);
                }
                if is_due {
                    let time = now.uptime.0.as_micros() as u64;
                    let report = check.run(case, Trigger::Timer, time, round == Round::Timed);
                    if report.is_some() {
                        case.record.mark_known();
                    }
                    let readings = report.into_iter().flat_map(|report| report.readings);
                    let own = readings.filter(|reading| reading.process.is_none());
                    case.readings = own.map(|reading| (reading.name, reading.value)).collect();
                }
            }
        }
    }

    pub fn clear(&mut self, device: &DeviceId, now: Now) {
        let cases = self.cases.get_mut(device).into_iter().flat_map(BTreeMap::values_mut);
        cases.for_each(|case| case.record.clear(now.time));
    }

    /// Passes over what a successful reset has logged, and tells the plugins of the reset.
    pub fn note_reset(&mut self, inventory: &Inventory, reach: &Reach) {
        for (_, device) in reach.within(inventory) {
            for case in self.cases.get_mut(&device.id).into_iter().flat_map(BTreeMap::values_mut) {
                (case.next_line, case.tries) = (self.log.len(), 0);
                case.record.count_reset();
            }
        }
    }

    /// Gives a device a fault that is the host's own, and that only `clear` ends.
    pub fn condemn(&mut self, device: &DeviceId, source: &str, verdict: Verdict, now: Now) {
        let case = self.cases.entry(device.clone()).or_default().entry(source.into()).or_default();
        let report = Report { verdict: Some(verdict), ..Default::default() };
        case.record.record_check(&report, false, 0, now.time);
    }

    /// Each source's record of a device.
    pub fn records(&self, id: &DeviceId) -> impl Iterator<Item = (&str, &HealthRecord)> + Clone {
        let cases = self.cases.get(id).into_iter().flatten();
        cases.map(|(source, case)| (source.as_str(), &case.record))
    }

    /// A device's own health, or its card's if that is worse.
    fn verdicts(&self, inventory: &Inventory, at: usize) -> Health {
        let of = |at| Health::of(inventory.plugin(at), self.records(&inventory.devices()[at].id));
        let card = inventory.devices()[at].parent.as_ref().and_then(|id| inventory.position(id));
        let own = of(at);
        card.map(of).filter(|card| card.condition > own.condition).unwrap_or(own)
    }

    /// As `hostler status` shows it: a device that its plugin withholds is unhealthy.
    pub fn health(&self, inventory: &Inventory, at: usize) -> Health {
        let (health, device) = (self.verdicts(inventory, at), &inventory.devices()[at]);
        let is_card = inventory.devices().iter().any(|it| it.parent.as_ref() == Some(&device.id));
        if device.withheld.is_none() || is_card || health.condition == Condition::Unhealthy {
            return health;
        }
        let reason = device.withheld.clone();
        Health { condition: Condition::Unhealthy, reason, ..Default::default() }
    }

    pub fn availability(&self, inventory: &Inventory, at: usize) -> Availability {
        let Health { condition, reason, .. } = self.verdicts(inventory, at);
        match (condition, &inventory.devices()[at].withheld) {
            (Condition::Unhealthy, _) => Availability::Unhealthy(reason.unwrap_or_default()),
            (_, Some(why)) => Availability::Withheld(why.clone()),
            (Condition::Healthy, None) => Availability::Ready,
            _ => Availability::Degraded,
        }
    }

    /// If two plugins report the same reading, that of the device's own plugin wins.
    pub fn readings(&self, inventory: &Inventory) -> Readings {
        let of = |(at, device): (usize, &Device)| {
            let mut cases = Vec::from_iter(self.cases.get(&device.id).into_iter().flatten());
            cases.sort_by_key(|(source, _)| *source == inventory.plugin(at));
            cases.into_iter().flat_map(|(_, case)| case.readings.clone()).collect()
        };
        inventory.devices().iter().enumerate().map(of).collect()
    }

    pub fn fail_clean_up(&mut self, device: &DeviceId, why: &str, now: Now) {
        let reason = format!("it was not cleaned: {why}");
        let verdict = Verdict::new(Condition::Unhealthy, reason, Remedy::Reset);
        self.condemn(device, Health::CLEAN_UP, verdict, now);
    }
}

struct Check<'a> {
    checker: &'a mut HealthChecker,
    device: &'a Device,
    trace: &'a Trace,
    clean_checks: u32,
    now: Now,
}

impl Check<'_> {
    /// Returns `None` if the call failed.
    fn run(&mut self, case: &mut Case, trigger: Trigger, time: u64, timed: bool) -> Option<Report> {
        let record = &mut case.record;
        let maintenances = record.maintenances(0);
        let occasion = Occasion { trigger, time, boot: "scenario".into(), maintenances };
        match self.checker.check(self.device, &occasion, record.worst_verdict(), &record.state) {
            Ok(report) => {
                record.record_check(&report, timed, self.clean_checks, self.now.time);
                let events = report.events.iter().map(|it| (self.device.label(), it.clone()));
                self.trace.entries().events.extend(events);
                Some(report)
            }
            Err(error) => {
                record.fail(error.to_string(), self.now.time);
                self.trace.fail(error);
                None
            }
        }
    }
}
