//! The daemon itself: its store, its configuration and its plugins.

use hostler_api::{MissingProgram, Plugin, PluginState, Problem, Status};
use hostler_core::{LeaseState, and_list};

use super::Findings;
use super::Level::{Error, Note, Warning};

pub fn check(findings: &mut Findings, status: &Status, plugins: &[Plugin]) {
    let (ours, theirs) = (env!("CARGO_PKG_VERSION"), &status.version);
    let simulated =
        status.simulation.as_ref().map(|node| format!(", on the simulated node {node}"));
    findings.ok("daemon", format!("version {theirs}{}", simulated.unwrap_or_default()));
    if theirs != ours {
        findings.add(
            Warning,
            "daemon",
            format!("this program is version {ours}"),
            "restart the daemon; jobs keep running",
        );
    }
    if let Some(error) = &status.store_error {
        findings.add(Error, "store", error, "free space on its disk, or make that writable");
    }
    if let Some(maintenance) = &status.maintenance {
        let text = format!("the node is in maintenance, {maintenance}");
        findings.add(Error, "maintenance", text, "when the work is done: hostler maintenance end");
    }
    if let Some(error) = &status.configuration.error {
        let remedy =
            "mend the file, and try it with `hostler config check`; the old one is in force";
        findings.add(Warning, "configuration", &error.message, remedy);
    }
    if let keys @ [_, ..] = &status.configuration.needs_restart[..] {
        let text = format!("the change to {} needs a restart", and_list(keys));
        findings.add(Warning, "configuration", text, "restart the daemon; jobs keep running");
    }
    for lease in status
        .leases
        .iter()
        .filter(|it| it.state == LeaseState::Releasing && !it.blockers.is_empty())
    {
        let text = format!("lease {} keeps its devices: {}", lease.id, lease.reason);
        let remedy = "end those processes; one that is stuck in the driver may take a reboot, or a reset \
             between `hostler maintenance begin` and `end`";
        findings.add(Warning, "leases", text, remedy);
    }

    for lease in &status.leases {
        let remedy = match (lease.usage.iter().any(|it| it.overrun), lease.idle) {
            (true, _) => "ask its user to book more, or set sharing.overrun = \"end\"".into(),
            (_, Some(_)) => format!("ask its user, or end it with `hostler release {}`", lease.id),
            _ if !lease.idle_devices.is_empty() => "ask its user to lease fewer devices".into(),
            _ => continue,
        };
        let about_it = |it: &&Problem| it.topic == Problem::LEASE_USE && it.lease == Some(lease.id);
        for problem in status.problems.iter().filter(about_it) {
            findings.add(Warning, "leases", &problem.text, &remedy);
        }
    }

    if status.dra.as_ref().is_some_and(|it| it.in_sync) {
        findings.ok("kubernetes", crate::status::publication(status).unwrap_or_default());
    }
    for Problem { topic, text, remedy, .. } in &status.problems {
        let checked = [Problem::CONTAINERS, Problem::SLURM, "kubernetes", "notifications"]
            .into_iter()
            .find(|it| it == topic);
        if let (Some(topic), Some(remedy)) = (checked, remedy) {
            findings.add(Warning, topic, text, remedy);
        }
    }

    let well = plugins.iter().filter(|it| it.state == PluginState::Active && it.error.is_none());
    findings.ok("plugins", format!("{} of {} run without error", well.count(), plugins.len()));
    for plugin in plugins {
        let file = plugin.file.as_deref().map(|file| shlex::try_quote(file).unwrap_or(file.into()));
        let remedy = match (file, plugin.state) {
            (Some(file), PluginState::Refused) => {
                format!("see `hostler plugin inspect {file}`, or remove the file")
            }
            (Some(file), _) => format!("try it with `hostler plugin test {file}`"),
            (None, _) => {
                format!("check its driver, and [plugins.{}] in the configuration", plugin.name)
            }
        };
        if !plugin.signed_by.is_empty() {
            let signers = hostler_core::and_list(&plugin.signed_by);
            findings.ok("plugins", format!("{} is signed by {signers}", plugin.name));
        }
        if let Some(error) = &plugin.error {
            findings.add(Warning, "plugins", format!("{}: {error}", plugin.name), remedy);
        }
        for MissingProgram { problem, remedy, only_for_reset, .. } in &plugin.missing_programs {
            let (level, effect) = if *only_for_reset {
                (Note, ", so `hostler reset` may fail")
            } else {
                (Warning, "")
            };
            findings.add(level, "plugins", format!("{}: {problem}{effect}", plugin.name), remedy);
        }
    }
}

/// What the daemon has to say that no check has told already.
pub fn other_notes(findings: &mut Findings, status: &Status) {
    for note in &status.notes {
        let told = |text: &String| note.contains(text) || text.contains(note);
        if !findings.0.iter().any(|finding| told(&finding.text)) {
            findings.add(
                Note,
                "daemon",
                note,
                "if that is not as meant, `hostler events` has the history",
            );
        }
    }
}
