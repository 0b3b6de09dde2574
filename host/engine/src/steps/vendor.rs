//! What a vendor's plugin does before a job starts, and after its last process is gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{
    Allocation, Condition, Device, DeviceId, Input, Lease, LeaseId, LeaseState, Value, WHOLE,
};
use hostler_sandbox::Interface;

use crate::Engine;
use crate::devices::PauseCause;
use crate::outage::hold_while_stuck;
use crate::preparations::digests;

/// How long a cleaned device waits for its health checks, before it is free without them.
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// A device that has become unhealthy meanwhile fails the lease too.
pub async fn prepare_and_report(engine: &Arc<Engine>, lease: &Lease) {
    let prepared = prepare(engine, lease).await;
    let mut state = engine.state();
    if state.ledger().state(lease.id) == Some(LeaseState::Preparing) {
        state.counters.prepared(lease);
    }
    let (inventory, health) = (state.ledger().inventory(), &state.devices.health);
    let mut positions = lease.devices().iter().filter_map(|it| inventory.position(&it.id));
    let unhealthy = positions.find(|&at| health.of(at).condition == Condition::Unhealthy);
    let fault = unhealthy.and_then(|at| health.fault_of(inventory, at));
    state.send(Input::Prepared(lease.id, prepared.and(fault.map_or(Ok(()), Err))));
}

/// Has each plugin get its devices of a lease ready.
pub async fn prepare(engine: &Arc<Engine>, lease: &Lease) -> Result<(), String> {
    let options = &lease.request.options;
    let running = |plugin: &str| engine.state().plugins.plugin(plugin).cloned();
    let mut by_plugin: BTreeMap<String, Vec<Device>> = BTreeMap::new();
    for held in lease.devices().iter().filter(|held| held.steps.prepare) {
        let (plugin, mut device) = locate(engine, held).await?;
        // The record goes first, since a failed step leaves the device in an unknown state.
        let (earlier, files) = {
            let state = &mut *engine.state();
            state.preparations.take(&held.id, state.journal.store()).map_err(|it| it.to_string())?
        };
        if digests(running(&plugin).as_ref(), &earlier).await == Some(files) {
            let attribute = |(name, value)| (format!("prepared-{name}"), Value::Text(value));
            device.attributes.extend(earlier.into_iter().map(attribute));
        }
        by_plugin.entry(plugin).or_default().push(device);
    }
    for (name, devices) in by_plugin {
        let ids = Vec::from_iter(devices.iter().map(|device| device.id.clone()));
        let plugin = running(&name);
        let (isolated, asked) = (engine.isolator.version().is_ok(), options.clone());
        let before = digests(plugin.as_ref(), options).await;
        let cards = devices.clone();
        let step =
            engine.ask_plugin(&name, move |vendor| vendor.prepare(&devices, isolated, &asked));
        step.await.inspect_err(|_| hold_while_stuck(engine, &cards))?;
        // If a file was replaced meanwhile, it is unknown which version was loaded.
        let after = digests(plugin.as_ref(), options).await;
        let Some(files) = after.filter(|after| Some(after) == before.as_ref()) else { continue };
        // If the lease has ended meanwhile, the next one's step may already be under way.
        let state = &mut *engine.state();
        if state.leases.live(lease.id).is_ok() {
            let store = state.journal.store();
            state.preparations.set(&ids, options, &files, store).map_err(|it| it.to_string())?;
        }
    }
    Ok(())
}

/// Cleans the devices that a lease had whole. Shared ones wait for their last lease to go.
pub async fn clean_up(engine: &Engine, lease: &Lease) {
    engine.state().owe_clean_ups(lease);
    let whole = lease.devices().iter().filter(|held| held.steps.clean_up && held.share == WHOLE);
    clean(engine, lease.id, &Vec::from_iter(whole.cloned())).await;
}

/// Cleans each shared device whose last lease has gone, and those of leases that a reboot ended.
pub async fn clean_shared(engine: Arc<Engine>) {
    let wake_up = engine.state().wakers.cleaning.clone();
    loop {
        let due = {
            let state = engine.state();
            state.devices.unclean.next_due(state.ledger())
        };
        match due {
            Some((lease, devices)) => {
                clean(&engine, lease, &devices).await;
                devices.iter().for_each(|held| engine.state().mark_clean(&held.id));
            }
            None => wake_up.notified().await,
        }
    }
}

/// A device whose clean-up fails may hold the last job's data, and is withheld.
async fn clean(engine: &Engine, lease: LeaseId, devices: &[Allocation]) {
    let withhold = |id: &DeviceId, why: &str| {
        if !engine.state().devices.discovered.is_renamed(id) {
            let why = format!("it was not cleaned after lease {lease}: {why}");
            engine.state().clean_up_failed(id, why);
        }
    };
    let ids = devices.iter().map(|held| held.id.clone()).collect();
    let pause = engine.pause_checks(ids, PauseCause::Cleaning);
    let mut by_plugin: BTreeMap<String, Vec<Device>> = BTreeMap::new();
    for held in devices {
        match locate(engine, held).await {
            Ok((plugin, device)) => by_plugin.entry(plugin).or_default().push(device),
            Err(why) => withhold(&held.id, &why),
        }
    }
    for (name, devices) in by_plugin {
        let plugin = engine.state().plugins.plugin(&name).cloned();
        let together = plugin.is_some_and(|plugin| plugin.exports(Interface::LeaseCleanUp));
        for group in devices.chunks(if together { devices.len() } else { 1 }) {
            let asked = group.to_vec();
            if let Err(why) = engine.ask_plugin(&name, move |it| it.clean_up_lease(&asked)).await {
                group.iter().for_each(|device| withhold(&device.id, &why));
            }
        }
    }
    pause.end(CHECK_TIMEOUT).await;
}

/// Finds a device and its plugin. After a restart, this waits for the plugin to load.
async fn locate(engine: &Engine, held: &Allocation) -> Result<(String, Device), String> {
    let find = || {
        let inventory = engine.state().ledger().inventory().clone();
        let at = inventory.position(&held.id)?;
        Some((inventory.plugin(at).into(), inventory.devices()[at].clone()))
    };
    if find().is_none() {
        engine.discovered().await;
    }
    find().ok_or_else(|| format!("{} or its plugin has gone", held.id))
}
