//! Makes the lease for what kubelet has chosen, and says what the container needs.

use std::collections::BTreeSet;
use std::time::Duration;

use hostler_core::{DeviceId, LeaseId, LeaseState, Outcome, Refusal, blocked_by};
use hostler_engine::NodeState;
use tokio::time::sleep;

use crate::DevicePlugin;
use crate::catalog::{Catalog, Claim, unit, units};
use crate::delivery::{self, Forecast};
use crate::kubelet::Delivery;
use crate::leases::{self, units_of};
use crate::pods::Pods;

/// Every answer to kubelet has this variable, which tells it from another device plugin's.
pub const DEVICES: &str = "HOSTLER_DEVICES";
const RETRY_DELAY: Duration = Duration::from_millis(5);

/// Refuses only if a device would get two owners, or a pod could see another pod's data.
pub async fn allocate(
    plugin: &DevicePlugin,
    pods: &mut Pods,
    resource: &str,
    ids: &[String],
    reason: String,
    forecast: Option<Forecast>,
) -> Result<Delivery, String> {
    require_listed(plugin, resource, ids)?;
    let (pass, mut started) = (plugin.pass(), None);
    // Another thread looks for the driver's files while this one stores the lease.
    let start = |state: &mut NodeState, devices: &[DeviceId]| {
        started = Some(delivery::start(plugin, state, devices, pass, forecast));
    };
    let (lease, devices) = lease(plugin, pods, resource, ids, reason, start).await?;
    let delivery = match started {
        Some(started) => started.await,
        None => delivery::deliver(plugin, &devices, pass).await,
    };
    let mut delivery = delivery.inspect_err(|_| {
        lease.map(|id| plugin.engine.state().release(id, Outcome::Failed));
    })?;
    let devices = Vec::from_iter(devices.iter().map(DeviceId::as_str)).join(",");
    delivery.variables.insert(DEVICES.into(), devices);
    delivery.variables.extend(lease.map(|id| ("HOSTLER_LEASE".into(), id.to_string())));
    pods.remember_answer(units(resource, ids), delivery.clone());
    Ok(delivery)
}

/// kubelet keeps pods apart only within one list of units. A unit from before the number of
/// replicas changed would come on top of those that other pods have.
fn require_listed(plugin: &DevicePlugin, resource: &str, ids: &[String]) -> Result<(), String> {
    let catalog = plugin.catalog(&plugin.engine.state());
    let is_outdated = |id: &&String| {
        let at = catalog.locate(resource, id).map(|(at, _)| at);
        at.is_some_and(|at| catalog.entries.contains_key(&at) && !catalog.lists(at, id))
    };
    match ids.iter().find(is_outdated) {
        Some(id) => Err(format!("{id} is no longer on offer, because its replicas have changed")),
        None => Ok(()),
    }
}

/// Returns once the devices are clean and prepared. They have no lease if the store fails.
///
/// If they need no preparing, which could change their nodes, `when_ready` is called just before
/// the lease is stored.
pub async fn lease(
    plugin: &DevicePlugin,
    pods: &mut Pods,
    resource: &str,
    ids: &[String],
    reason: String,
    when_ready: impl FnOnce(&mut NodeState, &[DeviceId]),
) -> Result<(Option<LeaseId>, Vec<DeviceId>), String> {
    let earlier = {
        let mut state = plugin.engine.state();
        let mut earlier = leases::with_any(&state, &claim(plugin, &state, resource, ids)?.units);
        earlier.retain(|&id| !state.ledger().get(id).is_some_and(|it| pods.is_unused(it)));
        earlier.iter().for_each(|&id| leases::end(&mut state, id));
        earlier
    };
    for id in earlier {
        wait_until_free(plugin, id).await?;
    }
    let (lease, devices) = loop {
        {
            let mut state = plugin.engine.state();
            let claim = claim(plugin, &state, resource, ids)?;
            let is_busy = |&at: &usize| state.awaits_clean_up(at) || state.is_being_reset(at);
            if !claim.shares.keys().any(is_busy) {
                let catalog = plugin.catalog(&state);
                let devices =
                    Vec::from_iter(claim.shares.keys().map(|&at| &catalog.inventory.devices()[at]));
                let health = &state.devices.health;
                if let Some(why) = devices.iter().find_map(|it| health.failed_clean_up(it)) {
                    return Err(why);
                }
                let needs_preparing = devices.iter().any(|device| device.steps.prepare);
                let devices = Vec::from_iter(devices.iter().map(|device| device.id.clone()));
                if !needs_preparing {
                    when_ready(&mut state, &devices);
                }
                let lease = match take_over(&mut state, &catalog, pods, resource, claim, reason) {
                    Err(refusal) if needs_preparing => return Err(refusal.error),
                    // If the store fails now, the pod is adopted once it works.
                    opened => opened.ok(),
                };
                break (lease, devices);
            }
        }
        sleep(RETRY_DELAY).await;
    };
    if let Some(id) = lease {
        pods.expect(id);
        plugin.engine.wait_while(id, LeaseState::Preparing).await;
        let state = plugin.engine.state();
        let lease = state.lease(id).map_err(|refusal| refusal.error)?;
        if lease.outcome.is_some() {
            return Err(format!("lease {id} {}", lease.ending()));
        }
    }
    Ok((lease, devices))
}

/// Opens a lease, with units that an init container of the same pod may have too. Those that only
/// the init container has stay in its lease.
fn take_over(
    state: &mut NodeState,
    catalog: &Catalog,
    pods: &Pods,
    resource: &str,
    Claim { units, shares }: Claim,
    reason: String,
) -> Result<LeaseId, Refusal> {
    let unused =
        leases::all(state).filter(|it| pods.is_unused(it) && !units_of(it).is_disjoint(&units));
    let unused = Vec::from_iter(unused.map(|it| (it.id, units_of(it).clone())));
    if let Some((id, _)) = unused.iter().find(|(_, its)| *its == units) {
        return Ok(*id);
    }
    let opened = leases::open(state, units.clone(), &shares, reason);
    let prefix = unit(resource, "");
    for (id, its) in unused {
        let rest = its.difference(&units).filter_map(|it| it.strip_prefix(&prefix));
        let rest = catalog.claim(resource, &Vec::from_iter(rest.map(String::from)));
        leases::shrink(state, id, rest.units, &rest.shares);
    }
    opened
}

fn claim(
    plugin: &DevicePlugin,
    state: &NodeState,
    resource: &str,
    ids: &[String],
) -> Result<Claim, String> {
    let catalog = plugin.catalog(state);
    let offered = |id: &String| {
        let at = catalog.locate(resource, id).map(|(at, _)| at);
        let at = at.filter(|at| catalog.entries.contains_key(at));
        at.ok_or_else(|| format!("{id} is not one of Kubernetes' devices on this node"))
    };
    for at in ids.iter().map(offered).collect::<Result<BTreeSet<_>, _>>()? {
        if let Some(lease) = catalog.unknown_holder(state, at) {
            let label = catalog.inventory.devices()[at].label();
            return Err(format!("{label} is held by lease {} ({})", lease.id, lease.holder()));
        }
    }
    Ok(catalog.claim(resource, ids))
}

/// Waits for the last process and the clean-up of a lease that has ended, but not for the store.
async fn wait_until_free(plugin: &DevicePlugin, id: LeaseId) -> Result<(), String> {
    loop {
        match plugin.engine.state() {
            state if state.awaits_store(id) => return Ok(()),
            state if state.notes.is_stuck(id) => {
                return match state.notes.blockers(id) {
                    [] => Ok(()),
                    blockers => Err(format!("lease {id} has ended, but {}", blocked_by(blockers))),
                };
            }
            _ => {}
        }
        if !plugin.engine.lease_changes(id, LeaseState::Releasing).await {
            return Ok(());
        }
    }
}
