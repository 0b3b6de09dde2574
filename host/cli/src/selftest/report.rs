//! The self-test's report. Private details are redacted from every text that enters it.

use std::collections::BTreeMap;

use hostler_api::{Device, Status};
use hostler_core::{Isolation, bytes, printable};
use hostler_sim::Identity;
use serde::Serialize;

use super::bandwidth::{self, Measured};
use super::comparison;
use crate::output::{self, counted, one_line};
use crate::screen::{BAD, GOOD, Screen, WARN};

/// Each text is cut to this length, because a daemon's log can be long.
const MAX_TEXT_BYTES: usize = 2000;

/// The result of a step that may fail or be skipped.
pub type Checked<T> = Result<T, NotPassed>;
/// A check that passed says what it saw.
pub type Outcome = Checked<String>;

#[derive(Clone, Debug, PartialEq)]
pub enum NotPassed {
    Failed(String),
    /// It could not be checked.
    Skipped(String),
}

pub fn fail<T>(what: impl Into<String>) -> Checked<T> {
    Err(NotPassed::Failed(what.into()))
}

pub fn skip<T>(why: impl Into<String>) -> Checked<T> {
    Err(NotPassed::Skipped(why.into()))
}

impl<E: Into<anyhow::Error>> From<E> for NotPassed {
    fn from(error: E) -> Self {
        Self::Failed(format!("{:#}", error.into()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed,
    #[default]
    Inconclusive,
}

impl Verdict {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Passed => 0,
            Self::Failed => 1,
            Self::Inconclusive => 3,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum CheckResult {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Check {
    plugin: Option<String>,
    name: &'static str,
    outcome: CheckResult,
    text: String,
}

#[derive(Serialize)]
struct DeviceSummary {
    label: String,
    plugin: String,
    class: String,
    model: String,
    pci: Option<String>,
    memory: Option<i64>,
    health: String,
    reason: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Report {
    verdict: Verdict,
    simulation: Option<String>,
    /// `installed` or `private`.
    daemon: &'static str,
    isolation: Option<Isolation>,
    versions: BTreeMap<String, String>,
    devices: Vec<DeviceSummary>,
    /// What the plugins have to say, such as why they found nothing.
    notes: Vec<String>,
    checks: Vec<Check>,
    bandwidth: Vec<Measured>,
    /// Open questions about these devices that cannot be tested without changing the node.
    not_attempted: Vec<&'static str>,
    #[serde(skip)]
    identity: Identity,
    /// Words that describe the devices. They are never redacted, even if the host or a user has the
    /// same name.
    #[serde(skip)]
    hardware: Vec<String>,
    /// Each device's id and label, with the longest id first.
    #[serde(skip)]
    labels: Vec<(String, String)>,
    /// What has been printed so far, unless the report is JSON.
    #[serde(skip)]
    printed: Option<String>,
}

impl Report {
    pub fn new(as_text: bool) -> Self {
        let identity = Identity::of_this_machine();
        let mut report = Self { identity, printed: as_text.then(String::new), ..Self::default() };
        let system = rustix::system::uname();
        let linux = [system.release(), system.machine()].map(|it| it.to_string_lossy()).join(" ");
        let ours = env!("CARGO_PKG_VERSION").into();
        report.versions =
            [("hostler".into(), ours), ("linux".into(), report.redact(&linux))].into();
        report
    }

    pub fn begin(&mut self, daemon: &'static str, simulation: Option<&str>) {
        self.daemon = daemon;
        // A file's folders may name its owner.
        self.simulation = simulation.and_then(|it| it.rsplit('/').next()).map(|it| self.redact(it));
        let node = self.simulation.as_ref().map(|node| format!("the SIMULATED node {node}"));
        let through = if daemon == "private" { "a private" } else { "the installed" };
        let node = node.unwrap_or("this node".into());
        self.emit(&format!("Testing Hostler on {node}, through {through} daemon."));
    }

    pub fn describe(&mut self, status: &Status) {
        let occupants = status.devices.iter().flat_map(|device| &device.occupants);
        let users = status.leases.iter().map(|lease| lease.user.clone());
        self.identity.users.extend(users.chain(occupants.filter_map(|it| it.user.clone())));
        for device in &status.devices {
            let Device { id, label, resource, class, model, plugin, .. } = device;
            self.hardware.extend([resource, class, model, plugin].map(String::clone));
            self.labels.push((id.to_string(), label.clone()));
        }
        self.labels.sort_by_key(|(id, _)| std::cmp::Reverse(id.len()));

        self.isolation = Some(status.isolation);
        self.versions.insert("daemon".into(), status.version.clone());
        for device in &status.devices {
            if let Some(version) = comparison::text(device, "driver-version") {
                self.versions.insert(format!("{} driver", device.plugin), self.redact(version));
            }
        }
        let versions = self.versions.iter().map(|(what, version)| format!("{what} {version}"));
        self.emit(&format!("Versions: {}.", Vec::from_iter(versions).join(", ")));
        let isolation = format!("Leases are {}: {}.", status.isolation, status.isolation_reason);
        self.emit(&self.redact(&isolation));
        self.devices = status.devices.iter().map(|device| self.list(device)).collect();
        for line in Vec::from_iter(self.devices.iter().map(DeviceSummary::line)) {
            self.emit(&line);
        }
    }

    fn list(&self, device: &Device) -> DeviceSummary {
        DeviceSummary {
            label: device.label.clone(),
            plugin: device.plugin.clone(),
            class: device.class.clone(),
            model: self.redact(&device.model),
            pci: device.pci.clone(),
            memory: comparison::integer(device, "memory"),
            health: device.health.to_string(),
            reason: device.reason.as_ref().map(|reason| self.redact(reason)),
        }
    }

    pub fn note(&mut self, note: &str) {
        let note = self.redact(note);
        self.emit(&format!("Note from {note}"));
        self.notes.push(note);
    }

    /// A check that is about no plugin's devices cannot make the self-test pass.
    pub fn add(&mut self, plugin: Option<&str>, name: &'static str, outcome: Outcome) {
        let (outcome, word, style, text) = match outcome {
            Ok(text) => (CheckResult::Passed, "ok", GOOD, text),
            Err(NotPassed::Failed(text)) => (CheckResult::Failed, "FAIL", BAD, text),
            Err(NotPassed::Skipped(text)) => (CheckResult::Skipped, "skip", WARN, text),
        };
        let text = self.redact(&text);
        if self.checks.is_empty() {
            self.emit("");
        }
        if let Some(printed) = &mut self.printed {
            let title = plugin.map_or(name.into(), |plugin| format!("{plugin} {name}"));
            let line = format!("{title}: {text}");
            *printed += &format!("{word:5} {}\n", printable(&line));
            // The report's file still gets the line if stdout is closed.
            let _ = output::print(&Screen::of_stdout().labelled(word, style, &line));
        }
        self.checks.push(Check { plugin: plugin.map(String::from), name, outcome, text });
    }

    /// Whether the latest check of this name has passed.
    pub fn has_passed(&self, plugin: &str, name: &str) -> bool {
        let is_it = |it: &&Check| it.plugin.as_deref() == Some(plugin) && it.name == name;
        self.checks.iter().rfind(is_it).is_some_and(|it| matches!(it.outcome, CheckResult::Passed))
    }

    pub fn add_bandwidth(&mut self, measured: Measured) {
        self.bandwidth.push(measured);
    }

    pub fn bandwidth(&self) -> &[Measured] {
        &self.bandwidth
    }

    pub fn not_attempted(&mut self, questions: &[&'static str]) {
        self.not_attempted.extend(questions);
    }

    pub fn verdict(&self) -> Verdict {
        // That a NIC can be leased says nothing about the accelerators beside it.
        let only_nics = self.devices.iter().all(|device| device.class == "nic");
        let counts = |check: &Check| {
            let mut devices = self.devices.iter().filter(|it| only_nics || it.class != "nic");
            check.outcome == CheckResult::Passed
                && devices.any(|device| Some(&device.plugin) == check.plugin.as_ref())
        };
        if self.checks.iter().any(|check| check.outcome == CheckResult::Failed) {
            Verdict::Failed
        } else if self.checks.iter().any(counts) {
            Verdict::Passed
        } else {
            Verdict::Inconclusive
        }
    }

    /// Prints the end of the report, and returns all of it.
    pub fn finish(&mut self) -> anyhow::Result<String> {
        self.verdict = self.verdict();
        if !self.bandwidth.is_empty() {
            self.emit("");
            self.emit("Bandwidth in GB/s, in one direction:");
            bandwidth::lines(&self.bandwidth).iter().for_each(|line| self.emit(line));
        }
        if !self.not_attempted.is_empty() {
            self.emit("");
            self.emit("Not attempted, since it would change the node or needs a toolkit:");
        }
        for question in self.not_attempted.clone() {
            self.emit(&format!("- {question}"));
        }
        let count = |mark| self.checks.iter().filter(|check| check.outcome == mark).count();
        let [passed, failed, skipped] =
            [CheckResult::Passed, CheckResult::Failed, CheckResult::Skipped].map(count);
        let head = match self.verdict {
            Verdict::Passed => "PASSED",
            Verdict::Failed => "FAILED",
            Verdict::Inconclusive => "INCONCLUSIVE, since no accelerator could be checked",
        };
        let place = if self.simulation.is_some() { " (SIMULATED hardware)" } else { "" };
        self.emit("");
        let passed = counted(passed, "check");
        self.emit(&format!("{head}{place}: {passed} passed, {failed} failed, {skipped} skipped."));
        if let Some(printed) = &self.printed {
            return Ok(printed.clone());
        }
        let json = serde_json::to_string_pretty(self)? + "\n";
        output::print(&json).map(|()| json)
    }

    fn emit(&mut self, line: &str) {
        if let Some(printed) = &mut self.printed {
            *printed += &format!("{}\n", printable(line));
            let _ = output::print(&Screen::of_stdout().sentence(line));
        }
    }

    fn redact(&self, text: &str) -> String {
        let mut text = one_line(text);
        for (id, label) in &self.labels {
            text = text.replace(id, label);
        }
        let hardware = Vec::from_iter(self.hardware.iter().map(String::as_str));
        let mut text = self.identity.redact(&text, &hardware);
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text
    }
}

impl DeviceSummary {
    fn line(&self) -> String {
        let mut parts = vec![self.model.clone()];
        parts.extend(self.memory.map(|size| bytes(size.unsigned_abs())));
        parts.extend(self.pci.clone());
        let reason = self.reason.as_ref().map(|reason| format!(" ({reason})"));
        parts.push(format!("{}{}", self.health, reason.unwrap_or_default()));
        parts.retain(|part| !part.is_empty());
        format!("  {}: {}", self.label, parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(classes: &[(&str, &str)], checks: &[(Option<&str>, Outcome)]) -> Verdict {
        let mut report = Report::new(false);
        for (plugin, class) in classes {
            report.devices.push(DeviceSummary {
                label: String::new(),
                plugin: plugin.to_string(),
                class: class.to_string(),
                model: String::new(),
                pci: None,
                memory: None,
                health: String::new(),
                reason: None,
            });
        }
        checks.iter().for_each(|(plugin, outcome)| report.add(*plugin, "a", outcome.clone()));
        report.verdict()
    }

    #[test]
    fn it_passes_only_if_an_accelerator_was_checked_and_nothing_failed() {
        let (gpu, nic, ok) = (("acme", "gpu"), ("rdma", "nic"), || Ok(String::new()));
        assert_eq!(verdict(&[gpu], &[(Some("acme"), ok())]), Verdict::Passed);
        assert_eq!(verdict(&[nic], &[(Some("rdma"), ok())]), Verdict::Passed);
        assert_eq!(verdict(&[gpu], &[(Some("acme"), ok()), (None, fail(""))]), Verdict::Failed);
        let beside = [(Some("acme"), skip("")), (Some("rdma"), ok()), (None, ok())];
        assert_eq!(verdict(&[gpu, nic], &beside), Verdict::Inconclusive);
        assert_eq!(verdict(&[], &[(None, ok())]), Verdict::Inconclusive);
    }
}
