//! The machine's processes with their parents and marks, read again only for those that have run.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::description::stat_of;
use crate::error::Result;
use crate::run_time::{self, Births, RunTime};
use crate::{ProcessId, variable_of};

/// The variable that carries a job's mark.
pub const MARK: &str = "HOSTLER_JOB";

/// A running process's time lags by up to a tick, so it is at rest only after this long.
const RESTING_AFTER: Duration = Duration::from_millis(25);

/// The mark that a process started with.
pub(crate) fn mark_of(pid: i32) -> Option<String> {
    variable_of(pid, MARK)
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub id: ProcessId,
    pub parent: i32,
    is_dead: bool,
    run_time: RunTime,
    /// When it was first seen with this time.
    since: Instant,
    /// It was at rest when this was read.
    was_resting: bool,
    mark: OnceLock<Option<String>>,
}

impl Entry {
    fn read(pid: i32, run_time: RunTime, since: Instant) -> Option<Arc<Self>> {
        let was_resting = since.elapsed() >= RESTING_AFTER;
        let stat = stat_of(pid).ok()?;
        Some(Arc::new(Self {
            id: ProcessId { pid, started: stat.starttime },
            parent: stat.ppid,
            is_dead: stat.state == 'Z' && stat.num_threads <= 1,
            run_time,
            since,
            was_resting,
            mark: OnceLock::new(),
        }))
    }

    /// It may block, so it is read only when needed, and outside the table's lock.
    pub fn mark(&self) -> Option<&str> {
        self.mark.get_or_init(|| mark_of(self.id.pid)).as_deref()
    }
}

/// All the jobs of a daemon share one.
#[derive(Debug, Default)]
pub(crate) struct ProcessTable(Mutex<HashMap<i32, Arc<Entry>>>);

impl ProcessTable {
    /// The processes that live now.
    pub fn living(&self) -> Result<Vec<Arc<Entry>>> {
        let mut table = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let current = |pid| {
            let run_time = RunTime::of(pid);
            let entry = match table.get(&pid).filter(|it| run_time.is_unchanged_from(it.run_time)) {
                Some(entry) if entry.was_resting => entry.clone(),
                Some(entry) => Entry::read(pid, run_time, entry.since)?,
                None => Entry::read(pid, run_time, Instant::now())?,
            };
            Some((pid, entry))
        };
        let births = Births::watch();
        let mut listed: HashMap<i32, Arc<Entry>> =
            run_time::pids()?.into_iter().filter_map(current).collect();
        listed.extend(births.processes()?.into_iter().filter_map(current));
        *table = listed;

        // An orphan gets its new parent without running.
        let has_parent = |child: &Entry| {
            let parent = table.get(&child.parent);
            parent.is_some_and(|it| !it.is_dead && it.id.started <= child.id.started)
        };
        let orphans = table.values().filter(|it| it.parent != 0 && !has_parent(it));
        let orphans = orphans.filter_map(|it| Entry::read(it.id.pid, it.run_time, it.since));
        for orphan in Vec::from_iter(orphans) {
            table.insert(orphan.id.pid, orphan);
        }
        Ok(table.values().filter(|it| !it.is_dead).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Child, Command, Stdio};

    use super::*;

    fn shell(line: &str) -> Child {
        let mut shell = Command::new("sh");
        shell.args(["-c", line]).env_remove(MARK).stdin(Stdio::piped()).stdout(Stdio::piped());
        shell.spawn().unwrap()
    }

    fn entry_when(table: &ProcessTable, pid: i32, wanted: impl Fn(&Entry) -> bool) -> Arc<Entry> {
        let began = Instant::now();
        loop {
            let mut living = table.living().unwrap().into_iter();
            if let Some(entry) = living.find(|it| it.id.pid == pid && wanted(it)) {
                return entry;
            }
            assert!(began.elapsed() < Duration::from_secs(60), "process {pid} never got there");
            std::thread::sleep(RESTING_AFTER);
        }
    }

    #[test]
    fn resting_process_is_read_again_once_it_has_run() {
        let mut shell = shell("read go; exec env HOSTLER_JOB=later cat");
        let (table, pid) = (ProcessTable::default(), shell.id().cast_signed());
        assert_eq!(entry_when(&table, pid, |it| it.was_resting).mark(), None);
        writeln!(shell.stdin.as_ref().unwrap()).unwrap();
        entry_when(&table, pid, |it| it.mark() == Some("later"));
        shell.wait().unwrap();
    }

    #[test]
    fn resting_orphan_gets_its_new_parent() {
        let mut shell = shell("exec 3<&0; cat <&3 & echo $!; wait");
        let _input = shell.stdin.take();
        let said = BufReader::new(shell.stdout.take().unwrap()).lines().next();
        let (table, pid) = (ProcessTable::default(), said.unwrap().unwrap().parse().unwrap());
        let parent = entry_when(&table, pid, |it| it.was_resting).parent;
        shell.kill().and(shell.wait()).unwrap();
        assert_ne!(entry_when(&table, pid, |_| true).parent, parent);
    }
}
