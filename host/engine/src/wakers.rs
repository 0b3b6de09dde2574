//! The channels that wake tasks and clients when the node's state changes.

use std::collections::HashMap;
use std::sync::Arc;

use hostler_core::{LeaseId, LeaseState, Ledger, Step, Uptime};
use tokio::sync::{Notify, mpsc, watch};

pub struct Wakers {
    /// A channel for each lease that somebody waits on. Dropping the sender wakes them.
    pub(crate) leases: HashMap<LeaseId, watch::Sender<()>>,
    pub(crate) inventory: watch::Sender<()>,
    pub(crate) availability: watch::Sender<()>,
    /// Wakes the task that cleans shared devices.
    pub(crate) cleaning: Arc<Notify>,
    pub(crate) steps: mpsc::UnboundedSender<(LeaseId, Step)>,
    /// Wakes the timer task when a deadline or retry becomes due earlier.
    pub(crate) timer: Arc<Notify>,
    /// When the timer task will wake by itself.
    pub(crate) timer_due: Option<Uptime>,
    /// Whether the timer task must rebuild the inventory, because the kernel or the store failed.
    pub(crate) retry: bool,
}

impl Wakers {
    pub(crate) fn new(steps: mpsc::UnboundedSender<(LeaseId, Step)>) -> Self {
        Self {
            leases: HashMap::new(),
            inventory: watch::Sender::default(),
            availability: watch::Sender::default(),
            cleaning: Arc::default(),
            steps,
            timer: Arc::default(),
            timer_due: None,
            retry: false,
        }
    }

    /// Wakes whenever the inventory or the configuration may have changed.
    pub fn inventory_changes(&self) -> watch::Receiver<()> {
        self.inventory.subscribe()
    }

    /// Wakes whenever a device's availability or a card's parts have changed, or a lease has become
    /// stuck.
    pub fn availability_changes(&self) -> watch::Receiver<()> {
        self.availability.subscribe()
    }

    /// Wakes the clients of all waiting leases, whose chances of being served may have changed.
    pub(crate) fn wake_waiters(&mut self, ledger: &Ledger) {
        self.leases.retain(|&id, _| ledger.state(id) != Some(LeaseState::Waiting));
    }

    pub(crate) fn retry_later(&mut self) {
        if !std::mem::replace(&mut self.retry, true) {
            self.timer.notify_one();
        }
    }
}
