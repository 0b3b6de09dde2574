//! The SQLite database that holds the state which must outlive the daemon.
//!
//! A commit reaches the kernel but is not synced. That is enough for jobs, which end with the boot
//! anyway, and a power cut cannot corrupt the database. [`Disk`] syncs everything else.

mod batch;
mod copies;
mod dating;
mod events;
mod files;
#[cfg(test)]
mod fuzzing;
mod health;
mod jobs;
mod leases;
mod log;
mod merge;
mod rows;
mod schema;
mod usage;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use batch::{BatchJob, Plan, Submission};
pub use events::{EventQuery, StoredEvent};
pub use files::Disk;
use files::Files;
pub use health::HealthRecords;
use hostler_core::{DeviceNumber, Findings, Lease, LeaseState, Outcome, Uptime};
pub use jobs::{FoundJob, JobOrigin, JobQuery};
pub use leases::StoredJob;
use log::Pairing;
pub use log::is_backup;
pub use rows::Stored;
pub(crate) use rows::stored_as_is;
use rusqlite::config::DbConfig;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Params, Row, ToSql, params};
use serde::Serialize;

pub const FILE: &str = "hostler.db";

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    cause: Cause,
}

impl Error {
    fn of(action: &'static str, path: &Path) -> impl FnOnce(Cause) -> Self {
        move |cause| Self { action, path: path.into(), cause }
    }
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Sqlite(rusqlite::Error),
    #[error(
        "it is damaged ({0}); put back a backup with `hostler restore FILE`, or move the state \
         folder away to start afresh"
    )]
    Damaged(String),
    #[error("it is damaged ({0}); use another backup")]
    DamagedCopy(String),
    #[error("{} was deleted or replaced", .0.display())]
    Gone(PathBuf),
    #[error("another file was written over it")]
    Overwritten,
    #[error("the log beside it belongs to another file; start the daemon, which sets that aside")]
    ForeignLog,
    #[error("the disk failed earlier, and a program that reads the store keeps it from recovering")]
    InUse,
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
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::Damaged(error.to_string())
            }
            _ => Self::Sqlite(error),
        }
    }
}

pub struct Store {
    db: Connection,
    path: PathBuf,
    /// Why the latest write failed, if it did.
    write_error: RefCell<Option<String>>,
    /// Only the connection that [`open`](Self::open) makes has them.
    files: Option<Arc<Files>>,
}

impl Store {
    pub fn open(folder: &Path, simulated: bool) -> Result<Self, Error> {
        let path = folder.join(FILE);
        let pairing = prepare_files(folder).map_err(Error::of("open", &path))?;
        let mut store = Self::connect(folder)?;
        let hardware = if simulated { "simulated" } else { "real" };
        store.attempt("open", |db| {
            let version = schema_version(db)?;
            if pairing == Pairing::Unknown {
                copies::check_integrity(db)?;
            }
            let known = if version > 0 { fact::<String>(db, "hardware")? } else { None };
            match known {
                Some(other) if other != hardware => Err(Cause::OtherHardware(other)),
                _ => migrate(db, version),
            }
        })?;
        // Every start changes the stamp, so that no earlier copy matches the log that follows.
        store.write(|db| set_fact(db, "hardware", &hardware))?;
        if pairing == Pairing::Foreign {
            store.forget_preparations()?;
        }
        store.files = Some(Arc::new(store.attempt("open", |_| Ok(Files::open(folder)?))?));
        store.checkpoint("PASSIVE")?;
        Ok(store)
    }

    /// Makes another connection to a store that is already open.
    pub fn connect(folder: &Path) -> Result<Self, Error> {
        let store = Self::connect_to(folder.join(FILE), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        // Checkpoints sync, so they are made off the hot path. This one is only a backstop.
        let settings = "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 16384";
        store.attempt("open", |db| Ok(db.execute_batch(settings)?))?;
        Ok(store)
    }

    fn connect_to(path: PathBuf, access: OpenFlags) -> Result<Self, Error> {
        let connect = || -> Result<Connection, Cause> {
            let db = Connection::open_with_flags(&path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
            // Closing must not checkpoint: the database may have been refused or overwritten.
            db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            Ok(db)
        };
        let db = connect().map_err(Error::of("open", &path))?;
        Ok(Self { db, path, write_error: RefCell::default(), files: None })
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn attempt<T>(
        &self,
        action: &'static str,
        work: impl FnOnce(&Connection) -> Result<T, Cause>,
    ) -> Result<T, Error> {
        work(&self.db).map_err(Error::of(action, &self.path))
    }

    fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T, Cause>) -> Result<T, Error> {
        self.together(|| self.attempt("write to", work))
    }

    /// Runs one statement as a write.
    fn execute(&self, sql: &str, params: impl Params) -> Result<(), Error> {
        self.write(|db| Ok(db.prepare_cached(sql)?.execute(params).map(drop)?))
    }

    /// Reads every row of a query that has no parameters.
    fn select<T, C: FromIterator<T>>(
        &self,
        sql: &str,
        read: fn(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<C, Error> {
        self.attempt("read", |db| {
            Ok(db.prepare(sql)?.query_map([], read)?.collect::<Result<_, _>>()?)
        })
    }

    /// Makes several writes in one transaction.
    pub fn together<T>(&self, writes: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        if !self.db.is_autocommit() {
            return writes();
        }
        let run = |sql| self.attempt("write to", |db| Ok(db.prepare_cached(sql)?.execute([])?));
        let commit = || {
            self.attempt("write to", |_| {
                self.files.iter().try_for_each(|it| it.require_in_place())
            })?;
            let before = self.changes();
            let done = run("BEGIN").and_then(|_| writes())?;
            if self.changes() > before {
                run("UPDATE stamp SET previous = latest, latest = randomblob(8)")?;
            }
            run("COMMIT").map(|_| done)
        };
        let written = commit();
        if !self.db.is_autocommit() {
            run("ROLLBACK")?;
        }
        self.write_error.replace(written.as_ref().err().map(Error::to_string));
        written
    }

    /// Why the latest write or sync failed, if it did.
    pub fn last_error(&self) -> Option<String> {
        self.write_error.borrow().clone().or_else(|| self.files.as_ref()?.failed_sync())
    }

    /// Frees the pages that this connection has cached. After a failure they only stay.
    pub(crate) fn free_cache(&self) {
        drop(self.db.execute_batch("PRAGMA shrink_memory"));
    }

    /// How many rows this connection has changed.
    pub fn changes(&self) -> u64 {
        self.db.total_changes()
    }

    /// Moves the log into the database. Returns false if another connection blocked that.
    fn checkpoint(&self, mode: &str) -> Result<bool, Error> {
        self.attempt("tidy", |db| {
            let pragma = format!("PRAGMA wal_checkpoint({mode})");
            Ok(!db.query_row(&pragma, [], |row| row.get::<_, bool>(0))?)
        })
    }

    /// Eight hex digits that mark this store's cgroups and programs.
    pub fn token(&self) -> Result<String, Error> {
        self.attempt("read", |db| fact(db, "token")?.ok_or(Cause::Foreign))
    }

    /// Closes the leases of an earlier boot, except for bookings and for reservations that have time
    /// left. Returns each closed lease with the time at which it ended.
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
            dating::end_boot(db, now)?;
            // Leases are not charged for the time during which the machine was off.
            let seen = last_seen(db)?;
            let mut closed = Vec::new();
            for lease in leases::live(db)? {
                if lease.state() == LeaseState::Booked {
                    leases::write_lease(db, &lease.rebooted(uptime, Duration::ZERO), None)?;
                    continue;
                }
                let is_reserved = lease.is_reservation() && lease.outcome.is_none();
                let until = if is_reserved { lease.until() } else { None };
                if let Some(left) = until.and_then(|until| until.duration_since(now).ok()) {
                    let mut lease = lease.rebooted(uptime, left);
                    // The queue plans with this time, and the clock may have been set back.
                    lease.grant.iter_mut().for_each(|grant| grant.time = grant.time.min(now));
                    leases::write_lease(db, &lease, None)?;
                    continue;
                }
                let began = lease.grant.as_ref().map_or(lease.created, |grant| grant.time);
                let ended = until.unwrap_or(began.max(seen.min(now)));
                // A job that had exited keeps that outcome, or its success would read as a failure.
                let outcome = Some(until.map_or(Outcome::Reboot, |_| Outcome::OutOfTime));
                let outcome = if lease.exit.is_some() { lease.outcome.or(outcome) } else { outcome };
                let lease = Lease { outcome, ..lease };
                leases::write_lease(db, &lease, Some(ended))?;
                closed.push((lease, ended));
            }
            db.execute_batch(
                "DELETE FROM jobs; DELETE FROM findings; DELETE FROM facts WHERE name IN ('fences', 'guarded', 'prepared')",
            )?;
            owe_clean_ups(db, closed.iter().map(|(lease, _)| lease))?;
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

    pub fn set_fences(&self, names: &Vec<String>) -> Result<(), Error> {
        self.set_json_fact("fences", names)
    }

    /// Every node that has needed a lease in this boot.
    pub fn guarded(&self) -> Result<BTreeSet<DeviceNumber>, Error> {
        self.json_fact("guarded")
    }

    pub fn set_guarded(&self, nodes: &BTreeSet<DeviceNumber>) -> Result<(), Error> {
        self.set_json_fact("guarded", nodes)
    }

    pub fn set_json_fact(&self, name: &str, value: &impl Stored) -> Result<(), Error> {
        self.write(|db| set_fact(db, name, &Json(value)))
    }

    pub fn json_fact<T: Stored + Default>(&self, name: &str) -> Result<T, Error> {
        self.attempt("read", |db| Ok(fact(db, name)?.map(|Json(value)| value).unwrap_or_default()))
    }

    pub fn findings(&self) -> Result<BTreeMap<String, Findings>, Error> {
        self.select("SELECT plugin, findings FROM findings", |row| {
            Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0))
        })
    }

    pub fn save_findings(&self, plugin: &str, findings: &Findings) -> Result<(), Error> {
        self.execute("REPLACE INTO findings VALUES (?1, ?2)", params![plugin, Json(findings)])
    }
}

/// Sets aside a log that is not the database's own, and makes the database if there is none.
fn prepare_files(folder: &Path) -> Result<Pairing, Cause> {
    let pairing = files::pairing_in(folder)?;
    if pairing == Pairing::Foreign {
        let kept = files::set_aside(folder, &[files::LOG])?;
        files::remove_log(folder)?;
        tracing::warn!(
            "{} does not belong to the {FILE} beside it, so it is set aside in {}",
            files::LOG,
            kept.display()
        );
    }
    let path = folder.join(FILE);
    if !path.exists() {
        std::fs::File::options().create_new(true).write(true).mode(0o600).open(&path)?;
    }
    Ok(pairing)
}

/// Returns 0 for an empty file. Fails for another program's database or a newer format.
fn schema_version(db: &Connection) -> Result<usize, Cause> {
    let number = |pragma: &str| db.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0));
    let empty = number("schema_version")? == 0;
    if !empty && number("application_id")? != schema::APPLICATION_ID {
        return Err(Cause::Foreign);
    }
    let version = number("user_version")?;
    let known = usize::try_from(version).ok().filter(|&taken| taken <= schema::STEPS.len());
    known.ok_or(Cause::Newer(version))
}

fn migrate(db: &Connection, version: usize) -> Result<(), Cause> {
    let steps = &schema::STEPS[version..];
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

/// Records that the devices of these leases need a clean-up. A card's memory can survive a reboot.
fn owe_clean_ups<'a>(db: &Connection, ended: impl Iterator<Item = &'a Lease>) -> Result<(), Cause> {
    let mut unclean = fact(db, "unclean")?.map_or_else(BTreeMap::new, |Json(unclean)| unclean);
    for lease in ended.filter(|lease| lease.within.is_none()) {
        for held in lease.devices().iter().filter(|held| held.steps.clean_up) {
            unclean.insert(held.id.clone(), (lease.id, held.clone()));
        }
    }
    set_fact(db, "unclean", &Json(&unclean))
}

fn last_seen(db: &Connection) -> Result<SystemTime, Cause> {
    Ok(fact(db, "seen")?.map_or(SystemTime::UNIX_EPOCH, |Json(seen)| seen))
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

impl<T: Stored> ToSql for Json<&T> {
    fn to_sql(&self, column: Assign<'_>) -> rusqlite::Result<()> {
        AsJson(&self.0.to_row()).to_sql(column)
    }
}

/// Like [`Json`], for a value that has its stored shape already, and so need not be copied.
struct AsJson<'a, T>(&'a T);

impl<T: Serialize> ToSql for AsJson<'_, T> {
    fn to_sql(&self, column: Assign<'_>) -> rusqlite::Result<()> {
        let unwritable =
            |error: serde_json::Error| rusqlite::Error::ToSqlConversionFailure(error.into());
        column.assign_transient_text(serde_json::to_string(self.0).map_err(unwritable)?)
    }
}

impl<T: Stored> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?)
            .map(T::from_row)
            .map(Self)
            .map_err(FromSqlError::other)
    }
}
