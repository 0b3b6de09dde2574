//! `hostler status`, `devices` and `leases`.

use std::fmt::Write;
use std::time::SystemTime;

use hostler_api::{Client, Device, Health, Lease, Status};
use hostler_core::{DeviceId, LeaseState, printable};

use crate::care::standing;
use crate::output::{self, note, or_dash, table};

pub async fn status(mut client: Client, json: bool) -> anyhow::Result<()> {
    let status = client.status().await?;
    if json { output::json(&status) } else { output::print(&overview(&status)?) }
}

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
    print_list(&status, &(list + &faults(&status).concat()))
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
            or_dash(lease.pid),
            lease.isolation.to_string(),
            since(lease.granted.unwrap_or(lease.created)),
            devices,
            lease.reason.clone(),
        ]
    };
    let heading = ["LEASE", "STATE", "USER", "PID", "ISOLATION", "FOR", "DEVICES", "WHY"];
    print_list(&status, &table(heading, status.leases.iter().map(row))?)
}

fn print_list(status: &Status, list: &str) -> anyhow::Result<()> {
    let mark = status.simulation.as_ref().map(|node| line(format!("simulated node: {node}")));
    output::print(&(mark.unwrap_or_default() + list))
}

pub fn overview(status: &Status) -> anyhow::Result<String> {
    let mut text = String::new();
    text.extend(status.simulation.iter().map(|node| line(format!("simulated node: {node}"))));
    text += &line(format!("isolation: {} ({})", status.isolation, status.isolation_reason));
    text.extend(
        status
            .maintenance
            .iter()
            .map(|by| line(format!("maintenance: {by} {} ago", since(by.since)))),
    );
    for fence in &status.fences {
        text += &line(match &fence.error {
            None => format!("fence: on {}", fence.cgroup),
            Some(error) => format!("fence: not on {}: {error}", fence.cgroup),
        });
    }

    let row = |device: &Device| {
        let lease = status.leases.iter().find(|lease| Some(lease.id) == device.lease);
        [
            device.label.clone(),
            device.model.clone(),
            health(device).into(),
            or_dash(device.lease),
            or_dash(lease.map(|lease| &lease.user)),
            match lease {
                Some(lease) if lease.state != LeaseState::Active => lease.state.to_string(),
                _ => or_dash(lease.and_then(|lease| lease.granted).map(since)),
            },
        ]
    };
    if status.devices.is_empty() {
        text += "\nThis node has no devices.\n";
    } else {
        let heading = ["DEVICE", "MODEL", "HEALTH", "LEASE", "USER", "HELD"];
        write!(text, "\n{}", table(heading, status.devices.iter().map(row))?)?;
    }

    let mut remarks = faults(status);
    for lease in &status.leases {
        let Lease { id, user, request, reason, .. } = lease;
        remarks.extend(match (lease.state, lease.position) {
            (LeaseState::Releasing, _) => {
                Some(line(format!("lease {id} ({user}) is releasing: {reason}")))
            }
            (_, Some(position)) => {
                let waited = since(lease.created);
                Some(line(format!(
                    "{position}. lease {id} ({user}) has waited {waited} for {request}: {reason}"
                )))
            }
            _ => None,
        });
    }
    remarks.extend(status.notes.iter().map(|note| output::paragraph(note) + "\n"));
    if !remarks.is_empty() {
        write!(text, "\n{}", remarks.concat())?;
    }
    Ok(text)
}

fn faults(status: &Status) -> Vec<String> {
    let amiss = |device: &&Device| device.withheld.is_some() || device.reason.is_some();
    status.devices.iter().filter(amiss).map(|device| line(standing(device))).collect()
}

fn line(text: String) -> String {
    format!("{}\n", printable(&text))
}

fn health(device: &Device) -> &'static str {
    match (&device.drain, &device.withheld) {
        _ if device.health == Health::Unhealthy => device.health.word(),
        (Some(_), _) => "drained",
        (_, Some(_)) => "withheld",
        _ if !device.occupants.is_empty() => "occupied",
        _ => device.health.word(),
    }
}

/// The two largest units, like `3h 12m`.
fn since(time: SystemTime) -> String {
    let seconds = std::time::Duration::from_secs(time.elapsed().unwrap_or_default().as_secs());
    let exact = humantime::format_duration(seconds).to_string();
    Vec::from_iter(exact.split(' ').take(2)).join(" ")
}
