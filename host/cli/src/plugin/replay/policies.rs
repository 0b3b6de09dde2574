//! Loads and calls the policies of one run, and counts their failures.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use hostler_core::{Choice, EligibleDevices, Facts, Lease, Ledger, Ranking, Situation, and_list};
use hostler_daemon::Workbench;
use hostler_engine::plugins::Policies;
use hostler_sandbox::{BUNDLED, CallError, Interface, Orderer, Plugin, Policy, Source};
use serde::Serialize;

use super::surroundings::Surroundings;
use super::workload::Workload;
use crate::plugin::inspect;
use crate::workbench;

#[derive(Default, Serialize)]
pub struct PolicyStats {
    /// The name that the user gave on the command line.
    pub policy: String,
    pub calls: u64,
    /// The calls for which the host used its fallback.
    pub failures: u64,
    pub first_failure: Option<String>,
}

impl PolicyStats {
    fn count<T>(&mut self, answer: Result<T, CallError>) -> Option<T> {
        self.calls += 1;
        let failed = |error: &CallError| {
            self.failures += 1;
            self.first_failure.get_or_insert_with(|| error.fault.to_string());
        };
        answer.inspect_err(failed).ok()
    }
}

pub struct Loader<'a> {
    pub bench: &'a Workbench,
    pub flags: &'a workbench::Flags,
}

impl Loader<'_> {
    /// Returns `None` for the host's built-in placement.
    pub fn load(&self, name: &str, interface: Interface) -> anyhow::Result<Option<Plugin>> {
        let built_in = (interface == Interface::Placement).then_some(Policies::FIRST_FIT);
        let fits = |source: &Source| source.exports().contains(&interface);
        let source = match BUNDLED.iter().find(|(bundled, _)| *bundled == name) {
            Some((_, bytes)) => Source::bundled(bytes)?,
            None if built_in == Some(name) => return Ok(None),
            None if name.contains(['.', '/']) => inspect::read(Path::new(name))?,
            None => {
                let bundled =
                    BUNDLED.iter().filter(|(_, it)| Source::bundled(it).is_ok_and(|it| fits(&it)));
                let known = and_list(bundled.map(|(name, _)| *name).chain(built_in));
                bail!(
                    "there is no {interface} policy {name:?}, only {known}; or name a .wasm file"
                );
            }
        };
        ensure!(fits(&source), "cannot use {name} for --{interface}: it does not export that");
        let plugin = self.flags.load(self.bench, Path::new(name), source)?;
        // The number of calls that a quarantine skips would depend on this machine's speed.
        plugin.disable_quarantine();
        Ok(Some(plugin))
    }

    pub fn pair(
        &self,
        ordering: &str,
        placement: &str,
        workload: &Workload,
    ) -> anyhow::Result<PolicyPair> {
        let orderer = self.load(ordering, Interface::Ordering)?.and_then(|it| it.orderer());
        let stats = |policy: &str| PolicyStats { policy: policy.into(), ..Default::default() };
        let orderer = orderer.with_context(|| format!("cannot start {ordering}"))?;
        let placer = self.load(placement, Interface::Placement)?.and_then(|it| it.policy());
        let wanted = placer.as_ref().map(Policy::wanted).unwrap_or_default().or(orderer.wanted());
        Ok(PolicyPair {
            orderer,
            placer,
            surroundings: Surroundings::new(wanted, self.bench, workload)?,
            ordering: stats(ordering),
            placement: stats(placement),
        })
    }
}

/// When a policy fails, the pair falls back as the daemon does: on the oldest request, or on the
/// first free devices.
pub struct PolicyPair {
    orderer: Orderer,
    placer: Option<Policy>,
    surroundings: Surroundings,
    pub ordering: PolicyStats,
    pub placement: PolicyStats,
}

impl PolicyPair {
    /// Has the ledger gather what the ordering policy wants, whichever policy a queue names.
    pub fn inform(&self, ledger: &mut Ledger) {
        let wanted = self.orderer.wanted();
        if wanted.any() {
            let all = ledger.queues().iter().map(|queue| (queue.ordering.clone(), wanted));
            ledger.inform_orderings(all.collect());
        }
    }

    pub fn rank(&mut self, situation: &Situation) -> Ranking {
        if let Some(facts) = &situation.facts {
            self.orderer.show(self.surroundings.add_to(Facts::clone(facts)));
        }
        let ranking = self.ordering.count(self.orderer.order(situation));
        ranking.unwrap_or_else(|| situation.oldest_first())
    }

    pub fn choose(
        &mut self,
        ledger: &Ledger,
        eligible: &EligibleDevices,
        lease: &Lease,
        now: SystemTime,
    ) -> Choice {
        let inventory = ledger.inventory();
        if let Some(placer) = self.placer.as_mut().filter(|it| it.wanted().any()) {
            placer.show(self.surroundings.add_to(ledger.facts(placer.wanted(), [lease], now)));
        }
        eligible.choose(|offer| {
            let answer = self.placer.as_mut().map(|placer| placer.place(inventory, offer));
            let choice = answer.and_then(|answer| self.placement.count(answer));
            choice.unwrap_or_else(|| offer.first_fit(String::new()))
        })
    }
}
