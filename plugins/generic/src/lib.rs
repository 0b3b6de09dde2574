//! Makes a device of each character node that matches one of the operator's patterns.

mod hardware;
mod identity;
mod nodes;
mod pattern;
mod settings;
#[cfg(test)]
mod tests;
mod vital;

use std::collections::{BTreeMap, BTreeSet};

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::{Attribute, Device, DeviceNode, Result, Scope};

use nodes::Node;
use settings::Rule;

/// A manifest's `*` stays within one name, so each folder is asked for on its own.
macro_rules! manifest_with_folders {
    ($($folder:literal),*) => {
        const FOLDERS: &[&str] = &[$($folder),*];
        hostler_sdk::manifest!(concat!(
            r#"
            name = "generic"
            version = "0.1.0"
            description = "Makes devices of the character nodes that the operator names"
            options = []
            # This cannot exist, so only settings wake the plugin.
            hardware = ["/dev/null/none"]

            [capabilities]
            read = ["/sys/dev/char", "/sys/kernel/iommu_groups"]
            variables = ["GENERIC_DEVICE_NODES"]
            nodes = ["#,
            $("'", $folder, "/*',",)*
            "]"
        ));
    };
}

manifest_with_folders!(
    "/dev",
    "/dev/accel",
    "/dev/dri",
    "/dev/infiniband",
    "/dev/input",
    "/dev/serial/by-id",
    "/dev/serial/by-path",
    "/dev/snd",
    "/dev/tenstorrent",
    "/dev/v4l/by-id",
    "/dev/v4l/by-path",
    "/dev/vfio",
    "/dev/vfio/devices"
);
hostler_sdk::export_discovery!(Generic);

const VARIABLE: &str = "GENERIC_DEVICE_NODES";
/// The host refuses a longer list whole.
const MOST_DEVICES: usize = 1024;

pub struct Generic;

impl Discovery for Generic {
    fn discover() -> Result<Findings> {
        let (rules, mut notes) = settings::read();
        let mut taken: Vec<(&Rule, Node)> = Vec::new();
        for rule in &rules {
            let nodes = nodes::matching(&rule.pattern)?;
            if nodes.is_empty() {
                notes.push(format!("{} matches no character device", rule.pattern));
            }
            let mut left_out: BTreeMap<String, Vec<String>> = BTreeMap::new();
            for node in nodes {
                // A pattern like `/dev/dri/*` matches several nodes of each device.
                if taken.iter().any(|(its, other)| std::ptr::eq(*its, rule) && other.covers(&node))
                {
                    continue;
                }
                match objection(&node, &taken) {
                    Some(why) => left_out.entry(why).or_default().push(node.path),
                    None => taken.push((rule, node)),
                }
            }
            notes.extend(left_out.iter().map(|(why, paths)| match paths.len() - 1 {
                0 => format!("{} is left out: {why}", paths[0]),
                more => format!("{} and {more} more are left out: {why}", paths[0]),
            }));
        }
        Ok(Findings { notes, ..Findings::new(devices(&taken), Vec::new()) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        // The first node is the one that the operator named.
        Ok(Needs::variables([Variable::list_or_remove(VARIABLE, job.first_nodes())]))
    }
}

fn objection(node: &Node, taken: &[(&Rule, Node)]) -> Option<String> {
    if vital::is_vital(node) {
        return Some("denying it would break jobs or the machine".into());
    }
    if let Some((rule, _)) = taken.iter().find(|(_, other)| other.is_same_device(node)) {
        return Some(format!(
            "it is already a device of {}, through {}",
            rule.resource, rule.pattern
        ));
    }
    (taken.len() == MOST_DEVICES).then(|| format!("there may be only {MOST_DEVICES} devices"))
}

fn devices(taken: &[(&Rule, Node)]) -> Vec<Device> {
    let mut ids = BTreeSet::new();
    let mut devices = Vec::new();
    for resource in BTreeSet::from_iter(taken.iter().map(|(rule, _)| &rule.resource)) {
        let members = Vec::from_iter(taken.iter().filter(|(rule, _)| rule.resource == *resource));
        // The kernel's numbers are the ones that people know, if they tell the devices apart.
        let mut indexes = Vec::from_iter(members.iter().filter_map(|(_, node)| node.ordinal()));
        if BTreeSet::from_iter(&indexes).len() != members.len() {
            indexes = (0..).take(members.len()).collect();
        }
        for ((rule, node), index) in members.into_iter().zip(indexes) {
            let id = identity::claim(resource, node, &mut ids);
            let mut device = Device::new(id, index, resource, &rule.class);
            device.model.clone_from(&rule.model);
            device.nodes.push(DeviceNode::new(&node.path, Scope::Exclusive));
            device.nodes.extend(node.hardware.nodes.iter().cloned());
            device.limit_nodes();
            if node.hardware.drives_display {
                device.attributes.push(Attribute::new("drives-display", true));
            }
            if let Some(function) = &node.hardware.function {
                function.locate(&mut device);
            }
            devices.push(device);
        }
    }
    devices
}
