//! Everything that a plugin can call.

mod files;
mod log;
mod nvml;
mod settings;
mod wasi;

use std::sync::Arc;

use wasmtime::Engine;
use wasmtime::component::{HasSelf, Linker};

use crate::Hardware;
use crate::limits::{Budget, Meter};
use crate::plugin::Loaded;
use crate::wit::{self, programs};

pub(crate) use log::Log;
pub(crate) use settings::flatten;

/// What the host keeps for one running instance.
pub(crate) struct State {
    plugin: Arc<Loaded>,
    hardware: Option<Hardware>,
    log: Log,
    wasi: wasi::Wasi,
    pub meter: Meter,
    /// The first request that was denied in this call, as a sentence.
    pub denied: Option<String>,
}

pub(crate) fn linker(engine: &Engine) -> wasmtime::Result<Linker<State>> {
    let mut linker = Linker::new(engine);
    wit::World::add_to_linker::<_, HasSelf<State>>(&mut linker, |state| state)?;
    wasi::add_to_linker(&mut linker)?;
    Ok(linker)
}

impl State {
    pub fn new(plugin: &Arc<Loaded>, hardware: Option<Hardware>, log: Log, budget: Budget) -> Self {
        Self {
            plugin: Arc::clone(plugin),
            hardware,
            wasi: wasi::Wasi::new(&log),
            log,
            meter: Meter::new(&plugin.limits, budget),
            denied: None,
        }
    }

    /// Each of our imports starts with this.
    fn charge(&mut self) -> wasmtime::Result<()> {
        self.meter.count_host_call();
        Ok(self.meter.check_host_calls()?)
    }

    fn deny(&mut self, request: impl FnOnce() -> String) {
        self.denied.get_or_insert_with(|| format!("it was denied {}", request()));
    }
}

impl wit::types::Host for State {}

impl programs::Host for State {
    /// A manifest cannot name a program, so none is ever granted.
    fn run(
        &mut self,
        name: String,
        _: Vec<String>,
    ) -> wasmtime::Result<Result<programs::Output, String>> {
        self.charge()?;
        self.deny(|| format!("the program {}", crate::answers::shown(&name)));
        Ok(Err("the plugin has not been granted this program".into()))
    }
}
