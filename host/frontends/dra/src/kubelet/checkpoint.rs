//! Reads kubelet's own record of which pods have which claims.
//!
//! kubelet writes a claim there before it asks to prepare it, and drops it once it is unprepared.
//! The format is internal, so every reader must do without it too.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::Path;

use hostler_engine::runtime::off_thread;
use hostler_kubernetes::kubelet::Error;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::names::DRIVER;

pub(super) const FILE: &str = "dra_manager_state";

/// The uids of the claims that have our devices, each with the uids of its pods on this node.
pub type Checkpoint = BTreeMap<String, BTreeSet<String>>;

#[derive(Deserialize)]
struct File {
    /// JSON within a string.
    #[serde(rename = "Data")]
    data: String,
}

#[derive(Deserialize)]
struct Data {
    // Go writes null for no entries. A missing field is another format, and must not read as none.
    #[serde(rename = "ClaimInfoStateList", deserialize_with = "Option::deserialize")]
    entries: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "ClaimUID")]
    uid: String,
    #[serde(rename = "PodUIDs")]
    pods: BTreeMap<String, IgnoredAny>,
    #[serde(rename = "DriverState")]
    drivers: BTreeMap<String, IgnoredAny>,
}

/// `folder` is kubelet's.
pub async fn checkpoint(folder: &Path) -> Result<Checkpoint, Error> {
    let path = folder.join(FILE);
    off_thread(move || {
        let claims = read(&path).and_then(|bytes| parse(&bytes));
        claims.map_err(|cause| Error::new("read", &path, &cause))
    })
    .await
}

/// A DaemonSet does not mount kubelet's whole folder, since that would pin every pod's volumes. It
/// reaches the file through the root of the node's first process.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    std::fs::read(path).or_else(|error| match path.strip_prefix("/") {
        Ok(relative) if error.kind() == ErrorKind::NotFound => {
            std::fs::read(Path::new("/proc/1/root").join(relative)).map_err(|_| error)
        }
        _ => Err(error),
    })
}

fn parse(bytes: &[u8]) -> io::Result<Checkpoint> {
    let file: File = serde_json::from_slice(bytes)?;
    let data: Data = serde_json::from_str(&file.data)?;
    let own = data.entries.into_iter().flatten().filter(|it| it.drivers.contains_key(DRIVER));
    Ok(own.map(|entry| (entry.uid, entry.pods.into_keys().collect())).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parsed(data: Value) -> io::Result<Checkpoint> {
        parse(json!({ "Data": data.to_string(), "Checksum": 1 }).to_string().as_bytes())
    }

    #[test]
    fn only_our_claims_are_read() {
        let entry = |uid, driver: &str| json!({ "ClaimUID": uid, "PodUIDs": { "p": {} }, "DriverState": { driver: {} } });
        let entries = [entry("ours", DRIVER), entry("theirs", "example.com")];
        let found = parsed(json!({ "ClaimInfoStateList": entries })).unwrap();
        assert_eq!(found, [("ours".into(), ["p".into()].into())].into());
    }

    #[test]
    fn another_format_is_not_taken_for_an_empty_record() {
        assert!(parsed(json!({ "ClaimInfoStateList": null })).unwrap().is_empty());
        assert!(parsed(json!({ "Entries": [] })).is_err());
        assert!(parsed(json!({ "ClaimInfoStateList": [{ "UID": "a" }] })).is_err());
    }

    #[test]
    fn fuzzing_finds_our_claims_only_where_the_driver_is_named() {
        let entry =
            json!({ "ClaimUID": "u", "PodUIDs": { "p": {} }, "DriverState": { DRIVER: {} } });
        let data = json!({ "ClaimInfoStateList": [entry] }).to_string();
        hostler_test_support::fuzz::run(&[data], |mutant| {
            let text = mutant.text();
            let Ok(found) = parse(json!({ "Data": text }).to_string().as_bytes()) else {
                return false;
            };
            assert!(found.is_empty() || text.contains(DRIVER) || text.contains('\\'));
            true
        });
    }
}
