//! Collects what the kernel has logged and the driver has reported, for the health checks.

mod backlog;

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hostler_core::{PciSlot, Trigger};
use hostler_linux::kernel_log::Reader;
use hostler_linux::nvml::Event;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify;
use tokio::sync::watch;

pub use self::backlog::{Backlog, Batch, Item, Position};
use crate::runtime::lock;

const REOPEN_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct DeviceEventLog {
    backlog: Mutex<Backlog>,
    /// The number of the last line read, because a reopened log starts from its beginning.
    last_line: Mutex<Option<u64>>,
    /// Why the kernel log is not being read.
    kernel_log_error: Mutex<Option<String>>,
    /// Wakes the health checks.
    pub arrived: watch::Sender<()>,
}

impl DeviceEventLog {
    pub fn backlog(&self) -> MutexGuard<'_, Backlog> {
        lock(&self.backlog)
    }

    pub fn kernel_log_error(&self) -> Option<String> {
        lock(&self.kernel_log_error).clone()
    }

    pub fn driver_event(&self, Event { pci, microseconds, attributes }: Event) {
        let (trigger, slots) = (Trigger::DriverEvent(attributes), PciSlot::all_in(&pci).collect());
        self.add(Item { sequence: None, microseconds, trigger, slots });
    }

    fn add(&self, item: Item) {
        self.backlog().push(item, Instant::now());
        self.arrived.send_replace(());
    }

    /// Reads this boot's log before it returns, and goes on following it on a thread.
    pub fn follow(self: &Arc<Self>, log: PathBuf) -> io::Result<()> {
        let mut opened = self.catch_up(&log);
        let events = self.clone();
        let follow = move || loop {
            let error = match opened {
                Ok(reader) => events.tail(&log, reader).err(),
                Err(error) => Some(error),
            };
            // A root that is not the machine's own need not have a log.
            let error = error
                .filter(|error| error.kind() != io::ErrorKind::NotFound || log.starts_with("/dev"));
            *lock(&events.kernel_log_error) =
                error.map(|e| format!("faults in {} go unseen: {e}", log.display()));
            std::thread::sleep(REOPEN_DELAY);
            opened = events.catch_up(&log);
        };
        std::thread::Builder::new().name("kernel-log".into()).spawn(follow).map(drop)
    }

    /// Reads all that has been logged by now, and returns the number of the last line. It blocks.
    pub fn last_line_now(&self, log: &Path) -> Option<u64> {
        // The thread that follows the log reports a failure, and may have read the lines anyway.
        drop(Reader::open(log).and_then(|mut reader| self.read_all(&mut reader)));
        *lock(&self.last_line)
    }

    fn catch_up(&self, log: &Path) -> io::Result<Reader> {
        let mut reader = Reader::open(log)?;
        self.read_all(&mut reader)?;
        *lock(&self.kernel_log_error) = None;
        Ok(reader)
    }

    fn tail(&self, log: &Path, mut reader: Reader) -> io::Result<()> {
        // A plain file always polls as readable, so inotify watches it instead.
        let changes =
            log.is_file().then(|| inotify::init(inotify::CreateFlags::CLOEXEC)).transpose()?;
        if let Some(changes) = &changes {
            inotify::add_watch(changes, log, inotify::WatchFlags::MODIFY)?;
        }
        loop {
            self.read_all(&mut reader)?;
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

    fn read_all(&self, reader: &mut Reader) -> io::Result<()> {
        let mut last_line = lock(&self.last_line);
        while let Some(record) = reader.read()? {
            if reader.take_overrun() {
                self.backlog().note_gap(Instant::now());
            }
            let sequence = Some(record.sequence);
            if record.is_from_kernel() && sequence > *last_line {
                *last_line = sequence;
                let slots = PciSlot::all_in(&record.text).collect();
                let trigger = Trigger::KernelLog(record.text);
                self.add(Item { sequence, microseconds: record.microseconds, trigger, slots });
            }
        }
        Ok(())
    }
}
