//! What must hold each time that a container starts.
//!
//! kubelet allocates once in a pod's life, and gives that answer to every restart of the container,
//! even after a reboot. By then the lease may be gone, and the answer may name other hardware.

use std::collections::BTreeSet;

use hostler_core::{DeviceId, Lease};
use hostler_engine::NodeState;

use crate::DevicePlugin;
use crate::allocation::{self, DEVICES};
use crate::catalog::{unit, units};
use crate::config::Pass;
use crate::confining::confine_pod;
use crate::delivery::deliver;
use crate::kubelet::{Allocation, Delivery};
use crate::leases::{self, units_of};
use crate::pods::Pods;

pub async fn start(
    plugin: &DevicePlugin,
    pods: &mut Pods,
    resource: &str,
    ids: &[String],
) -> Result<(), String> {
    let checkpoint = crate::kubelet::allocations(pods.folder()).await;
    let all = checkpoint.as_deref().unwrap_or_default();
    let wanted = BTreeSet::from_iter(ids.iter().cloned());
    let own = all.iter().find(|it| it.resource == resource && it.ids == wanted);
    let answer = match (own.and_then(Allocation::answer), &checkpoint) {
        (Some(answer), _) => Some(answer),
        (None, Ok(_)) => {
            remembered_answer(plugin, pods, resource, ids, "kubelet's checkpoint does not say")?
        }
        (None, Err(error)) => remembered_answer(plugin, pods, resource, ids, &error.to_string())?,
    };
    // Another device plugin's answer is not checked.
    let answer = answer.filter(|it| it.variables.contains_key(DEVICES));
    if let Some(answer) = &answer {
        require_current(plugin, resource, ids, answer).await?;
    }
    let leases = live_leases(plugin, pods, resource, ids).await?;
    for lease in &leases {
        if !pods.is_prepared(lease.id) {
            wait_for_clean_up(plugin, lease).await?;
            hostler_engine::prepare(&plugin.engine, lease).await?;
        }
        pods.mark_used(lease.id);
    }
    if answer.as_ref().is_some_and(|answer| !answer.cdi_devices.is_empty()) {
        plugin.specs.recheck().await;
    }
    if let (Some(own), Some(_)) = (own, answer)
        && confine(plugin, &own.pod_uid, all).await?
    {
        leases.iter().for_each(|lease| leases::mark_confined(&mut plugin.engine.state(), lease.id));
    }
    Ok(())
}

/// The answer for a container that the checkpoint gives none for. A restarted daemon has forgotten
/// it, and then lets the container start only if its pod was admitted in this boot.
fn remembered_answer(
    plugin: &DevicePlugin,
    pods: &Pods,
    resource: &str,
    ids: &[String],
    why: &str,
) -> Result<Option<Delivery>, String> {
    let units = units(resource, ids);
    let answer = pods.answer(&units).cloned();
    if answer.is_none()
        && !units.iter().all(|unit| leases::has_admitted(&plugin.engine.state(), unit))
    {
        return Err(format!(
            "the devices' numbers may have changed since this pod was admitted, and what kubelet \
             would give it is unknown ({why}); delete the pod, so that it is admitted afresh"
        ));
    }
    tracing::warn!(resource, "a container's answer is not known from the checkpoint: {why}");
    Ok(answer)
}

/// After a reboot a device is cleaned at once, and its pod may be adopted in the middle of that.
async fn wait_for_clean_up(plugin: &DevicePlugin, lease: &Lease) -> Result<(), String> {
    let inventory = plugin.engine.state().ledger().inventory().clone();
    let cleaned = lease.devices().iter().filter(|held| held.steps.clean_up);
    let positions = cleaned.filter_map(|held| inventory.position(&held.id));
    for vendor in BTreeSet::from_iter(positions.map(|at| inventory.plugin(at))) {
        // A plugin runs its calls in order, so this empty call returns after the clean-up.
        plugin.engine.ask_plugin(vendor, |_| Ok(())).await?;
    }
    Ok(())
}

async fn require_current(
    plugin: &DevicePlugin,
    resource: &str,
    ids: &[String],
    given: &Delivery,
) -> Result<(), String> {
    // The configuration may have changed since, which makes no answer wrong.
    let configured = plugin.config().as_ref().map(|config| config.pass);
    let pass = if !given.cdi_devices.is_empty() {
        Pass::Cdi
    } else if !given.nodes.is_empty() || !given.mounts.is_empty() {
        Pass::DeviceSpecs
    } else if configured == Some(Pass::Variables) {
        Pass::Variables
    } else {
        return Ok(());
    };
    let catalog = plugin.catalog(&plugin.engine.state());
    let locate = |id: &String| {
        let gone = || format!("{id} has gone; unless it comes back, delete the pod");
        let (at, _) = catalog.locate(resource, id).ok_or_else(gone)?;
        Ok((at, catalog.inventory.devices()[at].id.clone()))
    };
    let devices: BTreeSet<(usize, DeviceId)> =
        ids.iter().map(locate).collect::<Result<_, String>>()?;
    let devices = Vec::from_iter(devices.into_iter().map(|(_, id)| id));
    match outdated(given, &deliver(plugin, &devices, pass).await?) {
        None => Ok(()),
        Some(what) => Err(format!(
            "the driver or the devices' numbers have changed since this pod was admitted, and \
             kubelet would still give it {what}; delete the pod, so that it is admitted afresh"
        )),
    }
}

/// Returns the first part of an earlier answer that is now wrong. Additions do not count.
fn outdated(given: &Delivery, now: &Delivery) -> Option<String> {
    let node = given.nodes.iter().find(|it| !now.nodes.contains(it));
    let file = node.or_else(|| given.mounts.iter().find(|it| !now.mounts.contains(it)));
    // Devices that were renumbered are listed in another order.
    let items = |list: &str| BTreeSet::from_iter(list.split(',').map(String::from));
    let mut variables = given.variables.iter();
    let variable = variables
        .find(|(name, value)| now.variables.get(*name).is_some_and(|it| items(it) != items(value)));
    file.map(|it| it.host.clone()).or(variable.map(|(name, value)| format!("{name}={value}")))
}

/// The leases that have a container's units, made first if they are missing.
async fn live_leases(
    plugin: &DevicePlugin,
    pods: &mut Pods,
    resource: &str,
    ids: &[String],
) -> Result<Vec<Lease>, String> {
    let units = units(resource, ids);
    let live = || {
        let state = plugin.engine.state();
        let has_any = |it: &&Lease| it.outcome.is_none() && !units_of(it).is_disjoint(&units);
        Vec::from_iter(leases::all(&state).filter(has_any).cloned())
    };
    let missing = || {
        let (live, catalog) = (live(), plugin.catalog(&plugin.engine.state()));
        // An earlier device plugin may have handed out ids that stand for no device of ours.
        let known = ids.iter().filter(|id| catalog.locate(resource, id).is_some());
        let lacks =
            |id: &&String| live.iter().all(|it| !units_of(it).contains(&unit(resource, id)));
        Vec::from_iter(known.filter(lacks).cloned())
    };
    if !missing().is_empty() {
        // The pod's other containers may run already, and are adopted with it.
        pods.reconcile().await;
    }
    require_unshared(plugin, &plugin.engine.state(), resource, ids)?;
    let missing = missing();
    if !missing.is_empty() {
        let reason = leases::ADOPTED.into();
        allocation::lease(plugin, pods, resource, &missing, reason, |_, _| {}).await?;
    }
    Ok(live())
}

/// Refuses devices that somebody else has leased while the pod had no lease.
fn require_unshared(
    plugin: &DevicePlugin,
    state: &NodeState,
    resource: &str,
    ids: &[String],
) -> Result<(), String> {
    let (catalog, ledger) = (plugin.catalog(state), state.ledger());
    for at in catalog.claim(resource, ids).shares.into_keys() {
        if let Some(it) =
            ledger.holders(at).filter_map(|id| ledger.get(id)).find(|it| !leases::is_pod(it))
        {
            let label = catalog.inventory.devices()[at].label();
            return Err(format!("{label} is held by lease {} ({})", it.id, it.holder()));
        }
    }
    Ok(())
}

/// Holds a pod to the devices of all its containers. False if this node has no way to do that.
async fn confine(plugin: &DevicePlugin, pod_uid: &str, all: &[Allocation]) -> Result<bool, String> {
    let catalog = plugin.catalog(&plugin.engine.state());
    let allocations = all.iter().filter(|it| it.pod_uid == pod_uid);
    let own = allocations.flat_map(|it| catalog.claim(&it.resource, &it.ids).shares.into_keys());
    let own = Vec::from_iter(own.map(|at| catalog.inventory.devices()[at].id.clone()));
    confine_pod(&plugin.engine, pod_uid, &own).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::Passed;

    fn answer(node: &str, library: &str, visible: &str) -> Delivery {
        let passed = |host: &str, container: &str| Passed {
            host: host.into(),
            container: container.into(),
            read_only: false,
        };
        Delivery {
            variables: [("VISIBLE".into(), visible.into())].into(),
            nodes: vec![passed(node, node)],
            mounts: vec![passed(library, "/lib/it.so.1")],
            cdi_devices: Vec::new(),
        }
    }

    #[test]
    fn answer_is_outdated_by_a_changed_node_file_or_variable() {
        let given = answer("/dev/a4", "/it.so.580", "4,5");
        for (now, what) in [
            (answer("/dev/a4", "/it.so.580", "5,4"), None),
            (answer("/dev/a3", "/it.so.580", "4,5"), Some("/dev/a4")),
            (answer("/dev/a4", "/it.so.590", "4,5"), Some("/it.so.580")),
            (answer("/dev/a4", "/it.so.580", "3,5"), Some("VISIBLE=4,5")),
        ] {
            assert_eq!(outdated(&given, &now).as_deref(), what);
        }
        assert_eq!(outdated(&Delivery::default(), &given), None);
    }
}
