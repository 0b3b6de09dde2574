//! Which of the units that kubelet has free a container should get.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use hostler_core::{Demand, Fitness, FrontEnd, Offer, Opening, Request, Terms};
use hostler_kubelet::Question;

use super::Catalogue;
use crate::books::Books;

#[derive(Default)]
pub struct Preferred {
    pub ids: Vec<String>,
    reason: String,
}

impl Preferred {
    /// Why a container got these.
    pub fn reason_for(&self, ids: &[String]) -> String {
        let ours = BTreeSet::from_iter(ids) == BTreeSet::from_iter(&self.ids);
        if ours && !self.reason.is_empty() { self.reason.clone() } else { "kubelet chose".into() }
    }
}

/// Several replicas come from as many cards as they can, and from those with the most left: a pod
/// cannot ask for a whole card among replicas, so keeping one free would only leave it idle.
pub fn choose(
    books: &Books,
    catalogue: &Catalogue,
    resource: &str,
    question: &Question,
) -> Preferred {
    let Question { available, required, count } = question;
    let position = |id: &String| catalogue.locate(resource, id).map(|(at, _)| at);
    let mut preferred = Preferred { ids: required.clone(), reason: String::new() };
    let mut free: BTreeMap<usize, Vec<&String>> = BTreeMap::new();
    let others = BTreeSet::from_iter(available.iter().filter(|id| !required.contains(id)));
    for &id in others.iter().rev() {
        position(id).into_iter().for_each(|at| free.entry(at).or_default().push(id));
    }
    let mut had = BTreeSet::from_iter(required.iter().filter_map(position));
    while preferred.ids.len() < *count && !free.is_empty() {
        let (devices, reason) = place(books, &free, &had, count - preferred.ids.len());
        for at in devices.into_iter().filter(|at| !had.contains(at)) {
            preferred.ids.extend(free.get_mut(&at).and_then(Vec::pop).cloned());
        }
        free.retain(|_, ids| !ids.is_empty());
        had.clear();
        if preferred.reason.is_empty() {
            preferred.reason = reason;
        }
    }
    preferred
}

/// Up to `wanted` different devices, beside those that the container has `had` already.
fn place(
    books: &Books,
    free: &BTreeMap<usize, Vec<&String>>,
    had: &BTreeSet<usize>,
    wanted: usize,
) -> (Vec<usize>, String) {
    let fit = |at: usize| *books.ledger().fitness(at) == Fitness::Fit;
    let merit = |at: usize| (fit(at), free[&at].len());
    let mut ranked = Vec::from_iter(free.keys().copied().filter(|at| !had.contains(at)));
    ranked.sort_by_key(|&at| Reverse(merit(at)));
    let wanted = wanted.min(ranked.len());
    let Some(least) = ranked[..wanted].last().map(|&at| merit(at)) else {
        return Default::default();
    };
    let with_had = |keep: &dyn Fn(usize) -> bool| {
        let all = ranked.iter().copied().filter(|&at| keep(at)).chain(had.iter().copied());
        Vec::from_iter(BTreeSet::from_iter(all))
    };
    let demand = Demand {
        count: had.len() + wanted,
        share: None,
        candidates: with_had(&|at| merit(at) >= least),
        required: with_had(&|at| merit(at) > least),
    };
    let last_resort = demand.candidates.iter().copied().filter(|&at| !fit(at)).collect();
    let opening = Opening::from(Offer { demands: vec![demand], last_resort, ..Offer::default() });
    let terms = Terms { queue: FrontEnd::Kubernetes.word().into(), ..Terms::default() };
    let choice = books.choose(opening, &Request::default(), &terms);
    (choice.devices().into(), choice.reason)
}
