//! What the slices depend on, copied under the ledger's lock so that they can be built outside it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostler_core::{Availability, DeviceId, Inventory, Lease};
use hostler_engine::{NodeState, Splittable};
use hostler_kubernetes::MANAGER;

use super::offer::Standing;
use crate::claims::is_share_of;

#[derive(PartialEq)]
pub struct Snapshot {
    pub inventory: Arc<Inventory>,
    /// Kubernetes' devices, by position, except those that `[devices]` leaves out.
    pub devices: BTreeMap<usize, DeviceState>,
    pub cards: Vec<Splittable>,
    pub in_maintenance: bool,
}

#[derive(PartialEq)]
pub struct DeviceState {
    pub availability: Availability,
    /// The units of each lease on it. A local lease has none, and neither has one that is stuck.
    holders: BTreeSet<BTreeSet<String>>,
    /// Whether a claim has a share of it.
    pub has_shares: bool,
}

impl Snapshot {
    pub fn of(state: &NodeState) -> Self {
        let (ledger, inventory) = (state.ledger(), state.ledger().inventory().clone());
        let units = |lease: &Lease| match lease.claim() {
            Some(claim) if !state.notes.is_stuck(lease.id) => claim.units.clone(),
            _ => BTreeSet::new(),
        };
        // The ledger counts such a lease against the card too, but it leaves the other slots free.
        let has_part_of = |lease: &Lease, card: &DeviceId| {
            let mut listed = lease.devices().iter().filter_map(|held| inventory.get(&held.id));
            listed.any(|device| device.parent.as_ref() == Some(card))
        };
        let is_offered = |at: &usize| {
            inventory.owner(*at) == Some(MANAGER)
                && !matches!(
                    ledger.availability(*at),
                    Availability::Excluded | Availability::NotAllowed
                )
        };
        let device = |at| {
            let leases = || ledger.holders(at).filter_map(|it| ledger.get(it));
            let id = &inventory.devices()[at].id;
            let holders = leases().filter(|lease| !has_part_of(lease, id)).map(units).collect();
            let has_shares = leases().any(|lease| is_share_of(lease, id));
            (at, DeviceState { availability: ledger.availability(at).clone(), holders, has_shares })
        };
        let devices = (0..inventory.devices().len()).filter(is_offered).map(device).collect();
        let in_maintenance = ledger.maintenance().is_some();
        let mut cards = state.splittable();
        cards.sort_by_key(|card| inventory.position(&card.id));
        Self { inventory, devices, cards, in_maintenance }
    }
}

impl DeviceState {
    /// Whether it has a lease that the scheduler does not count against `unit`: a local user's, a
    /// device plugin's pod's, or a claim's from when the device had another name or pool.
    pub fn is_held_besides(&self, unit: &str) -> bool {
        self.holders.iter().any(|units| !units.contains(unit))
    }

    pub fn standing(&self, unit: &str) -> Option<Standing> {
        Some(match self.availability {
            Availability::Unhealthy(_) => Standing::Unhealthy,
            Availability::Drained(_) => Standing::Drained,
            Availability::Occupied(_) => Standing::Occupied,
            _ if self.is_held_besides(unit) => Standing::Occupied,
            // A claim's preparation waits for a clean-up.
            Availability::Ready | Availability::Cleaning => Standing::Fit,
            Availability::Degraded => Standing::Degraded,
            Availability::Checking => return None,
            Availability::Resetting(_)
            | Availability::Withheld(_)
            | Availability::Excluded
            | Availability::NotAllowed => Standing::Unavailable,
        })
    }
}
