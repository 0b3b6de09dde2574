//! Calls to a plugin's `placement` interface.

use std::sync::Arc;

use hostler_core::{Choice, Facts, FactsWanted, Inventory, Offer};

use crate::imports::Briefing;
use crate::instance::{Instance, SET_TOPOLOGY, START_FACTOR};
use crate::status::Role;
use crate::wit::{self, placement};
use crate::{CallError, Plugin, answers};

/// A choice gets one more budget for each this many devices of the node.
const DEVICES_PER_BUDGET: usize = 256;

/// Asks a plugin to choose devices. Its calls never wait, so they may be made from async code.
pub struct Policy {
    instance: Instance<placement::Guest>,
    /// What the instance was last sent. Holding it keeps its address from being used again.
    sent: Option<Arc<Inventory>>,
    briefing: Briefing,
}

impl Plugin {
    pub fn policy(&self) -> Option<Policy> {
        let instance = Instance::new(self, Role::Placement, None)?;
        Some(Policy { instance, sent: None, briefing: Briefing::new(self.linked(false).ok()) })
    }
}

impl Policy {
    pub fn wanted(&self) -> FactsWanted {
        self.briefing.wanted
    }

    /// Gives the facts for the calls to `place` that follow.
    pub fn show(&mut self, facts: Facts) {
        self.briefing.show(facts);
    }

    /// Starts the policy and sends it the topology, unless it has this one, so that the next
    /// request does not pay for that.
    pub fn warm(&mut self, inventory: &Arc<Inventory>) -> Result<(), CallError> {
        let has_it = self.sent.as_ref().is_some_and(|sent| Arc::ptr_eq(sent, inventory));
        if has_it && self.instance.is_live() {
            return Ok(());
        }
        // Copying the topology in is on the policy's clock, and a large node is not its fault.
        let size = inventory.devices().len() / 64 + inventory.links().len() / 2048;
        let budget = self.instance.limits().inline_call().scaled(START_FACTOR + size as u32);
        self.sent = None;
        self.instance.call(
            SET_TOPOLOGY,
            budget,
            async |store, guest| {
                store.data_mut().forget_facts();
                guest.call_set_topology(store, &wit::topology(inventory)).await.map(Ok)
            },
            |(), _| Ok(()),
        )?;
        self.sent = Some(Arc::clone(inventory));
        Ok(())
    }

    pub fn place(
        &mut self,
        inventory: &Arc<Inventory>,
        offer: &Offer,
    ) -> Result<Choice, CallError> {
        self.warm(inventory)?;
        let size = inventory.devices().len() / DEVICES_PER_BUDGET;
        let budgets = 1 + size as u32 + self.briefing.extra_budgets();
        let budget = self.instance.limits().inline_call().scaled(budgets);
        let request = wit::request(offer);
        self.instance.call(
            "place",
            budget,
            async |store, guest| {
                self.briefing.lend(store);
                guest.call_place(store, &request).await
            },
            |answer, _| Ok(answers::choice(answer, offer)?),
        )
    }
}
