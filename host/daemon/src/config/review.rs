//! Checks a configuration file as the daemon would, from another process.

use std::path::{Path, PathBuf};

use hostler_api::{Plugin, Status};
use hostler_core::{Device, Findings, Inventory};
use hostler_engine::files::require_protected_file;
use hostler_engine::plugins::Policies;
use hostler_engine::settings::Settings;
use hostler_engine::{Error, InvalidSetting};

use super::{Config, Source, default_file, defaults};
use crate::notify;

pub struct Review {
    pub file: PathBuf,
    pub exists: bool,
    /// The restart-only keys that differ from the running daemon's, or else from the defaults.
    pub needs_restart: Vec<String>,
    /// Reports unsafe permissions on a draft, names that match nothing on this node, and targets
    /// of notifications that cannot work.
    pub warnings: Vec<String>,
    targets: notify::Targets,
    simulation: Option<String>,
}

impl Review {
    /// Sends a test message to one of the file's `[notify]` targets.
    pub fn notify(&self, name: &str) -> Result<(), Error> {
        // The file decides what this process runs.
        if self.file.is_file() {
            require_protected_file(&self.file)?;
        }
        notify::send_test(&self.targets, name, self.simulation.as_deref())
    }
}

/// Without a `file`, it checks the file that the daemon uses, or that a new daemon would use.
pub fn review(
    file: Option<&Path>,
    daemon: Option<&Status>,
    plugins: &[Plugin],
) -> Result<Review, Error> {
    let active_file =
        daemon.map_or_else(|| default_file(&defaults()), |status| status.config.clone());
    let source = file.map_or_else(|| Source::read_if_present(&active_file), Source::read)?;
    let config = source.parse()?;
    config.check_accounts().map_err(|invalid| source.locate(invalid))?;
    if daemon.is_none_or(|status| status.simulation.is_none()) {
        config.settings().check_root().map_err(|invalid| source.locate(invalid))?;
    }
    let fence_unavailable = daemon.and_then(|status| status.fence.unavailable.as_ref());
    let running = daemon.map(|status| status.configuration.fixed.clone());
    let needs_restart = config.needs_restart(&running.unwrap_or_else(|| Config::default().fixed()));
    // With another isolation mode, a restarted daemon may be able to set up the fence.
    let same_mode = !needs_restart.iter().any(|key| key == "isolation.mode");
    if same_mode
        && config.fence.is_required()
        && let Some(why) = fence_unavailable
    {
        return Err(source.locate(InvalidSetting::at(&["fence", "mode"], why)));
    }

    let is_draft = source.path.canonicalize().ok() != active_file.canonicalize().ok();
    let warning = match source.path.is_file().then(|| require_protected_file(&source.path)) {
        Some(Err(error)) if is_draft => Some(error.to_string()),
        Some(Err(error)) => return Err(error),
        _ => None,
    };
    let unknown_names =
        daemon.map(|status| unknown_names(&config.settings(), status, plugins)).unwrap_or_default();
    let of_targets = notify::warnings(&config.notify, &source.path);
    Ok(Review {
        exists: source.path.exists(),
        file: source.path,
        needs_restart,
        warnings: warning.into_iter().chain(unknown_names).chain(of_targets).collect(),
        targets: config.notify,
        simulation: daemon.and_then(|status| status.simulation.clone()),
    })
}

fn unknown_names(config: &Settings, status: &Status, plugins: &[Plugin]) -> Vec<String> {
    let device = |it: &hostler_api::Device| Device {
        pci: it.pci.clone(),
        ..Device::new(it.id.clone(), it.index, &it.resource, &it.class)
    };
    let findings =
        Findings { devices: status.devices.iter().map(device).collect(), ..Default::default() };
    let exports = |interface: &str, name: &str| {
        plugins.iter().any(|it| it.name == name && it.exports.iter().any(|it| it == interface))
    };
    let places = |name: &str| name == Policies::FIRST_FIT || exports("placement", name);
    let mut notes = config.unknown_devices(&Inventory::join([("", &findings)]));
    let (orders, admits) =
        (|name: &str| exports("ordering", name), |name: &str| exports("admission", name));
    notes.extend(config.unknown_policies(places, orders, admits));
    notes
}
