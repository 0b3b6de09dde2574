//! The daemon itself: what it is, its configuration, and the fence.

use hostler_api::FenceMode;
use hostler_engine::NodeState;

use super::samples::{Metric, SampleSet, gauge};
use crate::daemon::Daemon;
use crate::views;

const DENIAL: [&str; 2] = ["user", "mode"];

const BUILD: Metric<1> = gauge("hostler_build_info", ["version"], "Hostler's version.");
const NODE: Metric<3> = gauge(
    "hostler_node_info",
    ["isolation", "fence", "simulation"],
    "What a lease has at least, the fence's mode, and the simulated node if there is one.",
);
const LABEL: Metric<2> = gauge("hostler_node_label", ["label", "value"], "A label of the node.");
const MAINTENANCE: Metric<0> = gauge("hostler_maintenance", [], "1 during maintenance.");
const WINDOW_START: Metric<0> = gauge(
    "hostler_maintenance_start_timestamp_seconds",
    [],
    "When the scheduled maintenance begins or began.",
);
const WINDOW_END: Metric<0> = gauge(
    "hostler_maintenance_end_timestamp_seconds",
    [],
    "When the scheduled maintenance ends, unless it lasts until an admin ends it.",
);
const STORE: Metric<0> =
    gauge("hostler_store_failing", [], "1 if the latest write to the store failed.");
const LOADED: Metric<0> = gauge(
    "hostler_config_loaded_timestamp_seconds",
    [],
    "When the configuration in force was read.",
);
const REFUSED: Metric<0> =
    gauge("hostler_config_refused", [], "1 if the file as it is now is not in force.");
const NEEDS_RESTART: Metric<0> =
    gauge("hostler_config_needs_restart", [], "1 if a key has changed that is read only at start.");
const FENCED: Metric<1> =
    gauge("hostler_fence_up", ["cgroup"], "1 if a cgroup that should have the fence has it.");
const DENIALS: Metric<2> = gauge(
    "hostler_fence_recent_denials",
    DENIAL,
    "A user's tries to open devices without a lease. They are forgotten a day after the last.",
);
const LAST_DENIAL: Metric<2> = gauge(
    "hostler_fence_last_denial_timestamp_seconds",
    DENIAL,
    "When a user last tried to open a device without a lease.",
);

pub fn show(samples: &mut SampleSet, daemon: &Daemon, state: &NodeState) {
    let engine = &daemon.engine;
    samples.mark(&BUILD, [env!("CARGO_PKG_VERSION")]);
    for (label, value) in &state.settings.labels.0 {
        samples.mark(&LABEL, [label, value]);
    }
    samples.flag(&MAINTENANCE, [], state.ledger().maintenance().is_some());
    if let Some(window) = state.ledger().maintenance_window() {
        samples.time(&WINDOW_START, [], window.start);
        window.end.into_iter().for_each(|end| samples.time(&WINDOW_END, [], end));
    }
    samples.flag(&STORE, [], state.journal.store_error().is_some());

    let config = daemon.config().status.clone();
    samples.time(&LOADED, [], config.loaded);
    samples.flag(&REFUSED, [], config.error.is_some());
    samples.flag(&NEEDS_RESTART, [], !config.needs_restart.is_empty());

    let fence = views::fence(engine, state.ledger().inventory());
    let simulation = engine.simulation.as_deref().unwrap_or_default();
    samples.mark(&NODE, [views::baseline(engine).word(), fence.mode.word(), simulation]);
    for fenced in &fence.cgroups {
        samples.flag(&FENCED, [&fenced.cgroup], fenced.error.is_none());
    }
    for denial in &fence.denials {
        let mode = match (denial.leased, denial.enforced) {
            (true, _) => FenceMode::Leased.word(),
            (false, true) => FenceMode::Enforce.word(),
            (false, false) => FenceMode::Audit.word(),
        };
        samples.set(&DENIALS, [&denial.user, mode], denial.count as f64);
        samples.time(&LAST_DENIAL, [&denial.user, mode], denial.last);
    }
}
