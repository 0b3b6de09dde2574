//! Keeps what kubelet is offered in step with the books.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use hostler_core::{Fitness, LeaseId};
use hostler_kubelet::{Call, Endpoint, Unit};
use tokio::sync::mpsc;

use super::{Catalogue, Stuck, labels};
use crate::books::Books;
use crate::node::{Node, lock};

pub async fn keep(node: Arc<Node>, calls: mpsc::Sender<Call>) {
    tokio::spawn(labels::keep(node.clone()));
    let (mut stock, mut fitness, mut history) = {
        let books = node.books();
        (books.stock_changes(), books.fitness_changes(), books.history_changes())
    };
    let (mut stuck, mut folder) = (node.kubernetes.stuck.subscribe(), None::<PathBuf>);
    loop {
        let (mut offers, wanted) = {
            let books = node.books();
            let folder = books.rules().kubernetes.as_ref().map(|rules| rules.kubelet_dir.clone());
            (offers(&books, &stuck.borrow_and_update()), folder)
        };
        {
            let mut endpoints = lock(&node.kubernetes.endpoints);
            endpoints.retain(|resource, endpoint| {
                let units = (folder == wanted).then(|| offers.remove(resource)).flatten();
                units.map(|units| endpoint.offer(units)).is_some()
            });
            folder = wanted;
            if let Some(folder) = &folder {
                endpoints.extend(offers.into_iter().map(|(resource, units)| {
                    let endpoint = Endpoint::open(folder, &resource, units, calls.clone());
                    (resource, endpoint)
                }));
            }
        }
        tokio::select! {
            _ = stock.changed() => {}
            _ = fitness.changed(), if folder.is_some() => {}
            // Leases that come and go, and maintenance.
            _ = history.changed(), if folder.is_some() => {}
            _ = stuck.changed() => {}
        }
    }
}

/// By resource.
fn offers(books: &Books, stuck: &BTreeMap<LeaseId, Stuck>) -> BTreeMap<String, Vec<Unit>> {
    let (catalogue, mut offers) = (Catalogue::of(books), BTreeMap::<_, Vec<_>>::new());
    for (&at, entry) in &catalogue.entries {
        let holders = || books.ledger().holders(at);
        let fit = match books.ledger().fitness(at) {
            Fitness::Fit | Fitness::Doubtful => true,
            // An allocation waits for that, whereas an unhealthy device could fail its pod.
            Fitness::Unchecked => books.awaits_clean_up(at),
            Fitness::Occupied(_) | Fitness::Out(_) => false,
        };
        let healthy = fit
            && books.maintenance().is_none()
            && catalogue.unknown_holder(books, at).is_none()
            && !holders().any(|id| stuck.get(&id) == Some(&Stuck::InUse));
        let numa_node = catalogue.inventory.devices()[at].numa_node;
        let units = catalogue.ids(at).into_iter().map(|id| Unit { id, healthy, numa_node });
        offers.entry(entry.resource.clone()).or_default().extend(units);
    }
    offers
}
