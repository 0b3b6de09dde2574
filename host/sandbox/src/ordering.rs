//! Calls to a plugin's `ordering` interface.

use hostler_core::{Facts, FactsWanted, Ranking, Situation};

use crate::imports::Briefing;
use crate::instance::{Instance, START};
use crate::status::Role;
use crate::wit::{self, ordering};
use crate::{CallError, Plugin, answers};

/// A call gets one more budget for each this many waiters and accounts.
const ENTRIES_PER_BUDGET: usize = 128;

/// Asks a plugin to rank waiters. Its calls never wait, so they may be made from async code.
pub struct Orderer {
    instance: Instance<ordering::Guest>,
    briefing: Briefing,
}

impl Plugin {
    pub fn orderer(&self) -> Option<Orderer> {
        let instance = Instance::new(self, Role::Ordering, None)?;
        Some(Orderer { instance, briefing: Briefing::new(self.linked(false).ok()) })
    }
}

impl Orderer {
    pub fn wanted(&self) -> FactsWanted {
        self.briefing.wanted
    }

    /// Gives the facts for the calls to `order` that follow.
    pub fn show(&mut self, facts: Facts) {
        self.briefing.show(facts);
    }

    /// Starts the policy if it is not running, so that the next ranking does not pay for that.
    pub fn warm(&mut self) -> Result<(), CallError> {
        if self.instance.is_live() {
            return Ok(());
        }
        let budget = self.instance.limits().inline_call();
        self.instance.call(START, budget, async |_, _| Ok(Ok(())), |(), _| Ok(()))
    }

    pub fn order(&mut self, situation: &Situation) -> Result<Ranking, CallError> {
        let function = "order";
        // A policy is promised at least one waiter.
        if situation.waiters.is_empty() {
            return Ok(situation.oldest_first());
        }
        self.warm().map_err(|error| CallError { function, ..error })?;
        // Copying the situation in is on the policy's clock, and a long queue is not its fault.
        let size = (situation.waiters.len() + situation.accounts.len()) / ENTRIES_PER_BUDGET;
        let budgets = 1 + size as u32 + self.briefing.extra_budgets();
        let budget = self.instance.limits().inline_call().scaled(budgets);
        let input = wit::situation(situation);
        self.instance.call(
            function,
            budget,
            async |store, guest| {
                self.briefing.lend(store);
                guest.call_order(store, &input).await
            },
            |turns, _| Ok(answers::ranking(turns, situation)?),
        )
    }
}
