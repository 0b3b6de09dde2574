//! The devices that a request could have now, and how a policy's choice is confined to them.

use std::cmp::Reverse;

use crate::alternatives::Alternative;
use crate::fabric::Fabric;
use crate::request::needed_connection;
use crate::{Choice, Demand, Inventory, LeaseId, Offer, Request, Selector, WHOLE};

/// One offer, or several where a hard requirement rules out mixing them. They draw on the same
/// resources.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EligibleDevices {
    first: Offer,
    others: Vec<Offer>,
    /// The devices are held back for an earlier request, but this one ends before that can start.
    pub backfills: bool,
    /// The earlier waiters that this one passes because it is preemptible.
    pub lent_by: Vec<LeaseId>,
}

impl From<Offer> for EligibleDevices {
    fn from(offer: Offer) -> Self {
        Self { first: offer, others: Vec::new(), backfills: false, lent_by: Vec::new() }
    }
}

impl EligibleDevices {
    /// Takes the best offers of these alternatives. Devices that are not `healthy` are offered only
    /// as far as the healthy ones are too few.
    pub(crate) fn of<'a>(
        request: &Request,
        alternatives: impl Iterator<Item = &'a Alternative>,
        room: &impl Fn(usize) -> u32,
        healthy: impl Fn(usize) -> bool,
    ) -> Option<Self> {
        let offer = |alternative: &Alternative| {
            let mut offer = alternative.offer(request, room)?;
            let candidates = offer.demands.iter().flat_map(|demand| &demand.candidates);
            offer.last_resort = candidates.copied().filter(|&at| !healthy(at)).collect();
            let unhealthy = offer.favour(&healthy);
            // A share goes to the resource on which it would split the fewest whole cards.
            let shares = offer.demands.iter().filter(|demand| demand.share.is_some());
            let newly_split = shares.map(|demand| {
                let split = demand.candidates.iter().filter(|at| offer.free.contains_key(at));
                demand.count.saturating_sub(split.count())
            });
            Some(((unhealthy, newly_split.sum::<usize>(), alternative.plan), offer))
        };
        Self::best(alternatives.filter_map(offer).collect())
    }

    /// For a manager that cannot wait: those sets of an offer for one resource that are connected as
    /// their plugin asks, or the whole offer if there is no such set.
    pub fn connected_if_possible(offer: Offer, inventory: &Inventory) -> Self {
        let connected = || {
            let [demand] = &offer.demands[..] else { return None };
            let kind =
                needed_connection(demand.candidates.iter().map(|&at| &inventory.devices()[at]))?;
            let select = Selector { connected_by: Some(kind), ..Selector::default() };
            let quota = (demand.count, demand.candidates.clone());
            let fabric = Fabric::new(inventory, &select, &[quota], demand.required.clone(), &[]);
            let narrowed = |candidates| {
                let demands = vec![Demand { candidates, ..demand.clone() }];
                ((), Offer { demands, ..offer.clone() })
            };
            Self::best(fabric.list().ok()?.sets.into_iter().map(narrowed).collect())
        };
        connected().unwrap_or_else(|| offer.into())
    }

    /// Keeps the offers that have the lowest key.
    fn best<K: Ord + Copy>(offers: Vec<(K, Offer)>) -> Option<Self> {
        let least = offers.iter().map(|offer| offer.0).min()?;
        let mut best = offers.into_iter().filter(|offer| offer.0 == least).map(|offer| offer.1);
        let first = Self::from(best.next()?);
        Some(Self { others: best.collect(), ..first })
    }

    /// See [`Offer::favour`].
    pub fn favour(&mut self, favoured: impl Fn(usize) -> bool) {
        let scored = self.offers().cloned().map(|mut offer| (offer.favour(&favoured), offer));
        if let Some(best) = Self::best(scored.collect()) {
            (self.first, self.others) = (best.first, best.others);
        }
    }

    fn offers(&self) -> impl Iterator<Item = &Offer> {
        [&self.first].into_iter().chain(&self.others)
    }

    /// Lets a policy choose among all offers at once. If its choice mixes offers, the policy
    /// chooses again from the offer that has most of that choice. Thus no policy can break a hard
    /// requirement.
    pub fn choose(&self, mut policy: impl FnMut(&Offer) -> Choice) -> Choice {
        if self.others.is_empty() {
            return policy(&self.first);
        }
        let first_choice = policy(&self.union());
        let devices = first_choice.devices();
        if self.offers().any(|offer| offer.accept(devices.to_vec(), String::new()).is_ok()) {
            return first_choice;
        }
        let overlap = |offer: &&Offer| {
            let candidates = offer.demands.iter().flat_map(|demand| &demand.candidates);
            Reverse(candidates.filter(|at| devices.contains(at)).count())
        };
        let mut choice = policy(self.offers().min_by_key(overlap).unwrap_or(&self.first));
        choice.reason += ", in one of the groups that qualify";
        choice
    }

    fn union(&self) -> Offer {
        let mut all = self.first.clone();
        for offer in &self.others {
            for (all, demand) in all.demands.iter_mut().zip(&offer.demands) {
                all.candidates.extend(&demand.candidates);
                all.candidates.sort_unstable();
                all.candidates.dedup();
                all.required.retain(|at| demand.required.contains(at));
                let most = all.share.unwrap_or(WHOLE).max(demand.share.unwrap_or(WHOLE));
                all.share = (most < WHOLE).then_some(most);
            }
            all.last_resort.extend(&offer.last_resort);
            all.free.extend(&offer.free);
        }
        for demand in &all.demands {
            for at in &demand.candidates {
                let most = demand.share.unwrap_or(WHOLE);
                all.free.entry(*at).and_modify(|free| *free = most.max(*free));
            }
        }
        all
    }
}
