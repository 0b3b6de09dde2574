//! Sends a job the signal with which it has asked to be warned.
//!
//! Most signals kill a process that does not handle them, such as the shell around a training
//! script. And the workers that a script forks inherit its handler. So the signal goes only to the
//! outermost processes that handle it.

use std::collections::{BTreeMap, BTreeSet};

use rustix::process::Signal;

use crate::description::{handles, parent_of};
use crate::error::{Error, Result};
use crate::{Job, Process};

impl Job {
    /// If no process handles the signal, the first process gets it.
    pub fn warn(&self, number: u8) -> Result<()> {
        let signal = Signal::from_named_raw(number.into());
        let signal = signal.ok_or_else(|| Error::new("warn a job", "there is no such signal"))?;
        let pids = self.pids()?;
        let parents = pids.iter().filter_map(|&pid| Some((pid, parent_of(pid)?))).collect();
        let handlers = pids.iter().copied().filter(|&pid| handles(pid, number)).collect();
        let mut recipients = outermost(&handlers, &parents);
        if recipients.is_empty() {
            recipients.insert(self.record.process.pid);
        }
        // The user has chosen the signal, so it goes only where they could send it themselves.
        let uid = self.record.uid;
        let is_own = |it: &Process| {
            uid == 0 || it.status().is_some_and(|it| it.ruid == uid || it.suid == uid)
        };
        self.for_each(|process| match recipients.contains(&process.id().pid) && is_own(process) {
            true => process.wake_with(signal),
            false => Ok(()),
        })
    }
}

/// Those of some processes that descend from none of the others.
fn outermost(pids: &BTreeSet<i32>, parents: &BTreeMap<i32, i32>) -> BTreeSet<i32> {
    let is_outermost = |pid: &&i32| {
        // The parents were read one by one, so a reused pid could make a loop.
        let ancestors = std::iter::successors(parents.get(pid), |it| parents.get(it));
        ancestors.take(parents.len()).all(|it| !pids.contains(it))
    };
    pids.iter().filter(is_outermost).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_below_a_shell_are_warned_and_their_workers_are_not() {
        let parents = [(10, 1), (11, 10), (12, 10), (13, 11), (14, 13)].into();
        assert_eq!(outermost(&[11, 12, 14].into(), &parents), [11, 12].into());
    }
}
