//! Resets and partitions a scenario's devices.

use std::time::SystemTime;

use anyhow::{Context, bail};
use hostler_core::partitions::{self, Layout};
use hostler_core::{AutoReset, Device, Fault, Health, Reach, Remedy, ResetMethod, Uptime, Verdict};
use hostler_sandbox::{ResetPlan, Resetter};

use super::health::Round;
use super::node::Node;
use super::trace::Step;

impl Node {
    /// The daemon would wait for the jobs on these devices, which no later line could then end.
    fn require_free(&self, is_needed: impl Fn(&Device) -> bool) -> anyhow::Result<()> {
        let ledger = &self.jobs.state.ledger;
        for (at, device) in self.inventory.devices().iter().enumerate() {
            if let Some(lease) = ledger.holders(at).find_map(|id| ledger.get(id))
                && is_needed(device)
            {
                let job = lease.terms.name.as_deref().unwrap_or_default();
                bail!("job {job} has {}\n  help: put `end {job}` before this line", device.label());
            }
        }
        Ok(())
    }

    pub fn reset(&mut self, name: &str) -> anyhow::Result<()> {
        let (at, card) = self.card_of(self.find(name)?.0);
        let failures = self.trace.entries().failures.len();
        match self.reset_method(at) {
            Some((method, resetter)) => {
                let reach = method.reach();
                self.require_free(|device| reach.covers(device))?;
                self.carry_out(&method, resetter)
            }
            None if self.trace.entries().failures.len() > failures => Ok(()),
            None => bail!("no plugin has a way to reset {}", card.label()),
        }
    }

    /// The card's own plugin is asked first. If it fails, no other takes its place.
    fn reset_method(&self, at: usize) -> Option<(ResetMethod, Resetter)> {
        let (inventory, owner) = (&self.inventory, self.inventory.plugin(at));
        let card = inventory.devices()[at].clone();
        let mut plugins = Vec::from_iter(&self.plugins);
        plugins.retain(|it| it.manifest().capabilities.judge || it.manifest().name == owner);
        plugins.sort_by_key(|it| it.manifest().name != owner);
        for plugin in plugins {
            let Some(mut resetter) = plugin.resetter(self.hardware.clone()) else { continue };
            let manifest = plugin.manifest();
            let is_shown = |&other: &usize| {
                other != at
                    && (manifest.capabilities.judge || inventory.plugin(other) == manifest.name)
            };
            let others = (0..inventory.devices().len()).filter(is_shown);
            let others = Vec::from_iter(others.map(|other| inventory.devices()[other].clone()));
            let own = self.judges.records(&card.id).find(|(source, _)| *source == manifest.name);
            let asked = own.map_or_else(|| card.clone(), |(_, record)| record.with_fault(&card));
            let plan = resetter.plan(&asked, &others).inspect_err(|error| self.trace.fail(error));
            if let Some(ResetPlan { companions, services, attributes }) = plan.ok()? {
                let plugin = manifest.name.clone();
                return Some((
                    ResetMethod { plugin, card, companions, services, attributes },
                    resetter,
                ));
            }
        }
        None
    }

    fn carry_out(&mut self, method: &ResetMethod, mut resetter: Resetter) -> anyhow::Result<()> {
        let devices = method.devices();
        let step = Step::call("reset", &devices);
        let has_worked =
            self.trace.step(step, || resetter.reset(&devices, &method.attributes)).is_ok();
        if has_worked {
            for change in std::mem::take(&mut self.on_reset) {
                self.simulation.write(&change.path, &change.value).context("in `on-reset`")?;
            }
        }
        let reach = method.reach();
        self.waiting_resets.retain(|card, _| !reach.covers_id(card, None));
        self.read_log()?;
        if has_worked {
            self.judges.note_reset(&self.inventory, &reach);
        }
        self.discover();
        self.check(Round::Extra)
    }

    /// The gravest fault of a card, if a reset could end all that it has.
    fn fault_to_reset(&self, card: &Device) -> Option<Fault> {
        let reach = Reach::of([card]);
        let records = reach.within(&self.inventory).flat_map(|(_, it)| self.judges.records(&it.id));
        let faults =
            Vec::from_iter(records.filter_map(|(by, it)| Some((by, it.lasting.as_ref()?))));
        Fault::to_reset(&faults)
    }

    /// With `health.auto-reset`, resets the free cards that are due, or gives them up. Returns when
    /// the next card is due.
    pub fn reset_automatically(&mut self) -> anyhow::Result<Option<Uptime>> {
        if !self.bench.settings().health.auto_reset {
            return Ok(None);
        }
        let were_waiting = self.waiting_resets.clone();
        for device in self.inventory.clone().devices() {
            let Some(at) = self.inventory.position(&device.id) else { continue };
            let (at, card) = self.card_of(at);
            self.waiting_resets.remove(&card.id);
            let Some((action, due, fault)) = self.next_attempt(&card) else { continue };
            if due > self.now.time {
                continue;
            }
            let Some((method, resetter)) = self.reset_method(at) else { continue };
            let reach = method.reach();
            if action == AutoReset::GiveUp {
                let Verdict { condition, reason, .. } = fault.verdict;
                let reason =
                    format!("automatic resets have not cured it, so it needs repair: {reason}");
                let verdict = Verdict::new(condition, reason, Remedy::Repair);
                self.judges.condemn(&card.id, Health::RESET, verdict, self.now);
            } else if self.require_free(|device| reach.covers(device)).is_err() {
                self.waiting_resets.insert(card.id, reach);
            } else {
                for card in method.devices() {
                    let Some(Fault { since, .. }) = self.fault_to_reset(&card) else { continue };
                    let attempts = self.reset_attempts.entry(card.id).or_default();
                    *attempts = attempts.and_another(since, self.now.time);
                }
                self.carry_out(&method, resetter)?;
            }
        }
        self.waiting_resets.retain(|card, _| self.inventory.get(card).is_some());
        if self.waiting_resets != were_waiting {
            self.serve()?;
        }
        let cards = (0..self.inventory.devices().len()).map(|at| self.card_of(at).1);
        let left =
            cards.filter_map(|it| self.next_attempt(&it)?.1.duration_since(self.now.time).ok());
        Ok(left.filter(|left| !left.is_zero()).min().map(|left| self.now.uptime.after(left)))
    }

    fn next_attempt(&self, card: &Device) -> Option<(AutoReset, SystemTime, Fault)> {
        let fault = self.fault_to_reset(card)?;
        let attempts = self.reset_attempts.get(&card.id).copied().unwrap_or_default();
        let (action, due) = self.bench.settings().health.reset_rules().next(attempts, fault.since);
        Some((action, due, fault))
    }

    /// After each step, the plugin's description must show that the step was taken.
    pub fn partition(&mut self, name: &str, layout: &Layout) -> anyhow::Result<()> {
        let (at, card) = self.card_of(self.find(name)?.0);
        let (label, owner) = (card.label(), self.inventory.plugin(at));
        let plugin = self.plugins.iter().find(|plugin| plugin.manifest().name == owner);
        let partitioner = plugin.and_then(|plugin| plugin.partitioner(self.hardware.clone()));
        let mut partitioner =
            partitioner.with_context(|| format!("plugin {owner} does not export partitioning"))?;
        let described = partitioner.describe(&card)?;
        let described =
            described.with_context(|| format!("plugin {owner} cannot split {label}"))?;
        let ours = self.own_parts.get(&card.id).cloned().unwrap_or_default();
        let ledger = &self.jobs.state.ledger;
        let is_busy = |id| self.inventory.position(id).is_some_and(|at| ledger.booked(at) > 0);
        let busy =
            Vec::from_iter(described.parts.iter().filter(|it| it.devices.iter().any(is_busy)));
        let steps = described.plan(layout, &ours, |part| busy.contains(&part));
        let steps = steps.with_context(|| format!("{label} cannot have that layout"))?;
        let in_the_way = described.in_the_way(&card.id, &steps);
        self.require_free(|device| in_the_way.contains(&device.id))?;

        for step in steps {
            let ours = self.own_parts.entry(card.id.clone()).or_default();
            let (function, arguments) = match &step {
                partitions::Step::SetSplit(split) => ("set-split", vec![split.to_string()]),
                partitions::Step::Create(site) => {
                    ours.insert(site.clone());
                    ("create", vec![site.profile.clone(), site.start.to_string()])
                }
                partitions::Step::Remove(site) => {
                    ("remove", vec![site.profile.clone(), site.start.to_string()])
                }
            };
            let noted = Step::Partition { function, card: label.clone(), arguments };
            if self.trace.step(noted.clone(), || partitioner.step(&card, &step)).is_err() {
                break;
            }
            match partitioner.describe(&card) {
                Ok(Some(after)) if after.shows(&step) => continue,
                Ok(_) => self.trace.fail(format!("`describe` does not show the step {noted}")),
                Err(error) => self.trace.fail(error),
            }
            break;
        }
        self.discover();
        self.check(Round::NewDevices)
    }
}
