//! Reads kubelet's own record of which container has which units.
//!
//! Unlike the list of pods it has init containers, and the pods that a restarted kubelet has yet to
//! hear of from the API server. Its format is internal, so every reader must do without it too.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::kubelet::protocol::{Delivery, device_plugin as wire};
use crate::kubelet::socket::{CHECKPOINT, Error};

/// What one container has of one resource.
///
/// kubelet writes it before the container starts. It drops it from memory once it is sure that the
/// pod has gone, but from the file only at its next write: see [`crate::kubelet::Endpoint::repeat`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub pod_uid: String,
    pub container: String,
    pub resource: String,
    pub ids: BTreeSet<String>,
    /// A protocol buffer in base64.
    pub(crate) answer: String,
}

impl Allocation {
    /// What kubelet gives the container at every start, without asking again.
    pub fn answer(&self) -> Option<Delivery> {
        let bytes = BASE64_STANDARD.decode(&self.answer).ok()?;
        wire::Delivery::decode(&*bytes).ok().map(Delivery::from)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct File {
    pub data: Data,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Data {
    // Go writes null for no entries. A missing field is another format, and must not read as none.
    #[serde(deserialize_with = "Option::deserialize")]
    pub pod_device_entries: Option<Vec<Entry>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Entry {
    #[serde(rename = "PodUID")]
    pub pod_uid: String,
    pub container_name: String,
    pub resource_name: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    pub device_ids: BTreeMap<String, Vec<String>>,
    pub alloc_resp: Option<String>,
}

/// `folder` is kubelet's. It blocks.
pub(crate) fn read(folder: &Path) -> Result<Vec<Allocation>, Error> {
    let path = folder.join(CHECKPOINT);
    let read = std::fs::read(&path).and_then(|bytes| parse(&bytes));
    read.map_err(|cause| Error::new("read", &path, &cause))
}

/// `folder` is kubelet's.
pub async fn allocations(folder: &Path) -> Result<Vec<Allocation>, Error> {
    let owned = folder.to_owned();
    let read = tokio::task::spawn_blocking(move || read(&owned)).await;
    read.map_err(|cause| Error::new("read", &folder.join(CHECKPOINT), &cause))?
}

fn parse(bytes: &[u8]) -> io::Result<Vec<Allocation>> {
    let allocation = |entry: Entry| Allocation {
        pod_uid: entry.pod_uid,
        container: entry.container_name,
        resource: entry.resource_name,
        ids: entry.device_ids.into_values().flatten().collect(),
        answer: entry.alloc_resp.unwrap_or_default(),
    };
    let file: File = serde_json::from_slice(bytes)?;
    Ok(file.data.pod_device_entries.into_iter().flatten().map(allocation).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_of_all_numa_nodes_and_the_answer_are_read() {
        let text = br#"{"Data":{"PodDeviceEntries":[{"PodUID":"u","ContainerName":"init",
            "ResourceName":"a/b","DeviceIDs":{"-1":["x"],"1":["y"]},"AllocResp":"CgYKAUESAUI="}],
            "RegisteredDevices":{"a/b":["x","y"]}},"Checksum":1}"#;
        let found = parse(text).unwrap().remove(0);
        assert_eq!(found.ids, ["x".into(), "y".into()].into());
        assert_eq!(found.answer().unwrap().variables["A"], "B");
    }

    #[test]
    fn another_format_is_not_taken_for_an_empty_record() {
        assert_eq!(parse(br#"{"Data":{"PodDeviceEntries":null}}"#).unwrap(), []);
        for text in ["", "{}", r#"{"Data":{"Entries":[]}}"#, r#"{"Data":"{}"}"#] {
            assert!(parse(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn fuzzing_loses_no_entry() {
        let text = r#"{"Data":{"PodDeviceEntries":[{"PodUID":"u","ContainerName":"c",
            "ResourceName":"a/b","DeviceIDs":{"0":["x"]},"AllocResp":"CgYKAUESAUI="}]}}"#;
        hostler_test_support::fuzz::run(&[text], |mutant| {
            let Ok(found) = parse(&mutant.bytes) else { return false };
            found.iter().for_each(|allocation| drop(allocation.answer()));
            if let Ok(json) = serde_json::from_slice::<serde_json::Value>(&mutant.bytes)
                && let Some(data) = json["Data"].as_object()
            {
                assert_eq!(data["PodDeviceEntries"].as_array().map_or(0, Vec::len), found.len());
            }
            true
        });
    }
}
