//! The admission, placement and ordering plugins, and the fallbacks for one that is missing or fails.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostler_core::{
    Application, Choice, Decision, EligibleDevices, Facts, FactsWanted, Inventory, Offer, Queues,
    Ranking, Readings, Situation,
};
use hostler_sandbox::{Admitter, Orderer, Plugin, Policy};

/// How often the host has used a fallback, by the policy's kind and name.
pub type Fallbacks = BTreeMap<(&'static str, String), u64>;

/// A policy is not started until a queue or a request names it.
pub struct Policies {
    pub(super) admissions: BTreeMap<String, Admitter>,
    pub(super) placements: BTreeMap<String, Policy>,
    pub(super) orderings: BTreeMap<String, Orderer>,
    pub(crate) fallbacks: Fallbacks,
}

impl Policies {
    /// The host's own placement, which needs no plugin.
    pub const FIRST_FIT: &str = "first-fit";
    pub const PLACEMENT: &str = "placement";
    pub const ORDERING: &str = "ordering";

    pub fn new(running: &[Plugin]) -> Self {
        let named = || running.iter().map(|plugin| (plugin.manifest().name.clone(), plugin));
        Self {
            admissions: named().filter_map(|(name, it)| Some((name, it.admitter()?))).collect(),
            placements: named().filter_map(|(name, it)| Some((name, it.policy()?))).collect(),
            orderings: named().filter_map(|(name, it)| Some((name, it.orderer()?))).collect(),
            fallbacks: Fallbacks::new(),
        }
    }

    /// The facts that at least one of them wants.
    pub(super) fn wanted(&self) -> FactsWanted {
        let admissions = self.admissions.values().map(Admitter::wanted);
        let placements = self.placements.values().map(Policy::wanted);
        let orderings = self.orderings.values().map(Orderer::wanted);
        admissions.chain(placements).chain(orderings).fold(FactsWanted::default(), FactsWanted::or)
    }

    /// The ordering policies that want facts, and which.
    pub fn informed_orderings(&self) -> BTreeMap<String, FactsWanted> {
        let all = self.orderings.iter().map(|(name, policy)| (name.clone(), policy.wanted()));
        all.filter(|(_, wanted)| wanted.any()).collect()
    }

    /// Starts the policies that are in use. A failure shows in the plugin's status, and at its first call.
    pub fn warm(&mut self, inventory: &Arc<Inventory>, queues: &Queues, admission: &[String]) {
        for name in admission {
            self.admissions.get_mut(name).map(Admitter::warm);
        }
        for queue in queues.iter() {
            self.placements.get_mut(&queue.placement).map(|policy| policy.warm(inventory));
            self.orderings.get_mut(&queue.ordering).map(Orderer::warm);
        }
    }

    /// There is no fallback. An error's words follow the plugin's name.
    pub fn admit(
        &mut self,
        name: &str,
        application: &Application,
        facts: impl FnOnce(FactsWanted) -> Facts,
    ) -> Result<Decision, String> {
        let plugin = self.admissions.get_mut(name).ok_or("is not loaded")?;
        let facts = facts(plugin.wanted());
        plugin.admit(application, facts).map_err(|error| format!("failed: {}", error.fault))
    }

    pub fn choose(
        &mut self,
        name: &str,
        inventory: &Arc<Inventory>,
        eligible: &EligibleDevices,
        facts: impl FnOnce(FactsWanted) -> Facts,
    ) -> Choice {
        if let Some(policy) = self.placements.get_mut(name).filter(|it| it.wanted().any()) {
            policy.show(facts(policy.wanted()));
        }
        eligible.choose(|offer| self.place(name, inventory, offer))
    }

    fn place(&mut self, name: &str, inventory: &Arc<Inventory>, offer: &Offer) -> Choice {
        if offer.demands.is_empty() {
            return offer.first_fit("it asked for no device".into());
        }
        let problem = match self.placements.get_mut(name).map(|it| it.place(inventory, offer)) {
            Some(Ok(mut choice)) => {
                choice.reason.extend(inventory.remark_on_slow_links(offer, choice.devices()));
                return choice;
            }
            Some(Err(error)) => format!("failed: {}", error.fault),
            None if name == Self::FIRST_FIT => {
                return offer.first_fit("the first free devices".into());
            }
            None => "is not loaded".into(),
        };
        self.fall_back(Self::PLACEMENT, name);
        offer.first_fit(format!("the first free devices, as policy {name} {problem}"))
    }

    /// Falls back to oldest first if the policy fails. The failure shows in the plugin's status.
    pub fn rank(
        &mut self,
        name: &str,
        situation: &Situation,
        readings: Option<&Readings>,
    ) -> Ranking {
        let ranked = self.orderings.get_mut(name).and_then(|policy| {
            if let Some(facts) = &situation.facts {
                let readings = readings.cloned().unwrap_or_default();
                policy.show(Facts { readings, ..facts.clone() });
            }
            policy.order(situation).ok()
        });
        ranked.unwrap_or_else(|| {
            self.fall_back(Self::ORDERING, name);
            situation.oldest_first()
        })
    }

    fn fall_back(&mut self, kind: &'static str, name: &str) {
        *self.fallbacks.entry((kind, name.into())).or_default() += 1;
    }
}
