//! What the daemons have published, and what they have asked of the API server.

use anyhow::{Context, Result};
use hostler_api::Device;
use serde_json::Value;

use super::cluster::{Cluster, RESOURCES};
use super::node::Node;
use super::until;
use crate::checks::same;

/// Returns a string attribute of a device in a slice.
pub fn attribute<'a>(device: &'a Value, name: &str) -> Option<&'a str> {
    device["attributes"][name]["string"].as_str()
}

impl Cluster {
    pub fn slices(&self, node: &Node) -> Result<Vec<Value>> {
        let on_node = format!("fieldSelector=spec.nodeName={}", node.spec.name);
        self.list(&format!("{RESOURCES}/resourceslices?{on_node}"))
    }

    /// Returns the devices in all of a node's slices.
    pub fn published(&self, node: &Node) -> Result<Vec<Value>> {
        let slices = self.slices(node)?;
        let lists = slices.iter().filter_map(|slice| slice["spec"]["devices"].as_array());
        Ok(lists.flatten().cloned().collect())
    }

    pub fn entry(&self, node: &Node, device: &Device) -> Result<Option<Value>> {
        let id = device.id.to_string();
        Ok(self.published(node)?.into_iter().find(|entry| attribute(entry, "id") == Some(&id)))
    }

    /// Waits until the device is published, and has only this taint, or none.
    pub fn until_taint(&self, node: &Node, device: &Device, key: Option<&str>) -> Result<()> {
        until(|| {
            let entry = self.entry(node, device)?.context("the device is not published")?;
            let taints = entry["taints"].as_array().into_iter().flatten();
            let keys = Vec::from_iter(taints.filter_map(|taint| taint["key"].as_str()));
            same("taints", keys, Vec::from_iter(key))
        })
    }

    /// Returns the API server's record of every request that the daemons have made.
    pub fn audit(&self) -> Result<Vec<Value>> {
        let log = self.one().sh("cat /var/log/audit")?;
        // The last line may be half written.
        Ok(log.lines().filter_map(|line| line.parse().ok()).collect())
    }

    /// Returns the records of the daemons' writes, whether or not those succeeded.
    pub fn writes(&self) -> Result<Vec<Value>> {
        let mut requests = self.audit()?;
        requests.retain(|it| !matches!(it["verb"].as_str(), Some("get" | "list" | "watch")));
        Ok(requests)
    }
}
