//! Asks the plugins how they would reset a card.

use std::time::Duration;

use hostler_core::{Device, Inventory, ResetMethod};
use hostler_sandbox::{CallError, Fault, Interface, ResetPlan};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Engine;

/// A call that runs this long past its own deadline can only be stuck in the kernel.
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(10);
const STUCK: &str = "the call for a plan is stuck in the kernel; if that lasts, reboot";

/// A partition's card if that is listed, and otherwise the device itself.
pub(super) fn card_of<'a>(inventory: &'a Inventory, device: &'a Device) -> &'a Device {
    device.parent.as_ref().and_then(|id| inventory.get(id)).unwrap_or(device)
}

/// The card's own plugin is asked first. If it fails, no other takes its place, because only it may
/// know what must be reset together.
pub(super) async fn find(engine: &Engine, card: &Device) -> Result<Option<ResetMethod>, String> {
    let (inventory, mut plugins) = {
        let state = engine.state();
        let plugins = Vec::from_iter(state.plugins.exporting(Interface::Recovery).cloned());
        (state.ledger().inventory().clone(), plugins)
    };
    // A plugin's upgrade may have given the card another id.
    let at_its_address = || inventory.at_address(card.pci.as_ref()?).first().copied();
    let at = inventory.position(&card.id).or_else(at_its_address).ok_or("it has vanished")?;
    let (owner, card) = (inventory.plugin(at), card_of(&inventory, &inventory.devices()[at]));
    // Each further call would hold another thread for good.
    if engine.state().devices.resets.late_plans.get(&card.id).is_some_and(|it| !it.is_finished()) {
        return Err(STUCK.into());
    }
    plugins.retain(|it| it.manifest().capabilities.judge || it.manifest().name == owner);
    plugins.sort_by_key(|it| it.manifest().name != owner);
    for plugin in plugins {
        let Some(mut resetter) = plugin.resetter(engine.machine.cached_hardware()) else {
            continue;
        };
        let manifest = plugin.manifest();
        let is_shown = |&(at, device): &(usize, &Device)| {
            device.id != card.id
                && (manifest.capabilities.judge || inventory.plugin(at) == manifest.name)
        };
        let others = inventory.devices().iter().enumerate().filter(is_shown);
        let others = Vec::from_iter(others.map(|(_, it)| it.clone()));
        let asked = engine.state().devices.health.record(&card.id, &manifest.name).with_fault(card);
        let mut call = spawn_blocking(move || resetter.plan(&asked, &others));
        let limit = Duration::from_millis(plugin.config().limits.wall_ms.get().into());
        let Ok(Ok(plan)) = timeout(limit + STUCK_AFTER, &mut call).await else {
            engine.state().devices.resets.late_plans.insert(card.id.clone(), call.abort_handle());
            return Err(STUCK.into());
        };
        if let Some(plan) = plan.map_err(explain)? {
            let ResetPlan { companions, services, attributes } = plan;
            let (plugin, card) = (manifest.name.clone(), card.clone());
            return Ok(Some(ResetMethod { plugin, card, companions, services, attributes }));
        }
    }
    Ok(None)
}

fn explain(error: CallError) -> String {
    match &error.fault {
        Fault::Reported(why) => format!("plugin {} refuses: {why}", error.plugin),
        _ => error.to_string(),
    }
}
