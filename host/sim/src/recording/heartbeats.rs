//! Keeps the heartbeats of a recording going, since a plugin takes one that stands for a hung card.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Recording;
use crate::error::excerpt;

#[derive(Default)]
pub(crate) struct Heartbeats {
    /// The count that each file was recorded with.
    recorded: BTreeMap<String, u64>,
    beats: AtomicU64,
}

/// The number in a file that holds nothing else.
pub fn count_in(contents: &[u8]) -> Option<u64> {
    str::from_utf8(contents).ok()?.trim().parse().ok()
}

impl Heartbeats {
    pub fn of(recording: &Recording) -> Result<Self, String> {
        let mut heartbeats = Self::default();
        for path in &recording.heartbeats {
            let count = recording.files.get(path).and_then(|file| count_in(&file.as_ref()?.0));
            let count = count.ok_or_else(|| {
                format!("its heartbeat \"{}\" is not a file with a number", excerpt(path))
            })?;
            heartbeats.recorded.insert(path.clone(), count);
        }
        Ok(heartbeats)
    }

    /// A heartbeat rises with each read, until somebody writes something else to its file.
    pub fn animate(&self, path: &str, contents: &mut Vec<u8>) {
        if let Some(&count) = self.recorded.get(path)
            && count_in(contents) == Some(count)
        {
            let count = count.wrapping_add(self.beats.fetch_add(1, Ordering::Relaxed));
            *contents = format!("{count}\n").into();
        }
    }
}
