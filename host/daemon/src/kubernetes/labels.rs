//! The node's labels, as a file for Node Feature Discovery.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use hostler_core::{Device, Value};
use tokio::time::sleep;

use super::Catalogue;
use crate::node::{Node, lock, off_thread};
use crate::premises::replace_file;

/// Node Feature Discovery may be installed later, and reads the file once a minute.
const LOOK_AGAIN: Duration = Duration::from_secs(30);
const LONGEST: usize = 63;
/// The rest of such an attribute's name is a label's, in the domain of the device's resource.
const ATTRIBUTE: &str = "node-label.";

pub async fn keep(node: Arc<Node>) {
    let (mut stock, mut written) = (node.books().stock_changes(), None::<PathBuf>);
    loop {
        let file = node.books().rules().kubernetes.as_ref().map(|rules| rules.labels_file.clone());
        let labels = labels(&Catalogue::of(&node.books()));
        let text =
            String::from_iter(labels.iter().map(|(name, value)| format!("{name}={value}\n")));
        let stale =
            std::mem::replace(&mut written, file.clone()).filter(|old| Some(old) != file.as_ref());
        if stale.is_some() || file.is_some() {
            *lock(&node.kubernetes.unlabelled) = off_thread(move || {
                stale.map(fs::remove_file);
                let (cause, file) =
                    file.and_then(|file| Some((write(&file, &text).err()?, file)))?;
                Some(format!("cannot write the node's labels to {}: {cause}", file.display()))
            })
            .await;
        }
        tokio::select! {
            _ = stock.changed() => {}
            () = sleep(LOOK_AGAIN), if written.is_some() => {}
        }
    }
}

fn write(file: &Path, text: &str) -> io::Result<()> {
    let is_read = file.parent().is_some_and(Path::is_dir);
    if is_read { replace_file(file, text.as_bytes(), 0o644) } else { Ok(()) }
}

/// Where the devices of one resource differ, the first speaks for all.
fn labels(catalogue: &Catalogue) -> BTreeMap<String, String> {
    let (mut labels, mut resources) = (BTreeMap::new(), BTreeMap::new());
    for (&at, entry) in &catalogue.entries {
        resources.entry(&entry.plain_resource).or_insert((at, entry, 0)).2 += 1;
    }
    let mut firsts = Vec::from_iter(resources.into_values());
    // Resources of one vendor share its own labels.
    firsts.sort_by_key(|&(at, ..)| Reverse(at));
    for (at, entry, count) in firsts {
        let (device, resource) = (&catalogue.inventory.devices()[at], &entry.plain_resource);
        // Without a resource of their own, this is how a pod tells replicas from whole devices.
        let mark = if entry.replicas > 1 && entry.resource == *resource { "-SHARED" } else { "" };
        let sharing = if entry.replicas > 1 { "time-slicing" } else { "none" };
        let facts = [
            ("present", Some("true".into())),
            ("count", Some(count.to_string())),
            ("product", Some(plain(&device.model, LONGEST - mark.len()) + mark)),
            ("memory", device.memory().map(|bytes| (bytes >> 20).to_string())),
            ("replicas", Some(entry.replicas.to_string())),
            ("sharing-strategy", Some(sharing.into())),
        ];
        let facts = facts.map(|(name, value)| Some((format!("{resource}.{name}"), value?)));
        labels.extend(vendors(device).chain(facts.into_iter().flatten()));
    }
    labels.retain(|name, value| {
        *value = plain(value, LONGEST);
        name.split_once('/').is_some_and(|(_, name)| plain(name, LONGEST) == name)
    });
    labels
}

fn vendors(device: &Device) -> impl Iterator<Item = (String, String)> {
    let domain = device.resource.split('/').next().unwrap_or_default();
    device.attributes.iter().filter_map(move |(name, value)| {
        let Value::Text(value) = value else { return None };
        Some((format!("{domain}/{}", name.strip_prefix(ATTRIBUTE)?), value.clone()))
    })
}

/// As much of a text as Kubernetes takes in a label.
fn plain(text: &str, longest: usize) -> String {
    let fits = |c: &char| c.is_ascii_alphanumeric() || "-_. ".contains(*c);
    let kept = String::from_iter(text.chars().filter(fits));
    let joined = Vec::from_iter(kept.split_whitespace()).join("-");
    joined[..joined.len().min(longest)].trim_matches(['-', '_', '.']).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_becomes_one_valid_value() {
        assert_eq!(plain("Tesla V100-SXM2-32GB", 63), "Tesla-V100-SXM2-32GB");
        assert_eq!(plain(" (Radeon™)  x\nevil.io/a=b. ", 63), "Radeon-xevil.ioab");
        assert_eq!(plain("abc def", 4), "abc");
    }
}
