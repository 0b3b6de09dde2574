//! Backing up the store, and restoring it while no daemon runs.

use std::fs::File;
use std::path::{Path, PathBuf};

use hostler_core::{Lease, LeaseState, MaintenanceWindow, and_list, printable};
use hostler_linux::{Process, boot};
use tempfile::NamedTempFile;

use crate::state::WINDOW;
use crate::store::{self, Store};
use crate::{Error, clock, state_dir};

/// A backup in the making. Its file appears whole or not at all, and only its owner can read it.
pub struct Backup {
    file: PathBuf,
    draft: NamedTempFile,
}

impl Backup {
    /// Refuses to replace anything but an earlier backup.
    pub fn begin(file: &Path) -> Result<Self, Error> {
        let file = std::path::absolute(file).map_err(Error::file("write", file))?;
        let replaceable = match file.symlink_metadata() {
            Ok(found) if found.is_file() && found.len() > 0 => {
                let old = File::open(&file).and_then(|old| store::is_backup(&old));
                old.map_err(Error::file("read", &file))?
            }
            Ok(found) => found.is_file(),
            Err(_) => true,
        };
        if !replaceable {
            return Err(Error::Unusable(format!(
                "{} exists and is not a backup, so it is not replaced\n  help: name another file",
                file.display()
            )));
        }
        let draft = NamedTempFile::with_prefix_in(".hostler-draft-", folder_of(&file));
        Ok(Self { draft: draft.map_err(Error::file("write", &file))?, file })
    }

    /// The file to which a daemon's snapshot is written.
    pub fn draft(&self) -> &File {
        self.draft.as_file()
    }

    /// Reads a state folder itself, whether or not a daemon uses it.
    pub fn copy_from(&self, state: &Path) -> Result<(), Error> {
        Ok(Store::inspect(state)?.copy_into(&self.draft)?)
    }

    /// Checks the copy, and gives it its name once it is on the disk.
    pub fn finish(self) -> Result<(), Error> {
        Store::check_copy(self.draft.path())?;
        let persist = || {
            self.draft.as_file().sync_all()?;
            self.draft.persist(&self.file)?;
            File::open(folder_of(&self.file))?.sync_all()
        };
        persist().map_err(Error::file("write", &self.file))
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// A copy of the daemon's own store, in a file that has no name.
pub fn snapshot(state: &Path) -> Result<File, Error> {
    let draft = NamedTempFile::with_prefix_in(".draft-", state);
    let draft = draft.map_err(Error::file("write to", state))?;
    Store::connect(state)?.copy_into(&draft)?;
    Ok(draft.into_file())
}

pub struct Restored {
    /// The folder that has the files which were replaced.
    pub kept: Option<PathBuf>,
    /// The replaced store could not be read, so its leases are unknown.
    pub unreadable: bool,
    /// The bookings that were made after the backup, and are now gone. In words.
    pub lost_bookings: Vec<String>,
    /// The maintenance that is scheduled now, if that is not what was scheduled before. In words.
    pub changed_window: Option<String>,
}

/// Makes a copy the store of a state folder.
pub fn restore(file: &Path, state: &Path) -> Result<Restored, Error> {
    file.metadata().map_err(Error::file("read", file))?;
    let _lock = state_dir::lock_state(state, "stop it first, as with `systemctl stop hostler`")?;
    let scratch = tempfile::Builder::new().prefix(".draft-").tempdir_in(state);
    let scratch = scratch.map_err(Error::file("write to", state))?;
    let copy = Store::open_copy(file, scratch.path())?;
    copy.forget_preparations()?;
    copy.hold_batch_jobs(&boot::id()?)?;
    let unreadable = match merge_current_state(state, &copy) {
        Ok(Some(why)) => {
            return Err(Error::Unusable(format!("cannot restore {}: {why}", file.display())));
        }
        Ok(None) => false,
        Err(_) => state.join(store::FILE).exists(),
    };
    let (lost_bookings, changed_window) =
        Store::inspect(state).and_then(|old| calendar_changes(&copy, &old)).unwrap_or_default();
    Ok(Restored { kept: copy.install_in(state)?, unreadable, lost_bookings, changed_window })
}

/// People have made plans by the bookings and the scheduled maintenance, so they must be told.
fn calendar_changes(
    copy: &Store,
    old: &Store,
) -> Result<(Vec<String>, Option<String>), store::Error> {
    let (known, wall) = (copy.leases_comparable_with(old)?, clock::wall());
    let lost = |lease: &Lease| {
        let booking = lease.booking().filter(|_| lease.state() == LeaseState::Booked)?;
        let period = wall.show_period(booking.start, Some(booking.end));
        (!known.contains_key(&lease.id)).then(|| format!("{} {period}", printable(&lease.label())))
    };
    let window: Option<MaintenanceWindow> = copy.json_fact(WINDOW)?;
    let changed = (window != old.json_fact(WINDOW)?).then(|| match &window {
        Some(it) => format!("maintenance is scheduled {}", wall.show_period(it.start, it.end)),
        None => "no maintenance is scheduled".into(),
    });
    Ok((old.live_leases()?.iter().filter_map(lost).collect(), changed))
}

/// Merges the replaced store's state into the copy, or returns why the copy must not replace it.
fn merge_current_state(state: &Path, copy: &Store) -> Result<Option<String>, Error> {
    let old = Store::inspect(state)?;
    if let Some(why) = restore_conflict(copy, &old)? {
        return Ok(Some(why));
    }
    copy.skip_ids_through(old.last_id()?)?;
    copy.merge_from(&old, &boot::id()?)?;
    Ok(None)
}

/// Why the copy must not replace this store.
fn restore_conflict(copy: &Store, old: &Store) -> Result<Option<String>, Error> {
    if copy.is_simulated()? != old.is_simulated()? {
        return Ok(Some("stores of real and of simulated hardware never mix".into()));
    }
    let known = copy.leases_comparable_with(old)?;
    let is_known = |lease: &Lease| {
        let held = |it: &Lease| Vec::from_iter(it.devices().iter().map(|held| held.id.clone()));
        known.get(&lease.id).is_some_and(|it| it.grant.is_some() && held(it) == held(lease))
    };
    let unknown = holders(old)?.into_iter().filter(|lease| !is_known(lease));
    let names = Vec::from_iter(unknown.map(|it| format!("lease {} ({})", it.id, it.holder())));
    Ok((!names.is_empty()).then(|| {
        format!(
            "it does not know {}, and would give the same devices to others\n  help: wait until \
             each lease has ended, or start the daemon and use `hostler release`",
            printable(&and_list(names))
        )
    }))
}

/// The jobs that still run, and the reservations with time left. A manager reports its own again.
fn holders(store: &Store) -> Result<Vec<Lease>, Error> {
    let same_boot = store.boot()? == Some(boot::id()?);
    let mut running = Vec::new();
    if same_boot {
        for job in store.jobs()? {
            running.extend(Process::reopen(job.record.process)?.map(|_| job.lease));
        }
    }
    let has_time_left = |lease: &Lease| match same_boot {
        true => lease.grant.as_ref().and_then(|grant| grant.ends) > Some(boot::uptime()),
        false => lease.until() > Some(boot::wall_clock()),
    };
    let mut leases = store.live_leases()?;
    leases.retain(|lease| {
        let reserved = lease.is_reservation() && lease.outcome.is_none() && has_time_left(lease);
        !lease.devices().is_empty() && (reserved || running.contains(&lease.id))
    });
    Ok(leases)
}
