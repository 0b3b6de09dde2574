//! Sets up isolation at start, and recovers whatever an earlier daemon left in the kernel.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use hostler_core::{Lease, LeaseId, printable};
use hostler_linux::{Fence, Isolator, Job, OrphanedJob, Version, boot};

use crate::Error;
use crate::files::replace_file;
use crate::settings::{IsolationMode, Settings};
use crate::store::{Store, StoredJob};

const LAST_LEASE: &str = "last-lease";

/// Returns each lease that was closed, with the time of its end.
pub fn close_earlier_boots(store: &Store) -> Result<Vec<(Lease, SystemTime)>, Error> {
    let closed = store.begin_boot(&boot::id()?, boot::wall_clock(), boot::uptime())?;
    if !closed.is_empty() {
        tracing::info!(leases = closed.len(), "closed the leases that a reboot ended");
    }
    Ok(closed)
}

/// The note is kept beside the socket, so that it survives the loss of the state folder.
pub fn note_last_lease(socket: &Path, token: &str, last: LeaseId) -> std::io::Result<()> {
    let note = format!("{token} {last}");
    replace_file(&socket.with_added_extension(LAST_LEASE), note.as_bytes(), 0o644)
}

/// A store that has gone back in time would name a new job like one that still runs, and then take
/// that one's processes for the new job's.
pub fn skip_lost_ids(store: &Store, socket: &Path) -> Result<(), Error> {
    // The note is up to a second old, so more ids may have been used.
    const MARGIN: u64 = 10_000;
    let note = fs::read_to_string(socket.with_added_extension(LAST_LEASE)).unwrap_or_default();
    let noted = note.strip_prefix(&store.token()?).and_then(|id| id.trim().parse::<u32>().ok());
    let noted = LeaseId(noted.unwrap_or(0).into());
    if noted > store.last_id()? {
        tracing::warn!("the store has gone back in time: it does not know lease {noted}");
        store.skip_ids_through(LeaseId(noted.0 + MARGIN))?;
        store.hold_batch_jobs(&boot::id()?)?;
    }
    Ok(())
}

/// Chooses the strongest isolation that works here. `token` is the store's random id, which marks
/// the cgroups of its jobs. `unenforceable` says why the kernel cannot guard a simulated node.
pub fn isolator(
    settings: &Settings,
    must_enforce: bool,
    token: &str,
    unenforceable: Option<&str>,
) -> Result<Isolator, Error> {
    let (mode, disabled) = (settings.isolation.mode, &settings.isolation.disable);
    let versions: &[Version] = match mode {
        IsolationMode::Auto => &[Version::V2, Version::V1],
        IsolationMode::CgroupV2 => &[Version::V2],
        IsolationMode::CgroupV1 => &[Version::V1],
        IsolationMode::Advisory => &[],
    };
    let mut errors = Vec::new();
    for &version in versions {
        match (Isolator::probe(version, token, disabled), unenforceable) {
            (Ok(isolator), None) => return Ok(isolator),
            (Ok(_), Some(why)) => errors = vec![why.to_owned()],
            (Err(error), _) => errors.push(error.to_string()),
        }
    }
    let is_root = rustix::process::geteuid().is_root();
    let reason = match mode {
        IsolationMode::Advisory => "the configuration says so".into(),
        _ if !is_root => "the daemon does not run as root".into(),
        _ => errors.join("; "),
    };
    if matches!(mode, IsolationMode::CgroupV2 | IsolationMode::CgroupV1) {
        return Err(Error::Unusable(format!("isolation.mode cannot be followed: {reason}")));
    }
    // An operator who starts it as root on real hardware relies on the kernel.
    if mode == IsolationMode::Auto && is_root && must_enforce {
        return Err(Error::Unusable(format!(
            "cannot keep jobs to their devices: {reason}\n  \
             help: give the daemon writable cgroups and root's capabilities, or let every job open \
             every device with isolation.mode = \"advisory\""
        )));
    }
    Ok(Isolator::advisory(token, disabled, reason))
}

/// Finds the jobs again, and undoes those that were only half made.
pub fn jobs(
    store: &Store,
    isolator: &Isolator,
    socket: &Path,
) -> Result<HashMap<LeaseId, Arc<Job>>, Error> {
    let adopt = |stored: StoredJob| {
        Ok((stored.lease, stored.joined, isolator.adopt(stored.lease, stored.record)?))
    };
    let found = store.jobs()?.into_iter().map(adopt).collect::<Result<Vec<_>, Error>>()?;
    let granted = store.live_leases()?.into_iter().filter(|lease| lease.grant.is_some());
    let granted = BTreeSet::from_iter(granted.map(|lease| lease.id));
    // A grant is stored before the kernel enforces it. If a job has devices and the store has no
    // grant, the store is older than the grant, and the job counts as unknown.
    let known = found
        .iter()
        .filter(|(id, joined, job)| *joined && granted.contains(id) || !job.was_granted());
    take_over_from_last_store(store, isolator, socket, known.map(|(.., job)| job))?;

    let mut jobs = HashMap::new();
    for (id, joined, job) in found {
        if joined {
            jobs.insert(id, Arc::new(job));
        } else if job.unconfine().inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false) {
            store.drop_job(id)?;
        }
    }
    isolator.retain(jobs.values().map(Arc::as_ref))?;
    if !jobs.is_empty() {
        tracing::info!(jobs = jobs.len(), "took over from the last daemon");
    }
    Ok(jobs)
}

/// Makes this store the successor of the last daemon's. That fails while jobs run that this store
/// does not know, because a lost, emptied or restored store would hand out their devices.
fn take_over_from_last_store<'a>(
    store: &Store,
    isolator: &Isolator,
    socket: &Path,
    known: impl Iterator<Item = &'a Job>,
) -> Result<(), Error> {
    // The file is kept beside the socket, so that it survives the loss of the state folder.
    let (file, token, boot) = (socket.with_added_extension("store"), store.token()?, boot::id()?);
    let last = fs::read_to_string(&file).unwrap_or_default();
    let tokens = match last.split_once(' ') {
        // No daemon has finished starting in this boot, so there is no job to look for.
        Some((then, _)) if then != boot => None,
        Some((_, last)) => Some(BTreeSet::from([last, &token])),
        None => Some(BTreeSet::from([&*token])),
    };
    // Users shape part of the tree, and must not be able to keep the daemon down.
    let search = |tokens| {
        isolator.orphaned_jobs(&tokens, known).inspect_err(|error| tracing::warn!("{error}")).ok()
    };
    let orphans = tokens.and_then(search).unwrap_or_default();
    if !orphans.is_empty() {
        let line = |it: &OrphanedJob| {
            format!("\n  process {} in {}", it.pid, printable(&it.cgroup.to_string_lossy()))
        };
        return Err(Error::Unusable(format!(
            "the store does not know jobs that still run, and would give their devices to others:{}\n  \
             help: put back the state folder that knows them, or start again once they have ended",
            String::from_iter(orphans.iter().map(line))
        )));
    }
    // Nothing else would ever open the devices that a lost store had leased.
    let lost = last.strip_prefix(&format!("{boot} ")).filter(|last| last.len() == token.len());
    if let Some(lost) = lost.filter(|lost| *lost != token && isolator.version() == Ok(Version::V2))
        && let Err(error) = Fence::lift_from_root(lost)
    {
        tracing::warn!("{error}");
    }
    let write = || {
        fs::create_dir_all(socket.parent().unwrap_or(socket))?;
        replace_file(&file, format!("{boot} {token}").as_bytes(), 0o644)
    };
    write().map_err(Error::file("write", &file))
}
