//! Resets, as the API shows them.

use hostler_api as api;
use hostler_core::{Reset, ResetMethod};
use hostler_engine::{Engine, NodeState};

pub fn reset(engine: &Engine, state: &NodeState, reset: &Reset) -> api::Reset {
    let ResetMethod { plugin, card, companions, .. } = &reset.method;
    api::Reset {
        device: card.id.clone(),
        label: card.label(),
        companions: companions.iter().map(|device| device.id.clone()).collect(),
        plugin: plugin.clone(),
        user: reset.user.clone(),
        stage: Some(reset.stage),
        since: reset.since,
        waits_for: state.reset_waits_for(&card.id),
        error: reset.error.clone(),
        simulated: engine.simulation.is_some(),
    }
}
