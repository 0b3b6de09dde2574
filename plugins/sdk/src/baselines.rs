//! Numbers that a health check keeps for the next one.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::Fields;
use crate::health::Occasion;

/// Named numbers in a report's `state`. They last for one boot, as the kernel's counters do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Baselines {
    boot: String,
    numbers: BTreeMap<String, u64>,
}

impl Baselines {
    /// Empty if `state` is from another boot, or is not what [`Baselines::state`] gave.
    pub fn recall(state: &[u8], occasion: &Occasion) -> Self {
        let text = str::from_utf8(state).ok().and_then(|text| text.split_once('\n'));
        let lines = text.filter(|(boot, _)| *boot == occasion.boot).map_or("", |(_, lines)| lines);
        let number = |(name, value): (&str, &str)| Some((name.into(), value.parse().ok()?));
        let numbers = Fields::new(lines, ' ').iter().filter_map(number).collect();
        Self { boot: occasion.boot.clone(), numbers }
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.numbers.get(name).copied()
    }

    pub fn set(&mut self, name: &str, number: u64) {
        self.numbers.insert(name.into(), number);
    }

    pub fn forget(&mut self, name: &str) {
        self.numbers.remove(name);
    }

    /// How far a counter rose since it was last read. One that is new or started afresh did not
    /// rise, and one that cannot be read now keeps its baseline.
    pub fn rise(&mut self, name: &str, count: Option<u64>) -> u64 {
        let Some(count) = count else { return 0 };
        self.numbers.insert(name.into(), count).map_or(0, |before| count.saturating_sub(before))
    }

    /// For the report. The same numbers give the same bytes, so the host has nothing to store.
    pub fn state(&self) -> Vec<u8> {
        let mut text = String::new();
        if !self.numbers.is_empty() {
            text = format!("{}\n", self.boot);
        }
        for (name, number) in &self.numbers {
            let _ = writeln!(text, "{name} {number}");
        }
        text.into_bytes()
    }
}
