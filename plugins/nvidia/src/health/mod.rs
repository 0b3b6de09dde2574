//! Judges a card or a MIG instance.
//!
//! A fault of a whole card is reported for the card alone, and the host passes it to the instances.

mod action;
mod catalogue;
mod ecc;
mod fault;
mod line;
mod notes;
mod nvlinks;
mod readings;
mod reported;
mod signs;
mod sxid;
mod xid;

use hostler_sdk::health::{Occasion, Report, Trigger, Verdict};
use hostler_sdk::nvml::{self, Gpu, Snapshot};
use hostler_sdk::{Attribute, Attributes, Device, Result};

pub use action::Action;
use action::Finding;
pub use fault::Fault;
use notes::{Epoch, Held, Notes};

use crate::settings::Settings;
use crate::usage::Seen;
use crate::{fabric_manager, reset};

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
        Some(mut report) => {
            let has_bad_switch =
                check.notes.standing.iter().any(|it| matches!(it.fault, Fault::Sxid(..)));
            if has_bad_switch && let Some(verdict) = &mut report.verdict {
                verdict.attributes.push(Attribute::new(reset::FABRIC, true));
            }
            Report { state: check.notes.write(), ..report }
        }
        None => Report { state: state.into(), ..Report::new(None) },
    })
}

impl Check<'_> {
    fn on_timer(&mut self) -> Result<Report> {
        let snapshot = nvml::latest().map_err(crate::explain)?;
        let reworded = self.date_standing();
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
            if !is_card {
                return Ok(Report::new(None));
            }
            if action.lasts() {
                self.notes.hold(action, self.epoch);
            }
            return Ok(Report::new(action.verdict(&reason)));
        }

        let persistent = signs::is_persistent(seen.gpu);
        let kept_up = std::mem::replace(&mut self.notes.persistent, persistent) && persistent;
        let mut findings =
            if is_card { self.examine(seen.gpu, &snapshot, kept_up) } else { Vec::new() };
        let clean = self.notes.answers.bad_checks == 0
            && findings.iter().all(|finding| finding.action < Action::Withhold);
        self.look_for_reset(seen.attributes, persistent);
        self.follow_signs(&seen.gpu.attributes, kept_up);
        findings.extend(self.standing(clean));

        let fixed = self.update_held(&findings, seen.attributes, reworded);
        let verdict =
            gravest(findings.iter()).and_then(|worst| worst.action.verdict(&worst.reason));
        let report = Report::new(verdict.unwrap_or_else(Verdict::healthy));
        let mut report = Report { fixed, readings: seen.readings(), ..report };
        if is_card {
            let part = nvlinks::part_up(seen.gpu, &self.notes.wiring, &snapshot);
            report.measure("fabric-links-up", part);
        }
        Ok(report)
    }

    /// What the snapshot shows to be wrong with a card. It is `kept_up` if persistence mode was on
    /// at the last check, and still is.
    fn examine(&mut self, gpu: &Gpu, snapshot: &Snapshot, kept_up: bool) -> Vec<Finding> {
        let (notes, attributes) = (&mut self.notes, &gpu.attributes);
        notes.wiring.learn(gpu, snapshot);
        let mut findings = signs::declared(attributes);
        // Discovery withholds a GPU that lacks its fabric manager, and the rest follows from that.
        if fabric_manager::obstacle(gpu, snapshot).is_none() {
            findings.extend(signs::fabric(gpu));
            findings.extend(nvlinks::missing(gpu, &notes.wiring, snapshot));
        }
        findings.extend(ecc::uncorrected(attributes, notes, self.epoch, kept_up));
        findings.extend(readings::failing(gpu, &mut notes.answers));
        findings.extend(ecc::storm(attributes, &mut notes.corrected, self.time));
        let seconds = self.settings.throttle_seconds;
        findings.extend(signs::throttling(attributes, notes, self.time, seconds));
        findings
    }

    /// Whether the host should drop the lasting fault that it holds. A milder one may take its
    /// place, or the same one with a `reworded` reason.
    fn update_held(&mut self, findings: &[Finding], gpu: &[Attribute], reworded: bool) -> bool {
        let worst = gravest(findings.iter().filter(|finding| finding.action.lasts()));
        let action = worst.map_or(Action::Ignore, |worst| worst.action);
        // A report has one verdict, so the host would be left without the milder, lasting one.
        if worst.is_some() && findings.iter().any(|finding| finding.action > action) {
            return false;
        }
        let held = self.notes.held.as_ref().filter(|held| held.action > action);
        // A reading that has gone missing shows nothing.
        let unproven = |held: &Held| {
            held.epoch == self.epoch
                && held.evidence.as_ref().is_some_and(|name| gpu.value(name).is_none())
        };
        if held.is_some_and(unproven) {
            return false;
        }
        let fixed = held.is_some() || reworded;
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
