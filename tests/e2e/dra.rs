//! The DRA driver, against the API server's and kubelet's sides of their protocols.

mod claims;
mod outages;
mod partitions;
mod slices;
mod switching;

use serde_json::Value;

use crate::rig::*;

/// Turns the front end on, with these further lines.
pub fn join<'a>(rig: &'a mut Rig, server: &ApiServer, lines: &str) -> &'a mut Rig {
    rig.configure("kubernetes.api = 'dra'\nkubernetes.kubelet-dir = 'kubelet'");
    rig.configure("kubernetes.spec-dir = 'cdi'\nkubernetes.labels-file = 'features/hostler'");
    rig.configure("health.interval = '50ms'").configure(&server.config()).configure(lines)
}

/// The devices that the scheduler may choose, once there are so many.
#[track_caller]
fn offered(server: &ApiServer, count: usize) -> Vec<Value> {
    until(&format!("{count} devices are on offer"), || {
        let fit = server.devices().into_iter().filter(|device| device.get("taints").is_none());
        Some(Vec::from_iter(fit)).filter(|fit| fit.len() == count)
    })
}

/// The value of an attribute, of whichever type.
fn attribute<'a>(device: &'a Value, name: &str) -> &'a Value {
    let typed = device["attributes"][name].as_object();
    typed.and_then(|typed| typed.values().next()).unwrap_or(&Value::Null)
}

fn taints(server: &ApiServer) -> Vec<String> {
    let key = |device: Value| Some(device["taints"][0]["key"].as_str()?.to_owned());
    server.devices().into_iter().filter_map(key).collect()
}

#[track_caller]
fn until_in_sync(rig: &Rig) {
    rig.until("the slices are up to date", |it| it.dra.as_ref().is_some_and(|it| it.in_sync));
}
