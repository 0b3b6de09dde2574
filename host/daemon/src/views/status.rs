//! The whole node, and all that its operator should know.

use std::collections::BTreeSet;

use hostler_api::{self as api, Problem};
use hostler_core::Lease;
use hostler_engine::{NodeState, SettingWarning, reservations};
use hostler_linux::Version;

use super::{Report, baseline, devices, fence, plugins, queues};
use crate::daemon::Daemon;

pub fn status(daemon: &Daemon) -> impl FnOnce() -> api::Status + use<> {
    let state = daemon.engine.state();
    let (node, report) = (of_node(daemon, &state), Report::new(daemon, &state));
    move || with_leases(node, &report, report.leases())
}

/// Completes what [`of_node`] has begun.
pub(super) fn with_leases(
    node: api::Status,
    report: &Report,
    mut leases: Vec<api::Lease>,
) -> api::Status {
    let mut backlog = report.backlog();
    report.add_estimates(&mut leases, &mut backlog);
    api::Status { leases, queues: queues::with_backlog(report.ledger(), &backlog), backlog, ..node }
}

/// The part that does not grow with the queue. It has no leases, queues or backlog.
pub(super) fn of_node(daemon: &Daemon, state: &NodeState) -> api::Status {
    let (engine, problems) = (&daemon.engine, problems(daemon, state));
    let configuration = daemon.config().status.clone();
    api::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        config: engine.paths.config.to_string_lossy().as_ref().into(),
        configuration,
        plugin_dir: engine.paths.plugins.to_string_lossy().as_ref().into(),
        simulation: engine.simulation.clone(),
        isolation: baseline(engine),
        dra: daemon.front_ends.dra.publication(),
        isolation_reason: match engine.isolator.version() {
            Ok(Version::V2) if engine.isolator.pins_links() => {
                "cgroup v2, with pinned links".into()
            }
            Ok(version) => version.to_string(),
            Err(reason) => reason.into(),
        },
        maintenance: state.ledger().maintenance().cloned(),
        scheduled_maintenance: state.ledger().maintenance_window().cloned(),
        fence: fence(engine, state.ledger().inventory()),
        notes: problems.iter().map(Problem::to_string).collect(),
        problems,
        store_error: state.journal.store_error(),
        libraries: engine.machine.libraries(),
        devices: devices(engine, state),
        leases: Vec::new(),
        queues: Vec::new(),
        backlog: Vec::new(),
        labels: state.settings.labels.0.clone(),
    }
}

fn problems(daemon: &Daemon, state: &NodeState) -> Vec<Problem> {
    fn about(topic: &str, notes: impl IntoIterator<Item = String>) -> Vec<Problem> {
        notes.into_iter().map(|note| Problem::new(topic, note)).collect()
    }
    let (engine, inventory) = (&daemon.engine, state.ledger().inventory());
    let occupied =
        inventory.devices().iter().filter_map(|it| state.devices.occupants.note(inventory, &it.id));
    let folder_error = engine.registry().folder_error.clone();
    let files = daemon.config().files.clone();
    let located = |warnings: Vec<SettingWarning>| {
        Vec::from_iter(warnings.iter().map(|warning| files.note(warning)))
    };
    let unknown_devices = located(state.settings.unknown_devices(inventory));
    let plugins = plugins(daemon, state, engine.config_stamp()).into_iter();
    let errors = plugins.filter_map(|it| Some(format!("{}: {}", it.name, it.error?)));
    let of_queues = if engine.is_discovering() {
        about(Problem::DISCOVERY, ["a plugin is still looking for devices".into()])
    } else {
        about("queues", [located(state.missing_policies()), queues::notes(state)].concat())
    };
    // A waiter's only possible problem is a warning.
    let ids = state.ledger().not_waiting().map(|lease| lease.id);
    let ids = BTreeSet::from_iter(ids.chain(state.notes.warnings().keys().copied()));
    let leases = ids.into_iter().filter_map(|id| state.ledger().get(id));
    let of_notifications = daemon.config().notifier.problems();
    [
        about("devices", state.device_notes().into_iter().chain(unknown_devices).chain(occupied)),
        about("devices", state.partition_notes()),
        about("store", state.journal.store_error()),
        about("kernel-log", engine.device_events.kernel_log_error()),
        leases.flat_map(|lease| of_lease(daemon, state, lease)).collect(),
        daemon.front_ends.problems().into_iter().collect(),
        daemon.front_ends.slurm.problems(inventory),
        about("configuration", daemon.config().notes()),
        about("plugins", folder_error.into_iter().chain(errors)),
        of_notifications,
        of_queues,
        about("fence", engine.fence.notes()),
    ]
    .concat()
}

fn of_lease(daemon: &Daemon, state: &NodeState, lease: &Lease) -> Vec<Problem> {
    let problem = |topic, text| Problem { lease: Some(lease.id), ..Problem::new(topic, text) };
    let sentence = |what| format!("{} {what}", lease.label());
    let warning = state.notes.warning(lease.id).map(|it| format!("lease {}: {it}", lease.id));
    let alerts =
        reservations::alerts(&daemon.engine, state.ledger(), lease).into_iter().map(sentence);
    let misuse = state.usage.misuse(lease, state.ledger().inventory()).map(sentence);
    let general = warning.into_iter().chain(alerts).map(|text| problem("lease", text));
    general.chain(misuse.map(|text| problem(Problem::LEASE_USE, text))).collect()
}
