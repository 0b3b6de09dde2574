//! Has the worker process read or change a GPU's MIG layout.

use std::sync::PoisonError;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::Worker;
use crate::nvml::mig::{Action, Answer, Call, Error, Layout};
use crate::nvml::process::Notice;

const BETWEEN_SNAPSHOTS: Duration = Duration::from_millis(100);

impl Worker {
    /// After a change, the [`latest`](Self::latest) snapshot shows the layout that is returned.
    ///
    /// `timeout` is for each wait on the driver. A change that times out ends the process, so that
    /// it cannot begin later, under a job.
    pub fn mig(&self, uuid: &str, action: Action, timeout: Duration) -> Answer {
        if !self.has_answered() {
            self.refresh(timeout);
        }
        let call = Call { uuid: uuid.into(), index: self.index_of(uuid)?, action };
        let calls = &self.0.mig_calls;
        let beside_others = calls.read().unwrap_or_else(PoisonError::into_inner);
        let mut answer = self.send(call.clone(), Notice::Mig, timeout);
        drop(beside_others);
        if action == Action::Read {
            return answer;
        }
        // An A100 is reset to change its mode, and our own watch on it may be what prevents that.
        if matches!(action, Action::SetMode(_)) && answer == Err(Error::InUse) {
            let _alone = calls.write().unwrap_or_else(PoisonError::into_inner);
            answer = self.send(call, Notice::MigAlone, timeout);
        }
        match &answer {
            Ok(layout) => self.await_snapshot(uuid, layout, timeout)?,
            Err(_) => self.refresh(timeout),
        }
        answer
    }

    fn index_of(&self, uuid: &str) -> Result<u32, Error> {
        let snapshot = self.latest().map_err(|why| Error::Failed(why.to_string()))?;
        let gpu = snapshot.gpus.iter().find(|gpu| gpu.uuid == uuid);
        let index = gpu.ok_or_else(|| Error::Failed("NVML does not list the GPU".into()))?.index;
        match snapshot.failures.iter().find(|failure| failure.index == index) {
            Some(failure) => Err(Error::Failed(failure.reason.clone())),
            None => Ok(index),
        }
    }

    fn send(
        &self,
        call: Call,
        notice: fn(Call, Sender<Answer>) -> Notice,
        timeout: Duration,
    ) -> Answer {
        let (action, (reply, answer)) = (call.action, mpsc::channel());
        let (supervisor, ended) = {
            let state = self.0.lock();
            (state.supervisor.clone(), state.ended)
        };
        _ = supervisor.map(|supervisor| supervisor.send(notice(call, reply)));
        answer.recv_timeout(timeout).map_err(|error| {
            Error::Failed(match error {
                RecvTimeoutError::Timeout => {
                    if action != Action::Read {
                        self.stop();
                    }
                    format!("NVML did not {action} within {timeout:?}; see the kernel log")
                }
                RecvTimeoutError::Disconnected => {
                    // A refresh before that would be answered with the crash.
                    let is_gone = |it: &super::State| it.ended > ended || it.supervisor.is_none();
                    drop(self.0.wait(self.0.lock(), timeout, is_gone));
                    format!("the NVML worker ended before it could {action}; see the daemon's log")
                }
            })
        })?
    }

    /// A snapshot repeats the last description of a GPU that is slow, so one may not be enough.
    fn await_snapshot(&self, uuid: &str, layout: &Layout, timeout: Duration) -> Result<(), Error> {
        let deadline = Instant::now() + timeout;
        loop {
            self.refresh(timeout);
            let latest = self.latest();
            let mut gpus = latest.iter().flat_map(|snapshot| &snapshot.gpus);
            if gpus.any(|gpu| gpu.uuid == uuid && layout.is_shown_by(gpu)) {
                return Ok(());
            }
            if Instant::now() >= deadline {
                let why = format!("NVML made the change, but did not list it within {timeout:?}");
                return Err(Error::Failed(why));
            }
            thread::sleep(BETWEEN_SNAPSHOTS);
        }
    }
}
