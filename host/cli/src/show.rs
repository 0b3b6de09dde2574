//! `hostler devices` and `leases`.

use std::time::{Duration, SystemTime};

use hostler_api::{Client, Device, Health, Lease, Status};
use hostler_core::{DeviceId, span};

use crate::care::standing;
use crate::output::{self, lines, note, or_dash, table};

pub async fn devices(mut client: Client, json: bool) -> anyhow::Result<()> {
    let status = client.status().await?;
    if status.devices.is_empty() {
        note("this node has no devices");
        status.notes.iter().for_each(note);
    }
    if json {
        return output::json(&status.devices);
    }
    let row = |device: &Device| {
        let (pci, id) = (or_dash(device.pci.as_ref()), device.id.to_string());
        [
            device.label.clone(),
            device.resource.clone(),
            device.model.clone(),
            pci,
            health(device).into(),
            id,
        ]
    };
    let rows = status.devices.iter().map(row);
    let list = table(["DEVICE", "RESOURCE", "MODEL", "PCI", "HEALTH", "ID"], rows)?;
    print_list(&status, &(list + &lines(faults(&status))))
}

pub async fn leases(mut client: Client, json: bool) -> anyhow::Result<()> {
    let status = client.status().await?;
    if json {
        return output::json(&status.leases);
    }
    let row = |lease: &Lease| {
        let name = |id: &DeviceId| {
            status
                .devices
                .iter()
                .find(|d| d.id == *id)
                .map_or_else(|| format!("{id}"), |d| d.label.clone())
        };
        let devices = match lease.granted {
            Some(_) if !lease.devices.is_empty() => {
                Vec::from_iter(lease.devices.iter().map(name)).join(", ")
            }
            Some(_) => "-".into(),
            None => format!("wants {}", lease.request),
        };
        [
            lease.id.to_string(),
            if lease.idle.is_some() { "idle".into() } else { lease.state.to_string() },
            lease.user.clone(),
            lease.queue.clone(),
            if lease.reservation { "reserved".into() } else { or_dash(lease.pid) },
            lease.isolation.to_string(),
            since(lease.granted.unwrap_or(lease.created)),
            devices,
            match &lease.workload {
                Some(workload) => format!("for {workload}: {}", lease.reason),
                None => lease.reason.clone(),
            },
        ]
    };
    let heading = ["LEASE", "STATE", "USER", "QUEUE", "PID", "ISOLATION", "FOR", "DEVICES", "WHY"];
    print_list(&status, &table(heading, status.leases.iter().map(row))?)
}

fn print_list(status: &Status, list: &str) -> anyhow::Result<()> {
    let mark = status.simulation.iter().map(|node| format!("simulated node: {node}"));
    output::print(&(lines(mark) + list))
}

pub fn faults(status: &Status) -> Vec<String> {
    let amiss = |device: &&Device| device.withheld.is_some() || device.reason.is_some();
    status.devices.iter().filter(amiss).map(standing).collect()
}

pub fn health(device: &Device) -> &'static str {
    match (&device.drain, &device.withheld) {
        _ if device.health == Health::Unhealthy => device.health.word(),
        (Some(_), _) => "drained",
        (_, Some(_)) => "withheld",
        _ if !device.occupants.is_empty() => "occupied",
        _ => device.health.word(),
    }
}

pub fn since(time: SystemTime) -> String {
    span(Duration::from_secs(time.elapsed().unwrap_or_default().as_secs()))
}
