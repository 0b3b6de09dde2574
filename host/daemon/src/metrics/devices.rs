//! What each device is, and whether it can be leased.

use hostler_core::{Amount, Condition, Device, Fitness, Inventory, WHOLE};

use super::sheet::{Metric, Sheet, gauge};
use crate::books::Books;

const INFO: Metric<9> = gauge(
    "hostler_device_info",
    ["device", "resource", "index", "class", "model", "pci", "numa_node", "parent", "plugin"],
    "What a device is.",
);
const LABEL: Metric<5> = gauge(
    "hostler_device_label",
    ["device", "resource", "index", "label", "value"],
    "A label that selectors find on a device.",
);
const HEALTH: Metric<5> = gauge(
    "hostler_device_health",
    ["device", "resource", "index", "health", "reason"],
    "A device's health, and why it is not healthy.",
);
const STATE: Metric<4> = gauge(
    "hostler_device_state",
    ["device", "resource", "index", "state"],
    "Whether a device can be leased, or why not.",
);
const BOOKED: Metric<3> = gauge(
    "hostler_device_allocated_ratio",
    ["device", "resource", "index"],
    "How much of a device is leased.",
);

/// Whether a device can be leased, or else the first reason why not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Its partitions are leased in its place.
    Partitioned,
    Maintenance,
    Unhealthy,
    Drained,
    Excluded,
    Occupied,
    Checking,
    Usable,
}

impl State {
    pub const ALL: [Self; 8] = [
        Self::Partitioned,
        Self::Maintenance,
        Self::Unhealthy,
        Self::Drained,
        Self::Excluded,
        Self::Occupied,
        Self::Checking,
        Self::Usable,
    ];

    pub fn word(self) -> &'static str {
        match self {
            Self::Partitioned => "partitioned",
            Self::Maintenance => "maintenance",
            Self::Unhealthy => "unhealthy",
            Self::Drained => "drained",
            Self::Excluded => "excluded",
            Self::Occupied => "occupied",
            Self::Checking => "checking",
            Self::Usable => "usable",
        }
    }

    /// Whether it can be leased now, or will be with nobody's help.
    pub fn is_capacity(self) -> bool {
        matches!(self, Self::Occupied | Self::Checking | Self::Usable)
    }
}

/// The position of the card that a device is a partition of.
pub fn card(inventory: &Inventory, at: usize) -> Option<usize> {
    let card = inventory.position(inventory.devices()[at].parent.as_ref()?)?;
    (inventory.plugin(card) == inventory.plugin(at)).then_some(card)
}

/// For each device.
pub fn states(books: &Books) -> Vec<State> {
    let inventory = books.ledger().inventory();
    let drained = |device: &Device| {
        [&device.id].into_iter().chain(&device.parent).any(|id| books.drain_of(id).is_some())
    };
    let state = |(at, device)| match books.ledger().fitness(at) {
        _ if books.maintenance().is_some() => State::Maintenance,
        Fitness::Out(_) if books.health(at).condition == Condition::Unhealthy => State::Unhealthy,
        Fitness::Out(_) if drained(device) => State::Drained,
        Fitness::Out(_) => State::Excluded,
        Fitness::Occupied(_) => State::Occupied,
        Fitness::Unchecked => State::Checking,
        Fitness::Fit | Fitness::Doubtful => State::Usable,
    };
    let mut states = Vec::from_iter(inventory.devices().iter().enumerate().map(state));
    for card in (0..states.len()).filter_map(|at| card(inventory, at)) {
        states[card] = State::Partitioned;
    }
    states
}

/// How much of the device at a position is leased.
pub fn booked(books: &Books, at: usize) -> Amount {
    Amount(books.ledger().booked(at).min(WHOLE).into())
}

pub fn show(sheet: &mut Sheet, books: &Books, states: &[State]) {
    let inventory = books.ledger().inventory();
    for (at, device) in inventory.devices().iter().enumerate() {
        let (id, resource, index) =
            (device.id.as_str(), &*device.resource, &*device.index.to_string());
        let pci = device.pci.as_deref().unwrap_or_default();
        let numa_node = &*device.numa_node.map(|node| node.to_string()).unwrap_or_default();
        let parent = device.parent.as_ref().map_or("", |parent| parent.as_str());
        let (class, model, plugin) = (&*device.class, &*device.model, inventory.plugin(at));
        sheet.mark(&INFO, [id, resource, index, class, model, pci, numa_node, parent, plugin]);
        for (label, value) in inventory.labels(at) {
            sheet.mark(&LABEL, [id, resource, index, label, value]);
        }
        let health = books.health(at);
        let reason = health.reason.as_deref().unwrap_or_default();
        sheet.mark(&HEALTH, [id, resource, index, health.condition.word(), reason]);
        sheet.mark(&STATE, [id, resource, index, states[at].word()]);
        // The ledger books a whole card for each lease of one of its partitions.
        if states[at] != State::Partitioned {
            sheet.set(&BOOKED, [id, resource, index], booked(books, at).devices());
        }
    }
}
