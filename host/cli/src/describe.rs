//! The words in which several commands describe devices and leases.

use std::time::{Duration, SystemTime};

use hostler_api::{Device, DeviceState, Health, Lease, ResetStage, Status};
use hostler_core::{Remedy, Request, and_list, span};

use crate::local_time;

/// Says whether a device can be leased, and if not, why.
pub fn device(device: &Device) -> String {
    let mut parts = vec![match (&device.withheld, &device.reason) {
        (Some(withheld), _) => withheld.clone(),
        (None, Some(reason)) => format!("{} ({reason})", device.health),
        (None, None) => device.health.to_string(),
    }];
    let drain = device.drain.as_ref().map(ToString::to_string);
    parts.extend(drain.filter(|drain| *drain != parts[0]));
    if device.withheld.is_some() {
        parts.extend(device.leases.first().map(|lease| format!("still held by lease {lease}")));
    }
    parts.extend(device.occupants.first().map(|first| format!("occupied by process {first}")));
    parts.extend(reset(device));
    let text = format!("{} is {}", device.label, and_list(parts));
    match (&device.reset_refusal, device.remedy) {
        (Some(refusal), Some(Remedy::Reset)) => format!("{text}; {refusal}"),
        _ => text,
    }
}

/// How far a device's reset is. The text is worded to follow "it is".
fn reset(device: &Device) -> Option<String> {
    let Some(reset) = &device.reset else {
        return device.next_reset.map(|time| format!("due to be reset {}", when(time)));
    };
    let stage = match reset.stage {
        Some(ResetStage::Waiting) => "about to be reset",
        _ => "being reset",
    };
    let waits = reset.waits_for.as_ref().map(|what| format!(", which waits for {what}"));
    Some(format!("{stage}{}", waits.unwrap_or_default()))
}

/// One sentence for each device that is withheld or not healthy.
pub fn faults(status: &Status) -> Vec<String> {
    let is_notable =
        |it: &&Device| it.withheld.is_some() || it.reason.is_some() || it.reset.is_some();
    status.devices.iter().filter(is_notable).map(device).collect()
}

/// The word for a table's HEALTH column.
pub fn health(device: &Device) -> &'static str {
    match (&device.drain, &device.withheld) {
        _ if device.state == Some(DeviceState::Resetting) => "resetting",
        _ if device.health == Health::Unhealthy => device.health.word(),
        _ if device.cleaning => "cleaning",
        (Some(_), _) => "drained",
        (_, Some(_)) => "withheld",
        _ if !device.occupants.is_empty() => "occupied",
        _ => device.health.word(),
    }
}

pub fn since(time: SystemTime) -> String {
    span(Duration::from_secs(time.elapsed().unwrap_or_default().as_secs()))
}

/// For example, `for another 3h 59m, until Mon 2026-01-05 18:00 CET`.
pub fn remaining(lease: &Lease) -> String {
    let Some(ends) = lease.ends else { return "with no time limit".into() };
    let left = ends.duration_since(SystemTime::now()).unwrap_or_default();
    let left = Duration::from_secs(left.as_secs_f64().ceil() as u64);
    format!("for another {}, until {}", span(left), local_time::show(ends))
}

/// A request in words, with the labels of the devices that it names.
pub fn request(status: &Status, request: &Request) -> String {
    request.labelled(|id| {
        let at = status.devices.iter().position(|device| device.id == *id)?;
        Some((at, status.devices[at].label.clone()))
    })
}

/// What sets a job apart in the queue, like `preemptible` and `priority 5`. Usually nothing does.
pub fn terms(preemptible: bool, priority: i32, front: bool) -> Vec<String> {
    let terms = [
        preemptible.then(|| "preemptible".into()),
        (priority != 0).then(|| format!("priority {priority}")),
        front.then(|| "moved to the front".into()),
    ];
    terms.into_iter().flatten().collect()
}

/// For example, `in 1h 59m`.
pub fn when(time: SystemTime) -> String {
    match time.duration_since(SystemTime::now()) {
        Ok(left) => format!("in {}", span(Duration::from_secs(left.as_secs_f64().ceil() as u64))),
        Err(_) => "at any moment".into(),
    }
}

/// A clause that gives a waiter's estimated start, or says why there is none.
pub fn estimate(start: Option<SystemTime>, no_estimate: Option<&str>) -> Option<String> {
    let Some(start) = start else {
        return no_estimate.map(|why| format!("there is no estimated start, because {why}"));
    };
    let date = (start > SystemTime::now()).then(|| local_time::show(start));
    let date = date.map(|date| format!(", at {date}")).unwrap_or_default();
    Some(format!("it should start {}{date}", when(start)))
}
