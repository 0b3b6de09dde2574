//! The rows of leases, their jobs, and what they have used.

use std::time::{Duration, SystemTime};

use hostler_core::{
    AccountId, DeviceId, Exit, Grant, Lease, LeaseId, Outcome, PastUse, Tally, Uptime, User,
};
use hostler_linux::JobRecord;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::rows::TermsRow;
use super::{AsJson, Cause, Error, Json, Store, Stored};

const SKIPPED: &str = "skipped-through";
pub(super) const SELECT: &str =
    "SELECT *, EXISTS (SELECT 1 FROM jobs WHERE lease = id AND joined) AS attached FROM leases";

pub struct StoredJob {
    pub lease: LeaseId,
    pub record: JobRecord,
    /// False if the daemon died while it was making the job.
    pub joined: bool,
}

impl Store {
    /// Writes a live lease, and with it the job that has just joined it.
    pub fn save(&self, lease: &Lease, joining: Option<&JobRecord>) -> Result<(), Error> {
        self.write(|db| {
            write_lease(db, lease, None)?;
            joining.map_or(Ok(()), |record| write_job(db, lease.id, record, true))
        })
    }

    /// Writes a lease whose devices are free again.
    pub fn close(&self, lease: &Lease, ended: SystemTime) -> Result<(), Error> {
        self.write(|db| {
            write_lease(db, lease, Some(ended))?;
            db.prepare_cached("DELETE FROM jobs WHERE lease = ?1 AND joined")?
                .execute([key(lease.id)])?;
            Ok(())
        })
    }

    pub fn plan_job(&self, lease: LeaseId, record: &JobRecord) -> Result<(), Error> {
        self.write(|db| write_job(db, lease, record, false))
    }

    pub fn drop_job(&self, lease: LeaseId) -> Result<(), Error> {
        self.execute("DELETE FROM jobs WHERE lease = ?1", [key(lease)])
    }

    pub fn live_leases(&self) -> Result<Vec<Lease>, Error> {
        self.attempt("read", live)
    }

    /// Finds a lease, whether it is live or has ended.
    pub fn lease(&self, id: LeaseId) -> Result<Option<Lease>, Error> {
        self.attempt("read", |db| {
            let mut query = db.prepare_cached(&format!("{SELECT} WHERE id = ?1"))?;
            Ok(query.query_row([key(id)], read_lease).optional()?)
        })
    }

    /// Returns the newest job first, so that an inner job comes before its outer job.
    pub fn jobs(&self) -> Result<Vec<StoredJob>, Error> {
        self.select("SELECT lease, record, joined FROM jobs ORDER BY lease DESC", |row| {
            let Json(record) = row.get(1)?;
            Ok(StoredJob { lease: id(row.get(0)?), record, joined: row.get(2)? })
        })
    }

    pub fn past_use(&self) -> Result<Vec<(AccountId, PastUse)>, Error> {
        self.select("SELECT queue, uid, past FROM past_use", |row| {
            let account = AccountId { queue: row.get(0)?, uid: row.get(1)? };
            Ok((account, row.get::<_, Json<_>>(2)?.0))
        })
    }

    pub fn save_past_use(&self, account: &AccountId, past: &PastUse) -> Result<(), Error> {
        let row = params![&*account.queue, account.uid, Json(past)];
        self.execute("REPLACE INTO past_use VALUES (?1, ?2, ?3)", row)
    }

    pub fn save_use(&self, lease: LeaseId, device: &DeviceId, tally: Tally) -> Result<(), Error> {
        let sql = "REPLACE INTO uses (lease, device, used, measured, peak_memory)
                   VALUES (?1, ?2, ?3, ?4, ?5)";
        let peak = tally.peak_memory.map(|bytes| i64::try_from(bytes).unwrap_or(i64::MAX));
        let (used, measured) = (tally.used_seconds, tally.measured_seconds);
        self.execute(sql, params![key(lease), device.as_str(), used, measured, peak])
    }

    pub fn move_use(&self, from: LeaseId, to: LeaseId, device: &DeviceId) -> Result<(), Error> {
        let sql = "UPDATE uses SET lease = ?2 WHERE lease = ?1 AND device = ?3";
        self.execute(sql, params![key(from), key(to), device.as_str()])
    }

    /// What each live lease has used of each device.
    pub fn live_uses(&self) -> Result<Vec<(LeaseId, DeviceId, Tally)>, Error> {
        let sql = "SELECT lease, device, used, measured, peak_memory FROM uses
                   WHERE lease IN (SELECT id FROM leases WHERE ended IS NULL)";
        let rows: Vec<_> = self.select(sql, |row| {
            let peak_memory = row.get::<_, Option<i64>>(4)?.map(i64::unsigned_abs);
            let tally =
                Tally { used_seconds: row.get(2)?, measured_seconds: row.get(3)?, peak_memory };
            let lease = id(row.get(0)?);
            Ok(row.get::<_, String>(1)?.parse().ok().map(|device| (lease, device, tally)))
        })?;
        Ok(rows.into_iter().flatten().collect())
    }

    pub fn last_id(&self) -> Result<LeaseId, Error> {
        let query = "SELECT max(coalesce((SELECT max(id) FROM leases), 0),
                                coalesce((SELECT max(lease) FROM jobs), 0))";
        let stored = self.attempt("read", |db| Ok(db.query_row(query, [], |row| row.get(0))?))?;
        Ok(id(stored).max(LeaseId(self.json_fact(SKIPPED)?)))
    }

    /// Stops new leases from reusing the ids that were given out after this store was copied.
    pub fn skip_ids_through(&self, last: LeaseId) -> Result<(), Error> {
        self.set_json_fact(SKIPPED, &last.max(self.last_id()?))
    }
}

pub(super) fn live(db: &Connection) -> Result<Vec<Lease>, Cause> {
    let mut query = db.prepare(&format!("{SELECT} WHERE ended IS NULL ORDER BY id"))?;
    Ok(query.query_map([], read_lease)?.collect::<Result<_, _>>()?)
}

pub(super) fn write_lease(
    db: &Connection,
    lease: &Lease,
    ended: Option<SystemTime>,
) -> Result<(), Cause> {
    let mut statement = db.prepare_cached(
        "INSERT INTO leases VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15,
             ?16, ?17, ?18, ?19, ?20)
         ON CONFLICT DO UPDATE SET request = ?4, devices = ?9, reason = ?10, granted = ?11,
             outcome = ?12, ended = ?13, ready = ?14, detail = ?15, terms = ?16, ends = ?17,
             passed = ?18, exit_code = ?19, signal = ?20",
    )?;
    let grant = lease.grant.as_ref();
    statement.execute(params![
        key(lease.id),
        lease.user.uid,
        lease.user.name,
        Json(&lease.request),
        lease.within.map(key),
        lease.key,
        millis(lease.created),
        lease.wait_deadline.map(|Uptime(time)| duration_millis(time)),
        grant.map(|grant| Json(&grant.devices)),
        grant.map(|grant| &grant.reason),
        grant.map(|grant| millis(grant.time)),
        lease.outcome.map(Outcome::word),
        ended.map(millis),
        grant.map(|grant| !grant.preparing),
        lease.detail,
        AsJson(&TermsRow::of(lease)),
        grant.and_then(|grant| grant.ends).map(|Uptime(time)| duration_millis(time)),
        grant.map(|grant| grant.backfilled),
        lease.exit.and_then(Exit::code),
        lease.exit.and_then(Exit::signal),
    ])?;
    Ok(())
}

pub(super) fn read_lease(row: &Row<'_>) -> rusqlite::Result<Lease> {
    let duration = |millis: i64| Duration::from_millis(millis.unsigned_abs());
    let time = |column| row.get(column).map(|millis| SystemTime::UNIX_EPOCH + duration(millis));
    let uptime = |column| row.get(column).map(|ms: Option<i64>| ms.map(duration).map(Uptime));
    let Json::<TermsRow>(mut terms) = row.get("terms")?;
    let grant = match row.get("devices")? {
        Some(Json(devices)) => Some(Grant {
            devices,
            reason: row.get("reason")?,
            time: time("granted")?,
            preparing: !row.get::<_, bool>("ready")?,
            ends: uptime("ends")?,
            backfilled: row.get("passed")?,
            lent_by: std::mem::take(&mut terms.lent_by),
            warned: terms.warned,
        }),
        None => None,
    };
    let nomination = Stored::from_row(terms.nomination.take());
    let (terms, kind) = terms.split(row.get("attached")?);
    let outcome: Option<String> = row.get("outcome")?;
    Ok(Lease {
        id: id(row.get("id")?),
        user: User { uid: row.get("uid")?, name: row.get("user")? },
        request: row.get::<_, Json<_>>("request")?.0,
        within: row.get::<_, Option<i64>>("within")?.map(id),
        key: row.get("key")?,
        created: time("created")?,
        wait_deadline: uptime("gives_up")?,
        terms,
        kind,
        expires: None,
        nomination,
        grant,
        detail: row.get("detail")?,
        exit: Exit::of(row.get("exit_code")?, row.get("signal")?),
        outcome: outcome.map(|word| Outcome::from_word(&word).unwrap_or(Outcome::Failed)),
    })
}

fn write_job(
    db: &Connection,
    lease: LeaseId,
    record: &JobRecord,
    joined: bool,
) -> Result<(), Cause> {
    let mut statement = db.prepare_cached("REPLACE INTO jobs VALUES (?1, ?2, ?3)")?;
    statement.execute(params![key(lease), Json(record), joined])?;
    Ok(())
}

pub(super) fn key(id: LeaseId) -> i64 {
    id.0.cast_signed()
}

pub(super) fn id(key: i64) -> LeaseId {
    LeaseId(key.cast_unsigned())
}

fn duration_millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

pub(super) fn millis(time: SystemTime) -> i64 {
    duration_millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}
