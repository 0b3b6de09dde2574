//! Makes the calls that are no part of a snapshot.

use std::collections::HashMap;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

/// How many calls may wait for one GPU.
const BACKLOG: usize = 256;

type Task = Box<dyn FnOnce() + Send>;

/// One thread for each GPU, so that a call that never returns holds up neither snapshots nor the
/// calls for other GPUs.
#[derive(Default)]
pub struct Callers(HashMap<String, SyncSender<Task>>);

impl Callers {
    /// Runs `task` on the thread of the GPU with this UUID, unless it returns an error.
    pub fn call(&mut self, gpu: &str, task: impl FnOnce() + Send + 'static) -> Result<(), String> {
        if !self.0.contains_key(gpu) {
            let (tasks, inbox) = mpsc::sync_channel::<Task>(BACKLOG);
            thread::Builder::new()
                .name("calls".into())
                .spawn(move || inbox.into_iter().for_each(|task| task()))
                .map_err(|error| format!("the NVML worker cannot start a thread: {error}"))?;
            self.0.insert(gpu.into(), tasks);
        }
        self.0[gpu].try_send(Box::new(task)).map_err(|_| "NVML hangs on this GPU".into())
    }
}
