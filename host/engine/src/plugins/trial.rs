//! The calls that a new version of a plugin must get through before it replaces the old.

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{
    Account, Application, Device, Facts, Findings, Inventory, Occasion, Options, Quantities,
    Request, Situation, Trigger, Waiter,
};
use hostler_linux::boot;
use hostler_sandbox::{CallError, Fault, Hardware, Manifest, Plugin};

use super::locations::Location;
use super::validator::ValidationContext;

/// Makes every kind of call that has no side effect. It may take as long as the plugin's deadlines.
pub fn full(
    plugin: &Plugin,
    old: &Plugin,
    hardware: &Hardware,
    context: &ValidationContext,
) -> Result<(), String> {
    let inventory = &context.inventory;
    let to_text = |error: CallError| error.to_string();
    let checks_others = plugin.manifest().capabilities.judge;
    let mut subject = if checks_others { inventory.devices().first().cloned() } else { None };
    if let (Some(mut discoverer), Some(mut environment)) =
        (plugin.discoverer(hardware.clone()), plugin.environment())
    {
        let devices = discoverer.discover().map_err(to_text)?.devices;
        // The hardware may explain one unusable device, but if all are unusable the plugin is at
        // fault.
        let omissions = &discoverer.omissions().devices;
        if let Some(first) = omissions.first()
            && omissions.len() == devices.len()
        {
            return Err(format!("none of its devices is usable; {first}"));
        }
        require_continuity(old, &devices, hardware, context)?;
        let first = Vec::from_iter(devices.first());
        environment.variables(&first, true, &Options::new()).map_err(to_text)?;
        environment.for_container(&first, &Options::new()).map_err(to_text)?;
        subject = devices.into_iter().next().or(subject);
    } else {
        require_continuity(old, &[], hardware, context)?;
    }
    if let (Some(mut health_checker), Some(device)) =
        (plugin.health_checker(hardware.clone()), subject)
    {
        let (time, boot) = (boot::monotonic().as_micros() as u64, boot::id().unwrap_or_default());
        let occasion = Occasion { trigger: Trigger::Timer, time, boot, maintenances: 0 };
        health_checker.check(&device, &occasion, None, &[]).map_err(to_text)?;
    }
    quick(plugin, inventory).map_err(to_text)
}

/// Refuses a version that has `found` none of the devices that the `old` one serves.
fn require_continuity(
    old: &Plugin,
    found: &[Device],
    hardware: &Hardware,
    context: &ValidationContext,
) -> Result<(), String> {
    let Some(mut discoverer) = old.discoverer(hardware.clone()) else { return Ok(()) };
    let Manifest { name, version, .. } = old.manifest();
    // The old version is asked again, because after a boot the inventory may lack its devices.
    let present = match discoverer.discover() {
        Ok(findings) => findings.devices,
        Err(_) => {
            let all = context.inventory.devices().iter().enumerate();
            let own = all.filter(|(at, _)| context.inventory.plugin(*at) == name);
            own.map(|(_, device)| device.clone()).collect()
        }
    };
    let is_found = |old: &Device| {
        let location = Location::new(old, name, "", "");
        found.iter().any(|new| new.id == old.id || location.matches(new))
    };
    if present.is_empty() && found.is_empty() && context.with_devices.contains(name) {
        Err(format!(
            "it finds no device, and cannot be tried until those of version {version} are back"
        ))
    } else if !present.is_empty() && !present.iter().any(is_found) {
        Err(format!("it finds none of the devices that version {version} finds"))
    } else {
        Ok(())
    }
}

/// Makes the calls that need no hardware: a job with no devices, two queues, and a few requests.
pub fn quick(plugin: &Plugin, inventory: &Arc<Inventory>) -> Result<(), CallError> {
    if let Some(mut environment) = plugin.environment() {
        environment.variables(&[], true, &Options::new())?;
    }
    if let Some(mut orderer) = plugin.orderer() {
        for waiters in [1, 6] {
            orderer.show(Facts::sample(inventory, waiters));
            orderer.order(&sample_queue(waiters))?;
        }
    }
    if let Some(mut admitter) = plugin.admitter() {
        let facts = Facts::sample(&sample_inventory(), 1);
        let request = Request { resources: [("gpu".into(), 1)].into(), ..Default::default() };
        let application = Application::new(facts.requesters[0].clone(), request, facts.now);
        match admitter.admit(&application, facts) {
            // It may have its reasons to know neither this user nor these devices.
            Ok(_) | Err(CallError { fault: Fault::Reported(_), .. }) => {}
            Err(error) => return Err(error),
        }
    }
    let Some(mut policy) = plugin.policy() else { return Ok(()) };
    let leasable = |inventory: &Inventory| {
        inventory.devices().iter().find(|device| device.withheld.is_none()).cloned()
    };
    let inventory =
        if leasable(inventory).is_some() { inventory.clone() } else { sample_inventory() };
    let Some(Device { resource, .. }) = leasable(&inventory) else { return Ok(()) };
    policy.show(Facts::sample(&inventory, 1));
    for count in [1, 2] {
        let request =
            Request { resources: [(resource.clone(), count)].into(), ..Default::default() };
        let is_free = |at: usize| inventory.devices()[at].withheld.is_none();
        if let Some(offer) = request.offer(&inventory, is_free) {
            policy.place(&inventory, &offer)?;
        }
    }
    Ok(())
}

/// Builds devices for a policy to choose from while the node has none.
fn sample_inventory() -> Arc<Inventory> {
    let device = |index| {
        Some(Device::new(format!("trial-{index}").parse().ok()?, index, "example.com/gpu", "gpu"))
    };
    let findings = Findings { devices: (0..4).filter_map(device).collect(), ..Default::default() };
    Arc::new(Inventory::join([("trial", &findings)]))
}

/// Builds a queue in which up to three users ask in turn for more and more of four GPUs.
fn sample_queue(waiters: usize) -> Situation {
    let gpus = |count: usize| Quantities::from([("example.com/gpu".into(), count as f64)]);
    let account = |at| Account {
        user: format!("trial-{at}"),
        queue: "trial".into(),
        holds: gpus(at),
        used: gpus(at * 3600),
    };
    let waiter = |at| Waiter {
        account: at % 3,
        wants: Arc::new(gpus(1 + at / 2)),
        waited: Duration::from_mins((waiters - at) as u64),
        fits: at < 2,
        time: (at == 1).then_some(Duration::from_hours(1)),
    };
    Situation {
        facts: None,
        waiters: (0..waiters).map(waiter).collect(),
        accounts: (0..waiters.min(3)).map(account).collect(),
        capacity: gpus(4),
        half_life: Duration::from_hours(24),
    }
}
