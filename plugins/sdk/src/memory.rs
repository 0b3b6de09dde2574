//! What an instance remembers from one call to the next. The host stores none of it, so it may
//! change at every call, and it is lost when the plugin is loaded again.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::health::{Check, Remedy};
use crate::recovery::wait_for;

/// Long enough for a counter that changes once a second.
const WATCH: Duration = Duration::from_millis(1250);

#[derive(Default)]
struct Memory {
    texts: BTreeMap<String, String>,
    beats: BTreeMap<String, Beat>,
}

thread_local! {
    static MEMORY: RefCell<Memory> = RefCell::default();
}

#[cfg(not(target_arch = "wasm32"))]
pub(crate) fn clear() {
    MEMORY.take();
}

/// `text`, or else what was last given for this key. A device whose firmware has hung often cannot
/// tell its serial number, and under another id it would lose its lease and its faults.
pub fn last_known(key: &str, text: Option<String>) -> Option<String> {
    MEMORY.with_borrow_mut(|memory| {
        memory.texts.extend(text.map(|text| (key.into(), text)));
        memory.texts.get(key).cloned()
    })
}

/// What a firmware's heartbeat counter shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulse {
    /// This is the first look at a device that has no fault.
    Unknown,
    Beating,
    /// The counter has not changed for this long, or cannot be read.
    Still(Duration),
}

#[derive(Clone, Copy)]
struct Beat {
    count: Option<u64>,
    /// The time of the last check that found it beating, or else of the first check.
    since: u64,
    is_still: bool,
    /// The count of maintenances, if the device needed a reset.
    awaited_reset: Option<u32>,
}

impl Check<'_> {
    /// Compares a counter that changes at least once a second with what the last check read.
    ///
    /// Where that proves nothing, it watches the counter for about a second: when the counter first
    /// seems to have stopped, and when the last reading is from before a fault or a reset.
    pub fn heartbeat(&self, read: impl Fn() -> Option<u64>) -> Pulse {
        let (id, now, count) = (&self.device.id, self.occasion.time, read());
        let needs_reset = self.previous.is_some_and(|fault| fault.remedy == Remedy::Reset);
        let awaited_reset = needs_reset.then_some(self.occasion.maintenances);
        let watch = || wait_for(WATCH, || read().filter(|&later| Some(later) != count)).is_some();
        let last = MEMORY.with_borrow(|memory| memory.beats.get(id).copied());
        let is_beating = match last {
            _ if count.is_none() => Some(false),
            None if self.previous.is_none() => None,
            None => Some(watch()),
            Some(last) if last.count == count => Some(!last.is_still && watch()),
            Some(last) if needs_reset && last.awaited_reset != awaited_reset => Some(watch()),
            Some(_) => Some(true),
        };
        let is_still = is_beating == Some(false);
        let since = if is_still { last.map_or(now, |last| last.since) } else { now };
        let count = count.or(last.and_then(|last| last.count));
        let beat = Beat { count, since, is_still, awaited_reset };
        MEMORY.with_borrow_mut(|memory| memory.beats.insert(id.clone(), beat));
        match is_beating {
            None => Pulse::Unknown,
            Some(true) => Pulse::Beating,
            Some(false) => Pulse::Still(Duration::from_micros(now.saturating_sub(since))),
        }
    }
}
