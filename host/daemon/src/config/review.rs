//! Checks a configuration as the daemon would, from another process.

use std::path::PathBuf;

use hostler_api::{Plugin, Status};
use hostler_core::{Device, Findings, Inventory};
use hostler_engine::files::require_protected_file;
use hostler_engine::plugins::Policies;
use hostler_engine::settings::Settings;
use hostler_engine::{Error, InvalidSetting, SettingWarning};

use super::drafts::Assembly;
use super::{Config, ConfigFiles, Drafts, default_file, defaults};
use crate::notify;

pub struct Review {
    /// The file that was asked about.
    pub file: PathBuf,
    pub exists: bool,
    /// The files that were checked together with it.
    pub others: Vec<PathBuf>,
    /// The restart-only keys that differ from the running daemon's, or else from the defaults.
    pub needs_restart: Vec<String>,
    /// Reports unsafe permissions on a draft, names that match nothing on this node, and targets
    /// of notifications that cannot work.
    pub warnings: Vec<String>,
    files: ConfigFiles,
    targets: notify::Targets,
    simulation: Option<String>,
}

impl Review {
    /// Sends a test message to one of the `[notify]` targets.
    pub fn notify(&self, name: &str) -> Result<(), Error> {
        // The files decide what this process runs.
        for source in self.files.sources().filter(|source| source.path.is_file()) {
            require_protected_file(&source.path)?;
        }
        notify::send_test(&self.targets, name, self.simulation.as_deref())
    }
}

/// Checks the drafts together with the other files that the daemon uses, or that a new daemon would
/// use.
pub fn review(
    drafts: Drafts,
    daemon: Option<&Status>,
    plugins: &[Plugin],
) -> Result<Review, Error> {
    let active_file =
        daemon.map_or_else(|| default_file(&defaults()), |status| status.config.clone());
    let Assembly { files, subject, mut warnings } = drafts.assemble(&active_file)?;
    let config = files.parse()?;
    config.check_accounts().map_err(|invalid| files.locate(invalid))?;
    if daemon.is_none_or(|status| status.simulation.is_none()) {
        config.settings().check_root().map_err(|invalid| files.locate(invalid))?;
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
        return Err(files.locate(InvalidSetting::at(&["fence", "mode"], why)));
    }

    let unknown_names =
        daemon.map(|status| unknown_names(&config.settings(), status, plugins)).unwrap_or_default();
    let files_with_url = |name: &str| {
        Vec::from_iter(files.places(&["notify", name, "url"]).into_iter().map(|place| place.file))
    };
    let of_targets = notify::warnings(&config.notify, files_with_url);
    warnings.extend(unknown_names.iter().chain(&of_targets).map(|it| files.locate_warning(it)));
    let paths = files.sources().map(|source| source.path.clone());
    Ok(Review {
        others: paths.filter(|path| *path != subject && path.exists()).collect(),
        exists: subject.exists(),
        file: subject,
        needs_restart,
        warnings,
        files,
        targets: config.notify,
        simulation: daemon.and_then(|status| status.simulation.clone()),
    })
}

fn unknown_names(config: &Settings, status: &Status, plugins: &[Plugin]) -> Vec<SettingWarning> {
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
