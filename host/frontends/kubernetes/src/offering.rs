//! Keeps what kubelet is offered in step with the node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use hostler_core::Availability;
use hostler_engine::NodeState;
use hostler_engine::runtime::lock;
use tokio::sync::mpsc;
use tokio::task::yield_now;

use crate::catalog::{self, Catalog};
use crate::kubelet::{Call, Endpoint, Unit};
use crate::{DevicePlugin, labels, leases};

pub async fn run(plugin: Arc<DevicePlugin>, calls: mpsc::Sender<Call>) {
    tokio::spawn(labels::run(plugin.clone()));
    let mut inventory_changes = plugin.engine.state().wakers.inventory_changes();
    let mut availability = plugin.engine.state().wakers.availability_changes();
    let mut history = plugin.engine.state().journal.changes();
    let mut has_slices = plugin.has_slices.subscribe();
    let mut folder = None::<PathBuf>;
    loop {
        let (mut offers, wanted) = {
            let state = plugin.engine.state();
            let folder = plugin.config().as_ref().map(|config| config.kubelet_dir.clone());
            let mut offers = offers(&state, &plugin.catalog(&state));
            if plugin.gives_way() {
                give_way(&state, &mut offers);
            }
            (offers, folder)
        };
        {
            let mut endpoints = lock(&plugin.endpoints);
            endpoints.retain(|resource, endpoint| {
                folder == wanted
                    && offers.remove(resource).map(|units| endpoint.offer(units)).is_some()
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
            _ = inventory_changes.changed() => {}
            _ = has_slices.changed() => {}
            _ = availability.changed(), if folder.is_some() => {}
            // The journal reports leases that begin or end, and maintenance. The answer to the
            // call that made the lease goes first.
            _ = history.changed(), if folder.is_some() => yield_now().await,
        }
    }
}

/// Leaves no unit that a new pod could get. A resource stays while pods have it, because kubelet
/// restarts their containers only if its plugin answers.
fn give_way(state: &NodeState, offers: &mut BTreeMap<String, Vec<Unit>>) {
    offers.retain(|resource, units| {
        units.iter_mut().for_each(|unit| unit.healthy = false);
        let prefix = catalog::unit(resource, "");
        leases::all(state).flat_map(leases::units_of).any(|unit| unit.starts_with(&prefix))
    });
}

/// Returns the units of each resource.
fn offers(state: &NodeState, catalog: &Catalog) -> BTreeMap<String, Vec<Unit>> {
    let mut offers = BTreeMap::<_, Vec<_>>::new();
    for (&at, entry) in &catalog.entries {
        // An allocation waits for a clean-up, whereas an unhealthy device could fail its pod.
        let availability = state.ledger().availability(at);
        let fit = availability.is_leasable() || *availability == Availability::Cleaning;
        let healthy = fit
            && state.ledger().maintenance().is_none()
            && catalog.unknown_holder(state, at).is_none()
            && !state.ledger().holders(at).any(|id| state.notes.is_stuck(id));
        let numa_node = catalog.inventory.devices()[at].numa_node;
        let units = catalog.ids(at).into_iter().map(|id| Unit { id, healthy, numa_node });
        offers.entry(entry.resource.clone()).or_default().extend(units);
    }
    offers
}
