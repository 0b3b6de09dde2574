//! Follows which pods have which claims, and holds each pod to its devices and its shares.
//!
//! kubelet makes no call when a pod joins or leaves a claim that other pods keep prepared.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostler_core::{Inventory, LeaseId};
use hostler_engine::memory_caps::cap_pods;
use hostler_engine::runtime::lock;
use hostler_kubernetes::{confine_pod, leases};
use tokio::time::Instant;

use super::Claims;
use super::record::{self, Record};
use crate::kubelet::{Checkpoint, checkpoint};

#[derive(Default)]
pub struct Pods {
    /// By uid: the leases for which a pod's filter was made, and whether that holds it to them.
    filters: BTreeMap<String, (BTreeSet<LeaseId>, bool)>,
    /// The inventory that the filters were made from.
    inventory: Option<Arc<Inventory>>,
    capped_at: Option<Instant>,
}

impl Claims {
    /// Brings the leases up to date with kubelet's record, and returns the claims that it lacks.
    /// The pods of the `starting` leases are confined anew.
    pub(super) async fn follow_pods(&self, starting: &[LeaseId]) -> BTreeMap<LeaseId, Record> {
        let engine = &self.driver.engine;
        // One at a time, so that an older record never follows a newer one.
        let mut pods = self.pods.lock().await;
        // Only a lease from before the record was read can be missing from it.
        let mut claims = record::live(&engine.state());
        let recorded = checkpoint(&self.folder()).await;
        {
            let mut notes = lock(&self.notes);
            notes.recorded = recorded.iter().flat_map(|it| it.keys().cloned()).collect();
            notes.unreadable = recorded.as_ref().err().filter(|_| !claims.is_empty()).map(|error| {
                format!(
                    "privileged pods are not confined, and a claim that kubelet forgets keeps its \
                     lease until `hostler release`: {error}"
                )
            });
        }
        let Ok(recorded) = recorded else { return BTreeMap::new() };
        for (&id, record) in &mut claims {
            if let Some(uids) = recorded.get(&record.uid) {
                record.set_pods(uids);
                record.save(&mut engine.state(), id);
            }
        }
        for pod in starting.iter().filter_map(|id| claims.get(id)).flat_map(|it| it.pods.keys()) {
            pods.filters.remove(pod);
        }
        self.confine(&mut pods, &claims, leases_by_pod(&recorded, &claims)).await;
        claims.retain(|_, record| !recorded.contains_key(&record.uid));
        claims
    }

    async fn confine(
        &self,
        Pods { filters, inventory: made_from, capped_at }: &mut Pods,
        claims: &BTreeMap<LeaseId, Record>,
        by_pod: BTreeMap<String, BTreeSet<LeaseId>>,
    ) {
        let engine = &self.driver.engine;
        let inventory = engine.state().ledger().inventory().clone();
        // A filter lists what it denies, and so must learn of each new device.
        if made_from.replace(inventory.clone()).is_none_or(|old| !Arc::ptr_eq(&old, &inventory)) {
            filters.clear();
        }
        let known = filters.len();
        filters.retain(|pod, (ids, _)| by_pod.get(pod) == Some(ids));
        let has_changed = filters.len() != known || filters.len() != by_pod.len();
        for (pod, ids) in &by_pod {
            if filters.contains_key(pod) {
                continue;
            }
            let records = || ids.iter().map(|id| &claims[id]);
            // A monitor is trusted with the whole node, and must see the parts that are made later.
            let is_monitor = records().flat_map(|it| &it.given).any(|given| given.admin);
            let own = records().flat_map(Record::devices).filter(|_| !is_monitor).cloned();
            let own = Vec::from_iter(own);
            // A new filter could not tell which plugins' devices to deny, so the old one stays.
            if own.iter().any(|id| inventory.get(id).is_none()) {
                filters.insert(pod.clone(), (ids.clone(), false));
                continue;
            }
            let is_confined = confine_pod(engine, pod, &own).await.unwrap_or_else(|why| {
                tracing::warn!(pod, "a pod is not confined: {why}");
                false
            });
            filters.insert(pod.clone(), (ids.clone(), is_confined && !is_monitor));
        }
        for (&id, record) in claims {
            let is_confined = |pod: &String| filters.get(pod).is_some_and(|it| it.1);
            let confined = !record.pods.is_empty() && record.pods.keys().all(is_confined);
            leases::correct(&mut engine.state(), id, |claim, _| claim.confined = confined);
        }
        // A driver forgets its caps when it lets go of a device.
        let interval = engine.settings().health.interval;
        if has_changed || capped_at.is_none_or(|at| at.elapsed() >= interval) {
            cap_pods(engine, &by_pod).await;
            *capped_at = Some(Instant::now());
        }
    }
}

/// The pods that have a lease for each of their claims. The others cannot start yet.
fn leases_by_pod(
    recorded: &Checkpoint,
    claims: &BTreeMap<LeaseId, Record>,
) -> BTreeMap<String, BTreeSet<LeaseId>> {
    let mut by_pod: BTreeMap<&String, Vec<Option<LeaseId>>> = BTreeMap::new();
    for (uid, pods) in recorded {
        let lease = claims.iter().find(|(_, record)| record.uid == *uid).map(|(&id, _)| id);
        pods.iter().for_each(|pod| by_pod.entry(pod).or_default().push(lease));
    }
    let complete = |(pod, ids): (&String, Vec<Option<LeaseId>>)| {
        Some((pod.clone(), ids.into_iter().collect::<Option<_>>()?))
    };
    by_pod.into_iter().filter_map(complete).collect()
}
