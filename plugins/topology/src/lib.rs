//! Places a job on the devices that exchange data fastest.
//!
//! `docs/users/placement.md` has the model.
//!
//! `rings` and `table` score the links of every subset of a node's cards, once. `search` turns a
//! request into a choice among cards. `exhaustive` then ranks every subset that meets the request,
//! or `greedy` builds one if the resource has too many cards for that.

mod exhaustive;
mod greedy;
mod reason;
mod rings;
mod search;
mod table;
#[cfg(test)]
mod tests;
mod weights;

use std::borrow::Cow;
use std::cell::RefCell;

use hostler_fabric::{Fabric, Pick, Pool, WHOLE};
use hostler_sdk::placement::{Choice, Placement, Request};
use hostler_sdk::{Result, Topology};

use search::Search;
use table::Table;
use weights::LinkWeights;

hostler_sdk::manifest!(
    r#"
name = "topology"
version = "0.1.0"
description = "Places jobs on well-linked devices"
options = []
"#
);
hostler_sdk::export_placement!(Policy);

pub struct Policy {
    fabric: Fabric,
    tables: Vec<Table>,
    weights: RefCell<LinkWeights>,
}

impl Placement for Policy {
    fn new(topology: Topology) -> Self {
        let fabric = Fabric::new(topology);
        let weights = LinkWeights::new(&fabric).into();
        Self { tables: Table::for_each_resource(&fabric), weights, fabric }
    }

    fn place(&mut self, request: &Request) -> Result<Choice> {
        let effort = greedy::EFFORT / request.demands.len().max(1);
        hostler_fabric::place(&self.fabric, request, |pool, others| {
            let packed = sparing_whole_devices(pool);
            let mut pick = self.choose(&packed, others, effort);
            pick.devices.extend(packed.fixed[pool.fixed.len()..].iter().map(|each| each.device));
            pick
        })
    }
}

impl Policy {
    fn choose(&self, pool: &Pool, others: &[usize], effort: usize) -> Pick {
        let search = Search::new(&self.fabric, &mut self.weights.borrow_mut(), pool, others);
        let table = self.tables.iter().find(|table| search.cards().all(|card| table.has(card)));
        let cards = match table {
            Some(table) => exhaustive::best(table, &search),
            None => greedy::grow(&self.fabric, &search, effort),
        };
        let why = reason::explain(&self.fabric, table, pool, &cards, !others.is_empty());
        Pick { devices: search.fill(&cards), why }
    }
}

/// A share starts on a whole device only when those that are shared already are too few.
fn sparing_whole_devices(pool: &Pool) -> Cow<'_, Pool> {
    if !pool.is_share {
        return Cow::Borrowed(pool);
    }
    let (shared, whole): (Vec<_>, _) = pool.open.iter().partition(|each| each.free < WHOLE);
    let mut pool = pool.clone();
    if shared.len() >= pool.need {
        pool.open = shared;
    } else {
        (pool.need, pool.open) = (pool.need - shared.len(), whole);
        pool.fixed.extend(shared);
    }
    Cow::Owned(pool)
}
