//! What each lease has used of each device.

use hostler_core::{DeviceId, LeaseId, Tally};
use rusqlite::params;

use super::leases::{id, key};
use super::{Error, Store};

impl Store {
    pub fn save_use(&self, lease: LeaseId, device: &DeviceId, tally: Tally) -> Result<(), Error> {
        self.write(|db| {
            let row =
                params![key(lease), device.as_str(), tally.used_seconds, tally.measured_seconds];
            db.prepare_cached("REPLACE INTO uses VALUES (?1, ?2, ?3, ?4)")?.execute(row)?;
            Ok(())
        })
    }

    /// Of the leases that have not ended.
    pub fn live_uses(&self) -> Result<Vec<(LeaseId, DeviceId, Tally)>, Error> {
        self.attempt("read", |db| {
            let mut query = db.prepare(
                "SELECT lease, device, used, measured FROM uses
                 WHERE lease IN (SELECT id FROM leases WHERE ended IS NULL)",
            )?;
            let rows = query.query_map([], |row| {
                let tally = Tally { used_seconds: row.get(2)?, measured_seconds: row.get(3)? };
                let lease = id(row.get(0)?);
                Ok(row.get::<_, String>(1)?.parse().ok().map(|device| (lease, device, tally)))
            })?;
            Ok(rows.filter_map(Result::transpose).collect::<Result<_, _>>()?)
        })
    }
}
