//! The results of testing a plugin, as text and as JSON.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use hostler_api::Calls;
use hostler_core::{Condition, Device, Findings, Reading, and_list};
use hostler_sandbox::{CallError, Fault, Plugin, PluginStatus};
use serde::Serialize;

use super::log::Line;
use crate::output::{joined_or_dash, lines, or_dash, table};

#[derive(Default, Serialize)]
pub struct Report {
    pub name: String,
    version: String,
    digest: String,
    simulation: Option<String>,
    passed: bool,
    #[serde(flatten)]
    pub found: Findings,
    pub environments: Vec<Environment>,
    pub health: Vec<HealthResult>,
    /// Which devices the policy was offered.
    pub placed_on: Option<String>,
    /// The answer to the first request of each kind.
    pub placements: Vec<Placement>,
    /// The ranking of the first queue for which the policy answered.
    pub ranking: Option<Queue>,
    /// What an admission plugin said to each made-up request.
    pub admissions: Vec<Admission>,
    log: Vec<Line>,
    denied: Vec<String>,
    calls: Vec<Calls>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Environment {
    pub job: String,
    pub isolated: bool,
    /// `None` removes a variable.
    pub variables: BTreeMap<String, Option<String>>,
}

#[derive(Serialize)]
pub struct HealthResult {
    device: String,
    id: String,
    verdict: Option<hostler_core::Verdict>,
    readings: Vec<Reading>,
    events: Vec<String>,
    state_bytes: usize,
}

#[derive(Serialize)]
pub struct Placement {
    pub request: String,
    pub devices: Vec<String>,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Admission {
    pub request: String,
    pub decision: String,
}

#[derive(Serialize)]
pub struct Queue {
    pub about: String,
    pub turns: Vec<Turn>,
}

#[derive(Serialize)]
pub struct Turn {
    pub waiter: usize,
    pub request: String,
    pub reason: String,
}

#[derive(Serialize)]
struct Check {
    name: String,
    #[serde(flatten)]
    verdict: Verdict,
}

#[derive(Serialize)]
#[serde(tag = "result", rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Failed { problem: String, help: &'static str },
    NotTried { why: String },
}

impl Verdict {
    pub fn failed(problem: impl Display, help: &'static str) -> Self {
        Self::Failed { problem: problem.to_string(), help }
    }

    /// Fails with the first problem, if there is any.
    pub fn unless(problems: &[String], help: &'static str) -> Self {
        match problems {
            [] => Self::Passed,
            [only] => Self::failed(only, help),
            [first, rest @ ..] => Self::failed(format!("{first} (and {} more)", rest.len()), help),
        }
    }

    /// The verdict on a call that failed. `help` is used unless the plugin crashed or hit a limit.
    pub fn of_call(asked: &str, error: &CallError, help: &'static str) -> Self {
        let help = match error.fault {
            Fault::Quarantined { .. } => {
                return Self::NotTried { why: "earlier failures have quarantined it".into() };
            }
            Fault::Crashed(_) => "return an error instead of panicking",
            Fault::Limit(_) => {
                "do less in this call; docs/plugin-authors/plugins.md lists the limits"
            }
            _ => help,
        };
        Self::failed(format!("{asked}: {}", error.fault), help)
    }
}

impl Report {
    pub fn new(plugin: &Plugin, simulation: Option<String>) -> Self {
        let (name, version) = (plugin.manifest().name.clone(), plugin.manifest().version.clone());
        Self { name, version, digest: plugin.digest().into(), simulation, ..Self::default() }
    }

    pub fn check(&mut self, name: &str, verdict: Verdict) {
        self.checks.push(Check { name: name.into(), verdict });
    }

    pub fn finish(&mut self, status: PluginStatus, log: Vec<Line>) {
        let micros = |time: Duration| time.as_micros() as u64;
        let calls = status.calls.into_iter().map(|(function, calls)| Calls {
            function: function.into(),
            count: calls.count,
            failures: calls.failures,
            mean_us: micros(calls.time) / calls.count.max(1),
            max_us: micros(calls.longest),
        });
        (self.calls, self.denied, self.log) = (calls.collect(), status.denied, log);
        self.passed = self.failed().is_empty();
    }

    /// The names of the checks that failed, in quotes.
    pub fn failed(&self) -> Vec<String> {
        let failed = self.checks.iter().filter(|c| matches!(c.verdict, Verdict::Failed { .. }));
        failed.map(|check| format!("{:?}", check.name)).collect()
    }

    pub fn text(&self) -> anyhow::Result<String> {
        let node = match &self.simulation {
            Some(node) => format!("the simulated node {node}"),
            None => "this machine".into(),
        };
        let mut parts = vec![lines([format!("{} {} on {node}", self.name, self.version)])];
        parts.push(self.findings()?);
        parts.push(section("Environments", self.environments.iter().map(Environment::line)));
        parts.push(section("Health", self.health.iter().map(HealthResult::line)));
        let placed = format!("Placements on {}", or_dash(self.placed_on.as_ref()));
        let choice =
            |p: &Placement| format!("{}: {} ({})", p.request, and_list(&p.devices), p.reason);
        parts.push(section(&placed, self.placements.iter().map(choice)));
        if let Some(Queue { about, turns }) = &self.ranking {
            parts.push(section(&format!("Ranking for {about}"), turns.iter().map(Turn::line)));
        }
        let decided = |it: &Admission| format!("{}: {}", it.request, it.decision);
        parts.push(section("Admission", self.admissions.iter().map(decided)));
        parts.push(section("Log", self.log.iter().map(|l| format!("{:<6}{}", l.level, l.message))));
        parts.push(section("Denied", self.denied.iter().cloned()));
        if !self.calls.is_empty() {
            let row = |calls: &Calls| {
                let time = |micros| format!("{:.2} ms", micros as f64 / 1000.0);
                let Calls { function, count, mean_us, max_us, .. } = calls.clone();
                [function, count.to_string(), time(mean_us), time(max_us)]
            };
            parts.push(table(["CALL", "TIMES", "MEAN", "LONGEST"], self.calls.iter().map(row))?);
        }
        parts.push(lines(self.checks.iter().flat_map(Check::lines)));
        parts.retain(|part| !part.is_empty());
        Ok(parts.join("\n"))
    }

    fn findings(&self) -> anyhow::Result<String> {
        let Findings { devices, links, notes, .. } = &self.found;
        let row = |device: &Device| {
            let Device { resource, model, pci, numa_node, nodes, id, .. } = device.clone();
            let names = nodes.iter().filter_map(|node| node.path.file_name()?.to_str());
            let nodes = joined_or_dash(names.map(String::from), ",");
            [
                device.label(),
                id.to_string(),
                resource,
                model,
                or_dash(pci),
                or_dash(numa_node),
                nodes,
            ]
        };
        let heading = ["DEVICE", "ID", "RESOURCE", "MODEL", "PCI", "NUMA", "NODES"];
        let mut text = String::new();
        if !devices.is_empty() {
            text = table(heading, devices.iter().map(row))?;
        }
        let mut kinds: BTreeMap<&str, usize> = BTreeMap::new();
        links.iter().for_each(|link| *kinds.entry(&link.kind).or_default() += 1);
        let kinds = and_list(kinds.iter().map(|(kind, count)| format!("{count} {kind}")));
        let linked = (!links.is_empty()).then(|| format!("links: {kinds}"));
        let withheld =
            |d: &Device| Some(format!("{} is withheld: {}", d.label(), d.withheld.as_ref()?));
        let notes = notes.iter().map(|note| format!("note: {note}"));
        Ok(text
            + &lines(linked.into_iter().chain(devices.iter().filter_map(withheld)).chain(notes)))
    }
}

impl Environment {
    fn line(&self) -> String {
        let each = self.variables.iter().map(|(name, value)| match value {
            Some(value) => format!("{name}={value}"),
            None => format!("(unset {name})"),
        });
        let set = Some(Vec::from_iter(each).join(" ")).filter(|set| !set.is_empty());
        let isolation = if self.isolated { "isolated" } else { "advisory" };
        format!("{}, {isolation}: {}", self.job, set.as_deref().unwrap_or("no variables"))
    }
}

impl HealthResult {
    pub fn new(device: &Device, report: hostler_core::Report) -> Self {
        let hostler_core::Report { verdict, readings, events, state, .. } = report;
        let (device, id) = (device.label(), device.id.to_string());
        Self { device, id, verdict, readings, events, state_bytes: state.len() }
    }

    fn line(&self) -> String {
        let verdict = match &self.verdict {
            None => "no verdict".into(),
            Some(verdict) if verdict.condition == Condition::Healthy => "healthy".into(),
            Some(verdict) => format!("{} ({})", verdict.condition, verdict.reason),
        };
        let readings = self.readings.iter().map(|Reading { name, value, process }| match process {
            Some(pid) => format!("{name} {value} (process {pid})"),
            None => format!("{name} {value}"),
        });
        let mut parts = vec![verdict, Vec::from_iter(readings).join(", ")];
        parts.extend(self.events.iter().map(|event| format!("event: {event}")));
        parts.retain(|part| !part.is_empty());
        format!("{}: {}", self.device, parts.join("; "))
    }
}

impl Turn {
    fn line(&self) -> String {
        let Self { waiter, request, reason } = self;
        let why = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
        format!("waiter {waiter}: {request}{why}")
    }
}

impl Check {
    fn lines(&self) -> Vec<String> {
        let name = &self.name;
        match &self.verdict {
            Verdict::Passed => vec![format!("ok         {name}")],
            Verdict::NotTried { why } => vec![format!("not tried  {name}: {why}")],
            Verdict::Failed { problem, help } => {
                vec![format!("FAILED     {name}: {problem}"), format!("           help: {help}")]
            }
        }
    }
}

/// A section without items is omitted.
fn section(heading: &str, items: impl Iterator<Item = String>) -> String {
    let items = lines(items.map(|item| format!("  {item}")));
    if items.is_empty() { items } else { lines([heading.into()]) + &items }
}
