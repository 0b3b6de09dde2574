//! Compares what a scenario expects with what has happened.

use std::collections::BTreeSet;
use std::fmt::Display;

use anyhow::bail;
use hostler_core::{Health, Lease, and_list, span};

use super::node::Node;
use super::script::{Devices, Expectation, JobExpectation, JobState, PartPattern, StepPattern};
use super::trace::Step;
use crate::output::{counted, some_of};

/// How many steps, events or readings a message lists.
const LISTED: usize = 12;

fn compare(is_met: bool, expected: impl Display, actual: impl Display) -> anyhow::Result<()> {
    if !is_met {
        bail!("expected: {expected}\nactual:   {actual}");
    }
    Ok(())
}

fn listed(items: impl IntoIterator<Item = String>, none: &str) -> String {
    let list = some_of(items, LISTED);
    if list.is_empty() { none.into() } else { list }
}

fn containing(text: &Option<String>) -> String {
    text.as_ref().map(|text| format!(", with {text:?} in its reason")).unwrap_or_default()
}

impl Node {
    pub fn expect(&self, expectation: &Expectation) -> anyhow::Result<()> {
        match expectation {
            Expectation::Devices { count } => {
                let labels = self.inventory.devices().iter().map(|device| device.label());
                let actual = format!("{}: {}", labels.len(), listed(labels.clone(), "none"));
                compare(labels.len() == *count, counted(*count, "device"), actual)
            }
            Expectation::Device { device, health, remedy, reason } => {
                let (at, device) = self.find(device)?;
                let is: Health = self.judges.health(&self.inventory, at);
                let is_met = is.condition == *health
                    && (remedy.is_none() || is.remedy == *remedy)
                    && reason.iter().all(|it| is.reason.as_ref().is_some_and(|is| is.contains(it)));
                let words = |condition, remedy: Option<_>| {
                    let remedy = remedy.map(|remedy| format!(", remedy {remedy}"));
                    format!("{} is {condition}{}", device.label(), remedy.unwrap_or_default())
                };
                let by = is.source.map(|plugin| format!(", says {plugin}")).unwrap_or_default();
                let why = is.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                let actual = words(is.condition, is.remedy) + &by + &why;
                compare(is_met, words(*health, *remedy) + &containing(reason), actual)
            }
            Expectation::Reading { device, name, value } => {
                let readings = &self.judges.readings(&self.inventory)[self.find(device)?.0];
                // A plugin's arithmetic may round the last digits.
                let is_near = |is: &f64| (is - value).abs() <= is.abs() * 1e-9;
                let all =
                    readings.iter().filter(|(it, _)| *it == name || !readings.contains_key(name));
                let actual = listed(all.map(|(name, is)| format!("{name} {is}")), "no readings");
                compare(readings.get(name).is_some_and(is_near), format!("{name} {value}"), actual)
            }
            Expectation::Event { device, text } => {
                let (label, events) = (self.find(device)?.1.label(), &self.trace.entries().events);
                let is_met = events.iter().any(|(on, event)| *on == label && event.contains(text));
                let actual = events.iter().map(|(on, event)| format!("{event:?} on {on}"));
                let expected = format!("an event with {text:?} on {label}");
                compare(is_met, expected, listed(actual, "no event since the last action"))
            }
            Expectation::Job(expected) => self.expect_job(expected),
            Expectation::Step(pattern) => self.expect_step(pattern),
            Expectation::NoOtherSteps => {
                let steps = &self.trace.entries().steps;
                let others = steps.iter().filter(|(_, is_expected)| !is_expected);
                let others = listed(others.map(|(step, _)| step.to_string()), "");
                compare(others.is_empty(), "no other steps", others)
            }
            Expectation::Failure { text } => {
                let failures = &mut self.trace.entries().failures;
                let met = failures.extract_if(.., |failure| failure.contains(text)).count();
                let actual = listed(failures.iter().cloned(), "no failure since the last action");
                compare(met > 0, format!("a failure with {text:?}"), actual)
            }
        }
    }

    /// Steps are expected in their order, but some may be left out.
    fn expect_step(&self, pattern: &StepPattern) -> anyhow::Result<()> {
        let label = |name: &String| anyhow::Ok(self.find(name)?.1.label());
        let call = |function, Devices { devices }: &Devices| {
            anyhow::Ok(Step::Call {
                function,
                devices: devices.iter().map(label).collect::<Result<_, _>>()?,
            })
        };
        let part = |function, PartPattern { card, profile, start }: &PartPattern| {
            let arguments = [profile.clone()].into_iter().chain(start.map(|it| it.to_string()));
            anyhow::Ok(Step::Partition {
                function,
                card: label(card)?,
                arguments: arguments.collect(),
            })
        };
        let wanted = match pattern {
            StepPattern::Prepare(devices) => call("prepare", devices)?,
            StepPattern::CleanUp(devices) => call("clean-up", devices)?,
            StepPattern::Reset(devices) => call("reset", devices)?,
            StepPattern::SetSplit { card, split } => {
                let arguments = vec![split.to_string()];
                Step::Partition { function: "set-split", card: label(card)?, arguments }
            }
            StepPattern::Create(pattern) => part("create", pattern)?,
            StepPattern::Remove(pattern) => part("remove", pattern)?,
            StepPattern::Write { device, name, value } => {
                Step::Write { device: label(device)?, name: name.clone(), value: value.clone() }
            }
            StepPattern::Ioctl { device, name, hex } => {
                let hex = hex.clone().unwrap_or_default().to_lowercase();
                Step::Ioctl { device: label(device)?, name: name.clone(), hex }
            }
            StepPattern::Program { command } => Step::Program(command.clone()),
        };
        let steps = &mut self.trace.entries().steps;
        let next = steps.iter().rposition(|(_, is_expected)| *is_expected).map_or(0, |at| at + 1);
        if let Some((_, is_expected)) = steps[next..].iter_mut().find(|(it, _)| it.is_like(&wanted))
        {
            *is_expected = true;
            return Ok(());
        }
        let none = if next == 0 { "no step since the last action" } else { "no further step" };
        compare(false, wanted, listed(steps[next..].iter().map(|(it, _)| it.to_string()), none))
    }

    fn expect_job(&self, expected: &JobExpectation) -> anyhow::Result<()> {
        let JobExpectation { job, state, on, queue, time, reason, variable } = expected;
        let lease = self.job(job)?.as_ref();
        let (is, why) = match lease {
            Err(why) => (JobState::Refused, why.clone()),
            Ok(lease) => match (lease.outcome, &lease.grant) {
                (Some(_), _) => (JobState::Ended, format!("it {}", lease.ending())),
                (None, Some(grant)) => (JobState::Running, grant.reason.clone()),
                (None, None) => (JobState::Waiting, String::new()),
            },
        };
        let notes = lease.into_iter().flat_map(|lease| lease.terms.admission.clone());
        let why =
            Vec::from_iter([why].into_iter().chain(notes).filter(|it| !it.is_empty())).join("; ");
        let is_met = is == *state && reason.iter().all(|text| why.contains(text));
        let actual = format!("job {job} is {is}{}{why}", if why.is_empty() { "" } else { ": " });
        compare(is_met, format!("job {job} is {state}{}", containing(reason)), &actual)?;

        let Ok(lease) = lease else {
            let is_bare = on.is_empty() && queue.is_none() && time.is_none() && variable.is_empty();
            return compare(is_bare, "devices, a queue, a time limit or variables", actual);
        };
        if !on.is_empty() {
            let wanted = on.iter().map(|name| Ok(self.find(name)?.1.label()));
            let wanted = wanted.collect::<anyhow::Result<BTreeSet<_>>>()?;
            let held = lease.devices().iter().map(|held| self.inventory.label_of(&held.id));
            let has = BTreeSet::from_iter(held);
            let actual = format!("on {} ({why})", listed(has.clone(), "no device"));
            compare(has == wanted, format!("on {}", and_list(&wanted)), actual)?;
        }
        if let Some(queue) = queue {
            let is_in = &lease.terms.queue;
            compare(queue == is_in, format!("in queue {queue}"), format!("in queue {is_in}"))?;
        }
        let limit = |time: Option<_>| {
            time.map_or("no time limit".into(), |time| format!("a time limit of {}", span(time)))
        };
        compare(
            time.is_none() || *time == lease.terms.time,
            limit(*time),
            limit(lease.terms.time),
        )?;
        for (name, value) in variable {
            let (wanted, all) = (format!("{name}={value}"), self.variables(lease)?);
            compare(all.contains(&wanted), wanted, listed(all, "no variables"))?;
        }
        Ok(())
    }

    /// Those that the plugins of a lease's devices set, each like `NAME=VALUE`.
    fn variables(&self, lease: &Lease) -> anyhow::Result<Vec<String>> {
        let mut all = Vec::new();
        for (vendor, devices) in self.devices_by_vendor(lease) {
            let Some(mut environment) = self.vendors[vendor].plugin.environment() else { continue };
            let devices = Vec::from_iter(&devices);
            let variables = environment.variables(&devices, true, &lease.request.options)?;
            all.extend(
                variables.into_iter().filter_map(|(name, it)| Some(format!("{name}={}", it?))),
            );
        }
        Ok(all)
    }
}
