//! What `hostler config check` does for the targets.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hostler_core::{EventKind, and_list, printable};
use hostler_engine::Error;
use hostler_engine::store::StoredEvent;
use hostler_linux::boot;

use super::delivery::{Failure, Receiver, deliver};
use super::target::Targets;

/// These are not errors, because a missing program must not keep the daemon from leasing devices.
pub fn warnings(targets: &Targets, config: &Path) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, target) in targets {
        if let Err(Failure { reason, .. }) = Receiver::of(target) {
            warnings.push(format!("notify.{name} cannot send: {reason}"));
        }
        let (file, remedy) = match &target.url_file {
            Some(file) => (&**file, "run `chmod 600` on that file"),
            None if target.url.is_some() => (config, "move the URL into a private `url-file`"),
            None => continue,
        };
        if is_public(file) {
            let file = file.display();
            warnings
                .push(format!("notify.{name}: every user can read its URL in {file}; {remedy}"));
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
        return Err(Error::Unusable(format!("the file has no [notify.{name}]; {known}")));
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
