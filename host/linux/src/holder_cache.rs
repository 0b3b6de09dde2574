//! Spares the search for holders the processes that have not run since it last read them.
//!
//! A descriptor enters a table only through a thread that uses the table: by `open`, from a socket,
//! by `pidfd_getfd` or in any other way. So a process that has not run, and shares its table with no
//! other, has what it had. That holds for every path to a device, and needs no privilege. Whatever
//! cannot be shown to be unchanged is read again.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use hostler_core::DeviceNode;
use procfs::process::StatFlags;

use crate::description::stat_of;
use crate::error::Result;
use crate::file_tables;
use crate::holders::{self, Descriptors, Identity};
use crate::run_time::{self, Births, RunTime};

#[derive(Default)]
pub struct HolderCache {
    processes: HashMap<i32, Seen>,
    /// The only plain files that are remembered, since processes may hold any number of others.
    stand_ins: BTreeSet<Identity>,
}

struct Seen {
    run_time: RunTime,
    /// It has not run between the last two listings.
    is_resting: bool,
    /// The devices and stand-ins that it has open, if they are known.
    files: Option<Box<[Identity]>>,
}

impl HolderCache {
    /// Answers as [`holders::find`] does, but may leave out the calling process.
    pub fn find(&mut self, sets: &[Vec<DeviceNode>]) -> Result<Vec<BTreeSet<i32>>> {
        let births = Births::watch();
        if !run_time::catch_up() {
            return holders::find(sets);
        }
        let wanted = Vec::from_iter(sets.iter().map(|nodes| Identity::of_nodes(nodes)));
        let any = BTreeSet::from_iter(wanted.iter().flatten().copied());
        self.remember(&any);
        let unshared = self.list(births)?;
        let mut holders = vec![BTreeSet::new(); sets.len()];
        for (&pid, seen) in &mut self.processes {
            // A holder is read again, because the cache does not say which descriptors give access.
            if seen.files.as_ref().is_some_and(|files| !files.iter().any(|it| any.contains(it))) {
                continue;
            }
            let descriptors = Descriptors::of(pid)?;
            for (wanted, holders) in wanted.iter().zip(&mut holders) {
                holders.extend(descriptors.give_access_to(wanted).then_some(pid));
            }
            if seen.files.is_none() && stay_the_same(pid, &descriptors, &unshared) {
                seen.files = Some(summary(&descriptors, &self.stand_ins));
            }
        }
        holders::add_newborn(&mut holders, sets, births)?;
        Ok(holders)
    }

    /// Reads the processes that have come to rest, so that a search for these nodes need not.
    pub fn read_ahead(&mut self, nodes: &[DeviceNode]) -> Result<()> {
        self.remember(&Identity::of_nodes(nodes));
        let unshared = self.list(Births::watch())?;
        for (&pid, seen) in &mut self.processes {
            if seen.is_resting && seen.files.is_none() && unshared.contains(&pid) {
                let descriptors = Descriptors::of(pid)?;
                if stay_the_same(pid, &descriptors, &unshared) {
                    seen.files = Some(summary(&descriptors, &self.stand_ins));
                }
            }
        }
        Ok(())
    }

    /// Any process may hold a stand-in that has not been looked for yet.
    fn remember(&mut self, files: &BTreeSet<Identity>) {
        let before = self.stand_ins.len();
        self.stand_ins.extend(files.iter().filter(|it| !it.is_device()));
        if self.stand_ins.len() > before {
            self.processes.values_mut().for_each(|seen| seen.files = None);
        }
    }

    /// Forgets the files of the processes that have run. Of those whose files are not known, it
    /// returns the ones that have a table to themselves.
    ///
    /// Only a process that runs can begin to share its table, so the others need no comparing.
    fn list(&mut self, births: Births) -> Result<BTreeSet<i32>> {
        let own = std::process::id().cast_signed();
        let pids = run_time::pids()?;
        let mut earlier =
            std::mem::replace(&mut self.processes, HashMap::with_capacity(pids.len()));
        let mut unknown = BTreeSet::new();
        // The daemon has several descriptors for each waiter, and is never a holder that counts.
        for pid in pids.into_iter().filter(|&pid| pid != own) {
            let run_time = RunTime::of(pid);
            let rested = earlier.remove(&pid).filter(|it| run_time.is_unchanged_from(it.run_time));
            let (is_resting, files) = (rested.is_some(), rested.and_then(|it| it.files));
            unknown.extend(files.is_none().then_some(pid));
            self.processes.insert(pid, Seen { run_time, is_resting, files });
        }
        // A process that was made just after the listing may share the table of one that is in it.
        let Some(newborn) = births.ids() else { return Ok(BTreeSet::new()) };
        unknown.extend(newborn.clone());
        let mut unshared = file_tables::unshared(unknown);
        // A newborn's parent may not have been compared, since its time may not show yet that it ran.
        unshared.retain(|pid| !newborn.contains(pid));
        Ok(unshared)
    }
}

/// Whether a process will show these descriptors until it runs again.
fn stay_the_same(pid: i32, descriptors: &Descriptors, unshared: &BTreeSet<i32>) -> bool {
    // The kernel's threads all share one empty table, and zombies have none.
    let opens_nothing = || {
        let flags = (StatFlags::PF_KTHREAD | StatFlags::PF_EXITING).bits();
        descriptors.files.is_empty() && stat_of(pid).is_ok_and(|stat| stat.flags & flags != 0)
    };
    // Only the first thread's table has been compared.
    descriptors.task == Path::new("/proc").join(pid.to_string())
        && !descriptors.is_partial
        && (descriptors.is_hidden || unshared.contains(&pid) || opens_nothing())
}

fn summary(descriptors: &Descriptors, stand_ins: &BTreeSet<Identity>) -> Box<[Identity]> {
    let files = descriptors.files.iter().map(|&(_, file)| file);
    let kept = files.filter(|file| file.is_device() || stand_ins.contains(file));
    BTreeSet::from_iter(kept).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::process::{Command, Stdio};
    use std::time::{Duration, Instant};

    use hostler_core::Scope;

    use super::*;

    fn stand_in(path: &Path) -> Vec<DeviceNode> {
        std::fs::write(path, "").unwrap();
        vec![DeviceNode {
            path: path.into(),
            claim: path.into(),
            scope: Scope::Exclusive,
            number: None,
        }]
    }

    #[test]
    fn resting_process_is_remembered_and_found_with_a_file_that_was_not_looked_for() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| stand_in(&folder.path().join(name)));
        let output = File::create(&second[0].path).unwrap();
        let mut cat = Command::new("cat").stdin(Stdio::piped()).stdout(output).spawn().unwrap();
        let (pid, mut cache) = (cat.id().cast_signed(), HolderCache::default());
        // A container's system call filter may forbid `kcmp`, and nothing is remembered then.
        let can_compare = !file_tables::unshared([pid].into()).is_empty();
        let began = Instant::now();
        while can_compare && cache.processes.get(&pid).is_none_or(|it| it.files.is_none()) {
            assert!(began.elapsed() < Duration::from_secs(60), "it is never remembered");
            cache.read_ahead(&first).unwrap();
        }
        let found = cache.find(&[first, second]).unwrap();
        cat.wait().unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.contains(&pid))), [false, true]);
    }
}
