//! Ends the leases of claims that kubelet will never unprepare, and renames those whose pod has left.

use std::time::Duration;

use hostler_core::LeaseId;
use hostler_engine::runtime::lock;
use tokio::time::Instant;

use super::Claims;
use super::allocation::{self, NoAllocation, REALLOCATED};
use super::record;

/// How often the API server is asked about one claim, unless another claim waits for its devices.
const QUESTION_INTERVAL: Duration = Duration::from_secs(30);

impl Claims {
    /// A lease ends only if kubelet and the API server both have dropped its claim. Neither is
    /// enough alone: a pod runs on when its claim is deleted by force, or kubelet's state removed.
    pub(super) async fn sweep(&self, is_urgent: bool) {
        let engine = &self.driver.engine;
        let forgotten = self.follow_pods(&[]).await;
        self.specs.settle().await;
        let mut in_doubt = record::live(&engine.state());
        in_doubt.retain(|id, it| forgotten.contains_key(id) || it.workload().pod.is_none());
        lock(&self.notes).asked.retain(|id, _| in_doubt.contains_key(id));
        for (id, record) in in_doubt {
            if !self.may_ask(id) && !is_urgent {
                continue;
            }
            let why = match allocation::fetch(&self.driver, &record.claim_name()).await {
                Ok(allocation) if allocation.is_recorded_in(&record) => {
                    let mut state = engine.state();
                    if let Some(mut record) = record::live(&state).remove(&id) {
                        for (uid, name) in &mut record.pods {
                            *name = allocation.pods.get(uid).cloned().or(name.take());
                        }
                        record.save(&mut state, id);
                    }
                    continue;
                }
                Ok(_) => REALLOCATED,
                Err(NoAllocation::Gone(why)) => why,
                Err(NoAllocation::Unknown(_)) => continue,
            };
            if forgotten.contains_key(&id) && !self.is_being_prepared(&record.uid) {
                let detail = format!("kubelet has forgotten its claim, and {why}");
                record::release(&mut engine.state(), id, &detail);
            }
        }
    }

    fn may_ask(&self, id: LeaseId) -> bool {
        let asked = &mut lock(&self.notes).asked;
        let is_due = asked.get(&id).is_none_or(|at| at.elapsed() >= QUESTION_INTERVAL);
        asked.extend(is_due.then(|| (id, Instant::now())));
        is_due
    }
}
