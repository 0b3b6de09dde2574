//! Takes hold of the kernel at start, and of whatever an earlier daemon left there.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use hostler_core::LeaseId;
use hostler_linux::{Fence, Isolator, Job, Version, boot};

use crate::config::{Config, FenceMode, IsolationMode};
use crate::store::Store;
use crate::{Error, accounts, upkeep};

pub fn close_earlier_boots(store: &Store) -> Result<(), Error> {
    let booted = boot::wall_clock() - boot::uptime().0;
    match store.begin_boot(&boot::id()?, booted)? {
        0 => {}
        closed => tracing::info!(leases = closed, "closed the leases that a reboot ended"),
    }
    Ok(())
}

/// The strongest isolation that works here. `unenforceable` says why simulated nodes defeat any.
pub fn isolator(
    config: &Config,
    token: &str,
    unenforceable: Option<&str>,
) -> Result<Isolator, Error> {
    let (mode, disabled) = (config.isolation.mode, &config.isolation.disable);
    let versions: &[Version] = match mode {
        IsolationMode::Auto => &[Version::V2, Version::V1],
        IsolationMode::CgroupV2 => &[Version::V2],
        IsolationMode::CgroupV1 => &[Version::V1],
        IsolationMode::Advisory => &[],
    };
    let mut troubles = Vec::new();
    for &version in versions {
        match (Isolator::probe(version, token, disabled), unenforceable) {
            (Ok(isolator), None) => return Ok(isolator),
            (Ok(_), Some(why)) => troubles = vec![why.to_owned()],
            (Err(error), _) => troubles.push(error.to_string()),
        }
    }
    let reason = match mode {
        IsolationMode::Advisory => "the configuration says so".into(),
        _ if !rustix::process::geteuid().is_root() => "the daemon does not run as root".into(),
        _ => troubles.join("; "),
    };
    if matches!(mode, IsolationMode::CgroupV2 | IsolationMode::CgroupV1) {
        return Err(Error::Unusable(format!("isolation.mode cannot be followed: {reason}")));
    }
    Ok(Isolator::advisory(token, disabled, reason))
}

/// The uids that the configuration lets through the fence.
pub fn exempt_users(config: &Config) -> Result<BTreeSet<u32>, Error> {
    let uid = |name: &String| {
        let unknown = || Error::Unusable(format!("fence.exempt-users: there is no user {name:?}"));
        accounts::uid_of(name).ok_or_else(unknown)
    };
    config.fence.exempt_users.iter().map(uid).collect()
}

/// Puts the fence where the configuration wants it, and lifts it from anywhere else.
pub fn fence(
    config: &Config,
    exempt: &BTreeSet<u32>,
    store: &Store,
    isolator: &Isolator,
) -> Result<Option<Fence>, Error> {
    let wanted = if config.fence.mode == FenceMode::Off { &[][..] } else { &config.fence.cgroups };
    let earlier = store.fences()?;
    if wanted.is_empty() && earlier.is_empty() {
        return Ok(None);
    }
    if wanted.is_empty() && isolator.version() != Ok(Version::V2) {
        return Err(Error::Unusable(format!(
            "the fence is still on {}, and would deny every job there\n  \
             help: start the daemon once as root on cgroup v2, with fence.mode = \"off\"",
            hostler_core::and_list(earlier)
        )));
    }
    let mut fence = Fence::new(isolator, wanted, exempt)?;
    store.set_fences(&[&earlier, wanted].concat())?;
    upkeep::mend(&mut fence);
    fence.lift_others(&earlier)?;
    store.set_fences(wanted)?;
    Ok((!wanted.is_empty()).then_some(fence))
}

/// Finds the jobs again, and undoes those that were only half made.
pub fn jobs(store: &Store, isolator: &Isolator) -> Result<HashMap<LeaseId, Arc<Job>>, Error> {
    let mut jobs = HashMap::new();
    for stored in store.jobs()? {
        let job = isolator.adopt(stored.lease, stored.record)?;
        if stored.joined {
            jobs.insert(stored.lease, Arc::new(job));
        } else if job
            .disband()
            .inspect_err(|error| tracing::warn!("{error}"))
            .is_ok_and(|gone| gone)
        {
            store.drop_job(stored.lease)?;
        }
    }
    isolator.retain(jobs.values().map(Arc::as_ref))?;
    if !jobs.is_empty() {
        tracing::info!(jobs = jobs.len(), "took over from the last daemon");
    }
    Ok(jobs)
}
