//! The table `[bandwidth]`, which has what the operator has measured between devices.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use hostler_core::{Inventory, Measurement};

use super::{DeviceName, Settings};
use crate::InvalidSetting;

/// In GB/s, by the device that sends and then by the one that receives.
pub type Bandwidth = BTreeMap<String, BTreeMap<String, f64>>;

const KEY: &str = "bandwidth";
/// The fastest links of today carry 900 GB/s, so a higher figure is probably in MB/s.
const PLAUSIBLE: RangeInclusive<f64> = 0.01..=4000.0;

impl Settings {
    /// Tools print a device's figure with itself too, which says nothing about links.
    fn figures(&self) -> impl Iterator<Item = (&str, &str, f64)> {
        let rows = self.bandwidth.iter();
        let all =
            rows.flat_map(|(from, row)| row.iter().map(move |(to, &it)| (&**from, &**to, it)));
        all.filter(|(from, to, _)| from != to)
    }

    pub(super) fn check_bandwidth(&self) -> Result<(), InvalidSetting> {
        let Some((from, to, _)) = self.figures().find(|(.., it)| !PLAUSIBLE.contains(it)) else {
            return Ok(());
        };
        let (least, most) = PLAUSIBLE.into_inner();
        let problem = format!(
            "it must be between {least} and {most}, in GB/s; leave out a pair that was not measured"
        );
        Err(InvalidSetting::at(&[KEY, from, to], problem))
    }

    /// Each name once, however many pairs it is in.
    pub(super) fn measured_names(&self) -> impl Iterator<Item = DeviceName> {
        self.named_in_figures(|_| ()).into_keys().map(|name| (vec![KEY], name.into()))
    }

    fn named_in_figures<T>(&self, value: impl Fn(&str) -> T) -> BTreeMap<&str, T> {
        let mut names = BTreeMap::new();
        for name in self.figures().flat_map(|(from, to, _)| [from, to]) {
            names.entry(name).or_insert_with(|| value(name));
        }
        names
    }

    /// A figure for a device that the node lacks is left out, as after a card was replaced.
    pub(crate) fn measurements(&self, inventory: &Inventory) -> Vec<Measurement> {
        let named = self.named_in_figures(|name| inventory.all_named(name));
        let mut all = Vec::new();
        for (from, to, gigabytes) in self.figures() {
            let bandwidth = (gigabytes * 1000.0).round() as u32;
            for &a in &named[from] {
                all.extend(named[to].iter().map(|&b| Measurement { a, b, bandwidth }));
            }
        }
        all
    }
}
