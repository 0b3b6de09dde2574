//! The plugin instances that have no I/O and a budget of milliseconds, so the books can call them.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostler_core::{Choice, Device, Held, Inventory, Offer, Options};
use hostler_sandbox::{Environment, Interface, Plugin, Policy};

pub struct Advisers {
    placement: String,
    policy: Option<Policy>,
    vendors: Vec<(String, Environment)>,
    judges: Vec<String>,
}

impl Advisers {
    /// `placement` names the policy. One that is missing costs its choices, not the daemon.
    pub fn new(running: &[Plugin], placement: &str) -> Self {
        let named = running.iter().find(|plugin| plugin.manifest().name == placement);
        let vendor =
            |plugin: &Plugin| Some((plugin.manifest().name.clone(), plugin.environment()?));
        Self {
            placement: placement.into(),
            policy: named.and_then(Plugin::policy),
            judges: running
                .iter()
                .filter(|plugin| plugin.exports(Interface::Health))
                .map(|plugin| plugin.manifest().name.clone())
                .collect(),
            vendors: running.iter().filter_map(vendor).collect(),
        }
    }

    /// Why requests get the first free devices, if they do.
    pub fn missing_policy(&self) -> Option<String> {
        let name = &self.placement;
        let why = || {
            format!(
                "scheduling.placement: no policy {name:?} is loaded, so requests get the first free devices"
            )
        };
        self.policy.is_none().then(why)
    }

    /// A discovery plugin's place in the order of loading, if it is loaded.
    pub fn rank(&self, plugin: &str) -> Option<usize> {
        self.vendors.iter().position(|(name, _)| name == plugin)
    }

    pub fn judges(&self, plugin: &str) -> bool {
        self.judges.iter().any(|name| name == plugin)
    }

    pub fn warm(&mut self, inventory: &Arc<Inventory>) {
        if let Some(policy) = &mut self.policy {
            // A failure shows in the plugin's standing, and again at its first choice.
            let _ = policy.warm(inventory);
        }
    }

    pub fn choose(&mut self, inventory: &Arc<Inventory>, offer: &Offer) -> Choice {
        if offer.demands.is_empty() {
            return offer.first_fit("it asked for no device".into());
        }
        let trouble = match self.policy.as_mut().map(|policy| policy.place(inventory, offer)) {
            Some(Ok(choice)) => return choice,
            Some(Err(error)) => format!("failed: {}", error.fault),
            None => "is not loaded".into(),
        };
        offer.first_fit(format!("the first free devices, as policy {} {trouble}", self.placement))
    }

    /// The vendors' variables for a job. Only a vendor whose devices it has can stop it.
    pub fn variables(
        &mut self,
        inventory: &Inventory,
        held: &[Held],
        isolated: bool,
        options: &Options,
    ) -> Result<BTreeMap<String, Option<String>>, String> {
        let locate =
            |held: &Held| inventory.position(&held.id).ok_or(format!("{} has gone", held.id));
        let positions: Vec<usize> = held.iter().map(locate).collect::<Result<_, _>>()?;
        let mut variables: BTreeMap<String, ((bool, bool), Option<String>)> = BTreeMap::new();
        for (name, vendor) in &mut self.vendors {
            if !(0..inventory.devices().len()).any(|at| inventory.plugin(at) == name) {
                continue;
            }
            let own = positions.iter().filter(|&&at| inventory.plugin(at) == name);
            let devices: Vec<&Device> = own.map(|&at| &inventory.devices()[at]).collect();
            match vendor.variables(&devices, isolated, options) {
                Ok(answer) => {
                    // Vendors share names. One that has devices here goes before one that has
                    // none, and then a value before a removal.
                    for (name, value) in answer {
                        let claim = ((!devices.is_empty(), value.is_some()), value);
                        if variables.get(&name).is_none_or(|(weight, _)| *weight < claim.0) {
                            variables.insert(name, claim);
                        }
                    }
                }
                Err(_) if devices.is_empty() => {}
                Err(error) => return Err(error.to_string()),
            }
        }
        Ok(variables.into_iter().map(|(name, (_, value))| (name, value)).collect())
    }
}
