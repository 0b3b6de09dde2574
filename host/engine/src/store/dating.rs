//! Tracks which leases have their times from this boot's [clock](crate::clock), and converts those
//! times to the wall clock's once the boot is over.

use std::time::SystemTime;

use hostler_core::{PastUse, moved};
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::leases::{key, millis};
use super::{Cause, Error, Json, Store, fact, last_seen, set_fact, stored_as_is};

const CLOCK: &str = "clock";

/// Times are in milliseconds. The field names are a stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct BootClock {
    origin: i64,
    /// How far the wall clock was ahead of this clock at the time `noted`.
    stepped: i64,
    noted: i64,
    /// Leases with a higher id began in this boot.
    pub last_earlier: i64,
    /// The leases that were live when this clock started.
    carried: Vec<i64>,
}

stored_as_is!(BootClock);

impl BootClock {
    pub fn dates(&self, lease: i64) -> bool {
        lease > self.last_earlier || self.carried.contains(&lease)
    }
}

impl Store {
    /// Returns the origin of this boot's clock, which is `origin` if the boot has none yet.
    pub fn start_clock(&self, origin: i64) -> Result<i64, Error> {
        if let Some(clock) = self.boot_clock()? {
            return Ok(clock.origin);
        }
        let carried = self.live_leases()?.iter().map(|lease| key(lease.id)).collect();
        let last_earlier = key(self.last_id()?);
        let clock = BootClock { origin, stepped: 0, noted: origin, last_earlier, carried };
        self.set_json_fact(CLOCK, &clock).map(|()| origin)
    }

    /// Stores how far the wall clock is ahead of this boot's clock. Returns whether that changed.
    pub fn save_clock_step(&self, stepped: i64, now: SystemTime) -> Result<bool, Error> {
        let Some(clock) = self.boot_clock()?.filter(|clock| clock.stepped != stepped) else {
            return Ok(false);
        };
        self.set_json_fact(CLOCK, &BootClock { stepped, noted: millis(now), ..clock })?;
        Ok(true)
    }

    pub(super) fn boot_clock(&self) -> Result<Option<BootClock>, Error> {
        self.json_fact(CLOCK)
    }
}

/// Shifts the previous boot's times by the step of its wall clock, if that step survived the
/// reboot.
pub(super) fn end_boot(db: &Connection, now: SystemTime) -> Result<(), Cause> {
    let Some(Json::<BootClock>(clock)) = fact(db, CLOCK)? else { return Ok(()) };
    db.execute("DELETE FROM facts WHERE name = ?1", [CLOCK])?;
    let seen = last_seen(db)?;
    if !step_survived_reboot(clock.stepped, clock.noted.max(millis(seen)), millis(now)) {
        return Ok(());
    }
    db.execute(
        "UPDATE leases SET created = max(created + ?1, 0), granted = max(granted + ?1, 0),
             ended = max(ended + ?1, 0)
         WHERE id > ?2 OR id IN (SELECT value FROM json_each(?3))",
        params![clock.stepped, clock.last_earlier, Json(&clock.carried)],
    )?;
    let redate = |time| match millis(time) >= clock.origin {
        true => moved(time, clock.stepped).min(now),
        false => time,
    };
    let mut query = db.prepare("SELECT queue, uid, past FROM past_use")?;
    let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
    let rows: Vec<(String, u32, Json<PastUse>)> = rows.collect::<Result<_, _>>()?;
    for (queue, uid, Json(past)) in rows {
        let row = params![queue, uid, Json(&past.redated(redate))];
        db.execute("REPLACE INTO past_use VALUES (?1, ?2, ?3)", row)?;
    }
    set_fact(db, "seen", &Json(&redate(seen)))
}

/// A reboot undoes a step that never reached the hardware clock. The boot ended either at `end` or
/// at `end + stepped`, and this assumes the later of the two that is not in the future.
fn step_survived_reboot(stepped: i64, end: i64, now: i64) -> bool {
    stepped > 0 && end + stepped <= now || stepped < 0 && end > now
}
