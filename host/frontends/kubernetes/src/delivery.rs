//! Works out what kubelet is to give a container: variables, and nodes and files or CDI names.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_cdi::{ContainerEdits, Needs};
use hostler_core::{DeviceId, Inventory, Options};
use hostler_engine::{NodeState, plugin_variables};

use crate::config::Pass;
use crate::kubelet::{Delivery, Passed};
use crate::{DevicePlugin, specs};

/// kubelet allocates at once after it has asked for a preference. An answer is not kept for
/// longer, because the plugin may be replaced.
const FORECAST_LIFETIME: Duration = Duration::from_millis(100);

/// The vendor's answer for the devices that kubelet is about to allocate.
pub struct Forecast {
    devices: Vec<DeviceId>,
    pass: Pass,
    inventory: Arc<Inventory>,
    made: Instant,
    needs: Result<Needs, String>,
}

impl Forecast {
    pub fn new(plugin: &DevicePlugin, resource: &str, ids: &[String]) -> Self {
        let (mut state, pass) = (plugin.engine.state(), plugin.pass());
        let catalog = plugin.catalog(&state);
        let inventory = catalog.inventory.clone();
        let positions = catalog.claim(resource, ids).shares.into_keys();
        let devices = Vec::from_iter(positions.map(|at| inventory.devices()[at].id.clone()));
        let needs = ask_vendor(&mut state, &devices, pass);
        Self { devices, pass, inventory, made: Instant::now(), needs }
    }

    fn holds(&self, state: &NodeState, devices: &[DeviceId], pass: Pass) -> bool {
        self.devices == devices
            && self.pass == pass
            && Arc::ptr_eq(&self.inventory, state.ledger().inventory())
            && self.made.elapsed() < FORECAST_LIFETIME
    }
}

/// What the vendor wants a container with these devices to have, as the node is now.
pub async fn deliver(
    plugin: &DevicePlugin,
    devices: &[DeviceId],
    pass: Pass,
) -> Result<Delivery, String> {
    let delivery = start(plugin, &mut plugin.engine.state(), devices, pass, None);
    delivery.await
}

/// Like [`deliver`], but another thread looks for the files even before the result is awaited.
pub fn start<'a>(
    plugin: &'a DevicePlugin,
    state: &mut NodeState,
    devices: &[DeviceId],
    pass: Pass,
    forecast: Option<Forecast>,
) -> impl Future<Output = Result<Delivery, String>> + use<'a> {
    let needs = match forecast {
        Some(forecast) if forecast.holds(state, devices, pass) => forecast.needs,
        _ => ask_vendor(state, devices, pass),
    };
    let begun = needs.map(|mut needs| {
        let variables = std::mem::take(&mut needs.variables);
        (variables, (pass != Pass::Variables).then(|| plugin.finder.start(&plugin.engine, needs)))
    });
    let cdi_devices = match pass {
        Pass::Cdi => devices.iter().map(specs::cdi_name).collect(),
        _ => Vec::new(),
    };
    async move {
        let (variables, search) = begun?;
        let mut delivery = Delivery { variables, cdi_devices, ..Delivery::default() };
        let Some(search) = search else { return Ok(delivery) };
        let ContainerEdits { nodes, mounts, .. } = search.await?;
        if pass == Pass::Cdi {
            plugin.specs.settle().await;
        } else {
            delivery.nodes = nodes.iter().map(passed).collect();
            delivery.mounts = mounts.iter().map(passed).collect();
        }
        Ok(delivery)
    }
}

fn passed(it: &hostler_cdi::Passed) -> Passed {
    let [host, container] = [&it.host, &it.container].map(|path| path.to_string_lossy().into());
    Passed { host, container, read_only: it.read_only }
}

/// A container gets one answer for each resource, so each has only its own vendor's variables.
fn ask_vendor(state: &mut NodeState, devices: &[DeviceId], pass: Pass) -> Result<Needs, String> {
    if pass != Pass::Variables {
        return Needs::of(state, devices, &Options::new());
    }
    let (inventory, mut needs) = (state.ledger().inventory().clone(), Needs::default());
    let positions = Vec::from_iter(devices.iter().filter_map(|id| inventory.position(id)));
    let Some(&first) = positions.first() else { return Ok(needs) };
    let devices = Vec::from_iter(positions.iter().map(|&at| &inventory.devices()[at]));
    let variables = state.plugins.own_variables(inventory.plugin(first), &devices)?;
    needs.variables.extend(plugin_variables::for_container(variables));
    Ok(needs)
}
