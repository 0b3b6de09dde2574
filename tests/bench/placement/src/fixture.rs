//! Bundled plugins in the real sandbox, without a daemon.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use hostler_core::{Demand, Findings, Inventory, Offer};
use hostler_sandbox::{
    BUNDLED, Compiler, Hardware, Orderer, Plugin, PluginConfig, Policy, Sandbox, Source,
};
use hostler_sim::Node;
use tempfile::TempDir;

pub struct Fixture {
    sandbox: Sandbox,
    scratch: TempDir,
}

impl Fixture {
    pub fn new() -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let sandbox = Sandbox::new(&scratch.path().join("cache"), Compiler::InProcess)?;
        Ok(Self { sandbox, scratch })
    }

    fn bundled(&self, name: &str) -> Result<Plugin> {
        let bundled = BUNDLED.iter().find(|(bundled, _)| *bundled == name);
        let (_, bytes) = bundled.with_context(|| format!("no plugin {name} is bundled"))?;
        Ok(self.sandbox.load(Source::bundled(bytes)?, &PluginConfig::default())?)
    }

    pub fn file(&self, path: &Path) -> Result<Plugin> {
        Ok(self.sandbox.load(Source::read(path)?, &PluginConfig::default())?)
    }

    pub fn policy(&self, name: &str) -> Result<Policy> {
        self.bundled(name)?.policy().with_context(|| format!("{name} is no placement policy"))
    }

    pub fn orderer(&self, name: &str) -> Result<Orderer> {
        self.bundled(name)?.orderer().with_context(|| format!("{name} is no ordering policy"))
    }

    /// What the `nvidia` plugin finds on a simulated node.
    pub fn gpus(&self, node: impl AsRef<OsStr>) -> Result<Findings> {
        let folder = tempfile::tempdir_in(&self.scratch)?;
        let simulation = Arc::new(Node::parse(node.as_ref())?.build(&folder.path().join("sim"))?);
        let (driver, nodes) = (simulation.clone(), simulation.clone());
        let hardware = Hardware {
            stand_in: Some(Arc::new(move |claimed| nodes.stand_in(claimed))),
            ..Hardware::new(simulation.root().into(), move || driver.nvml())
        };
        let discoverer = self.bundled("nvidia")?.discoverer(hardware);
        Ok(discoverer.context("nvidia finds no devices")?.discover()?)
    }
}

pub fn inventory(findings: &Findings) -> Arc<Inventory> {
    Arc::new(Inventory::join([("vendor", findings)]))
}

pub fn offer(count: usize, candidates: Vec<usize>) -> Offer {
    Offer { demands: vec![Demand { count, candidates, ..Demand::default() }], ..Offer::default() }
}

/// A set of devices, as one bit for each position.
pub type Set = u64;

pub fn members(set: Set) -> Vec<usize> {
    (0..Set::BITS as usize).filter(|at| set >> at & 1 == 1).collect()
}
