//! Sorts Kubernetes' devices into pools: one for each resource, and one for each card that is split
//! on demand. The scheduler drops a pool as a whole, so a bad offer harms only its own.

use std::collections::{BTreeMap, BTreeSet};

use hostler_api::Problem;
use hostler_core::{WHOLE, short_list};
use hostler_kubernetes::MANAGER;

use super::attributes::Describer;
use super::cards::SplitCard;
use super::features::{Counters, Features};
use super::offer::{Offer, Pool, Standing};
use super::snapshot::Snapshot;
use crate::{names, shares};

#[derive(Default)]
pub struct Offers {
    /// By name.
    pub pools: BTreeMap<String, Pool>,
    /// What is offered otherwise than the configuration asks.
    pub notes: Vec<Problem>,
}

impl Offers {
    pub fn of(snapshot: &Snapshot, node: &str, features: Features) -> Self {
        let (mut offers, describer) = (Self::default(), Describer::new(&snapshot.inventory));
        let split = offers.add_cards(snapshot, node, features, &describer);
        offers.add_devices(snapshot, node, features, &describer, &split);
        let mut names = BTreeSet::new();
        for pool in offers.pools.values_mut() {
            // A name must stand for one device, however unlikely it is that two digests agree.
            pool.offers.retain(|offer| names.insert(offer.device.name.clone()));
            if snapshot.in_maintenance {
                let least = Some(Standing::Maintenance);
                pool.offers.iter_mut().for_each(|it| it.standing = it.standing.max(least));
            }
        }
        offers
    }

    /// Returns the positions of the cards that it has dealt with.
    fn add_cards(
        &mut self,
        snapshot: &Snapshot,
        node: &str,
        features: Features,
        describer: &Describer,
    ) -> BTreeSet<usize> {
        let (mut added, mut unsupported, mut too_fine) = (BTreeSet::new(), Vec::new(), Vec::new());
        for state in &snapshot.cards {
            let at = snapshot.inventory.position(&state.id);
            let Some(at) = at.filter(|at| snapshot.devices.contains_key(at)) else { continue };
            let pool = names::pool(node, &names::device(&state.id));
            let label = snapshot.inventory.devices()[at].label();
            let offers = match &state.card {
                _ if state.is_left_out => Pool::default(),
                Some(_) if features.counters == Counters::Dropped => {
                    unsupported.push(label);
                    continue;
                }
                Some(card) => {
                    let offers =
                        SplitCard { snapshot, pool: &pool, at, state, card }.offers(describer);
                    let Some(offers) = offers else {
                        too_fine.push(label);
                        continue;
                    };
                    offers
                }
                None if state.is_described || features.counters == Counters::Dropped => continue,
                // Its plugin has yet to say whether it can be split.
                None => {
                    let offer = Offer { device: describer.device(at), standing: None };
                    Pool { counters: None, offers: vec![offer] }
                }
            };
            self.pools.insert(pool, offers);
            added.insert(at);
        }
        let (as_they_are, by_hand) =
            ("claims cannot have partitions made of", "set a layout with `hostler partition`");
        let why = "the cluster has no partitionable devices";
        self.note(
            as_they_are,
            unsupported,
            why,
            &format!("turn on its feature gate DRAPartitionableDevices, or {by_hand}"),
        );
        self.note(as_they_are, too_fine, "a ResourceSlice cannot describe so many", by_hand);
        added
    }

    fn add_devices(
        &mut self,
        snapshot: &Snapshot,
        node: &str,
        features: Features,
        describer: &Describer,
        split: &BTreeSet<usize>,
    ) {
        let inventory = &snapshot.inventory;
        let card_of = |at: usize| inventory.position(inventory.devices()[at].parent.as_ref()?);
        let cards = BTreeSet::from_iter((0..inventory.devices().len()).filter_map(card_of));
        let mut unshared = Vec::new();
        for (&at, state) in &snapshot.devices {
            if cards.contains(&at) || split.contains(&card_of(at).unwrap_or(at)) {
                continue;
            }
            let (own, mut device) = (&inventory.devices()[at], describer.device(at));
            match inventory.smallest_share(at).filter(|&smallest| smallest < WHOLE) {
                Some(smallest) if features.shares => {
                    device.allow_multiple_allocations = Some(true);
                    device.capacity = Some([shares::capacity(own, smallest)].into());
                }
                Some(_) => unshared.push(own.label()),
                None => {}
            }
            let pool = names::pool(node, &own.resource);
            let mut standing = state.standing(&names::unit(&pool, &device.name));
            // The scheduler does not count earlier shares against a device that is offered whole.
            if state.has_shares && device.allow_multiple_allocations.is_none() {
                standing = standing.max(Some(Standing::Occupied));
            }
            self.pools.entry(pool).or_default().offers.push(Offer { device, standing });
        }
        let (why, remedy) = (
            "the cluster has no consumable capacity",
            "turn on its feature gate DRAConsumableCapacity",
        );
        self.note("claims cannot have shares of", unshared, why, remedy);
    }

    fn note(&mut self, what: &str, devices: Vec<String>, why: &str, remedy: &str) {
        if !devices.is_empty() {
            let text = format!("{what} {}: {why}", short_list(devices, 4));
            self.notes
                .push(Problem { remedy: Some(remedy.into()), ..Problem::new(MANAGER.name, text) });
        }
    }
}
