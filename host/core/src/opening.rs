//! All that a request could have now, and how a policy's choice is kept within it.

use std::cmp::Reverse;

use crate::ways::Way;
use crate::{Choice, Offer, Request, WHOLE};

/// One offer, or several where a hard requirement rules out mixing them. They draw on the same
/// resources.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Opening {
    first: Offer,
    others: Vec<Offer>,
    /// Its devices are kept for an earlier request, and it will be gone before that can start.
    pub passes: bool,
}

impl From<Offer> for Opening {
    fn from(offer: Offer) -> Self {
        Self { first: offer, others: Vec::new(), passes: false }
    }
}

impl Opening {
    /// Doubtful devices are offered only as far as the `fit` ones are too few.
    pub(crate) fn of<'a>(
        request: &Request,
        ways: impl Iterator<Item = &'a Way>,
        room: &impl Fn(usize) -> u32,
        fit: impl Fn(usize) -> bool,
    ) -> Option<Self> {
        let offer = |way: &Way| {
            let mut offer = way.offer(request, room)?;
            let doubts = offer.favour(&fit);
            let candidates = offer.demands.iter().flat_map(|demand| &demand.candidates);
            offer.last_resort = candidates.copied().filter(|&at| !fit(at)).collect();
            // A share goes to whichever vendor's cards are broken into already.
            let broken =
                offer.demands.iter().filter(|demand| demand.share.is_some()).map(|demand| {
                    let begun = demand.candidates.iter().filter(|at| offer.free.contains_key(at));
                    demand.count.saturating_sub(begun.count())
                });
            Some(((doubts, broken.sum::<usize>(), way.plan), offer))
        };
        Self::best(ways.filter_map(offer).collect(), false)
    }

    fn best<K: Ord + Copy>(offers: Vec<(K, Offer)>, passes: bool) -> Option<Self> {
        let least = offers.iter().map(|offer| offer.0).min()?;
        let mut best = offers.into_iter().filter(|offer| offer.0 == least).map(|offer| offer.1);
        Some(Self { first: best.next()?, others: best.collect(), passes })
    }

    /// See [`Offer::favour`].
    pub fn favour(&mut self, favoured: impl Fn(usize) -> bool) {
        let judged = self.offers().cloned().map(|mut offer| (offer.favour(&favoured), offer));
        if let Some(best) = Self::best(judged.collect(), self.passes) {
            *self = best;
        }
    }

    fn offers(&self) -> impl Iterator<Item = &Offer> {
        [&self.first].into_iter().chain(&self.others)
    }

    /// Lets a policy choose among all offers at once. If its choice mixes them, it chooses again
    /// from the offer that has most of that choice. So any policy keeps a hard requirement.
    pub fn choose(&self, mut policy: impl FnMut(&Offer) -> Choice) -> Choice {
        if self.others.is_empty() {
            return policy(&self.first);
        }
        let wish = policy(&self.union());
        let devices = wish.devices();
        if self.offers().any(|offer| offer.accept(devices.to_vec(), String::new()).is_ok()) {
            return wish;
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
                all.share = Some(most).filter(|&most| most < WHOLE);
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
