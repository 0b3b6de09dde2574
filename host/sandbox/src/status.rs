//! Tracks a plugin's calls and errors, and quarantines an instance that keeps failing.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Fault;

const FAILURES_BEFORE_QUARANTINE: u32 = 3;
const DENIALS_KEPT: usize = 8;
const FIRST_QUARANTINE: Duration = Duration::from_secs(5);
const LONGEST_QUARANTINE: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PluginStatus {
    /// Whether one of its instances is in quarantine, so that calls to it fail at once.
    pub quarantined: bool,
    /// Its last error or denied request, until the same function next runs cleanly.
    pub error: Option<String>,
    /// Whether the latest call of some function gave no answer.
    pub failing: bool,
    /// Each key is the name of a function.
    pub calls: BTreeMap<&'static str, CallStats>,
    /// The latest few different requests that it was denied, the latest last.
    pub denied: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallStats {
    pub count: u64,
    pub failures: u64,
    /// The total for all calls.
    pub time: Duration,
    pub longest: Duration,
    last_failed: bool,
}

/// The instances of one plugin, which fail and are quarantined apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Processes,
    Discovery,
    Environment,
    Health,
    Recovery,
    LeaseCleanUp,
    Partitioning,
    Placement,
    Ordering,
    Admission,
}

/// Its lock is never held during a call.
#[derive(Default)]
pub(crate) struct StatusTracker(Mutex<Record>);

#[derive(Default)]
struct Record {
    failures: BTreeMap<Role, Failures>,
    never_quarantined: bool,
    /// At most one for each function, the latest last.
    errors: Vec<(&'static str, String)>,
    calls: BTreeMap<&'static str, CallStats>,
    denied: Vec<String>,
}

#[derive(Default)]
struct Failures {
    count: u32,
    until: Option<Instant>,
    last: String,
}

impl Failures {
    fn left(&self, now: Instant) -> Option<Duration> {
        self.until?.checked_duration_since(now)
    }
}

impl StatusTracker {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self, now: Instant) -> PluginStatus {
        let record = self.record();
        PluginStatus {
            quarantined: record.failures.values().any(|failures| failures.left(now).is_some()),
            error: record.errors.last().map(|(function, text)| format!("{function}: {text}")),
            failing: record.calls.values().any(|calls| calls.last_failed),
            calls: record.calls.clone(),
            denied: record.denied.clone(),
        }
    }

    pub fn count(&self, function: &'static str, took: Duration, failed: bool) {
        let mut record = self.record();
        let calls = record.calls.entry(function).or_default();
        calls.count += 1;
        calls.failures += u64::from(failed);
        calls.time += took;
        calls.longest = calls.longest.max(took);
        calls.last_failed = failed;
    }

    pub fn deny(&self, request: &str) {
        let denied = &mut self.record().denied;
        denied.retain(|earlier| earlier != request);
        denied.push(request.into());
        denied.drain(..denied.len().saturating_sub(DENIALS_KEPT));
    }

    pub fn check_quarantine(&self, role: Role, now: Instant) -> Result<(), Fault> {
        let record = self.record();
        let Some(failures) = record.failures.get(&role) else { return Ok(()) };
        match failures.left(now) {
            Some(left) => Err(Fault::Quarantined { left, last: failures.last.clone() }),
            None => Ok(()),
        }
    }

    pub fn record_failure(&self, role: Role, fault: &Fault, now: Instant) {
        let mut record = self.record();
        if record.never_quarantined {
            return;
        }
        let failures = record.failures.entry(role).or_default();
        failures.count = failures.count.saturating_add(1);
        failures.last = fault.to_string();
        failures.until = failures.count.checked_sub(FAILURES_BEFORE_QUARANTINE).map(|beyond| {
            let doubled = FIRST_QUARANTINE.saturating_mul(2_u32.saturating_pow(beyond));
            now + doubled.min(LONGEST_QUARANTINE)
        });
    }

    pub fn disable_quarantine(&self) {
        self.record().never_quarantined = true;
    }

    pub fn reset_failures(&self, role: Role) {
        self.record().failures.remove(&role);
    }

    /// Replaces or clears a function's latest error.
    pub fn set_error(&self, function: &'static str, error: Option<String>) {
        let errors = &mut self.record().errors;
        errors.retain(|(about, _)| *about != function);
        errors.extend(error.map(|text| (function, text)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quarantine_doubles_up_to_five_minutes_and_a_success_starts_afresh() {
        let (tracker, now) = (StatusTracker::default(), Instant::now());
        let fail = || {
            tracker.record_failure(Role::Placement, &Fault::Crashed("boom".into()), now);
            match tracker.check_quarantine(Role::Placement, now) {
                Err(Fault::Quarantined { left, .. }) => left.as_secs(),
                _ => 0,
            }
        };
        assert_eq!([(); 10].map(|()| fail()), [0, 0, 5, 10, 20, 40, 80, 160, 300, 300]);
        assert!(tracker.check_quarantine(Role::Placement, now + Duration::from_secs(301)).is_ok());
        tracker.reset_failures(Role::Placement);
        assert_eq!([(); 3].map(|()| fail()), [0, 0, 5]);
    }
}
