//! Judges a card or a MIG instance.
//!
//! A fault of a whole card is reported for the card alone, and the host passes it to the instances.

mod action;
mod notes;
mod signs;
mod xid;

use hostler_sdk::health::{Occasion, Report, Trigger, Verdict};
use hostler_sdk::{Attribute, Attributes, Device, Result, nvml};

pub use action::Action;
use action::Finding;
use notes::{Epoch, Held, Notes, Source, Standing};
use xid::Xid;

use crate::mig::Part;
use crate::settings::Settings;
use crate::usage::Seen;

struct Check<'a> {
    device: &'a Device,
    time: u64,
    epoch: Epoch,
    settings: Settings,
    notes: Notes,
}

pub fn check(device: &Device, occasion: &Occasion, state: &[u8]) -> Result<Report> {
    let epoch = Epoch::of(occasion);
    let notes = Notes::read(state, epoch);
    let mut check = Check { device, time: occasion.time, epoch, settings: Settings::read(), notes };
    let report = match &occasion.trigger {
        Trigger::Timer => Some(check.on_timer()?),
        Trigger::KernelLog(line) => check.on_line(line),
        Trigger::DriverEvent(attributes) => check.on_event(attributes),
    };
    Ok(match report {
        Some(report) => Report { state: check.notes.write(), ..report },
        None => Report { state: state.into(), ..Report::new(None) },
    })
}

impl Check<'_> {
    fn on_line(&mut self, line: &str) -> Option<Report> {
        let (address, xid) = Xid::from_line(line)?;
        let (own, _function) = self.device.pci.as_ref()?.rsplit_once('.')?;
        own.eq_ignore_ascii_case(address).then(|| self.on_xid(&xid, Source::Log))?
    }

    fn on_event(&mut self, attributes: &[Attribute]) -> Option<Report> {
        if let Some(xid) = Xid::from_event(attributes) {
            return self.on_xid(&xid, Source::Event);
        }
        // The count is the card's, whichever instance had the error.
        if attributes.flag("ecc-uncorrected") != Some(true) || self.device.parent.is_some() {
            return None;
        }
        self.notes.ecc_fault = Some(self.epoch);
        self.notes.hold(Action::Reset, self.epoch);
        Some(Report::new(Action::Reset.verdict(signs::UNCORRECTABLE)))
    }

    fn on_xid(&mut self, xid: &Xid, source: Source) -> Option<Report> {
        if !self.answers_for(xid.part) {
            return None;
        }
        let (code, default) = (xid.code, xid.default_action());
        let action = self.settings.action(code, default);
        if code == xid::RECOVERY_ACTION_CHANGED && xid.stated.is_some() {
            self.notes.xids.retain(|standing| standing.code != code);
        }
        if action.lasts() {
            self.notes.stand(Standing { code, default, epoch: self.epoch });
            self.notes.hold(action, self.epoch);
        }
        let mut event = xid::reason(code);
        let mut report = Report::new(action.verdict(&event));
        if self.notes.hear(code, source, self.time) {
            event.extend(xid.pid.map(|pid| format!(" (process {pid})")));
            if action == Action::Ignore {
                event += "; it does not count against the device";
            }
            report.events.push(event);
        }
        Some(report)
    }

    /// A card also answers for an instance that no longer exists, or the fault would be nobody's.
    fn answers_for(&self, part: Part) -> bool {
        let own = Part::of(&self.device.attributes);
        if !own.is_whole() {
            return !part.is_whole() && part.contains(own);
        }
        let is_gone = |snapshot: nvml::Snapshot| {
            let card = Seen::find(&snapshot, self.device);
            card.is_some_and(|card| {
                !card
                    .gpu
                    .instances
                    .iter()
                    .any(|instance| part.contains(Part::of_instance(instance)))
            })
        };
        part.is_whole() || nvml::latest().is_ok_and(is_gone)
    }

    fn on_timer(&mut self) -> Result<Report> {
        let snapshot = nvml::latest().map_err(crate::explain)?;
        let is_card = self.device.parent.is_none();
        let Some(seen) = Seen::find(&snapshot, self.device) else {
            let reason = if is_card {
                signs::failure(&snapshot, self.device.index)
            } else {
                "NVML no longer lists it"
            };
            return Ok(Report::new(Action::Withhold.verdict(reason)));
        };
        if let Some(Finding { action, reason, .. }) = signs::silence(&snapshot, seen.gpu) {
            if is_card && action.lasts() {
                self.notes.hold(action, self.epoch);
            }
            return Ok(Report::new(action.verdict(&reason).filter(|_| is_card)));
        }

        // These find nothing in an instance, whose attributes are only of its memory.
        let mut findings = signs::declared(seen.attributes);
        findings.extend(signs::ecc(seen.attributes, &mut self.notes, self.epoch));
        findings.extend(signs::throttling(
            seen.attributes,
            &mut self.notes,
            self.time,
            self.settings.throttle_seconds,
        ));
        let clean = findings.iter().all(|finding| finding.action < Action::Withhold);
        findings.extend(self.standing_xids(clean));

        let fixed = self.update_held(&findings, seen.attributes);
        let verdict =
            gravest(findings.iter()).and_then(|worst| worst.action.verdict(&worst.reason));
        let report = Report::new(verdict.unwrap_or_else(Verdict::healthy));
        Ok(Report { fixed, readings: seen.readings(), ..report })
    }

    /// One ends with a clean check in a later epoch, or when the settings no longer make it last.
    fn standing_xids(&mut self, clean: bool) -> Vec<Finding> {
        let action = |xid: &Standing| self.settings.action(xid.code, xid.default);
        // Maintenance may have reset the card, but a repair takes at least a reboot.
        let same = |xid: &Standing| match action(xid) {
            Action::Repair => xid.epoch.is_in_boot_of(self.epoch),
            _ => xid.epoch == self.epoch,
        };
        self.notes.xids.retain(|xid| action(xid).lasts() && (same(xid) || !clean));
        let xids = self.notes.xids.iter();
        xids.map(|xid| Finding::new(action(xid), xid::reason(xid.code))).collect()
    }

    /// Whether the lasting fault that the host holds is gone. A milder one may take its place.
    fn update_held(&mut self, findings: &[Finding], attributes: &[Attribute]) -> bool {
        let worst = gravest(findings.iter().filter(|finding| finding.action.lasts()));
        let action = worst.map_or(Action::Ignore, |worst| worst.action);
        let held = self.notes.held.as_ref().filter(|held| held.action > action);
        // A reading that has gone missing shows nothing.
        let unproven = |held: &Held| {
            held.epoch == self.epoch
                && held.evidence.as_ref().is_some_and(|name| attributes.value(name).is_none())
        };
        if held.is_some_and(unproven) {
            return false;
        }
        let fixed = held.is_some();
        self.notes.held = worst.map(|worst| Held {
            action,
            evidence: worst.evidence.map(Into::into),
            epoch: self.epoch,
        });
        fixed
    }
}

/// The first of equals.
fn gravest<'a>(findings: impl Iterator<Item = &'a Finding>) -> Option<&'a Finding> {
    findings.min_by_key(|finding| std::cmp::Reverse(finding.action))
}
