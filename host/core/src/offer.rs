//! What a placement policy is offered, and what it may answer.
//!
//! Devices are named by their position in the inventory.

use std::collections::BTreeMap;

use crate::Options;

/// The part of a request that one resource meets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub count: usize,
    /// The thousandths that the request takes of each device. `None` for whole devices.
    pub share: Option<u32>,
    /// Ascending, and at least `count` of them.
    pub candidates: Vec<usize>,
    /// Candidates that must be chosen. They are part of `count`.
    pub required: Vec<usize>,
}

/// The devices from which a request can be met now. No device is in two demands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub demands: Vec<Demand>,
    /// The free devices whose health is in doubt. They are candidates only if the others are too few.
    pub last_resort: Vec<usize>,
    /// The thousandths that are left of those candidates which are not wholly free.
    pub free: BTreeMap<usize, u32>,
    pub options: Options,
}

/// Devices that meet an offer. Only an [`Offer`] makes one, so the ledger can trust it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    devices: Vec<usize>,
    pub reason: String,
}

impl Choice {
    /// Ascending.
    pub fn devices(&self) -> &[usize] {
        &self.devices
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadChoice {
    #[error("it chose device {0}, which it was not offered")]
    NotOffered(usize),
    #[error("it chose device {0} twice")]
    Twice(usize),
    #[error("it left out device {0}, which the request names")]
    LeftOut(usize),
    #[error("it chose {chosen} devices where {wanted} were asked for")]
    WrongCount { chosen: usize, wanted: usize },
}

impl Offer {
    /// Checks a policy's answer.
    pub fn accept(&self, mut devices: Vec<usize>, reason: String) -> Result<Choice, BadChoice> {
        devices.sort_unstable();
        if let Some(pair) = devices.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(BadChoice::Twice(pair[0]));
        }
        let offered = |device: &usize| self.demands.iter().any(|demand| demand.offers(device));
        if let Some(&device) = devices.iter().find(|device| !offered(device)) {
            return Err(BadChoice::NotOffered(device));
        }
        for demand in &self.demands {
            let chosen = devices.iter().filter(|device| demand.offers(device)).count();
            if chosen != demand.count {
                return Err(BadChoice::WrongCount { chosen, wanted: demand.count });
            }
            if let Some(&named) = demand.required.iter().find(|named| !devices.contains(named)) {
                return Err(BadChoice::LeftOut(named));
            }
        }
        Ok(Choice { devices, reason })
    }

    /// Makes every choice prefer the `favoured` candidates. If they are enough, only they stay
    /// candidates, and otherwise they all become required. Returns how many other devices a choice
    /// will have.
    pub fn favour(&mut self, favoured: impl Fn(usize) -> bool) -> usize {
        let mut others = 0;
        for demand in &mut self.demands {
            let first = |at: &usize| favoured(*at) || demand.required.contains(at);
            let first: Vec<usize> = demand.candidates.iter().copied().filter(first).collect();
            others += demand.required.iter().filter(|&&at| !favoured(at)).count();
            others += demand.count.saturating_sub(first.len());
            if first.len() >= demand.count {
                demand.candidates = first;
            } else {
                demand.required = first;
            }
        }
        others
    }

    /// The choice that needs no policy: the named devices, then the first free ones.
    pub fn first_fit(&self, reason: String) -> Choice {
        let mut devices = Vec::new();
        for demand in &self.demands {
            let others =
                demand.candidates.iter().filter(|device| !demand.required.contains(device));
            devices.extend(demand.required.iter().chain(others).take(demand.count));
        }
        devices.sort_unstable();
        Choice { devices, reason }
    }
}

impl Demand {
    fn offers(&self, device: &usize) -> bool {
        self.candidates.binary_search(device).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_gpus_and_a_nic() -> Offer {
        let gpus = Demand { count: 2, share: None, candidates: vec![0, 2, 3], required: vec![3] };
        let nics = Demand { count: 1, share: None, candidates: vec![8, 9], required: vec![] };
        Offer { demands: vec![gpus, nics], ..Default::default() }
    }

    #[test]
    fn only_an_answer_that_meets_every_demand_is_accepted() {
        let accept = |devices: &[usize]| two_gpus_and_a_nic().accept(devices.to_vec(), "".into());
        assert_eq!(accept(&[9, 3, 2]).unwrap().devices(), [2, 3, 9]);
        assert_eq!(accept(&[1, 3, 8]), Err(BadChoice::NotOffered(1)));
        assert_eq!(accept(&[3, 3, 8]), Err(BadChoice::Twice(3)));
        assert_eq!(accept(&[0, 2, 8]), Err(BadChoice::LeftOut(3)));
        assert_eq!(accept(&[3, 8, 9]), Err(BadChoice::WrongCount { chosen: 1, wanted: 2 }));
    }

    #[test]
    fn favoured_devices_are_taken_as_far_as_they_go() {
        let chosen = |favoured: &[usize]| {
            let mut offer = two_gpus_and_a_nic();
            offer.favour(|at| favoured.contains(&at));
            offer.first_fit("".into()).devices().to_vec()
        };
        assert_eq!([chosen(&[2, 9]), chosen(&[])], [[2, 3, 9], [0, 3, 8]]);
    }

    #[test]
    fn first_fit_takes_named_devices_then_the_lowest() {
        assert_eq!(two_gpus_and_a_nic().first_fit("".into()).devices(), [0, 3, 8]);
    }
}
