//! The daemon's handle on the worker process.
//!
//! One thread starts, queries, kills and reaps the process, in that order, so there is never more
//! than one. Each refresh takes a numbered ticket, and waits until an answer settles it.

mod partitioning;

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use super::process::{Notice, Process};
use super::{
    Answer, Event, LimitAnswer, LimitCall, Request, START_TIMEOUT, Snapshot, Unavailable, mig,
};

/// Once the driver has started, a worker that takes longer than this over one snapshot is killed.
const STUCK_AFTER: Duration = Duration::from_secs(30);
/// How long [`Worker::stop`] waits for a killed process to go. The driver is slow to close a GPU
/// that nobody else has open.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

/// Gets snapshots from a process that runs [`serve`](super::serve).
pub struct Worker(Arc<Shared>);

struct Shared {
    program: PathBuf,
    args: Vec<OsString>,
    start_timeout: Duration,
    stuck_after: Duration,
    /// Never held across anything that can block.
    state: Mutex<State>,
    changed: Condvar,
    handler: Mutex<Option<Arc<Handler>>>,
    /// Held for reading by each MIG call, and for writing by one that replaces the process.
    mig_calls: RwLock<()>,
}

type Handler = dyn Fn(Event) + Send + Sync;

struct State {
    latest: Result<Arc<Snapshot>, Unavailable>,
    /// The last ticket that a refresh took.
    wanted: u64,
    /// Tickets up to this one wait no longer.
    settled: u64,
    /// Reaches the supervising thread, while there is one.
    supervisor: Option<Sender<Notice>>,
    pid: Option<u32>,
    /// The process was killed, and has not died yet.
    killed: bool,
    /// The process has not answered yet.
    starting: bool,
    /// How many processes are gone, or could not be started.
    ended: u64,
    /// What the next process does before anything else.
    first_call: Option<(mig::Call, Sender<mig::Answer>)>,
}

/// Why a worker process gets no more requests.
enum Ending {
    Stopped,
    /// Its open ticket goes to the next process.
    Replaced,
    Unavailable(Unavailable),
    Died,
}

impl Worker {
    /// Starts nothing: the first refresh does.
    pub fn new(program: PathBuf, args: Vec<OsString>) -> Self {
        Self::with_limits(program, args, START_TIMEOUT, STUCK_AFTER)
    }

    pub(super) fn with_limits(
        program: PathBuf,
        args: Vec<OsString>,
        start_timeout: Duration,
        stuck_after: Duration,
    ) -> Self {
        let state = Mutex::new(State {
            latest: Err(Unavailable::Failed("NVML has not answered yet".into())),
            wanted: 0,
            settled: 0,
            supervisor: None,
            pid: None,
            killed: false,
            starting: false,
            ended: 0,
            first_call: None,
        });
        let (changed, handler) = (Condvar::new(), Mutex::new(None));
        Self(Arc::new(Shared {
            program,
            args,
            start_timeout,
            stuck_after,
            state,
            changed,
            handler,
            mig_calls: RwLock::default(),
        }))
    }

    /// Has `handler` called with each event while a process runs, in place of any earlier handler.
    /// Snapshots wait for it, so it must only pass the event on.
    pub fn on_event(&self, handler: impl Fn(Event) + Send + Sync + 'static) {
        *self.0.handler.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(handler));
    }

    /// Waits at most `timeout` for a snapshot that is taken after this call began. One that comes
    /// later still becomes the [`latest`](Self::latest).
    pub fn refresh(&self, timeout: Duration) {
        let mut state = self.0.lock();
        state.wanted += 1;
        let ticket = state.wanted;
        if let Some(supervisor) = &state.supervisor {
            // A supervisor that no longer listens looks at the tickets before it ends.
            _ = supervisor.send(Notice::Wanted);
        } else {
            let (sender, notices) = mpsc::channel();
            let (shared, own) = (Arc::clone(&self.0), sender.clone());
            let thread = thread::Builder::new().name("nvml".into());
            match thread.spawn(move || shared.supervise(own, notices)) {
                Ok(_) => state.supervisor = Some(sender),
                Err(error) => {
                    state.latest = Err(self.0.cannot_start(&error));
                    return;
                }
            }
        }
        let mut state = self.0.wait(state, timeout, |state| state.settled >= ticket);
        if state.settled < ticket {
            state.latest = Err(Unavailable::Failed(match state.pid {
                Some(pid) if state.killed => format!(
                    "the NVML worker (process {pid}) was killed but is stuck in the driver, and no \
                     other starts until it is gone; see the kernel log: the node may need a reboot"
                ),
                _ if state.starting => "NVML has not answered yet: the driver is still starting, \
                     which can take minutes unless nvidia-persistenced runs"
                    .into(),
                _ => format!(
                    "NVML has not answered within {timeout:?}: the driver is slow or hangs; see \
                     `nvidia-smi` and the kernel log"
                ),
            }));
        }
    }

    /// Refreshes until the driver has started every GPU or failed to, which can take minutes.
    pub fn wait_for_start(&self) {
        loop {
            self.refresh(self.0.start_timeout + self.0.stuck_after);
            if !self.latest().is_ok_and(|snapshot| snapshot.is_starting()) {
                return;
            }
            thread::sleep(Duration::from_millis(500));
        }
    }

    /// Reads or sets a memory limit through the process that gave the last snapshot. A call that
    /// times out may still take effect.
    pub fn memory_limit(&self, call: LimitCall, timeout: Duration) -> LimitAnswer {
        let (reply, answer) = mpsc::channel();
        let supervisor = self.0.lock().supervisor.clone();
        _ = supervisor.ok_or("the NVML worker is not running")?.send(Notice::Call(call, reply));
        answer.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => format!("NVML has not answered within {timeout:?}"),
            RecvTimeoutError::Disconnected => "the NVML worker has ended".into(),
        })?
    }

    /// The last snapshot, or why there is none. It never waits for the driver.
    pub fn latest(&self) -> Result<Arc<Snapshot>, Unavailable> {
        self.0.lock().latest.clone()
    }

    /// Whether a process runs, and has given a snapshot.
    pub fn has_answered(&self) -> bool {
        let state = self.0.lock();
        state.pid.is_some() && !state.starting
    }

    /// The worker's process, until it has been reaped.
    pub fn pid(&self) -> Option<u32> {
        self.0.lock().pid
    }

    /// Ends the process, and with it our hold on the driver. The last answer is kept, refreshes
    /// that are waiting return, and a later one starts a new process.
    ///
    /// It returns when the process is gone. If [`pid`](Self::pid) still names it, it is stuck in the
    /// kernel.
    pub fn stop(&self) {
        let mut state = self.0.lock();
        state.settled = state.wanted;
        self.0.changed.notify_all();
        if let Some(supervisor) = &state.supervisor {
            _ = supervisor.send(Notice::Stop);
            let (ended, timeout) = (state.ended, STOP_TIMEOUT.min(self.0.stuck_after));
            drop(self.0.wait(state, timeout, |state| state.ended > ended));
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        timeout: Duration,
        until: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        let waited = self.changed.wait_timeout_while(state, timeout, |state| !until(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn settle(&self, ticket: u64, answer: Answer) {
        let mut state = self.lock();
        state.latest = answer.map(Arc::new);
        state.starting = false;
        state.settled = state.settled.max(ticket);
        self.changed.notify_all();
    }

    fn forward(&self, event: Event) {
        let handler = self.handler.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(handler) = handler {
            handler(event);
        }
    }

    fn cannot_start(&self, error: &std::io::Error) -> Unavailable {
        let program = self.program.display();
        Unavailable::Failed(format!("cannot start the NVML worker {program}: {error}"))
    }

    /// Runs one process after another, for as long as a ticket is open.
    fn supervise(self: Arc<Self>, mut sender: Sender<Notice>, mut notices: Receiver<Notice>) {
        loop {
            let ticket = self.lock().wanted;
            let shared = Arc::clone(&self);
            match Process::start(&self.program, &self.args, sender, move |event| {
                shared.forward(event)
            }) {
                Ok(process) => self.run(process, ticket, &notices),
                Err(error) => self.settle(ticket, Err(self.cannot_start(&error))),
            }
            let mut state = self.lock();
            (state.pid, state.killed) = (None, false);
            state.ended += 1;
            self.changed.notify_all();
            if state.settled >= state.wanted {
                (state.supervisor, state.first_call) = (None, None);
                return;
            }
            // A new channel, so that nothing from the last process is taken for the next one's.
            (sender, notices) = mpsc::channel();
            state.supervisor = Some(sender.clone());
        }
    }

    /// Queries a process until it must end, and reaps it. Every ending settles the ticket it was started for, so a
    /// worker that always fails is started no more often than it is wanted.
    fn run(&self, mut process: Process, mut ticket: u64, notices: &Receiver<Notice>) {
        let mut state = self.lock();
        (state.pid, state.starting) = (Some(process.pid()), true);
        drop(state);
        let ending = self.exchange(&mut process, &mut ticket, notices);
        process.kill();
        self.lock().killed = true;
        if let Ending::Unavailable(why) = &ending {
            self.settle(ticket, Err(why.clone()));
        }
        let status = process.reap();
        if let Ending::Died = ending {
            let how = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            let why = format!(
                "the NVML worker crashed ({how}) and will be started again; see the daemon's log \
                 and the kernel log"
            );
            self.settle(ticket, Err(Unavailable::Failed(why)));
        }
    }

    /// Keeps at most one snapshot outstanding. `ticket` is the last one that a request was made for.
    fn exchange(
        &self,
        process: &mut Process,
        ticket: &mut u64,
        notices: &Receiver<Notice>,
    ) -> Ending {
        let failed = |why| Ending::Unavailable(Unavailable::Failed(why));
        // A worker that is killed while the driver starts would only have to start over.
        let mut start_ends = Some(Instant::now() + self.start_timeout);
        let (mut deadline, mut limit) = (None, self.stuck_after);
        let (mut calls, mut mig_calls, mut last_call) = (HashMap::new(), HashMap::new(), 0);
        let first_call = self.lock().first_call.take();
        if let Some((call, reply)) = first_call {
            mig_calls.insert(last_call, reply);
            if process.ask(&Request::Mig(last_call, call)).is_err() {
                return Ending::Died;
            }
        }
        loop {
            let open = Some(self.lock()).filter(|s| s.wanted > s.settled).map(|s| s.wanted);
            if let (Some(wanted), None) = (open, deadline) {
                *ticket = wanted;
                let now = Instant::now();
                let left = start_ends.map(|end| end.saturating_duration_since(now));
                limit = self.stuck_after.max(left.unwrap_or_default());
                deadline = Some(now + limit);
                if process.ask(&Request::Snapshot).is_err() {
                    return Ending::Died;
                }
            }
            let notice = match deadline {
                Some(at) => notices.recv_timeout(at.saturating_duration_since(Instant::now())),
                None => notices.recv().map_err(RecvTimeoutError::from),
            };
            match notice {
                Ok(Notice::Wanted) => {}
                Ok(Notice::Call(call, reply)) => {
                    last_call += 1;
                    calls.insert(last_call, reply);
                    if process.ask(&Request::Limit(last_call, call)).is_err() {
                        return Ending::Died;
                    }
                }
                Ok(Notice::Called(number, answer)) => {
                    // Nobody listens if the answer is late.
                    _ = calls.remove(&number).map(|reply| reply.send(answer));
                }
                Ok(Notice::Mig(call, reply)) => {
                    last_call += 1;
                    mig_calls.insert(last_call, reply);
                    if process.ask(&Request::Mig(last_call, call)).is_err() {
                        return Ending::Died;
                    }
                }
                Ok(Notice::MigAlone(call, reply)) => {
                    let mut state = self.lock();
                    state.first_call = Some((call, reply));
                    state.wanted += 1;
                    return Ending::Replaced;
                }
                Ok(Notice::MigAnswered(number, answer)) => {
                    _ = mig_calls.remove(&number).map(|reply| reply.send(answer));
                }
                Ok(Notice::Answered(Ok(snapshot))) => {
                    deadline = None;
                    // A GPU that failed may only be starting still, and hold up later calls.
                    if snapshot.failures.is_empty() {
                        start_ends = None;
                    }
                    self.settle(*ticket, Ok(snapshot));
                }
                Ok(Notice::Answered(Err(why))) => return Ending::Unavailable(why),
                Ok(Notice::Garbled(error)) => {
                    return failed(format!("cannot read the NVML worker's answer: {error}"));
                }
                // A process is never outdated before its first answer.
                Ok(Notice::Outdated) => return Ending::Replaced,
                Ok(Notice::Closed) => return Ending::Died,
                Ok(Notice::Stop) | Err(RecvTimeoutError::Disconnected) => return Ending::Stopped,
                Err(RecvTimeoutError::Timeout) => {
                    return failed(format!(
                        "NVML did not answer for {limit:.0?}, so its worker was killed; see \
                         `nvidia-smi` and the kernel log"
                    ));
                }
            }
        }
    }
}
