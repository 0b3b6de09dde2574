//! Which versions of a plugin `rollback` returns to.
//!
//! A version joins `earlier` before anything replaces it, and leaves only once a rollback to it is
//! complete. A command that was interrupted can therefore simply be repeated.

use hostler_sandbox::Source;
use serde::{Deserialize, Serialize};

use super::permit::Permit;

const MAX_EARLIER: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// `None` for the bundled plugin, whose digest changes with Hostler's version.
    pub digest: Option<String>,
    /// What the configuration allowed while this version ran.
    pub permit: Permit,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Oldest first.
    earlier: Vec<Version>,
    /// What the last command installed, unless that failed or was interrupted.
    installed: Option<Version>,
}

impl Version {
    pub fn new(source: &Source, permit: Permit) -> Self {
        Self { digest: (!source.is_bundled()).then(|| source.digest().into()), permit }
    }

    pub fn is(&self, source: &Source) -> bool {
        self.digest
            .as_deref()
            .map_or(source.is_bundled(), |digest| !source.is_bundled() && digest == source.digest())
    }
}

impl History {
    /// The version that a rollback returns to.
    pub fn last(&self) -> Option<&Version> {
        self.earlier.last()
    }

    /// Whether the last command may have left a file that has never run.
    pub fn is_unsettled(&self) -> bool {
        self.installed.is_none() && !self.earlier.is_empty()
    }

    /// Begins a change. If the installed version is not the `current` one, somebody has replaced it
    /// by hand, and it has become an earlier version.
    pub fn begin(&mut self, current: Option<&Source>) {
        if let Some(installed) = self.installed.take()
            && !current.is_some_and(|source| installed.is(source))
        {
            self.push(installed);
        }
    }

    /// If the version is the last already, its first permit stays: a failed upgrade has widened the
    /// present one.
    pub fn push(&mut self, version: Version) {
        if self.last().is_none_or(|last| last.digest != version.digest) {
            self.earlier.push(version);
            self.earlier.drain(..self.earlier.len().saturating_sub(MAX_EARLIER));
        }
    }

    /// Ends a change that has succeeded.
    pub fn finish(&mut self, version: Version) {
        self.earlier.pop_if(|last| last.digest == version.digest);
        self.installed = Some(version);
    }

    pub fn digests(&self) -> impl Iterator<Item = &str> {
        self.earlier.iter().chain(&self.installed).filter_map(|it| it.digest.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use super::super::permit::tests::{acme, granting};
    use super::*;

    fn version(number: usize) -> Version {
        Version::new(&acme(&number.to_string(), ""), Permit::default())
    }

    #[test]
    fn failed_upgrades_leave_the_working_version_last_with_its_own_grant() {
        let (mut history, one) = (History::default(), acme("1", ""));
        history.finish(version(1));
        for grant in ["nvml", "judge"] {
            history.begin(Some(&one));
            history.push(Version::new(&one, granting(&[grant])));
            assert!(history.is_unsettled());
        }
        assert_eq!(history.earlier, [Version::new(&one, granting(&["nvml"]))]);
        history.finish(version(1));
        assert_eq!(history.last(), None);
    }

    #[test]
    fn version_that_was_replaced_by_hand_becomes_the_last() {
        let mut history = History::default();
        history.push(version(1));
        history.finish(version(2));
        history.begin(Some(&acme("3", "")));
        assert_eq!(history.earlier, [version(1), version(2)]);
    }

    #[test]
    fn only_the_newest_versions_are_kept() {
        let mut history = History::default();
        (1..=7).for_each(|number| history.push(version(number)));
        assert_eq!(history.earlier, Vec::from_iter((3..=7).map(version)));
    }
}
