//! `hostler plugin test --scenario`: tells a plugin a story on a simulated node, and compares what
//! happens with what the story expects.

mod changes;
mod expect;
mod health;
mod jobs;
mod node;
mod script;
mod trace;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail, ensure};
use hostler_api::SimFault;
use hostler_daemon::Workbench;
use hostler_engine::plugins::Policies;
use hostler_engine::settings::Settings;
use hostler_sandbox::BUNDLED;
use jiff::civil::{DateTime, date};
use jiff::tz::TimeZone;
use serde::Serialize;

use self::health::Round;
use self::node::Node;
use self::script::{Command, Effect, Script};
use super::{Flags, log};
use crate::output::{self, counted};
use crate::plugin::inspect;

/// A Monday at noon.
const USUAL_START: DateTime = date(2024, 1, 1).at(12, 0, 0, 0);

#[derive(Serialize)]
struct Outcome {
    file: PathBuf,
    passed: bool,
    /// How many were met.
    expectations: usize,
    /// Where it failed, unless that is the file as a whole.
    line: Option<usize>,
    problem: Option<String>,
    log: Vec<log::Line>,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let name = inspect::read(&flags.file)?.manifest().name.clone();
    // A mistake in any file is found before the plugin is compiled.
    let scripts = flags.scenario.iter().map(|file| Script::read(file));
    let scripts = scripts.collect::<anyhow::Result<Vec<_>>>()?;
    let bench = flags.node.open()?;
    let mut outcomes = Vec::new();
    for script in &scripts {
        let mut progress = Progress { line: None, expectations: 0 };
        let (result, log) = log::collect(&name, || play(flags, &bench, script, &mut progress));
        let problem = result.err().map(|error| format!("{error:#}"));
        outcomes.push(Outcome {
            file: script.file.clone(),
            passed: problem.is_none(),
            expectations: progress.expectations,
            line: if problem.is_some() { progress.line } else { None },
            problem,
            log,
        });
    }
    let failed = outcomes.iter().filter(|outcome| !outcome.passed).count();
    if flags.format.json {
        output::json(&serde_json::json!({ "passed": failed == 0, "scenarios": outcomes }))?;
    } else {
        let each = outcomes.iter().zip(&scripts).flat_map(|(it, script)| it.lines(script));
        output::print(&output::lines(each))?;
    }
    ensure!(failed == 0, "{name} failed {failed} of {}", counted(outcomes.len(), "scenario"));
    Ok(())
}

impl Outcome {
    fn lines(&self, script: &Script) -> Vec<String> {
        let file = self.file.display();
        let Some(problem) = &self.problem else {
            return vec![format!("ok      {file}: {}", counted(self.expectations, "expectation"))];
        };
        let typed = script.lines.iter().find(|line| Some(line.number) == self.line);
        let place = self.line.map_or(file.to_string(), |line| script.place(line));
        let typed = typed.map(|line| format!(": {}", line.text)).unwrap_or_default();
        let latest = self.log.iter().rev().take(10).rev();
        let log = latest.map(|line| format!("  log: {:<6}{}", line.level, line.message));
        let details = problem.lines().map(|line| format!("  {}", line.trim_start()));
        [format!("FAILED  {place}{typed}")].into_iter().chain(details).chain(log).collect()
    }
}

struct Progress {
    line: Option<usize>,
    expectations: usize,
}

/// Stops at the first line that fails.
fn play(
    flags: &Flags,
    bench: &Workbench,
    script: &Script,
    progress: &mut Progress,
) -> anyhow::Result<()> {
    let starts =
        SystemTime::try_from(TimeZone::UTC.to_timestamp(script.starts.unwrap_or(USUAL_START))?)?;
    progress.line = script.node.as_ref().map(|(line, _)| *line);
    let simulated = flags.node.simulated(node_of(script))?;
    progress.line = None;
    let bench = bench.variant(&script.file, &script.config, simulated)?;
    let source = inspect::read(&flags.file)?;
    let tested = &source.manifest().name;
    if let Some(name) = unknown_plugin(bench.settings(), tested) {
        progress.line =
            script.config.lines().position(|line| line.contains(&name)).map(|at| at + 1);
        bail!("a scenario has no plugin {name}, only {tested} and the bundled ones");
    }
    let mut node = Node::start(bench, source, starts)?;
    let mut watch = Watch::default();
    watch.note(&node);
    let mut last_action = None;
    for line in &script.lines {
        if let Command::Expect(expectation) = &line.command {
            progress.line = Some(line.number);
            node.expect(expectation).map_err(|error| with_failures(&node, error))?;
            progress.expectations += 1;
            continue;
        }
        progress.line = last_action;
        require_no_failures(&node)?;
        *node.trace.entries() = Default::default();
        (progress.line, last_action) = (Some(line.number), Some(line.number));
        act(&mut node, &line.command).map_err(|error| with_failures(&node, error))?;
        watch.note(&node);
    }
    progress.line = last_action;
    require_no_failures(&node)
}

/// A misspelt name would set nothing, and the scenario might pass without trying what it means to.
fn unknown_plugin(settings: &Settings, tested: &str) -> Option<String> {
    let (scheduling, queues) = (&settings.scheduling, settings.queues());
    let named = settings.plugins.keys().chain([&scheduling.placement, &scheduling.ordering]);
    let named = named.chain(&scheduling.admission).chain(&scheduling.user_placements);
    let mut named = named.chain(queues.iter().flat_map(|it| [&it.placement, &it.ordering]));
    let known = Vec::from_iter(BUNDLED.iter().map(|it| it.0).chain([tested, Policies::FIRST_FIT]));
    named.find(|name| !known.contains(&name.as_str())).cloned()
}

/// A node's file or folder is relative to the scenario's. A built-in node's name wins over both.
fn node_of(script: &Script) -> Option<PathBuf> {
    let (_, name) = script.node.as_ref()?;
    let beside = script.file.parent().unwrap_or(Path::new("")).join(name);
    Some(if hostler_sim::Node::is_built_in(name) { name.into() } else { beside })
}

fn act(node: &mut Node, command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Log { line } => {
            node.simulation.log(line)?;
            node.check(Round::NewDevices)
        }
        Command::Write(change) => Ok(node.simulation.write(&change.path, &change.value)?),
        Command::Fault { fault: SimFault::EccStorm, .. } => {
            bail!("that fault follows the real clock; repeat `ecc-corrected` instead")
        }
        Command::Fault { device, fault } => {
            let pci = match node.find(device) {
                Ok((_, found)) => found.pci.clone().context("that device has no PCI address")?,
                // A card that has left the bus is known only by its address.
                Err(_) if hostler_core::PciAddress::is_canonical(device) => device.clone(),
                Err(unknown) => return Err(unknown),
            };
            node.simulation.fault(&pci, hostler_daemon::simulated_fault(*fault))?;
            // The daemon looks for devices when one leaves the bus, or returns.
            node.discover();
            node.check(Round::NewDevices)
        }
        Command::OnAction(Effect::Write(change)) => {
            node.trace.on_action(change.clone());
            Ok(())
        }
        Command::OnReset(Effect::Write(change)) => {
            node.on_reset.push(change.clone());
            Ok(())
        }
        Command::Wait { time } => node.wait(*time),
        Command::Clear { device } => {
            let id = node.find(device)?.1.id.clone();
            node.judges.clear(&id, node.now);
            node.reset_attempts.remove(&id);
            node.waiting_resets.remove(&id);
            node.check(Round::Extra)
        }
        Command::Reset { device } => node.reset(device),
        Command::Partition { device, layout } => node.partition(device, layout),
        Command::Run(run) => node.run_job(run),
        Command::End { job } => node.end_job(job),
        // `Script` and `play` have dealt with these.
        Command::Node { .. }
        | Command::Set { .. }
        | Command::Starts { .. }
        | Command::Expect(_) => Ok(()),
    }
}

/// Finds what the daemon would carry on after: a denied request, and a policy that failed.
#[derive(Default)]
struct Watch {
    denied: Vec<String>,
    policy_failures: u64,
}

impl Watch {
    fn note(&mut self, node: &Node) {
        let (status, name) = (node.tested().status(), &node.tested().manifest().name);
        let is_known =
            |text: &str| node.trace.entries().failures.iter().any(|it| it.contains(text));
        for denied in status.denied.iter().filter(|it| !self.denied.contains(it) && !is_known(it)) {
            node.trace.fail(format!("plugin {name}: {denied}"));
        }
        let calls = ["admit", "set-topology", "place", "order"].map(|it| status.calls.get(it));
        let policy_failures = calls.into_iter().flatten().map(|calls| calls.failures).sum();
        if policy_failures > self.policy_failures {
            let why = status.error.as_deref().unwrap_or("a call as a policy");
            node.trace.fail(format!("plugin {name} failed in {why}"));
        }
        *self = Self { denied: status.denied, policy_failures };
    }
}

fn require_no_failures(node: &Node) -> anyhow::Result<()> {
    let Some(failure) = node.trace.entries().failures.first().cloned() else { return Ok(()) };
    bail!(
        "{failure}\n  help: if that is meant to happen, add `expect failure TEXT` after the action"
    )
}

/// A failed call is often the reason why something else is not as expected.
fn with_failures(node: &Node, error: anyhow::Error) -> anyhow::Error {
    let error = format!("{error:#}");
    let failures = &node.trace.entries().failures;
    let notes = failures.iter().filter(|failure| !error.contains(*failure)).take(3);
    anyhow!("{error}{}", String::from_iter(notes.map(|failure| format!("\n  note: {failure}"))))
}
