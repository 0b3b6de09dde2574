//! Follows the threads of some processes through the kernel's process events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::ExitStatus;
use super::connector::Connector;
use super::threads::Threads;
use crate::ProcessId;
use crate::error::{Context, Result};

/// A job that makes threads without end must not keep the lock from the daemon's main thread.
const READ_AT_ONCE: usize = 2048;
/// Lets events gather, so that such a job wakes the reader only now and then.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Listener {
    connector: Connector,
    followed: Mutex<Followed>,
}

#[derive(Debug, Default)]
struct Followed {
    /// By pid and a serial number, because nested leases may share their first process.
    processes: BTreeMap<(i32, u64), (ProcessId, Threads)>,
    last_serial: u64,
    /// Events were lost, and the threads have not been counted again yet.
    lost: bool,
}

/// The process is followed until this is dropped.
#[derive(Debug)]
pub struct Subscription {
    listener: Arc<Listener>,
    key: (i32, u64),
}

impl Listener {
    /// Starts a thread that keeps the socket's buffer from filling up.
    pub fn start() -> Result<Arc<Self>> {
        let action = || "listen to process events".to_owned();
        let connector = Connector::open().context(action)?;
        let listener = Arc::new(Self { connector, followed: Mutex::default() });
        let reader = listener.clone();
        let thread = std::thread::Builder::new().name("process-events".into());
        thread.spawn(move || reader.run()).context(action)?;
        Ok(listener)
    }

    fn run(&self) {
        loop {
            let _ = poll(&mut [PollFd::new(&self.connector, PollFlags::IN)], None);
            drop(self.read());
            std::thread::sleep(PAUSE);
        }
    }

    pub fn subscribe(self: &Arc<Self>, id: ProcessId) -> Result<Subscription> {
        let mut followed = self.read();
        let pids = followed.processes.keys().map(|&(pid, _)| pid).chain([id.pid]);
        let action = || format!("listen to the events of process {}", id.pid);
        self.connector.select(&Vec::from_iter(pids)).context(action)?;
        followed.last_serial += 1;
        let key = (id.pid, followed.last_serial);
        // The threads are listed after the filter is set, so that none begins or ends unheard.
        followed.processes.insert(key, (id, Threads::new(id.pid, running_threads(id))));
        Ok(Subscription { listener: self.clone(), key })
    }

    fn lock(&self) -> MutexGuard<'_, Followed> {
        self.followed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes in the events that wait.
    fn read(&self) -> MutexGuard<'_, Followed> {
        let mut followed = self.lock();
        for _ in 0..READ_AT_ONCE {
            match self.connector.receive() {
                Ok(Some((pid, event))) => {
                    let processes = followed.processes.range_mut((pid, 0)..=(pid, u64::MAX));
                    processes.for_each(|(_, (_, threads))| threads.record(event));
                }
                Ok(None) => {
                    // After an overflow the kernel drops every event until the buffer is empty.
                    if std::mem::take(&mut followed.lost) {
                        let processes = followed.processes.values_mut();
                        processes.for_each(|(id, threads)| threads.recount(running_threads(*id)));
                    }
                    break;
                }
                Err(_) => followed.lost = true,
            }
        }
        followed
    }
}

impl Subscription {
    /// For a process that has ended.
    pub fn status(&self, may_wait: bool) -> ExitStatus {
        let followed = self.listener.read();
        match followed.processes.get(&self.key) {
            Some((_, threads)) if !followed.lost => threads.status(may_wait),
            _ => ExitStatus::Pending,
        }
    }
}

impl Drop for Subscription {
    /// The pid stays in the filter until the next subscription, which saves compiling one.
    fn drop(&mut self) {
        self.listener.lock().processes.remove(&self.key);
    }
}

/// The threads whose exit events are still to come.
fn running_threads(id: ProcessId) -> BTreeSet<i32> {
    let list = || {
        let process = procfs::process::Process::new(id.pid).ok()?;
        let mut threads = BTreeSet::from_iter(process.tasks().ok()?.flatten().map(|it| it.tid));
        let stat = process.stat().ok().filter(|stat| stat.starttime == id.started)?;
        // Only the main thread stays listed after its end.
        if matches!(stat.state, 'Z' | 'X') {
            threads.remove(&id.pid);
        }
        Some(threads)
    };
    list().unwrap_or_default()
}
