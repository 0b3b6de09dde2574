//! The devices, as the API shows them.

use std::collections::BTreeSet;

use hostler_api::{self as api, DeviceState, FrontEnd};
use hostler_core::{Amount, Availability, DeviceNode, Inventory, WHOLE};
use hostler_engine::{Engine, NodeState, PauseCause};

pub fn devices(engine: &Engine, state: &NodeState) -> Vec<api::Device> {
    let (inventory, states) = (state.ledger().inventory(), states(state));
    let view = |(at, device): (usize, hostler_core::Device)| {
        let (health, availability) = (state.devices.health.of(at), state.ledger().availability(at));
        let node = |it: DeviceNode| api::DeviceNode { path: it.path, scope: it.scope };
        let steps = [("prepare", device.steps.prepare), ("clean-up", device.steps.clean_up)];
        let steps = steps.into_iter().filter(|(_, is_run)| *is_run).map(|(name, _)| name.into());
        api::Device {
            drain: state.devices.shown_drain(state.ledger().inventory(), &device).cloned(),
            resetter: state.devices.resets.resetter(&device).cloned(),
            reset_refusal: state.devices.resets.refusal(&device).cloned(),
            reset: state.devices.resets.pending(&device).map(|it| super::reset(engine, state, it)),
            next_reset: state.devices.resets.due(&device),
            occupants: state.devices.occupants.of(&device.id).to_vec(),
            cleaning: state.devices.pauses.cause(&device) == Some(PauseCause::Cleaning),
            label: device.label(),
            id: device.id,
            index: device.index,
            resource: device.resource,
            class: device.class,
            model: device.model,
            pci: device.pci,
            numa_node: device.numa_node,
            parent: device.parent,
            plugin: inventory.plugin(at).into(),
            health: health.condition,
            reason: health.reason.clone(),
            health_source: health.source.clone(),
            health_since: health.since,
            remedy: health.remedy,
            state: Some(states[at]),
            withheld: availability.is_out().then(|| availability.to_string()),
            readings: state.devices.health.readings(inventory, at),
            nodes: device.nodes.into_iter().map(node).collect(),
            attributes: device.attributes,
            labels: inventory.labels(at).clone(),
            owner: inventory.owner(at).and_then(|manager| FrontEnd::from_word(manager.name)),
            shareable: inventory.is_shareable(at),
            steps: Some(steps.collect()),
            leases: BTreeSet::from_iter(state.ledger().holders(at)).into_iter().collect(),
            booked: booked(state, at),
            simulated: engine.simulation.is_some(),
        }
    };
    inventory.devices().iter().cloned().enumerate().map(view).collect()
}

/// For each device, whether it can be leased, or else the first reason why not.
pub fn states(state: &NodeState) -> Vec<DeviceState> {
    let (ledger, inventory) = (state.ledger(), state.ledger().inventory());
    let state_of = |at| match ledger.availability(at) {
        _ if ledger.maintenance().is_some() => DeviceState::Maintenance,
        Availability::Unhealthy(_) | Availability::Withheld(_) => DeviceState::Unhealthy,
        Availability::Drained(_) => DeviceState::Drained,
        Availability::Excluded | Availability::NotAllowed => DeviceState::Excluded,
        Availability::Resetting(_) => DeviceState::Resetting,
        Availability::Occupied(_) => DeviceState::Occupied,
        Availability::Checking | Availability::Cleaning => DeviceState::Checking,
        Availability::Ready | Availability::Degraded => DeviceState::Usable,
    };
    let mut states = Vec::from_iter((0..inventory.devices().len()).map(state_of));
    for card in (0..states.len()).filter_map(|at| card(inventory, at)) {
        states[card] = DeviceState::Partitioned;
    }
    states
}

/// The position of the card that a device is a partition of.
pub fn card(inventory: &Inventory, at: usize) -> Option<usize> {
    let card = inventory.position(inventory.devices()[at].parent.as_ref()?)?;
    (inventory.plugin(card) == inventory.plugin(at)).then_some(card)
}

/// How much of the device at a position is leased.
pub fn booked(state: &NodeState, at: usize) -> Amount {
    Amount(state.ledger().booked(at).min(WHOLE).into())
}
