//! What Slurm's configuration should say about this node, and where it says something else.

use std::sync::Arc;

use hostler_api::{Problem, SlurmSetup};
use hostler_core::{Inventory, Refusal};
use hostler_engine::runtime::lock;

use crate::commands::Settings;
use crate::config::Config;
use crate::edition::UNREAD;
use crate::front_end::{Local, Slurm};
use crate::gres_conf;
use crate::layout::Layout;
use crate::numbering::{differences, numbered};

const REWRITE: &str = "run `hostler slurm write`, and restart slurmd once its jobs have ended";

impl Slurm {
    /// Reads the files again. With `ask`, it also asks slurmctld, which may take long.
    pub async fn setup(self: &Arc<Self>, ask: bool) -> Result<SlurmSetup, Refusal> {
        let config = self.config()?;
        if self.engine.is_discovering() {
            let why = "a plugin is still looking for devices; try again in a moment";
            return Err(Refusal::new(hostler_core::Code::Busy, why));
        }
        let local = self.look(&config).await;
        if ask {
            self.poll(&config).await;
        }
        let inventory = self.engine.state().ledger().inventory().clone();
        let (layout, node) = (Layout::new(&inventory, &config, &local.sockets), config.node_name());
        let devices = layout.devices.iter().map(|(at, gres)| {
            let device = &inventory.devices()[*at];
            (format!("{}, {}", device.label(), device.id), gres)
        });
        let gres = (!layout.devices.is_empty()).then(|| format!("Gres={}", layout.counts()));
        let line = [Some(format!("NodeName={node}")), local.sockets.shape(), gres];
        Ok(SlurmSetup {
            gres_conf: gres_conf::render(&node, devices),
            node_line: Vec::from_iter(line.into_iter().flatten()).join(" "),
            problems: self.problems(&inventory),
            notes: layout.notes,
            conf_dir: config.conf_dir.clone(),
            bin_dir: config.bin_dir.clone(),
            node,
        })
    }

    /// It uses only what has been read already.
    pub fn problems(&self, inventory: &Inventory) -> Vec<Problem> {
        let (Ok(config), Some(local)) = (self.config(), lock(&self.local).clone()) else {
            return Vec::new();
        };
        let mut found = Vec::new();
        if !self.engine.is_discovering() {
            found = self.mismatches(inventory, &config, &local);
        }
        if let Some(why) = &local.unfiltered {
            let text = format!("Slurm's jobs can open devices that are not Slurm's: {why}");
            found.push((text, "list slurmd's and slurmstepd's cgroups in slurm.cgroups".into()));
        }
        let controller = lock(&self.controller);
        if let Some(error) = &controller.error {
            let remedy = "check slurmctld, slurm.node, slurm.conf-dir and slurm.bin-dir";
            found.push((format!("a fault cannot drain the node in Slurm: {error}"), remedy.into()));
        }
        found.extend(controller.settings.iter().flat_map(missing_settings));
        let problem = |(text, remedy): (String, String)| Problem {
            remedy: Some(remedy),
            ..Problem::new(Problem::SLURM, text)
        };
        found.into_iter().map(problem).collect()
    }

    fn mismatches(
        &self,
        inventory: &Inventory,
        config: &Config,
        local: &Local,
    ) -> Vec<(String, String)> {
        let listed = match &local.listed {
            Ok(listed) => listed,
            Err(why) => return vec![(why.clone(), REWRITE.into())],
        };
        let layout = Layout::new(inventory, config, &local.sockets);
        let differences = differences(inventory, listed, &layout).into_iter();
        let mut found = Vec::from_iter(differences.map(|text| (text, REWRITE.to_owned())));
        if self.is_unread(local) {
            found.push((UNREAD.into(), "restart slurmd".into()));
        }
        if let Some(node) = &lock(&self.controller).node
            && numbered(listed, &node.gres).len() < listed.len()
        {
            let text =
                format!("Slurm has Gres={} for this node, and gres.conf has more", node.gres);
            found.push((text, format!("put Gres={} in the node's line", layout.counts())));
        }
        found
    }
}

fn has(settings: &Settings, key: &str, item: &str) -> bool {
    let items = settings.get(key).into_iter().flat_map(|value| value.split(','));
    items.map(|it| it.trim().trim_start_matches("task/")).any(|it| it.eq_ignore_ascii_case(item))
}

/// Whether Slurm keeps each job to its devices.
pub fn confines(settings: &Settings) -> bool {
    has(settings, "TaskPlugin", "cgroup") && has(settings, "ConstrainDevices", "yes")
}

fn missing_settings(settings: &Settings) -> Vec<(String, String)> {
    let mut found = Vec::new();
    if !confines(settings) {
        let remedy = "set TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf";
        found.push(("Slurm does not keep its jobs to their devices".into(), remedy.into()));
    }
    if !has(settings, "PrologFlags", "Alloc") {
        let text = "a Slurm job has no lease until its first step on this node";
        found.push((text.into(), "add Alloc to PrologFlags in slurm.conf".into()));
    }
    for script in ["Prolog", "Epilog", "TaskProlog"] {
        // Newer versions may have several, and show them as `Prolog[0]`.
        let values = [script.to_owned(), format!("{script}[0]")].map(|key| settings.get(&key));
        if values.into_iter().flatten().all(|value| value == "(null)") {
            let remedy = "add the lines that `hostler slurm write` prints to slurm.conf";
            found.push((format!("Slurm has no {script}"), remedy.into()));
        }
    }
    found
}
