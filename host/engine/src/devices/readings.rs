//! A copy of the devices' readings for the policies, which is made again only when it is outdated.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::{Inventory, Readings};

use super::HealthTable;

/// A reading also goes stale with time alone.
const LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct ReadingsCopy {
    inventory: Arc<Inventory>,
    made: Instant,
    readings: Readings,
}

impl HealthTable {
    pub(crate) fn all_readings(&self, inventory: &Arc<Inventory>) -> Readings {
        let mut copy = self.readings_copy.borrow_mut();
        copy.take_if(|it| !Arc::ptr_eq(&it.inventory, inventory) || it.made.elapsed() > LIFETIME);
        let copy = copy.get_or_insert_with(|| ReadingsCopy {
            inventory: inventory.clone(),
            made: Instant::now(),
            readings: (0..inventory.devices().len())
                .map(|at| self.readings(inventory, at))
                .collect(),
        });
        copy.readings.clone()
    }
}
