//! Everything that a plugin can call.

mod attributes;
mod context;
mod control;
mod files;
mod log;
mod mig;
mod nvml;
mod programs;
mod settings;
mod wasi;

use std::sync::Arc;

pub(crate) use context::{Briefing, local_time, requester};
pub(crate) use control::{Reach, Step};
pub(crate) use log::Log;
pub(crate) use programs::SIMULATE_IT;
pub(crate) use settings::flatten;
use wasmtime::Engine;
use wasmtime::component::{HasSelf, InstancePre, Linker};

use crate::grant::Grant;
use crate::limits::{Budget, Meter};
use crate::{Hardware, Manifest, PluginConfig, wit};

/// What a plugin is and may do. All of its instances share it.
pub(crate) struct Profile {
    pub manifest: Manifest,
    pub config: PluginConfig,
    pub grant: Grant,
    /// `config.settings`, as the plugin reads them.
    pub settings: Vec<wit::types::Attribute>,
}

/// What the host keeps for one running instance.
pub(crate) struct State {
    plugin: Arc<Profile>,
    hardware: Option<Hardware>,
    log: Log,
    wasi: wasi::Wasi,
    context: context::Context,
    pub meter: Meter,
    /// The first request that was denied in this call, as a sentence.
    pub denied: Option<String>,
    /// Set while the call is a step.
    pub step: Option<Step>,
}

/// A compiled component whose imports have been resolved.
pub(crate) type Linked = InstancePre<State>;

pub(crate) fn linker(engine: &Engine) -> wasmtime::Result<Linker<State>> {
    let mut linker = Linker::new(engine);
    wit::World::add_to_linker::<_, HasSelf<State>>(&mut linker, |state| state)?;
    wasi::add_to_linker(&mut linker)?;
    Ok(linker)
}

impl State {
    pub fn new(
        plugin: &Arc<Profile>,
        hardware: Option<Hardware>,
        log: Log,
        budget: Budget,
    ) -> Self {
        Self {
            plugin: Arc::clone(plugin),
            hardware,
            wasi: wasi::Wasi::new(&log),
            context: context::Context::default(),
            log,
            meter: Meter::new(&plugin.config.limits, budget),
            denied: None,
            step: None,
        }
    }

    /// Counts a host call against the budget. Each import of `hostler:plugin` starts with this.
    fn count_call(&mut self) -> wasmtime::Result<()> {
        self.meter.count_host_call();
        Ok(self.meter.check_host_calls()?)
    }

    fn deny(&mut self, request: impl FnOnce() -> String) {
        self.denied.get_or_insert_with(|| format!("it was denied {}", request()));
    }
}

impl wit::types::Host for State {}
