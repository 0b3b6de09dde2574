//! Which of the units that kubelet has free a container should get.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hostler_core::{
    Availability, Demand, EligibleDevices, Lease, LeaseState, Offer, Request, Terms, User,
};
use hostler_engine::{NodeState, clock};
use tokio::time::timeout;

use crate::DevicePlugin;
use crate::catalog::{Catalog, unit, units};
use crate::config::MANAGER;
use crate::kubelet::Question;
use crate::leases::{self, units_of};

/// How long a pod waits for better devices, whose last pods have only just gone.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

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

pub async fn prefer(plugin: &DevicePlugin, resource: &str, question: &Question) -> Preferred {
    // The required units already belong to the same pod.
    let free = &BTreeSet::from_iter(&question.available) - &BTreeSet::from_iter(&question.required);
    // kubelet has these units free, so the pods that had them are gone, whatever the ledger says.
    let earlier = leases::with_any(&plugin.engine.state(), &units(resource, free.iter().copied()));
    earlier.iter().for_each(|&id| leases::end(&mut plugin.engine.state(), id));
    let settled = async {
        for id in earlier {
            plugin.engine.wait_while(id, LeaseState::Releasing).await;
        }
    };
    let _ = timeout(RELEASE_TIMEOUT, settled).await;

    let state = plugin.engine.state();
    let catalog = plugin.catalog(&state);
    // An allocation of one of these waits for its lease, and fails the pod if that stays.
    let held = BTreeSet::from_iter(leases::all(&state).flat_map(units_of));
    let (held, ready) = free.into_iter().partition(|id| held.contains(&unit(resource, id)));
    let mut preferred = Preferred { ids: question.required.clone(), reason: String::new() };
    for ids in [ready, held] {
        fill(&mut preferred, &state, &catalog, resource, ids, question.count);
    }
    preferred
}

/// Several replicas come from as many cards as they can, and from those with the most left: a pod
/// cannot ask for a whole card among replicas, so keeping one free would only leave it idle.
fn fill(
    preferred: &mut Preferred,
    state: &NodeState,
    catalog: &Catalog,
    resource: &str,
    ids: Vec<&String>,
    count: usize,
) {
    let position = |id: &String| catalog.locate(resource, id).map(|(at, _)| at);
    let mut free: BTreeMap<usize, Vec<&String>> = BTreeMap::new();
    for id in ids.into_iter().rev() {
        position(id).into_iter().for_each(|at| free.entry(at).or_default().push(id));
    }
    let mut assigned = BTreeSet::from_iter(preferred.ids.iter().filter_map(position));
    while preferred.ids.len() < count && !free.is_empty() {
        let wanted = count - preferred.ids.len();
        // The engine is locked, so the policy is not asked again for each replica of every card.
        let (devices, reason) = if wanted >= free.len() && !preferred.reason.is_empty() {
            (free.keys().copied().collect(), String::new())
        } else {
            place(state, &free, &assigned, wanted)
        };
        for at in devices.into_iter().filter(|at| !assigned.contains(at)) {
            preferred.ids.extend(free.get_mut(&at).and_then(Vec::pop).cloned());
        }
        free.retain(|_, ids| !ids.is_empty());
        assigned.clear();
        if preferred.reason.is_empty() {
            preferred.reason = reason;
        }
    }
}

/// Chooses up to `wanted` different devices in addition to those that are `assigned` already.
fn place(
    state: &NodeState,
    free: &BTreeMap<usize, Vec<&String>>,
    assigned: &BTreeSet<usize>,
    wanted: usize,
) -> (Vec<usize>, String) {
    let is_ready = |at: usize| *state.ledger().availability(at) == Availability::Ready;
    let score = |at: usize| (is_ready(at), free[&at].len());
    let mut ranked = Vec::from_iter(free.keys().copied().filter(|at| !assigned.contains(at)));
    ranked.sort_by_key(|&at| Reverse(score(at)));
    let wanted = wanted.min(ranked.len());
    let Some(least) = ranked[..wanted].last().map(|&at| score(at)) else {
        return (Vec::new(), String::new());
    };
    let with_assigned = |keep: &dyn Fn(usize) -> bool| {
        let all = ranked.iter().copied().filter(|&at| keep(at)).chain(assigned.iter().copied());
        Vec::from_iter(BTreeSet::from_iter(all))
    };
    let demand = Demand {
        count: assigned.len() + wanted,
        share: None,
        candidates: with_assigned(&|at| score(at) >= least),
        required: with_assigned(&|at| score(at) > least),
    };
    let last_resort = demand.candidates.iter().copied().filter(|&at| !is_ready(at)).collect();
    let offer = Offer { demands: vec![demand], last_resort, ..Offer::default() };
    let eligible = EligibleDevices::connected_if_possible(offer, state.ledger().inventory());
    let terms = Terms { queue: MANAGER.name.into(), ..Terms::default() };
    let user = User { uid: 0, name: MANAGER.name.into() };
    let lease = Lease::new(state.next_id(), user, Request::default(), terms, clock::now());
    let choice = state.choose(eligible, &lease);
    (choice.devices().into(), choice.reason)
}
