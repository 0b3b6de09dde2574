//! What must outlive the daemon, in SQLite.
//!
//! A commit reaches the kernel but not the disk. That is enough for jobs, which end with the
//! boot anyway, and a power cut still leaves the database sound.

mod care;
mod leases;
mod schema;
mod usage;
mod uses;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hostler_core::{DeviceNumber, Findings, Lease, Outcome, Uptime};
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, ErrorCode, OptionalExtension, ToSql, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use care::Judgements;
pub use leases::StoredJob;

pub const FILE: &str = "hostler.db";

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Sqlite(rusqlite::Error),
    #[error("it is damaged ({0}); restore a copy, or move the state folder away to start afresh")]
    Damaged(rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is not Hostler's")]
    Foreign,
    #[error("a newer Hostler wrote it, in format {0}; this one reads up to {known}", known = schema::STEPS.len())]
    Newer(i64),
    #[error("it belongs to {0} hardware, and the two never mix; choose another --state-dir")]
    OtherHardware(String),
}

impl From<rusqlite::Error> for Cause {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Damaged(error),
            _ => Self::Sqlite(error),
        }
    }
}

pub struct Store {
    db: Connection,
    path: PathBuf,
    /// Why the latest write failed, if it did.
    trouble: RefCell<Option<String>>,
}

impl Store {
    pub fn open(folder: &Path, simulated: bool) -> Result<Self, Error> {
        let store = Self::connect(folder)?;
        store.attempt("open", |db| {
            migrate(db)?;
            let hardware = if simulated { "simulated" } else { "real" };
            db.execute("INSERT OR IGNORE INTO facts VALUES ('hardware', ?1)", [hardware])?;
            match fact::<String>(db, "hardware")? {
                Some(other) if other != hardware => Err(Cause::OtherHardware(other)),
                _ => Ok(()),
            }
        })?;
        store.checkpoint()?;
        Ok(store)
    }

    /// A second connection, for [`checkpoint`](Self::checkpoint).
    pub fn connect(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(FILE);
        let connect = || -> Result<Connection, Cause> {
            // Only if it is missing: closing any descriptor of it drops SQLite's locks.
            if !path.exists() {
                std::fs::File::options().create_new(true).write(true).mode(0o600).open(&path)?;
            }
            let db = Connection::open(&path)?;
            // Checkpoints sync, so they are made off the hot path. This one is only a backstop.
            db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 16384")?;
            Ok(db)
        };
        match connect() {
            Ok(db) => Ok(Self { db, path, trouble: RefCell::default() }),
            Err(cause) => Err(Error { action: "open", path, cause }),
        }
    }

    fn attempt<T>(
        &self,
        action: &'static str,
        work: impl FnOnce(&Connection) -> Result<T, Cause>,
    ) -> Result<T, Error> {
        work(&self.db).map_err(|cause| Error { action, path: self.path.clone(), cause })
    }

    fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T, Cause>) -> Result<T, Error> {
        self.together(|| self.attempt("write to", work))
    }

    /// Makes several writes, all or none.
    pub fn together<T>(&self, writes: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        if !self.db.is_autocommit() {
            return writes();
        }
        let say = |sql| self.attempt("write to", |db| Ok(db.prepare_cached(sql)?.execute([])?));
        let written =
            say("BEGIN").and_then(|_| writes()).and_then(|done| say("COMMIT").map(|_| done));
        if !self.db.is_autocommit() {
            say("ROLLBACK")?;
        }
        self.trouble.replace(written.as_ref().err().map(Error::to_string));
        written
    }

    /// Why the latest write failed, if it did.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.borrow().clone()
    }

    /// How many rows this connection has changed.
    pub fn changes(&self) -> u64 {
        self.db.total_changes()
    }

    /// Moves the log into the database. It waits for the disk, but holds up no writer.
    pub fn checkpoint(&self) -> Result<(), Error> {
        self.attempt("tidy", |db| {
            Ok(db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))?)
        })
    }

    /// Eight hex digits that mark this store's cgroups and programs.
    pub fn token(&self) -> Result<String, Error> {
        self.attempt("read", |db| fact(db, "token")?.ok_or(Cause::Foreign))
    }

    /// Closes what an earlier boot left, but for reservations that have time left, and gives each
    /// such lease with when it ended.
    pub fn begin_boot(
        &self,
        boot: &str,
        now: SystemTime,
        uptime: Uptime,
    ) -> Result<Vec<(Lease, SystemTime)>, Error> {
        self.write(|db| {
            if fact::<String>(db, "boot")?.as_deref() == Some(boot) {
                return Ok(Vec::new());
            }
            // A machine that was off for a week held nothing meanwhile.
            let seen = fact(db, "seen")?.map_or(SystemTime::UNIX_EPOCH, |Json(seen)| seen);
            let mut closed = Vec::new();
            for lease in leases::live(db)? {
                let until = lease.until().filter(|_| lease.is_reservation() && lease.outcome.is_none());
                if let Some(left) = until.and_then(|until| until.duration_since(now).ok()) {
                    leases::write_lease(db, &lease.rebooted(uptime, left), None)?;
                    continue;
                }
                let began = lease.grant.as_ref().map_or(lease.created, |grant| grant.time);
                let ended = until.unwrap_or(began.max(seen.min(now)));
                let outcome = Some(until.map_or(Outcome::Reboot, |_| Outcome::OutOfTime));
                let lease = Lease { outcome, ..lease };
                leases::write_lease(db, &lease, Some(ended))?;
                closed.push((lease, ended));
            }
            db.execute_batch(
                "DELETE FROM jobs; DELETE FROM findings; DELETE FROM facts WHERE name IN ('fences', 'guarded', 'prepared')",
            )?;
            set_fact(db, "boot", &boot)?;
            Ok(closed)
        })
    }

    /// Notes that the live leases have lasted until now.
    pub fn set_seen(&self, now: SystemTime) -> Result<(), Error> {
        self.set_json_fact("seen", &now)
    }

    /// The cgroups that may have our fence.
    pub fn fences(&self) -> Result<Vec<String>, Error> {
        self.json_fact("fences")
    }

    pub fn set_fences(&self, names: &[String]) -> Result<(), Error> {
        self.set_json_fact("fences", &names)
    }

    /// Every node that has needed a lease in this boot.
    pub fn guarded(&self) -> Result<BTreeSet<DeviceNumber>, Error> {
        self.json_fact("guarded")
    }

    pub fn set_guarded(&self, nodes: &BTreeSet<DeviceNumber>) -> Result<(), Error> {
        self.set_json_fact("guarded", nodes)
    }

    pub fn set_json_fact(&self, name: &str, value: &impl Serialize) -> Result<(), Error> {
        self.write(|db| set_fact(db, name, &Json(value)))
    }

    pub fn json_fact<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, Error> {
        self.attempt("read", |db| Ok(fact(db, name)?.map(|Json(value)| value).unwrap_or_default()))
    }

    pub fn findings(&self) -> Result<BTreeMap<String, Findings>, Error> {
        self.attempt("read", |db| {
            let mut query = db.prepare("SELECT plugin, findings FROM findings")?;
            let rows = query.query_map([], |row| Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0)))?;
            Ok(rows.collect::<Result<_, _>>()?)
        })
    }

    pub fn save_findings(&self, plugin: &str, findings: &Findings) -> Result<(), Error> {
        self.write(|db| {
            db.execute("REPLACE INTO findings VALUES (?1, ?2)", params![plugin, Json(findings)])?;
            Ok(())
        })
    }
}

fn migrate(db: &Connection) -> Result<(), Cause> {
    let number = |pragma: &str| db.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0));
    let empty = number("schema_version")? == 0;
    if !empty && number("application_id")? != schema::APPLICATION_ID {
        return Err(Cause::Foreign);
    }
    let version = number("user_version")?;
    let steps = usize::try_from(version).ok().and_then(|taken| schema::STEPS.get(taken..));
    let steps = steps.ok_or(Cause::Newer(version))?;
    db.pragma_update(None, "journal_mode", "WAL")?;
    if !steps.is_empty() {
        let change = db.unchecked_transaction()?;
        steps.iter().try_for_each(|step| change.execute_batch(step))?;
        change.pragma_update(None, "application_id", schema::APPLICATION_ID)?;
        change.pragma_update(None, "user_version", schema::STEPS.len() as i64)?;
        change.commit()?;
    }
    Ok(())
}

fn fact<T: FromSql>(db: &Connection, name: &str) -> Result<Option<T>, Cause> {
    let value = db.query_row("SELECT value FROM facts WHERE name = ?1", [name], |row| row.get(0));
    Ok(value.optional()?)
}

fn set_fact(db: &Connection, name: &str, value: &dyn ToSql) -> Result<(), Cause> {
    db.execute("REPLACE INTO facts VALUES (?1, ?2)", params![name, value])?;
    Ok(())
}

/// A column that holds JSON.
struct Json<T>(T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign<'_>) -> rusqlite::Result<()> {
        let unwritable =
            |error: serde_json::Error| rusqlite::Error::ToSqlConversionFailure(error.into());
        column.assign_transient_text(serde_json::to_string(&self.0).map_err(unwritable)?)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}
