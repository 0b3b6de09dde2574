//! Places a job on the coolest of the free devices.

use hostler_sdk::placement::{Choice, Placement, Request};
use hostler_sdk::{Result, Topology, context};

hostler_sdk::manifest!("name = 'coolest'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_placement!(Coolest);

pub struct Coolest;

impl Placement for Coolest {
    fn new(_: Topology) -> Self {
        Self
    }

    fn place(&mut self, request: &Request) -> Result<Choice> {
        let temperatures = context::readings("temperature");
        let of = |device: u32| temperatures.get(device as usize).copied().flatten();
        // A device without a reading may be hot, so it comes last.
        let devices = request.lowest(|it| of(it.device).map_or(i64::MAX, |it| (it * 10.0) as i64));
        let reason = match devices.iter().filter_map(|&device| of(device)).reduce(f64::max) {
            Some(hottest) => format!("the coolest that are free, at up to {hottest:.0} °C"),
            None => "the first that are free, as none reports its temperature".into(),
        };
        Ok(Choice { devices, reason })
    }
}

#[cfg(test)]
mod tests;
