//! The measured bandwidth between devices, for the report and as a drop-in for `conf.d`.

use std::collections::BTreeMap;

use hostler_api::Device;
use hostler_core::DeviceId;
use serde::Serialize;

use super::nvidia;
use super::report::skip;
use super::session::Session;

pub const BANDWIDTH: &str = "bandwidth";

/// One direction between two devices.
#[derive(Serialize)]
pub struct Measured {
    from: String,
    to: String,
    pub gb_per_s: f64,
    /// False if the copies went through the host's memory.
    direct: bool,
    /// The report is meant to be shared, so it has only the labels.
    #[serde(skip)]
    ids: [DeviceId; 2],
}

impl Measured {
    pub fn new(from: &Device, to: &Device, gb_per_s: f64, direct: bool) -> Self {
        Self {
            from: from.label.clone(),
            to: to.label.clone(),
            gb_per_s: (gb_per_s * 100.0).round().max(1.0) / 100.0,
            direct,
            ids: [from.id.clone(), to.id.clone()],
        }
    }
}

fn by_sender(all: &[Measured]) -> impl Iterator<Item = Vec<&Measured>> {
    let mut rows = Vec::<Vec<&Measured>>::new();
    for each in all {
        match rows.iter_mut().find(|row| row[0].from == each.from) {
            Some(row) => row.push(each),
            None => rows.push(vec![each]),
        }
    }
    rows.into_iter()
}

/// A line of the report for each device.
pub fn lines(all: &[Measured]) -> Vec<String> {
    let cell = |it: &&Measured| {
        format!(
            "{:.1} to {}{}",
            it.gb_per_s,
            it.to,
            if it.direct { "" } else { " (through the host)" }
        )
    };
    let line = |row: Vec<&Measured>| {
        format!("  {}: {}", row[0].from, Vec::from_iter(row.iter().map(cell)).join(", "))
    };
    by_sender(all).map(line).collect()
}

/// `None` if nothing was measured. An id has no character that TOML would need escaped.
pub fn drop_in(all: &[Measured]) -> Option<String> {
    let mut text = String::from(
        "# GB/s in one direction, as `hostler selftest` measured them.\n\
         # Install this file as /etc/hostler/conf.d/bandwidth.toml.\n",
    );
    for row in by_sender(all) {
        text += &format!("\n[bandwidth.\"{}\"]  # from {}\n", row[0].ids[0], row[0].from);
        for Measured { to, gb_per_s, ids: [_, id], .. } in row {
            text += &format!("\"{id}\" = {gb_per_s:.2}  # to {to}\n");
        }
    }
    (!all.is_empty()).then_some(text)
}

/// Says which plugins have several cards that cannot be measured.
pub fn skip_other_vendors(session: &mut Session) {
    let mut cards = BTreeMap::<String, Vec<DeviceId>>::new();
    let others = session.status().devices.iter().filter(|it| it.plugin != nvidia::PLUGIN);
    for device in others.filter(|it| it.class != "nic") {
        let card = device.parent.as_ref().unwrap_or(&device.id);
        cards.entry(device.plugin.clone()).or_default().push(card.clone());
    }
    for (plugin, cards) in cards {
        if cards.iter().any(|card| *card != cards[0]) {
            let why = "only NVIDIA's GPUs can be measured; you can put the figures of the vendor's \
                       tool into the configuration's [bandwidth]";
            session.report.add(Some(&plugin), BANDWIDTH, skip(why));
        }
    }
}
