//! Turns the readings of a device's links into figures that saving power does not move.

use crate::Reading;

/// The readings of each PCIe link from the device's own upwards: what it carries now, and what it
/// should carry under load if it is one that saves power.
const PCIE: [(&str, &str); DEPTH] = [
    ("pcie-bandwidth", "pcie-peak-bandwidth"),
    ("pcie-bandwidth-above-1", "pcie-peak-bandwidth-above-1"),
    ("pcie-bandwidth-above-2", "pcie-peak-bandwidth-above-2"),
    ("pcie-bandwidth-above-3", "pcie-peak-bandwidth-above-3"),
];
const FABRIC: (&str, &str) = ("fabric-bandwidth", "fabric-peak-bandwidth");
/// From 0 to 1. It only explains, because the plugin leaves such links out of its topology.
const LINKS_UP: &str = "fabric-links-up";
pub(super) const DEPTH: usize = 4;
/// The load and the link are read at different moments, so one check could pair a job's last load
/// with a link that is idle already.
const BUSY_CHECKS: u8 = 3;

/// What the links of one device carry, in megabytes a second.
#[derive(Clone, Debug, Default)]
pub struct LinkGauges {
    pcie: [Gauge; DEPTH],
    fabric: Gauge,
    /// The percentage of its fabric links that is up, if some are down.
    pub(super) links_up: Option<u8>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Gauge {
    settled: Option<u32>,
    /// Set while the link is known to stay below its peak under load.
    under_load: Option<u32>,
    /// How many checks in a row have found it below its peak under load, and the most that they saw.
    streak: (u8, u32),
}

impl LinkGauges {
    /// Takes in one check's readings, and says whether a figure has changed. `is_busy` gives `None`
    /// for a check outside the schedule. A link without a reading keeps its figure.
    pub fn update(&mut self, readings: &[Reading], is_busy: impl Fn() -> Option<bool>) -> bool {
        let value = |name: &str| {
            Some(readings.iter().find(|it| it.name == name && it.process.is_none())?.value)
        };
        let megabytes = |name: &str| Some((value(name)? / 1e6) as u32);
        let before = self.figures();
        if let Some(part) = value(LINKS_UP) {
            self.links_up = Some((part * 100.0).round() as u8).filter(|&percent| percent < 100);
        }
        let gauges = self.pcie.iter_mut().zip(PCIE).chain([(&mut self.fabric, FABRIC)]);
        for (gauge, (now, peak)) in gauges {
            if let Some(now) = megabytes(now) {
                gauge.update(now, megabytes(peak).unwrap_or(now), &is_busy);
            }
        }
        self.figures() != before
    }

    pub fn agree_with(&self, other: &Self) -> bool {
        self.figures() == other.figures()
    }

    fn figures(&self) -> ([Option<u32>; DEPTH], Option<u32>, Option<u8>) {
        (self.pcie.map(|gauge| gauge.settled), self.fabric.settled, self.links_up)
    }

    /// The narrowest of the first `links` PCIe links from the device upwards.
    pub(super) fn through(&self, links: usize) -> Option<u32> {
        self.pcie.iter().take(links).filter_map(|gauge| gauge.settled).min()
    }

    pub(super) fn fabric(&self) -> Option<u32> {
        self.fabric.settled
    }
}

impl Gauge {
    fn update(&mut self, now: u32, peak: u32, is_busy: impl Fn() -> Option<bool>) {
        if now >= peak {
            *self = Self { settled: Some(now), ..Self::default() };
            return;
        }
        match is_busy() {
            Some(true) => self.streak = (self.streak.0 + 1, self.streak.1.max(now)),
            Some(false) => self.streak = (0, 0),
            None => {}
        }
        if self.streak.0 == BUSY_CHECKS {
            self.under_load = Some(std::mem::take(&mut self.streak).1);
        }
        self.under_load = self.under_load.map(|known| known.max(now));
        self.settled = Some(self.under_load.map_or(peak, |known| known.min(peak)));
    }
}
