//! What the kernel has logged and the driver has reported, sorted by the device that it names.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_core::Trigger;
use hostler_linux::kernel_log::Reader;
use hostler_linux::nvml::Event;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify;
use tokio::sync::watch;

use crate::node::lock;

/// Of each channel, for each device.
pub const KEPT: usize = 64;
const MOST_SLOTS: usize = 1024;
const OPEN_AGAIN: Duration = Duration::from_secs(1);

/// A PCI address without its function, which is how some drivers log it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slot([u32; 3]);

impl Slot {
    /// Every `domain:bus:slot` in a text.
    pub fn all_in(text: &str) -> impl Iterator<Item = Self> {
        text.split(|c: char| !c.is_ascii_hexdigit() && c != ':').flat_map(|run| {
            let parts: Vec<&str> = run.split(':').collect();
            let slot = |parts: &[&str]| {
                let shaped =
                    (4..=8).contains(&parts[0].len()) && parts[1].len() == 2 && parts[2].len() == 2;
                let hex = |at: usize| u32::from_str_radix(parts[at], 16).ok();
                shaped.then(|| Some(Self([hex(0)?, hex(1)?, hex(2)?])))?
            };
            Vec::from_iter(parts.windows(3).filter_map(slot))
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    KernelLog,
    Driver,
}

#[derive(Clone)]
pub struct Item {
    /// Rises within a channel. The kernel's own, so it means the same after a restart.
    pub sequence: u64,
    pub microseconds: u64,
    pub trigger: Trigger,
}

impl Item {
    fn is_like(&self, other: &Self) -> bool {
        match (&self.trigger, &other.trigger) {
            // Drivers put what happened first, and then its particulars.
            (Trigger::KernelLog(a), Trigger::KernelLog(b)) => {
                a.split(',').next() == b.split(',').next()
            }
            (a, b) => a == b,
        }
    }
}

#[derive(Default)]
pub struct News {
    items: Mutex<HashMap<(Channel, Slot), VecDeque<Item>>>,
    /// Why the kernel log is not being read.
    trouble: Mutex<Option<String>>,
    /// Counts what has come, and wakes the health checks.
    pub arrived: watch::Sender<u64>,
}

impl News {
    /// The oldest item that is newer than the one that was `read`.
    pub fn next(&self, channel: Channel, slot: Slot, read: Option<u64>) -> Option<Item> {
        let items = lock(&self.items);
        let items = items.get(&(channel, slot))?;
        items.get(items.partition_point(|item| Some(item.sequence) <= read)).cloned()
    }

    pub fn trouble(&self) -> Option<String> {
        lock(&self.trouble).clone()
    }

    pub fn driver_event(&self, event: Event) {
        let sequence = *self.arrived.borrow() + 1;
        let trigger = Trigger::DriverEvent(event.attributes);
        self.add(
            Channel::Driver,
            &event.pci,
            &Item { sequence, microseconds: event.microseconds, trigger },
        );
    }

    fn add(&self, channel: Channel, about: &str, item: &Item) {
        for slot in Slot::all_in(about) {
            let mut all = lock(&self.items);
            if all.len() >= MOST_SLOTS && !all.contains_key(&(channel, slot)) {
                continue;
            }
            let items = all.entry((channel, slot)).or_default();
            if items.back().is_none_or(|last| last.sequence < item.sequence) {
                items.push_back(item.clone());
                make_room(items);
                self.arrived.send_modify(|count| *count += 1);
            }
        }
    }

    /// Reads this boot's log before it returns, and goes on following it on a thread.
    pub fn follow(self: &Arc<Self>, log: PathBuf) -> io::Result<()> {
        let mut opened = self.catch_up(&log);
        let news = self.clone();
        let follow = move || loop {
            let error = match opened {
                Ok(reader) => news.keep_up(&log, reader).err(),
                Err(error) => Some(error),
            };
            // A root that is not the machine's own need not have a log.
            let error = error
                .filter(|error| error.kind() != io::ErrorKind::NotFound || log.starts_with("/dev"));
            *lock(&news.trouble) =
                error.map(|e| format!("faults in {} go unseen: {e}", log.display()));
            std::thread::sleep(OPEN_AGAIN);
            opened = news.catch_up(&log);
        };
        std::thread::Builder::new().name("kernel-log".into()).spawn(follow).map(drop)
    }

    fn catch_up(&self, log: &Path) -> io::Result<Reader> {
        let mut reader = Reader::open(log)?;
        self.take_all(&mut reader)?;
        *lock(&self.trouble) = None;
        Ok(reader)
    }

    fn keep_up(&self, log: &Path, mut reader: Reader) -> io::Result<()> {
        // A plain file always polls as readable.
        let changes =
            log.is_file().then(|| inotify::init(inotify::CreateFlags::CLOEXEC)).transpose()?;
        changes.iter().try_for_each(|changes| {
            inotify::add_watch(changes, log, inotify::WatchFlags::MODIFY).map(drop)
        })?;
        loop {
            self.take_all(&mut reader)?;
            match &changes {
                Some(changes) => {
                    rustix::io::retry_on_intr(|| rustix::io::read(changes, &mut [0; 1024]))?
                }
                None => rustix::io::retry_on_intr(|| {
                    poll(&mut [PollFd::from_borrowed_fd(reader.as_fd(), PollFlags::IN)], None)
                })?,
            };
        }
    }

    fn take_all(&self, reader: &mut Reader) -> io::Result<()> {
        while let Some(record) = reader.read()? {
            if record.is_from_kernel() {
                let trigger = Trigger::KernelLog(record.text.clone());
                let item =
                    Item { sequence: record.sequence, microseconds: record.microseconds, trigger };
                self.add(Channel::KernelLog, &record.text, &item);
            }
        }
        Ok(())
    }
}

/// Drops the oldest of the commonest kind. A fault is often followed by a flood of its symptoms,
/// and any job can cause one, so the oldest of all may be the one that matters.
fn make_room(items: &mut VecDeque<Item>) {
    if items.len() <= KEPT {
        return;
    }
    let mut kinds: Vec<(&Item, usize, usize)> = Vec::new();
    for (at, item) in items.iter().enumerate() {
        match kinds.iter_mut().find(|(first, ..)| first.is_like(item)) {
            Some((.., count)) => *count += 1,
            None => kinds.push((item, at, 1)),
        }
    }
    if let Some(&(_, at, _)) = kinds.iter().rev().max_by_key(|(.., count)| count) {
        items.remove(at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_is_found_however_a_driver_writes_it() {
        let slots = |text| Vec::from_iter(Slot::all_in(text).map(|Slot(slot)| slot));
        for text in [
            "x (PCI:0000:9B:00): 7",
            "acme 0000:9b:00.0: reset",
            "at 00000000:9b:00.1",
            "(0000:9b:00):",
        ] {
            assert_eq!(slots(text), [[0, 0x9b, 0]], "{text}");
        }
        assert_eq!(slots("10000:01:02.0 and 0009:03:04.0"), [[0x10000, 1, 2], [9, 3, 4]]);
        assert!(slots("at 12:30:45, from aa:bb:cc:dd:ee:ff").is_empty());
    }
}
