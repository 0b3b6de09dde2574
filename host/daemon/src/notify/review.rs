//! What `hostler config check` does for the targets.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hostler_core::{EventKind, and_list, printable};
use hostler_engine::store::StoredEvent;
use hostler_engine::{Error, SettingWarning};
use hostler_linux::boot;

use super::delivery::{Failure, Receiver, deliver};
use super::target::Targets;

/// These are not errors, because a missing program must not keep the daemon from leasing devices.
/// `files_with_url` gives the configuration files that hold the `url` of a target.
pub fn warnings(
    targets: &Targets,
    files_with_url: impl Fn(&str) -> Vec<PathBuf>,
) -> Vec<SettingWarning> {
    let mut warnings = Vec::new();
    for (name, target) in targets {
        if let Err(Failure { reason, .. }) = Receiver::of(target) {
            let text = format!("notify.{name} cannot send: {reason}");
            warnings.push(SettingWarning::at(&["notify", name], None, text));
        }
        let (key, files, remedy) = match &target.url_file {
            Some(file) => ("url-file", vec![file.clone()], "run `chmod 600` on that file"),
            None => ("url", files_with_url(name), "move the URL into a private `url-file`"),
        };
        for file in files.iter().filter(|file| is_public(file)).map(|file| file.display()) {
            let text = format!("notify.{name}: every user can read its URL in {file}; {remedy}");
            warnings.push(SettingWarning::at(&["notify", name, key], None, text));
        }
    }
    warnings
}

fn is_public(file: &Path) -> bool {
    let allows = |path: &Path, bit| path.metadata().is_ok_and(|found| found.mode() & bit != 0);
    let Ok(file) = file.canonicalize() else { return false };
    allows(&file, 0o004) && file.ancestors().skip(1).all(|folder| allows(folder, 0o001))
}

/// Sends one message from this process, without retries.
pub fn send_test(targets: &Targets, name: &str, simulation: Option<&str>) -> Result<(), Error> {
    let Some(target) = targets.get(name) else {
        let known = match and_list(targets.keys()) {
            names if names.is_empty() => "it has no targets".into(),
            names => format!("it has {names}"),
        };
        let name = printable(name);
        return Err(Error::Unusable(format!("the configuration has no [notify.{name}]; {known}")));
    };
    let event = StoredEvent {
        id: 0,
        time: boot::wall_clock(),
        kind: EventKind::Config.word().into(),
        text: format!("this is a test of Hostler's notify.{name}"),
        details: serde_json::Value::Null,
        devices: Vec::new(),
        lease: None,
        plugin: None,
    };
    deliver(name, target, simulation, &event).map_err(|Failure { reason, output, .. }| {
        let printed = if output.is_empty() { output } else { format!("\n  it printed: {output}") };
        Error::Unusable(format!("notify.{name} did not take the test: {reason}{printed}"))
    })
}
