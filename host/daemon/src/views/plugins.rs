//! The plugins, as the API shows them.

use hostler_api::{self as api, PluginState};
use hostler_core::{Inventory, printable};
use hostler_engine::plugins::{Entry, FALLBACK_FOLDER, Origin};
use hostler_engine::stamp::Stamp;
use hostler_engine::{Engine, NodeState};
use hostler_sandbox::{BUNDLED, Interface, MissingProgram};

use crate::config::ConfigFiles;
use crate::daemon::Daemon;

/// A plugin is pending until it has been checked against the configuration of `config_stamp`.
pub fn plugins(
    daemon: &Daemon,
    state: &NodeState,
    config_stamp: Option<Stamp>,
) -> Vec<api::Plugin> {
    let (engine, files) = (&daemon.engine, daemon.config().files.clone());
    let view = |(origin, entry): (&Origin, &Entry)| {
        let mut plugin = view(engine, origin, entry, state.ledger().inventory(), config_stamp);
        if let (Some(error), Some(_)) = (&mut plugin.error, &entry.refusal) {
            error.extend(drop_in_advice(&files, &plugin.name));
        }
        plugin
    };
    let mut plugins = Vec::from_iter(engine.registry().effective().map(view));
    // Bundled plugins are skipped: they cannot be removed, so the error could never be cleared.
    for plugin in plugins.iter_mut().filter(|it| it.file.is_some() && it.version.is_some()) {
        let errors = [plugin.error.take(), state.devices.discovered.lost_devices(&plugin.name)];
        plugin.error = errors.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"));
    }
    plugins
}

/// A refusal may advise adding a key to `hostler.toml`, which would conflict with a drop-in's.
fn drop_in_advice(files: &ConfigFiles, plugin: &str) -> Option<String> {
    let of_key = |key: &[&str]| files.places(key).into_iter().find(|place| place.is_drop_in);
    let place = of_key(&["plugins", plugin, "grant"]).or_else(|| of_key(&["plugins", plugin]))?;
    Some(format!("\n  help: if a drop-in file sets the key, change it there instead; see {place}"))
}

fn view(
    engine: &Engine,
    origin: &Origin,
    entry: &Entry,
    inventory: &Inventory,
    config_stamp: Option<Stamp>,
) -> api::Plugin {
    let paths = &engine.paths;
    let (default_name, file) = match origin {
        Origin::Bundled(at) => (BUNDLED[*at].0.to_owned(), None),
        Origin::File(file) => {
            let name = printable(file.to_string_lossy().trim_end_matches(".wasm")).into_owned();
            (name, Some(paths.plugins.join(file)))
        }
    };
    let stamp = file.as_ref().and_then(|file| Stamp::of(file));
    let pending = entry.stamps != Some([stamp, config_stamp]);
    let file = file.map(|file| file.display().to_string());
    let Some(plugin) = &entry.running else {
        let state =
            if entry.refusal.is_some() { PluginState::Refused } else { PluginState::Loading };
        let (name, error) =
            (entry.claimed_name.clone().unwrap_or(default_name), entry.refusal.clone());
        return api::Plugin { name, file, state, pending, error, ..Default::default() };
    };
    let (manifest, status) = (plugin.manifest(), plugin.status());
    let kept_version =
        |why| format!("version {} stays, as its new file was refused: {why}", manifest.version);
    let errors = entry.refusal.iter().map(kept_version).chain(status.error);
    let errors: Vec<String> =
        errors.chain(inventory.conflict(&manifest.name).map(Into::into)).collect();
    let exports = Interface::ALL.into_iter().filter(|&interface| plugin.exports(interface));
    let calls = status.calls.into_iter().map(|(function, calls)| api::Calls {
        function: function.into(),
        count: calls.count,
        failures: calls.failures,
        mean_us: (calls.time.as_micros() / u128::from(calls.count.max(1))) as u64,
        max_us: calls.longest.as_micros() as u64,
    });
    let own = (0..inventory.devices().len()).filter(|&at| inventory.plugin(at) == manifest.name);
    let own = Vec::from_iter(own.map(|at| &inventory.devices()[at]));
    // A bundled plugin that names no hardware runs on every node, also on other vendors' nodes.
    let is_needed = file.is_some() || !manifest.hardware.is_empty() || !own.is_empty();
    // A manifest does not say what a program is for. But if discovery and checks do without it, and
    // leases have no steps, only an operator's order can need it.
    let only_for_reset = plugin.exports(Interface::Recovery)
        && !engine.settings().health.auto_reset
        && errors.is_empty()
        && (file.is_none() || !own.is_empty())
        && own.iter().all(|device| !device.steps.prepare && !device.steps.clean_up);
    let missing = if is_needed { engine.programs.missing(&manifest.name) } else { Vec::new() };
    let missing = missing.into_iter().map(|MissingProgram { program, problem, remedy }| {
        api::MissingProgram { program, problem, remedy, only_for_reset }
    });
    let kept_copy = match origin {
        Origin::File(file) => Some(paths.state.join(FALLBACK_FOLDER).join(file)),
        Origin::Bundled(_) => None,
    };
    api::Plugin {
        name: manifest.name.clone(),
        file,
        version: Some(manifest.version.clone()),
        digest: Some(plugin.digest().into()),
        signed_by: plugin.signers().iter().map(|signer| signer.name.clone()).collect(),
        kept_copy: kept_copy.map(|copy| copy.display().to_string()),
        exports: exports.map(|interface| interface.to_string()).collect(),
        state: match (status.quarantined, status.failing) {
            (true, _) => PluginState::Quarantined,
            (_, true) => PluginState::Failing,
            _ => PluginState::Active,
        },
        error: (!errors.is_empty()).then(|| errors.join("; ")),
        pending,
        calls: calls.collect(),
        denied: status.denied,
        missing_programs: missing.collect(),
    }
}
