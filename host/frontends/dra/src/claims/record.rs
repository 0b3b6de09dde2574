//! What a claim's lease remembers of the claim. It is kept among the lease's units, so the two are
//! stored in one step and cannot disagree after a crash.

use std::collections::{BTreeMap, BTreeSet};

use hostler_core::{DeviceId, Input, Lease, LeaseId, Outcome, Workload};
use hostler_engine::NodeState;
use hostler_kubernetes::{MANAGER, leases};
use serde::{Deserialize, Serialize};

use super::containers::Containers;
use crate::kubelet::ClaimName;
use crate::names;

const PREFIX: &str = "dra:claim=";

/// This is its own stored shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Its pods on this node by their uids, with their names if those are known.
    pub pods: BTreeMap<String, Option<String>>,
    pub given: Vec<Given>,
    /// Those of the pod for which the claim was made, if the pod has several requests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub containers: Option<Containers>,
}

/// One device that the scheduler has given to a claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Given {
    /// The request by which a container names it.
    pub request: String,
    pub pool: String,
    pub name: String,
    pub share_id: Option<String>,
    /// It is given for monitoring, beside its owner, and is not one of the lease's devices.
    pub admin: bool,
    /// What it stands for on the node. A part may bring several devices.
    pub devices: Vec<DeviceId>,
}

impl Record {
    pub fn of(lease: &Lease) -> Option<Self> {
        let text = lease.claim()?.units.iter().find_map(|unit| unit.strip_prefix(PREFIX))?;
        serde_json::from_str(text).ok()
    }

    pub fn units(&self) -> BTreeSet<String> {
        let held = self.given.iter().filter(|it| !it.admin);
        let own = format!("{PREFIX}{}", serde_json::json!(self));
        held.map(|it| names::unit(&it.pool, &it.name)).chain([own]).collect()
    }

    pub fn claim_name(&self) -> ClaimName {
        let Self { namespace, name, uid, .. } = self.clone();
        ClaimName { namespace, name, uid }
    }

    pub fn workload(&self) -> Workload {
        Workload {
            namespace: Some(self.namespace.clone()),
            pod: self.pods.values().flatten().min().cloned(),
            application: Some(self.name.clone()),
            ..Workload::unnamed(MANAGER.name)
        }
    }

    pub fn devices(&self) -> impl Iterator<Item = &DeviceId> {
        self.given.iter().flat_map(|it| &it.devices)
    }

    /// The only containers that take its requests, if they are known.
    pub fn known_containers(&self) -> Option<&Containers> {
        self.containers.as_ref().filter(|it| self.pods.keys().eq([&it.pod]))
    }

    pub fn shares_pod_with(&self, other: &Self) -> bool {
        self.pods.keys().any(|pod| other.pods.contains_key(pod))
    }

    /// Replaces its pods. Those that stay keep their names.
    pub fn set_pods(&mut self, uids: &BTreeSet<String>) {
        let name = |uid| self.pods.get(uid).cloned().flatten();
        self.pods = uids.iter().map(|uid| (uid.clone(), name(uid))).collect();
    }

    /// Brings the lease up to date with this record.
    pub fn save(&self, state: &mut NodeState, id: LeaseId) {
        leases::correct(state, id, |claim, _| claim.units = self.units());
        leases::name(state, id, self.workload());
    }
}

/// The claims whose leases have not ended.
pub fn live(state: &NodeState) -> BTreeMap<LeaseId, Record> {
    let leases = state.ledger().external_leases().filter(|lease| lease.outcome.is_none());
    leases.filter_map(|lease| Some((lease.id, Record::of(lease)?))).collect()
}

pub fn find(state: &NodeState, uid: &str) -> Option<(LeaseId, Record)> {
    live(state).into_iter().find(|(_, record)| record.uid == uid)
}

/// A lease ends even if the store fails. If a restart then brings it back, it is swept away.
pub fn release(state: &mut NodeState, id: LeaseId, why: &str) {
    drop(state.handle(Input::End(id, Outcome::Released, Some(why.into()))));
}
