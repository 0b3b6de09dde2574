//! Closes the driver's devices for a step that needs them unopened, such as a reset.
//!
//! The one worker has every GPU open. So that the others stay in use while it is stopped, everybody
//! is given its last snapshot until the next worker has started them all.

use std::sync::{Arc, PoisonError};

use hostler_linux::nvml::{Snapshot, Unavailable};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use super::{Driver, Machine};
use crate::runtime::off_thread;

type Answer = Result<Arc<Snapshot>, Unavailable>;

#[derive(Default)]
pub(super) struct Closing {
    /// The last snapshot, while the driver is closed.
    frozen: watch::Sender<Option<Answer>>,
    /// Held until the driver is open again.
    turn: Arc<Mutex<()>>,
}

impl Closing {
    pub fn frozen(&self) -> Option<Answer> {
        self.frozen.borrow().clone()
    }
}

/// Keeps the worker stopped until it is reopened or dropped.
#[derive(Default)]
pub(crate) struct ClosedDriver(Option<(Arc<Driver>, OwnedMutexGuard<()>)>);

impl ClosedDriver {
    /// Returns once the driver has started its devices again, which can take minutes.
    pub async fn reopen(mut self) {
        if let Some(closed) = self.0.take() {
            off_thread(move || reopen(closed)).await;
        }
    }
}

impl Drop for ClosedDriver {
    fn drop(&mut self) {
        if let Some(closed) = self.0.take() {
            tokio::task::spawn_blocking(move || reopen(closed));
        }
    }
}

fn reopen((driver, _turn): (Arc<Driver>, OwnedMutexGuard<()>)) {
    // The step may have started a worker, whose handles are out of date.
    driver.worker.stop();
    if driver.worker.pid().is_none() {
        driver.worker.wait_for_start();
    }
    // Maintenance may have begun since a step was cancelled.
    let suspended = driver.suspended.write().unwrap_or_else(PoisonError::into_inner);
    if *suspended {
        driver.worker.stop();
    }
    driver.closing.frozen.send_replace(None);
}

impl Machine {
    /// Stops the worker. Fails with its pid if it is stuck in the kernel.
    pub(crate) async fn close_driver(&self) -> Result<ClosedDriver, u32> {
        let Self::Real { driver, .. } = self else { return Ok(ClosedDriver::default()) };
        let (driver, turn) = (driver.clone(), driver.closing.turn.clone().lock_owned().await);
        off_thread(move || {
            let no_caller = driver.suspended.write().unwrap_or_else(PoisonError::into_inner);
            driver.closing.frozen.send_replace(Some(driver.worker.latest()));
            drop(no_caller);
            driver.worker.stop();
            match driver.worker.pid() {
                None => Ok(ClosedDriver(Some((driver, turn)))),
                Some(pid) => {
                    driver.closing.frozen.send_replace(None);
                    Err(pid)
                }
            }
        })
        .await
    }

    /// Whether the snapshot is frozen, and so says nothing of the present.
    pub(crate) fn is_driver_closed(&self) -> bool {
        matches!(self, Self::Real { driver, .. } if driver.closing.frozen.borrow().is_some())
    }

    /// Returns once the driver is not closed.
    pub(crate) async fn driver_open(&self) {
        if let Self::Real { driver, .. } = self {
            // The wait cannot fail, because the driver has the sender.
            let _ = driver.closing.frozen.subscribe().wait_for(Option::is_none).await;
        }
    }
}
