//! What the plugins have measured on each device.

use std::collections::{BTreeMap, BTreeSet};

use super::devices::card;
use super::sheet::{Metric, Sheet, counter, gauge};
use crate::books::Books;

/// How many of its own readings a plugin may show for one device, and for all together.
const OWN_FOR_EACH: usize = 32;
const OWN_IN_ALL: usize = 4096;

const DEVICE: [&str; 3] = ["device", "resource", "index"];
const OWN: [&str; 5] = ["device", "resource", "index", "plugin", "reading"];

const UTILISATION: Metric<3> =
    gauge("hostler_device_utilisation_ratio", DEVICE, "How busy a device is, from 0 to 1.");
const MEMORY_USED: Metric<3> =
    gauge("hostler_device_memory_used_bytes", DEVICE, "A device's memory that is in use.");
const MEMORY_SIZE: Metric<3> =
    gauge("hostler_device_memory_size_bytes", DEVICE, "The size of a device's memory.");
const POWER: Metric<3> = gauge("hostler_device_power_watts", DEVICE, "What a device draws.");
const TEMPERATURE: Metric<3> =
    gauge("hostler_device_temperature_celsius", DEVICE, "A device's temperature.");
const OWN_VALUE: Metric<5> =
    gauge("hostler_device_reading_value", OWN, "A plugin's own reading, in the plugin's unit.");
const OWN_TOTAL: Metric<5> = counter(
    "hostler_device_reading_total",
    OWN,
    "A plugin's own reading that only rises, such as a number of errors.",
);
const OMITTED: Metric<1> = gauge(
    "hostler_plugin_omitted_readings",
    ["plugin"],
    "A plugin's own readings that are left out of this scrape for being too many.",
);

/// The readings that `wit/health.wit` names.
const UNDERSTOOD: [&str; 4] = ["utilisation", "memory-used", "power", "temperature"];

/// Gives the utilisation that is shown for each device.
pub fn show(sheet: &mut Sheet, books: &Books) -> Vec<Option<f64>> {
    let devices = books.ledger().inventory().devices();
    let readings = Vec::from_iter((0..devices.len()).map(|at| books.readings(at)));
    let read = |at: usize, name: &str| readings[at].get(name).copied();
    let amount = |at, name| read(at, name).filter(|&value| value >= 0.0);

    let utilisations = once(books, |at| read(at, "utilisation").map(|it| it.clamp(0.0, 1.0)));
    let used = once(books, |at| amount(at, "memory-used"));
    let sizes = once(books, |at| devices[at].memory().map(|bytes| bytes as f64));
    let powers = once(books, |at| amount(at, "power"));
    for (at, device) in devices.iter().enumerate() {
        let labels = [device.id.as_str(), &device.resource, &device.index.to_string()];
        sheet.set(&UTILISATION, labels, utilisations[at]);
        sheet.set(&MEMORY_USED, labels, used[at]);
        sheet.set(&MEMORY_SIZE, labels, sizes[at]);
        sheet.set(&POWER, labels, powers[at]);
        sheet.set(&TEMPERATURE, labels, read(at, "temperature"));
    }
    show_own(sheet, books);
    utilisations
}

/// A figure for each device, without a card's where its partitions have theirs. So a sum over all
/// devices counts nothing twice.
fn once(books: &Books, figure: impl Fn(usize) -> Option<f64>) -> Vec<Option<f64>> {
    let inventory = books.ledger().inventory();
    let all = 0..inventory.devices().len();
    let known = all.clone().filter(|&at| figure(at).is_some());
    let covered = BTreeSet::from_iter(known.filter_map(|at| card(inventory, at)));
    all.map(|at| figure(at).filter(|_| !covered.contains(&at))).collect()
}

fn show_own(sheet: &mut Sheet, books: &Books) {
    let mut tallies: BTreeMap<&str, (usize, usize)> = BTreeMap::new();
    for device in books.ledger().inventory().devices() {
        let (id, resource, index) =
            (device.id.as_str(), &*device.resource, &*device.index.to_string());
        for (plugin, readings) in books.current_readings(&device.id) {
            let own = readings.iter().filter(|it| it.process.is_none());
            let own = own.filter(|it| !UNDERSTOOD.contains(&it.name.as_str()));
            // By name, so that the same ones are shown however the plugin orders them.
            let own = BTreeMap::from_iter(own.map(|it| (it.name.as_str(), it.value)));
            let (shown, omitted) = tallies.entry(plugin).or_default();
            let room = own.len().min(OWN_FOR_EACH).min(OWN_IN_ALL - *shown);
            (*shown, *omitted) = (*shown + room, *omitted + own.len() - room);
            for (name, value) in own.into_iter().take(room) {
                let labels = [id, resource, index, plugin, name];
                match name.ends_with("-total") {
                    true => sheet.set(&OWN_TOTAL, labels, Some(value).filter(|&it| it >= 0.0)),
                    false => sheet.set(&OWN_VALUE, labels, value),
                }
            }
        }
    }
    for (plugin, (_, omitted)) in tallies {
        sheet.set(&OMITTED, [plugin], omitted as f64);
    }
}
