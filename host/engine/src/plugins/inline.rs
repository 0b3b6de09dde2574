//! The plugin instances that are called under the state's lock, because they do no I/O and have a
//! budget of milliseconds.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use hostler_core::{Allocation, Device, FactsWanted, Inventory, Options};
use hostler_sandbox::{Environment, Interface, Manifest, Needs, Plugin};

use super::{Fallbacks, Policies};

/// Further instances of the policies, which the thread for reports calls without the state's lock.
/// They start only when a report has waiters to rank.
pub(crate) type ReportPolicies = Arc<Mutex<RefCell<Policies>>>;

pub struct InlinePlugins {
    /// The policies are in a cell, because a read-only view of the queue calls them for its order.
    pub(crate) policies: RefCell<Policies>,
    pub(crate) for_reports: ReportPolicies,
    /// The facts that any policy wants.
    pub(crate) wanted: FactsWanted,
    vendors: Vec<(String, Environment)>,

    running: Vec<Plugin>,
}

impl InlinePlugins {
    pub fn new(running: &[Plugin]) -> Self {
        let vendor =
            |plugin: &Plugin| Some((plugin.manifest().name.clone(), plugin.environment()?));
        let policies = Policies::new(running);
        Self {
            wanted: policies.wanted(),
            policies: policies.into(),
            for_reports: Arc::new(Mutex::new(Policies::new(running).into())),
            vendors: running.iter().filter_map(vendor).collect(),
            running: running.to_vec(),
        }
    }

    /// Frees the instances that reports have started, once no report uses them.
    pub(crate) fn stop_report_policies(&mut self) {
        self.for_reports = Arc::new(Mutex::new(Policies::new(&self.running).into()));
    }

    pub fn plugin(&self, name: &str) -> Option<&Plugin> {
        self.running.iter().find(|plugin| plugin.manifest().name == name)
    }

    pub fn exporting(&self, interface: Interface) -> impl Iterator<Item = &Plugin> {
        self.running.iter().filter(move |plugin| plugin.exports(interface))
    }

    pub fn manifest(&self, plugin: &str) -> Option<&Manifest> {
        self.plugin(plugin).map(Plugin::manifest)
    }

    pub fn fallbacks(&self) -> Fallbacks {
        self.policies.borrow().fallbacks.clone()
    }

    pub fn has_placement(&self, name: &str) -> bool {
        name == Policies::FIRST_FIT || self.policies.borrow().placements.contains_key(name)
    }

    pub fn has_admission(&self, name: &str) -> bool {
        self.policies.borrow().admissions.contains_key(name)
    }

    pub fn has_ordering(&self, name: &str) -> bool {
        self.policies.borrow().orderings.contains_key(name)
    }

    /// A discovery plugin's place in the order of loading, if it is loaded.
    pub fn rank(&self, plugin: &str) -> Option<usize> {
        self.vendors.iter().position(|(name, _)| name == plugin)
    }

    /// The plugins that check the health of one plugin's devices.
    pub fn health_plugins_for<'a>(&'a self, owner: &'a str) -> impl Iterator<Item = &'a str> {
        let health = self.running.iter().filter(|plugin| plugin.exports(Interface::Health));
        let manifests = health.map(Plugin::manifest);
        manifests.filter(move |it| it.capabilities.judge || it.name == owner).map(|it| &*it.name)
    }

    /// What one vendor says that a container needs for these of its devices.
    pub fn for_container(
        &mut self,
        plugin: &str,
        devices: &[&Device],
        options: &Options,
    ) -> Result<Needs, String> {
        self.vendor(plugin)?.for_container(devices, options).map_err(|error| error.to_string())
    }

    /// One vendor's variables for a process that can open only these of its devices.
    pub fn own_variables(
        &mut self,
        plugin: &str,
        devices: &[&Device],
    ) -> Result<Vec<(String, Option<String>)>, String> {
        let variables = self.vendor(plugin)?.variables(devices, true, &Options::new());
        variables.map_err(|error| error.to_string())
    }

    fn vendor(&mut self, plugin: &str) -> Result<&mut Environment, String> {
        let at = self.rank(plugin).ok_or_else(|| format!("plugin {plugin} is not loaded"))?;
        Ok(&mut self.vendors[at].1)
    }

    /// Collects the vendors' variables for a job. A vendor's error counts only if the job has one
    /// of that vendor's devices.
    pub fn variables(
        &mut self,
        inventory: &Inventory,
        held: &[Allocation],
        isolated: bool,
        options: &Options,
    ) -> Result<BTreeMap<String, Option<String>>, String> {
        let locate =
            |held: &Allocation| inventory.position(&held.id).ok_or(format!("{} has gone", held.id));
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
                    // Vendors may set the same variable. A vendor with devices in the job wins over
                    // one without, and then a value wins over a removal.
                    for (name, value) in answer {
                        let priority = (!devices.is_empty(), value.is_some());
                        if variables.get(&name).is_none_or(|(best, _)| *best < priority) {
                            variables.insert(name, (priority, value));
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
