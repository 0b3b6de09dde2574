//! Hands a plugin the log lines and driver events of each of its devices, once and in order.

use std::time::{Duration, Instant};

use hostler_core::{Device, PciSlot, Trigger};

use super::Checker;
use super::call::Check;
use crate::device_events::{Batch, Position};
use crate::devices::CheckTrigger;

/// How often a plugin is given an item that it fails on.
const MAX_TRIES: u32 = 3;
/// After this, a run of harmless lines about one device gives way to the other devices.
const TIME_SLICE: Duration = Duration::from_millis(20);
const LINES_LOST: &str =
    "kernel log lines were lost before they were judged, so a fault may have gone unseen";

/// How far the backlog has been checked for one device.
#[derive(Default)]
pub struct Cursor {
    next: Position,
    /// How often the plugin has failed on the next item.
    failures: u32,
    /// The plugin failed in this round, so the item waits for the next round.
    pub paused: bool,
    /// The latest loss of lines that has been reported.
    loss_reported: Position,
}

impl Checker {
    pub(super) fn is_behind(&self, device: &Device, end: Position) -> bool {
        self.cursors.get(&device.id).map_or(0 < end, |cursor| cursor.next < end && !cursor.paused)
            && !self.is_paused(device)
    }

    fn cursor(&mut self, device: &Device) -> &mut Cursor {
        self.cursors.entry(device.id.clone()).or_default()
    }

    /// Hands each device its next batch, and says whether any had not reached the end.
    pub(super) async fn check_events(&mut self, devices: &[Device]) -> bool {
        let (end, mut any_behind) = (self.engine.device_events.backlog().end(), false);
        for device in devices {
            if self.is_behind(device, end) {
                self.report_loss(device);
                let batch = self.next_batch(device);
                self.check_batch(device, batch).await;
                any_behind = true;
            }
        }
        any_behind
    }

    fn report_loss(&mut self, device: &Device) {
        let next = self.cursor(device).next;
        let lost_before = self.engine.device_events.backlog().lost_before(next);
        let cursor = self.cursor(device);
        if next.max(cursor.loss_reported) < lost_before {
            cursor.loss_reported = lost_before;
            self.record(device, Err(LINES_LOST), CheckTrigger::Event, None);
        }
    }

    fn next_batch(&mut self, device: &Device) -> Batch {
        let from = self.cursor(device).next;
        let manifest = self.plugin.manifest();
        let log_read = self.engine.state().devices.health.log_read(&device.id, &manifest.name);
        let slot = device.pci.as_ref().and_then(|address| PciSlot::all_in(address).next());
        self.engine.device_events.backlog().batch(from, |position, item| {
            let named = slot.is_some_and(|slot| item.slots.contains(&slot));
            match &item.trigger {
                Trigger::KernelLog(line) => {
                    item.sequence > log_read && (named || manifest.capabilities.asks_for_line(line))
                }
                _ => named && manifest.capabilities.nvml && position >= self.events_from,
            }
        })
    }

    /// Checks items up to the first that changes anything, so that a flood of harmless lines needs
    /// few writes to the store.
    async fn check_batch(&mut self, device: &Device, Batch { items, end }: Batch) {
        let Some(((_, first), rest)) = items.split_first() else {
            self.cursor(device).next = end;
            return tokio::task::yield_now().await;
        };
        let (first, rest) = (first.clone(), Vec::from_iter(rest.iter().map(|(_, it)| it.clone())));
        let run = move |mut check: Check| {
            let began = Instant::now();
            let (mut last, mut report) = (0, check.on_item(&first));
            while let Some(item) = rest.get(last)
                && report.as_ref().is_ok_and(|report| check.changes_nothing(report))
                && began.elapsed() < TIME_SLICE
            {
                (last, report) = (last + 1, check.on_item(item));
            }
            (last, report)
        };
        let Some((last, report)) = self.call(device, run).await else { return };

        let cursor = self.cursor(device);
        // A failure on a later item is that item's first try.
        let tries = if last == 0 { cursor.failures + 1 } else { 1 };
        cursor.paused = report.is_err() && tries < MAX_TRIES;
        cursor.failures = if cursor.paused { tries } else { 0 };
        let checked = if cursor.paused { last } else { last + 1 };
        cursor.next = items.get(checked).map_or(end, |(position, _)| *position);
        let log_read = items[..checked].iter().filter_map(|(_, item)| item.sequence).max();
        self.record(device, report, CheckTrigger::Event, log_read);
    }
}
