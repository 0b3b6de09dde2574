//! What a vendor's plugin does before a job starts, and after its last process is gone.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostler_core::{Device, Held, Lease, LeaseId, Value, WHOLE};
use tokio::sync::mpsc;

use crate::discovery;
use crate::node::Node;

/// Prepares each lease that the books send. One that a restart interrupted is prepared again.
pub async fn prepare_all(node: Arc<Node>, mut leases: mpsc::UnboundedReceiver<LeaseId>) {
    while let Some(id) = leases.recv().await {
        let node = node.clone();
        tokio::spawn(async move {
            let Some(lease) = node.books().ledger().get(id).cloned() else { return };
            let prepared = prepare(&node, &lease).await;
            node.books().prepared(id, prepared);
        });
    }
}

async fn prepare(node: &Node, lease: &Lease) -> Result<(), String> {
    let options = &lease.request.options;
    let mut by_plugin: BTreeMap<String, Vec<Device>> = BTreeMap::new();
    for held in lease.devices().iter().filter(|held| held.steps.prepare) {
        let (plugin, mut device) = locate(node, held).await?;
        // Forgotten first: a step that fails or is cut short leaves the device in no known state.
        let earlier = node.books().set_prepared(&held.id, None)?;
        device.attributes.extend(
            earlier
                .into_iter()
                .map(|(name, value)| (format!("prepared-{name}"), Value::Text(value))),
        );
        by_plugin.entry(plugin).or_default().push(device);
    }
    for (plugin, devices) in by_plugin {
        let ids = Vec::from_iter(devices.iter().map(|device| device.id.clone()));
        let (isolated, wishes) = (node.isolator.version().is_ok(), options.clone());
        discovery::ask(node, &plugin, move |vendor| vendor.prepare(&devices, isolated, &wishes))
            .await?;
        // If the lease has ended meanwhile, the next one's step may already be under way.
        let mut books = node.books();
        if books.ledger().get(lease.id).is_some_and(|lease| lease.outcome.is_none()) {
            ids.iter().try_for_each(|id| books.set_prepared(id, Some(options)).map(drop))?;
        }
    }
    Ok(())
}

/// Cleans the devices that a lease had whole. Shared ones wait for their last lease to go.
pub async fn clean_up(node: &Node, lease: &Lease) {
    node.books().soiled(lease);
    for held in lease.devices().iter().filter(|held| held.steps.clean_up && held.share == WHOLE) {
        clean(node, lease.id, held).await;
    }
}

/// Cleans each shared device whose last lease has gone.
pub async fn clean_shared(node: Arc<Node>) {
    let bell = node.books().cleaning_bell();
    loop {
        let due = node.books().to_clean();
        match due {
            Some((lease, held)) => {
                clean(&node, lease, &held).await;
                node.books().cleaned(&held.id);
            }
            None => bell.notified().await,
        }
    }
}

/// A device whose clean-up fails may hold the last job's data, and is withheld.
async fn clean(node: &Node, lease: LeaseId, held: &Held) {
    let cleaned = match locate(node, held).await {
        Ok((plugin, device)) => {
            discovery::ask(node, &plugin, move |vendor| vendor.clean_up(&device)).await
        }
        Err(why) => Err(why),
    };
    if let Err(why) = cleaned {
        node.books()
            .not_cleaned(&held.id, format!("it was not cleaned after lease {lease}: {why}"));
    }
}

/// The device as it is now, and its plugin. After a restart that may still be loading.
async fn locate(node: &Node, held: &Held) -> Result<(String, Device), String> {
    let find = || {
        let inventory = node.books().ledger().inventory().clone();
        inventory
            .position(&held.id)
            .map(|at| (inventory.plugin(at).into(), inventory.devices()[at].clone()))
    };
    if find().is_none() {
        node.discovered().await;
    }
    find().ok_or_else(|| format!("{} or its plugin has gone", held.id))
}
