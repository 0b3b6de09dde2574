//! `hostler status`, `devices` and `leases`.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use hostler_api::{Client, Device, Health, Lease, Status};
use hostler_core::{DeviceId, LeaseState, printable, span};

use crate::care::standing;
use crate::fence;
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
            lease.queue.clone(),
            or_dash(lease.pid),
            lease.isolation.to_string(),
            since(lease.granted.unwrap_or(lease.created)),
            devices,
            lease.reason.clone(),
        ]
    };
    let heading = ["LEASE", "STATE", "USER", "QUEUE", "PID", "ISOLATION", "FOR", "DEVICES", "WHY"];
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
    text.extend(fence::standing(status).into_iter().map(line));

    // A shared device has a line for each of its leases.
    let rows = |device: &Device| {
        let leases = status.leases.iter().filter(|lease| device.leases.contains(&lease.id));
        let mut holders = Vec::from_iter(leases.map(|lease| holder(lease, device)));
        holders.resize(holders.len().max(1), ["-"; 3].map(String::from));
        let mut about = [device.label.clone(), device.model.clone(), health(device).into()];
        Vec::from_iter(holders.into_iter().map(|[lease, user, held]| {
            let [label, model, health] = std::mem::take(&mut about);
            [label, model, health, lease, user, held]
        }))
    };
    if status.devices.is_empty() {
        text += "\nThis node has no devices.\n";
    } else {
        let heading = ["DEVICE", "MODEL", "HEALTH", "LEASE", "USER", "HELD"];
        write!(text, "\n{}", table(heading, status.devices.iter().flat_map(rows))?)?;
    }

    let mut remarks = faults(status);
    let mut leases = Vec::from_iter(&status.leases);
    leases.sort_by_key(|lease| lease.position);
    for lease in leases {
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
    remarks.extend(fence::denials(status).into_iter().map(line));
    remarks.extend(status.notes.iter().map(|note| output::paragraph(note) + "\n"));
    if !remarks.is_empty() {
        write!(text, "\n{}", remarks.concat())?;
    }
    Ok(text)
}

fn holder(lease: &Lease, device: &Device) -> [String; 3] {
    let share = lease.shares.get(&device.id).map(|share| format!(" ({share})"));
    let limit = lease.time_ms.map(|ms| format!(" of {}", span(Duration::from_millis(ms))));
    let held = match lease.granted.filter(|_| lease.state == LeaseState::Active) {
        Some(granted) => since(granted) + &limit.unwrap_or_default(),
        None => lease.state.to_string(),
    };
    [format!("{}{}", lease.id, share.unwrap_or_default()), lease.user.clone(), held]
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

pub fn since(time: SystemTime) -> String {
    span(Duration::from_secs(time.elapsed().unwrap_or_default().as_secs()))
}
