//! Finds a job's processes where there is no cgroup to hold them.
//!
//! These are the processes that inherited the job's mark in their environment, and the descendants of any
//! that are known. One that clears its environment and detaches is missed.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use crate::ProcessId;
use crate::error::Result;
use crate::process_table::{Entry, ProcessTable};

#[derive(Debug)]
pub(crate) struct ProcessTree {
    pub mark: String,
    first: ProcessId,
    known: Mutex<BTreeSet<ProcessId>>,
    table: Arc<ProcessTable>,
}

impl ProcessTree {
    pub fn new(first: ProcessId, mark: String, table: Arc<ProcessTable>) -> Self {
        Self { mark, first, known: Mutex::default(), table }
    }

    /// The job's living processes.
    pub fn members(&self) -> Result<BTreeSet<ProcessId>> {
        let living = self.table.living()?;
        Ok(self.update(&Index::new(&living, self.first.started)))
    }

    /// Notes the new processes of one daemon's jobs, with one look at the machine.
    pub fn follow(trees: &[&Self]) -> Result<()> {
        let Some(oldest) = trees.iter().min_by_key(|it| it.first.started) else { return Ok(()) };
        let living = oldest.table.living()?;
        let index = Index::new(&living, oldest.first.started);
        trees.iter().for_each(|tree| drop(tree.update(&index)));
        Ok(())
    }

    fn update(&self, index: &Index<'_>) -> BTreeSet<ProcessId> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let marked = index.marked.get(self.mark.as_str()).into_iter().flatten();
        let mut found = Vec::from_iter(known.iter().chain([&self.first]).chain(marked).copied());
        let mut members = BTreeSet::new();
        while let Some(id) = found.pop() {
            if id.started >= self.first.started && index.living.contains(&id) && members.insert(id)
            {
                found.extend(index.children.get(&id.pid).into_iter().flatten());
            }
        }
        // Another thread may have taken a later look, and found a process that this one lacks.
        known.retain(|id| id.started >= index.newest);
        known.extend(&members);
        members
    }
}

/// The living processes that are young enough to be a job's.
struct Index<'a> {
    living: BTreeSet<ProcessId>,
    children: HashMap<i32, Vec<ProcessId>>,
    marked: HashMap<&'a str, Vec<ProcessId>>,
    /// When the youngest started.
    newest: u64,
}

impl<'a> Index<'a> {
    fn new(entries: &'a [Arc<Entry>], since: u64) -> Self {
        let (living, children, marked) = (BTreeSet::new(), HashMap::new(), HashMap::new());
        let mut index = Self { living, children, marked, newest: since };
        for entry in entries.iter().filter(|it| it.id.started >= since) {
            index.living.insert(entry.id);
            index.children.entry(entry.parent).or_default().push(entry.id);
            if let Some(mark) = entry.mark() {
                index.marked.entry(mark).or_default().push(entry.id);
            }
            index.newest = index.newest.max(entry.id.started);
        }
        index
    }
}
