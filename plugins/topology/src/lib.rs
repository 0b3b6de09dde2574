//! Places a job on the devices that exchange data fastest.
//!
//! Training spends its traffic on all-reduce, which passes data round a ring, and a ring runs at
//! the pace of its slowest hop. So sets are ranked by the slowest hop of their best ring, then by
//! the bandwidth between all their members, since several rings can run at once. Among equals,
//! the set that is least linked to the other free devices goes, which keeps the best sets whole.

mod fabric;
mod reason;
mod ring;
mod search;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use hostler_sdk::placement::{Choice, Demand, Placement, Request};
use hostler_sdk::{Result, Topology};

use fabric::Fabric;
use search::Options;

hostler_sdk::manifest!(
    r#"
name = "topology"
version = "0.1.0"
description = "Places jobs on well-linked devices"
"#
);
hostler_sdk::export_placement!(Policy);

pub struct Policy {
    fabric: Fabric,
}

impl Placement for Policy {
    fn new(topology: Topology) -> Self {
        Self { fabric: Fabric::new(topology) }
    }

    fn place(&mut self, request: &Request) -> Result<Choice> {
        let fabric = &self.fabric;
        let demands = request.demands.iter().filter(|demand| demand.count > 0);
        let mut demands = demands.map(|each| self.options(each)).collect::<Result<Vec<_>>>()?;
        // NICs serve the others, and the largest demand has the most to lose.
        let is_nic = |options: &Options| fabric.device(options.free[0]).class == "nic";
        demands.sort_by_key(|options| (is_nic(options), Reverse(options.count())));

        let effort = search::EFFORT / demands.len().max(1);
        let (mut chosen, mut reason) = (Vec::new(), String::new());
        for (turn, options) in demands.iter().enumerate() {
            if turn > 0 {
                reason += "; ";
            }
            let pick = if is_nic(options) && !chosen.is_empty() {
                search::beside(fabric, options, &chosen)
            } else {
                let later = demands[turn + 1..].iter().flat_map(|later| &later.free);
                let others: Vec<usize> = chosen.iter().chain(later).copied().collect();
                search::best(fabric, options, &others, effort)
            };
            reason += &reason::explain(fabric, options, &pick);
            chosen.extend(pick.devices);
        }
        if demands.is_empty() {
            reason += "no device was asked for";
        }
        Ok(Choice { devices: chosen.into_iter().map(|device| device as u32).collect(), reason })
    }
}

impl Policy {
    /// Settles what a demand leaves no choice about.
    fn options(&self, demand: &Demand) -> Result<Options> {
        let free: Vec<usize> = demand.candidates.iter().map(|c| c.device as usize).collect();
        let mut fixed: Vec<usize> = demand.required.iter().map(|&at| at as usize).collect();
        let (named, count) = (fixed.len(), demand.count as usize);
        let others = |last_resort: bool| -> Vec<usize> {
            let others = demand.candidates.iter().filter(|c| !demand.required.contains(&c.device));
            others.filter(|c| c.last_resort == last_resort).map(|c| c.device as usize).collect()
        };
        let mut pool = others(false);
        let last_resort = named + pool.len() < count;
        if last_resort {
            fixed.append(&mut pool);
            pool = others(true);
        }
        let known = free.iter().chain(&fixed).all(|&device| device < self.fabric.len());
        match count.checked_sub(fixed.len()) {
            Some(need) if known && need <= pool.len() && !free.is_empty() => {
                Ok(Options { free, fixed, pool, need, named, last_resort })
            }
            _ => Err("the candidates cannot meet the demand".into()),
        }
    }
}
