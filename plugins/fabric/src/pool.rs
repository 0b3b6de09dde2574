//! A demand, as the choice that it leaves.

use hostler_sdk::Result;
use hostler_sdk::placement::{Candidate, Demand};

use crate::Fabric;

/// A device, in the thousandths that shares are counted in.
pub const WHOLE: u32 = 1000;

#[derive(Clone, Copy)]
pub struct Offered {
    pub device: usize,
    pub card: usize,
    /// In thousandths.
    pub free: u32,
}

#[derive(Clone)]
pub struct Pool {
    /// Every candidate. There is at least one.
    pub offered: Vec<Offered>,
    /// In the set whatever else is.
    pub fixed: Vec<Offered>,
    /// `need` more come from here.
    pub open: Vec<Offered>,
    pub need: usize,
    /// How many of `fixed` the request named.
    pub named: usize,
    /// It takes only a part of each device.
    pub is_share: bool,
    /// The health of `open` is in doubt.
    pub last_resort: bool,
}

impl Pool {
    pub(crate) fn new(fabric: &Fabric, demand: &Demand) -> Result<Self> {
        let (candidates, count) = (&demand.candidates, demand.count as usize);
        let list = || Vec::with_capacity(candidates.len());
        let (mut offered, mut fixed, mut open, mut doubted) = (list(), list(), list(), Vec::new());
        for &Candidate { device, free, last_resort } in candidates {
            let is_named = demand.required.contains(&device);
            let device = device as usize;
            let card = *fabric.cards().get(device).ok_or("a candidate is not in the topology")?;
            let each = Offered { device, card, free };
            offered.push(each);
            match (is_named, last_resort) {
                (true, _) => fixed.push(each),
                (false, false) => open.push(each),
                (false, true) => doubted.push(each),
            }
        }
        let named = fixed.len();
        if named != demand.required.len() || !(named..=offered.len()).contains(&count) {
            return Err("the candidates cannot meet the demand".into());
        }
        let last_resort = named + open.len() < count;
        if last_resort {
            fixed.extend(std::mem::replace(&mut open, doubted));
        }
        let (need, is_share) = (count - fixed.len(), demand.share < WHOLE);
        Ok(Self { offered, fixed, open, need, named, is_share, last_resort })
    }

    pub fn count(&self) -> usize {
        self.fixed.len() + self.need
    }

    /// The devices that may end up in the set.
    pub fn eligible(&self) -> impl Iterator<Item = usize> {
        self.fixed
            .iter()
            .chain(&self.open[..if self.need > 0 { self.open.len() } else { 0 }])
            .map(|each| each.device)
    }

    /// The words for as many devices as the demand gets.
    pub fn agree(&self, one: &'static str, several: &'static str) -> &'static str {
        if self.count() == 1 { one } else { several }
    }
}
