//! Gives a job's cgroup a controller of cgroup v2, which every cgroup above it must pass down.
//!
//! A cgroup cannot both have processes and pass down `dmem` or `misc`. The cgroup of a job's caller
//! usually has some, so it is *vacated*: they move to a cgroup beside the job's, where all their
//! limits still hold. They move back when the last job there is gone.

use std::path::Path;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use rustix::io::Errno;

use super::{Cgroup, child_paths};
use crate::Process;
use crate::error::{Error, Result};

pub(crate) const DMEM: &str = "dmem";
pub(crate) const MISC: &str = "misc";

/// Holds a vacated cgroup's processes. It is named like the cgroup of a job, so that code which looks
/// past those for the caller's own cgroup looks past this one too. No lease has the id 0.
pub(crate) const ANNEX: &str = "hostler-0";

const SUBTREE_CONTROL: &str = "cgroup.subtree_control";
/// The scopes of logins, `systemd-run`, desktops, terminals and runners. Nothing joins them later.
const SCOPES: [&str; 6] = ["session-", "run-", "app-", "vte-spawn-", "tmux-spawn-", "hostler-"];
/// A process may fork or be exiting while its cgroup is vacated.
const ROUNDS: usize = 20;

static MOVES: RwLock<()> = RwLock::new(());

/// While this is held no cgroup is vacated or restored, which could undo another move.
pub(crate) fn keep_still() -> RwLockReadGuard<'static, ()> {
    MOVES.read().unwrap_or_else(PoisonError::into_inner)
}

fn lists(cgroup: &Cgroup, file: &str, controller: &str) -> Result<bool> {
    Ok(cgroup.read(file)?.split_whitespace().any(|it| it == controller))
}

fn own_pids(cgroup: &Cgroup) -> Result<Vec<i32>> {
    Ok(cgroup.read("cgroup.procs")?.lines().filter_map(|pid| pid.parse().ok()).collect())
}

fn name_of(cgroup: &Cgroup) -> &str {
    cgroup.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// No process can join a vacated cgroup. That would break a service's `ExecStop` and its restart, or
/// `exec` in a container.
fn may_vacate(name: &str) -> bool {
    match name.strip_suffix(".scope") {
        Some(scope) => SCOPES.iter().any(|kind| scope.starts_with(kind)),
        None => name.starts_with("hostler-") && name.ends_with(char::is_numeric),
    }
}

/// Has each cgroup from `root` down to the parent of `job` pass `controller` down.
pub(crate) fn pass_down(root: &Path, job: &Cgroup, controller: &str) -> Result<()> {
    let refuse = |why: String| {
        Err(Error::new(format!("give the job's cgroup the {controller} controller"), why))
    };
    if lists(job, "cgroup.controllers", controller)? {
        return Ok(());
    }
    let _moving = MOVES.write().unwrap_or_else(PoisonError::into_inner);
    // Nothing changes until every level is known to allow it.
    let mut levels = Vec::new();
    for path in job.path.ancestors().skip(1).take_while(|it| it.starts_with(root)) {
        let Some(level) = Cgroup::open(path)? else { return refuse("it is gone".into()) };
        if lists(&level, SUBTREE_CONTROL, controller)? {
            break;
        }
        if path == root && !lists(&level, "cgroup.controllers", controller)? {
            return refuse("this kernel's cgroup v2 does not offer it".into());
        }
        let name = name_of(&level);
        let is_for_processes = path != root
            && !name.ends_with(".slice")
            && (level.read(SUBTREE_CONTROL)?.trim().is_empty() || !own_pids(&level)?.is_empty());
        if is_for_processes && !may_vacate(name) {
            return refuse(format!(
                "no process could then join {name}; start the job from a login, or under \
                 `systemd-run --scope`"
            ));
        }
        levels.push((level, is_for_processes));
    }
    for (level, is_for_processes) in levels.iter().rev() {
        if *is_for_processes {
            vacate(level, controller)?;
        } else {
            level.write(SUBTREE_CONTROL, &format!("+{controller}"))?;
        }
    }
    Ok(())
}

fn vacate(cgroup: &Cgroup, controller: &str) -> Result<()> {
    let annex = cgroup.annex()?.map_or_else(|| cgroup.create(ANNEX), Ok)?;
    while_busy(|| {
        move_all(cgroup, &annex)?;
        cgroup.write(SUBTREE_CONTROL, &format!("+{controller}"))
    })
}

fn while_busy(attempt: impl Fn() -> Result<()>) -> Result<()> {
    for _ in 1..ROUNDS {
        match attempt() {
            Err(error) if error.is(Errno::BUSY) => std::thread::sleep(Duration::from_millis(5)),
            done => return done,
        }
    }
    attempt()
}

fn move_all(from: &Cgroup, to: &Cgroup) -> Result<()> {
    for pid in own_pids(from)? {
        // A process that has moved meanwhile may be under new limits, which this move would lift.
        if let Some(process) = Process::open(pid)?
            && own_pids(from)?.contains(&pid)
            && let Err(error) = to.write("cgroup.procs", &pid.to_string())
            && !error.is(Errno::SRCH)
            && !process.has_ended()
        {
            return Err(error);
        }
    }
    Ok(())
}

/// Gives a vacated cgroup its processes back, unless there is still a job in it.
pub(crate) fn try_to_restore(cgroup: &Cgroup) {
    // A vacated cgroup still works, and the end of the next job in it tries again.
    if let Err(error) = restore(cgroup) {
        tracing::debug!("{error}");
    }
}

fn restore(cgroup: &Cgroup) -> Result<()> {
    let Some(annex) = cgroup.annex()? else { return Ok(()) };
    let _moving = MOVES.write().unwrap_or_else(PoisonError::into_inner);
    if child_paths(&cgroup.path).any(|child| child != annex.path) {
        return Ok(());
    }
    let passed_down = cgroup.read(SUBTREE_CONTROL)?;
    for controller in [DMEM, MISC].into_iter().filter(|it| passed_down.contains(it)) {
        cgroup.write(SUBTREE_CONTROL, &format!("-{controller}"))?;
    }
    while_busy(|| move_all(&annex, cgroup).and_then(|()| annex.unlink()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cgroup_that_nothing_joins_later_may_be_vacated() {
        for name in ["session-3.scope", "run-r0a1b.scope", "hostler-0a1b2c3d-5"] {
            assert!(may_vacate(name), "{name}");
        }
        for name in ["cron.service", "hostler-runner-0a.service", "docker-0a1b.scope", "step_0"] {
            assert!(!may_vacate(name), "{name}");
        }
    }
}
