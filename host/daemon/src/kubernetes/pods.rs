//! Names, adopts and ends leases by kubelet's list of pods, since it says nothing unasked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{FrontEnd, LeaseId, LeaseState, Outcome, Workload, printable};
use hostler_kubelet::{Holding, Instance, Report};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::Catalogue;
use super::catalogue::Claim;
use crate::books::Books;
use crate::config::Kubernetes;
use crate::node::{Node, lock};
use crate::steps;
use crate::supervision::{LOOK_AGAIN, leaves, outlast_outsiders};

/// kubelet lists an allocation a moment after it has the answer.
const SOON: Duration = Duration::from_millis(100);
/// Without a lease there is only another device plugin's pod to find.
const SELDOM: Duration = Duration::from_secs(10);
/// How long the processes of a pod that has gone may take to end, before its devices are withheld.
const DYING: Duration = Duration::from_secs(10);

pub struct Pods {
    node: Arc<Node>,
    /// Kept when the front end is turned off, for the leases that are left.
    folder: PathBuf,
    kubelet: Option<Instance>,
    /// The leases that this kubelet has not listed yet, and since when. It lists no pod until it has
    /// heard from the API server, and never an init container, so their absence proves little.
    unlisted: BTreeMap<LeaseId, Instant>,
    due: Option<Instant>,
    stock: watch::Receiver<()>,
}

impl Pods {
    pub fn resume(node: &Arc<Node>) -> Self {
        for lease in node.books().pods() {
            tokio::spawn(supervise(node.clone(), lease.id));
        }
        Self {
            node: node.clone(),
            folder: Kubernetes::default().kubelet_dir,
            kubelet: None,
            unlisted: BTreeMap::new(),
            due: Some(Instant::now()),
            stock: node.books().stock_changes(),
        }
    }

    /// Takes on a lease that kubelet is about to list.
    pub fn expect(&mut self, id: LeaseId) {
        let (now, soon) = (Instant::now(), Instant::now() + SOON);
        self.unlisted.insert(id, now);
        self.due = Some(self.due.map_or(soon, |due| due.min(soon)));
        tokio::spawn(supervise(self.node.clone(), id));
    }

    /// Reconciles when that is due. It may be dropped at any point.
    pub async fn follow(&mut self) {
        tokio::select! {
            () = sleep_until(self.due.unwrap_or_else(Instant::now)), if self.due.is_some() => {}
            _ = self.stock.changed() => self.due = Some(Instant::now()),
        }
        self.reconcile().await;
    }

    pub async fn reconcile(&mut self) {
        let node = self.node.clone();
        let rules = node.books().rules().kubernetes.clone();
        rules.iter().for_each(|rules| self.folder.clone_from(&rules.kubelet_dir));
        let wanted = rules.is_some() || node.books().pods().next().is_some();
        let report = if wanted { Some(hostler_kubelet::report(&self.folder).await) } else { None };
        let (mut clashes, mut silence) = (Vec::new(), None);
        match report {
            Some(Ok(report)) => clashes = self.agree(&mut node.books(), report, rules.is_some()),
            Some(Err(error)) => silence = Some(error.to_string()),
            None => {}
        }
        let rests = silence.is_none() && node.books().pods().next().is_none();
        self.due = wanted.then(|| Instant::now() + if rests { SELDOM } else { LOOK_AGAIN });
        *lock(&node.kubernetes.clashes) = clashes;
        *lock(&node.kubernetes.silence) = silence;
    }

    /// Gives a sentence for each holding that the ledger cannot take.
    fn agree(&mut self, books: &mut Books, report: Report, adopts: bool) -> Vec<String> {
        let live = books.pods().filter(|lease| lease.outcome.is_none());
        let mut live = BTreeMap::from_iter(live.map(|lease| (lease.terms.units.clone(), lease.id)));
        if self.kubelet.replace(report.kubelet) != Some(report.kubelet) {
            self.unlisted = live.values().map(|&id| (id, Instant::now())).collect();
        }
        let (catalogue, mut listed, mut strangers) =
            (Catalogue::of(books), BTreeSet::new(), Vec::new());
        for holding in report.holdings {
            let claim = catalogue.claim(&holding.resource, &holding.ids);
            let workload = workload(holding);
            let named = |id: &LeaseId| books.ledger().get(*id)?.terms.workload.clone();
            let is_its =
                |id: &LeaseId| named(id).is_some_and(|it| it.pod.is_none() || it == workload);
            match live.get(&claim.units).copied().filter(is_its) {
                Some(id) => {
                    live.remove(&claim.units);
                    listed.insert(id);
                    books.name_pod(id, workload);
                }
                None if adopts && !claim.shares.is_empty() => strangers.push((claim, workload)),
                None => {}
            }
        }
        let patience = books.rules().leases.enter_within;
        // An API server may be away for hours, while the pods run on.
        let knows_its_pods = report.pods > 0 && report.kubelet.age() >= patience;
        self.unlisted.retain(|id, _| live.values().any(|absent| absent == id));
        for id in live.into_values() {
            let workload = books.ledger().get(id).and_then(|it| it.terms.workload.as_ref());
            let had_a_pod = workload.is_some_and(|it| it.pod.is_some());
            let outcome = match self.unlisted.get(&id) {
                Some(_) if had_a_pod => knows_its_pods.then_some(Outcome::Exited),
                Some(since) => (since.elapsed() >= patience).then_some(Outcome::Expired),
                None => Some(Outcome::Exited),
            };
            outcome.map(|outcome| books.release(id, outcome));
        }
        let mut adopt = |(claim, workload): (Claim, Workload)| {
            let pod = printable(&workload.to_string()).into_owned();
            match self.adopt(books, claim, workload, &listed) {
                Ok(id) => listed.insert(id).then_some(None)?,
                Err(why) => Some(format!("pod {pod} has no lease: {why}")),
            }
        };
        strangers.into_iter().filter_map(&mut adopt).collect()
    }

    fn adopt(
        &self,
        books: &mut Books,
        Claim { units, shares }: Claim,
        workload: Workload,
        listed: &BTreeSet<LeaseId>,
    ) -> Result<LeaseId, String> {
        let earlier = books.pods_with(&units);
        for &at in shares.keys() {
            let mut holders = books.ledger().holders(at).filter_map(|id| books.ledger().get(id));
            let in_the_way = |id| listed.contains(id) && earlier.contains(id);
            if let Some(lease) = holders.find(|lease| !lease.is_pod() || in_the_way(&lease.id)) {
                let label = books.ledger().inventory().devices()[at].label();
                return Err(format!(
                    "its {label} is held by lease {} ({})",
                    lease.id,
                    lease.holder()
                ));
            }
        }
        let id = books.adopt_pod(units, &shares, workload).map_err(|refusal| refusal.error)?;
        tokio::spawn(supervise(self.node.clone(), id));
        // The pod runs already, so it is too late to clean up after those.
        for id in earlier {
            drop(books.release(id, Outcome::Exited).and_then(|()| books.close(id)));
        }
        Ok(id)
    }
}

fn workload(Holding { namespace, pod, container, .. }: Holding) -> Workload {
    let [namespace, pod, container] = [namespace, pod, container].map(Some);
    Workload { namespace, pod, container, ..Workload::unnamed(FrontEnd::Kubernetes) }
}

/// Follows a pod's lease until its devices can safely go to the next.
async fn supervise(node: Arc<Node>, id: LeaseId) {
    leaves(&node, id, LeaseState::Preparing).await;
    leaves(&node, id, LeaseState::Active).await;
    let Some(lease) = node.books().ledger().get(id).cloned() else { return };
    let stuck = &node.kubernetes.stuck;
    let overdue = async {
        sleep(DYING).await;
        stuck.send_if_modified(|stuck| stuck.insert(id));
        std::future::pending().await
    };
    // One that failed had no container.
    let ran = lease.outcome != Some(Outcome::Failed)
        && tokio::select! {
            biased;
            () = leaves(&node, id, LeaseState::Releasing) => false,
            () = outlast_outsiders(&node, &lease) => true,
            never = overdue => never,
        };
    stuck.send_if_modified(|stuck| stuck.remove(&id));
    if ran {
        steps::clean_up(&node, &lease).await;
    }
    while node.books().close(id).is_err() {
        // So that no allocation waits for the store.
        stuck.send_if_modified(|stuck| stuck.insert(id));
        sleep(LOOK_AGAIN).await;
    }
    stuck.send_if_modified(|stuck| stuck.remove(&id));
}
