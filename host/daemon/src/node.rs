//! What the daemon's tasks share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hostler_linux::{Fence, Isolator};
use tokio::sync::watch;

use crate::accounts::Accounts;
use crate::books::Books;
use crate::config::{Config, Places};
use crate::discovery::Scouts;
use crate::plugins::Roster;

pub struct Node {
    /// As it was at start.
    pub config: Config,
    pub places: Places,
    /// The simulated node's name, if the hardware is not real.
    pub simulation: Option<String>,
    pub accounts: Accounts,
    pub roster: Mutex<Roster>,
    pub scouts: Mutex<Scouts>,
    /// How many of the plugins that were there at start have yet to look at the hardware.
    pub undiscovered: watch::Sender<usize>,
    pub isolator: Arc<Isolator>,
    pub fence: Option<Mutex<Fence>>,
    pub books: Mutex<Books>,
}

impl Node {
    /// Nothing slow may happen while this is held.
    pub fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }

    pub fn roster(&self) -> MutexGuard<'_, Roster> {
        lock(&self.roster)
    }

    pub fn scouts(&self) -> MutexGuard<'_, Scouts> {
        lock(&self.scouts)
    }

    pub fn fence(&self) -> Option<MutexGuard<'_, Fence>> {
        self.fence.as_ref().map(lock)
    }

    /// Returns once every plugin has had its first look at the hardware.
    pub async fn discovered(&self) {
        // It cannot fail while `self` has the sender.
        let _ = self.undiscovered.subscribe().wait_for(|&left| left == 0).await;
    }
}

/// A panic ends the daemon, so nothing goes on with what one left behind.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs work that may block where it holds up no request.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        // Only when the daemon is stopping.
        Err(_) => std::future::pending().await,
    }
}
