//! Names, adopts and ends leases by kubelet's list of pods, since it says nothing unasked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{FrontEnd, LeaseId, LeaseState, Outcome, Workload, printable};
use hostler_kubelet::{Holding, Instance, Report};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::catalogue::Claim;
use super::{Catalogue, Stuck};
use crate::books::Books;
use crate::config::Kubernetes;
use crate::node::{Node, lock};
use crate::supervision::{LOOK_AGAIN, leaves};
use crate::{outsiders, steps};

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
    /// How long that had run when it was first seen, and when that was.
    met: (Duration, Instant),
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
            met: (Duration::ZERO, Instant::now()),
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
        // Held throughout, so that nobody sees a lease with a name before it counts as listed.
        let mut books = node.books();
        let (mut agreement, mut silence) = (Agreement::default(), None);
        match report {
            Some(Ok(report)) => agreement = self.agree(&mut books, report, rules.is_some()),
            Some(Err(error)) => silence = Some(error.to_string()),
            None => {}
        }
        let rests =
            silence.is_none() && agreement.differences.is_empty() && books.pods().next().is_none();
        self.due = wanted.then(|| Instant::now() + if rests { SELDOM } else { LOOK_AGAIN });
        *lock(&node.kubernetes.listed) = agreement.listed;
        *lock(&node.kubernetes.differences) = agreement.differences;
        *lock(&node.kubernetes.silence) = silence;
    }

    fn agree(&mut self, books: &mut Books, report: Report, adopts: bool) -> Agreement {
        let live = books.pods().filter(|lease| lease.outcome.is_none());
        let mut live = BTreeMap::from_iter(live.map(|lease| (lease.terms.units.clone(), lease.id)));
        let earlier = self.kubelet.replace(report.kubelet);
        if earlier != Some(report.kubelet) {
            // The wall clock may jump, so it is asked only of a kubelet from before the daemon.
            let age = if earlier.is_none() { report.kubelet.age() } else { Duration::ZERO };
            self.met = (age, Instant::now());
            self.unlisted = live.values().map(|&id| (id, Instant::now())).collect();
        }
        let (catalogue, mut agreement, mut claims) =
            (Catalogue::of(books), Agreement::default(), Vec::new());
        for holding in report.holdings {
            let claim = catalogue.claim(&holding.resource, &holding.ids);
            let workload = workload(holding);
            let named = |id: &LeaseId| books.ledger().get(*id)?.terms.workload.clone();
            let is_its =
                |id: &LeaseId| named(id).is_some_and(|it| it.pod.is_none() || it == workload);
            let own = live.get(&claim.units).copied().filter(is_its);
            if let Some(id) = own {
                live.remove(&claim.units);
                agreement.listed.insert(id);
                books.name_pod(id, workload.clone());
            }
            claims.push((claim, workload, own));
        }
        let patience = books.rules().leases.enter_within;
        let has_settled = self.met.0 + self.met.1.elapsed() >= patience;
        self.unlisted.retain(|id, _| live.values().any(|absent| absent == id));
        for id in live.into_values() {
            let workload = books.ledger().get(id).and_then(|it| it.terms.workload.as_ref());
            let had_a_pod = workload.is_some_and(|it| it.pod.is_some());
            let outcome = match self.unlisted.get(&id) {
                // An API server may be away for hours, while the pods run on.
                Some(_) if had_a_pod && has_settled && report.pods == 0 => {
                    agreement.differences.push(format!(
                        "kubelet lists no pod at all, so lease {id} is kept; if its pod has gone, \
                         run `hostler release {id}`"
                    ));
                    None
                }
                Some(_) if had_a_pod => has_settled.then_some(Outcome::Exited),
                Some(since) => (since.elapsed() >= patience).then_some(Outcome::Expired),
                None => Some(Outcome::Exited),
            };
            outcome.map(|outcome| books.release(id, outcome));
        }
        for (claim, workload, own) in claims.into_iter().filter(|_| adopts) {
            self.adopt(books, claim, workload, own, &mut agreement);
        }
        agreement
    }

    /// Gives a container a lease on each of its devices that nobody else has. If its `own` lease
    /// lacks one, which was somebody's or not yet found, a new lease takes the place of that.
    fn adopt(
        &self,
        books: &mut Books,
        Claim { units, mut shares }: Claim,
        workload: Workload,
        own: Option<LeaseId>,
        Agreement { listed, differences }: &mut Agreement,
    ) {
        let lacks = |books: &Books, at| books.ledger().holders(at).all(|id| Some(id) != own);
        if !shares.keys().any(|&at| lacks(books, at)) {
            return;
        }
        let pod = workload.to_string();
        let (rivals, earlier): (Vec<_>, Vec<_>) = (books.pods_with(&units).into_iter())
            .partition(|&id| listed.contains(&id) && Some(id) != own);
        shares.retain(|&at, _| {
            let mut holders = books.ledger().holders(at).filter_map(|id| books.ledger().get(id));
            let Some(other) = holders.find(|it| !it.is_pod() || rivals.contains(&it.id)) else {
                return true;
            };
            differences.push(format!(
                "pod {pod} has no lease on its {}, which is held by lease {} ({})",
                books.ledger().inventory().devices()[at].label(),
                other.id,
                other.holder()
            ));
            false
        });
        if !shares.keys().any(|&at| lacks(books, at)) {
            return;
        }
        match books.adopt_pod(units, &shares, workload) {
            Ok(id) => {
                listed.insert(id);
                tokio::spawn(supervise(self.node.clone(), id));
                // The pod runs already, so it is too late to clean up after those.
                for id in earlier {
                    drop(books.release(id, Outcome::Exited).and_then(|()| books.close(id)));
                }
            }
            Err(refusal) => differences.push(format!("pod {pod} has no lease: {}", refusal.error)),
        }
    }
}

/// What came of holding the ledger against one list of pods.
#[derive(Default)]
struct Agreement {
    listed: BTreeSet<LeaseId>,
    /// For the operator.
    differences: Vec<String>,
}

fn workload(Holding { namespace, pod, container, .. }: Holding) -> Workload {
    let [namespace, pod, container] =
        [namespace, pod, container].map(|name| Some(printable(&name).into_owned()));
    Workload { namespace, pod, container, ..Workload::unnamed(FrontEnd::Kubernetes) }
}

/// Follows a pod's lease until its devices can safely go to the next.
async fn supervise(node: Arc<Node>, id: LeaseId) {
    leaves(&node, id, LeaseState::Preparing).await;
    leaves(&node, id, LeaseState::Active).await;
    let Some(lease) = node.books().ledger().get(id).cloned() else { return };
    let mark = |why| {
        node.kubernetes.stuck.send_if_modified(|stuck| match why {
            Some(why) => stuck.insert(id, why) != Some(why),
            None => stuck.remove(&id).is_some(),
        });
    };
    let overdue = async {
        sleep(DYING).await;
        mark(Some(Stuck::InUse));
        std::future::pending().await
    };
    // One that failed had no container.
    let ran = lease.outcome != Some(Outcome::Failed)
        && tokio::select! {
            biased;
            () = leaves(&node, id, LeaseState::Releasing) => false,
            () = outsiders::outlast(&node, &lease) => true,
            never = overdue => never,
        };
    mark(None);
    if ran {
        node.books().set_blockers(id, Vec::new());
        steps::clean_up(&node, &lease).await;
    }
    while node.books().close(id).is_err() {
        // So that no allocation waits for the store.
        mark(Some(Stuck::Unrecorded));
        sleep(LOOK_AGAIN).await;
    }
    mark(None);
}
