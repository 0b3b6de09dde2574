//! Queries about leases, and the changes that take more than one input.

use hostler_core::{
    Blocker, Choice, Code, EligibleDevices, Event, EventDetails, Input, Lease, LeaseId, Outcome,
    QueuePosition, Refusal, Rejection, WaitReasons,
};
use tokio::sync::watch;

use super::NodeState;
use crate::clock;
use crate::error::failed;
use crate::notice::Notice;

impl NodeState {
    /// The id that the next request will get.
    pub fn next_id(&self) -> LeaseId {
        self.leases.next_id()
    }

    /// Finds a lease in the ledger. The refusal says what became of a lease that is not there.
    pub fn lease(&self, id: LeaseId) -> Result<&Lease, Refusal> {
        self.ledger().get(id).ok_or_else(|| self.refusal(Rejection::Unknown(id)))
    }

    /// Adds what only the engine knows: the store's history and errors, and the plugins' errors.
    pub(crate) fn refusal(&self, mut rejection: Rejection) -> Refusal {
        match &mut rejection {
            Rejection::Unknown(id) => match self.journal.store().lease(*id) {
                Ok(Some(it)) if it.outcome.is_some() => {
                    rejection = Rejection::Ended(it.id, it.ending())
                }
                Ok(_) => {}
                Err(error) => return failed(error),
            },
            Rejection::Busy(_, reasons) if self.journal.store_error().is_some() => {
                reasons.add_store_failure()
            }
            Rejection::Impossible(impossible) => {
                if self.ledger().inventory().devices().is_empty() {
                    let unknown = self.settings.unknown_devices(self.ledger().inventory());
                    for note in
                        self.device_notes().into_iter().chain(unknown.into_iter().map(|it| it.text))
                    {
                        impossible.cause += &format!("; {note}");
                    }
                }
                return self.with_discovery_errors(rejection.into());
            }
            _ => {}
        }
        rejection.into()
    }

    /// Adds to the refusal of an impossible request why some plugin has yet to list its devices.
    pub(crate) fn with_discovery_errors(&self, mut refusal: Refusal) -> Refusal {
        if refusal.code == Code::Impossible {
            let errors = self.devices.discovered.pending_errors(&self.plugins);
            errors.for_each(|error| refusal.error += &format!("; {error}"));
        }
        refusal
    }

    /// Whether a new lease could be granted now. It is refused if it could not, and may not `wait`.
    pub fn check(&self, lease: &Lease, wait: bool) -> Result<bool, Refusal> {
        let checked = self.leases.check(lease, wait, clock::read(), &self.placement());
        checked.map(|eligible| eligible.is_some()).map_err(|it| self.refusal(it))
    }

    /// What the placement policy would choose.
    pub fn choose(&self, eligible: EligibleDevices, lease: &Lease) -> Choice {
        self.placement().place(self.ledger(), eligible, lease)
    }

    /// Where a lease stands in the queue, or would if it waited.
    pub fn position_of(&self, lease: &Lease) -> QueuePosition {
        self.leases.position_of(lease, clock::read(), &self.placement())
    }

    pub fn wait_reasons(&self, lease: &Lease, position: &QueuePosition) -> WaitReasons {
        let mut reasons = self.ledger().wait_reasons(lease, position);
        if self.journal.store_error().is_some() {
            reasons.add_store_failure();
        }
        reasons
    }

    /// Ends a lease. One that may have processes keeps its devices until they are gone.
    pub fn release(&mut self, id: LeaseId, outcome: Outcome) -> Result<(), Refusal> {
        self.handle(Input::End(id, outcome, None))
    }

    /// Whether a lease has finished its teardown, and only waits for that to be stored.
    pub fn awaits_store(&self, id: LeaseId) -> bool {
        self.leases.awaits_store(id)
    }

    /// Wakes when a lease that is in the ledger changes.
    pub(crate) fn watch(&mut self, id: LeaseId) -> watch::Receiver<()> {
        self.wakers.leases.entry(id).or_default().subscribe()
    }

    /// Records which processes keep a lease in the state `releasing`.
    pub(crate) fn set_blockers(&mut self, id: LeaseId, blockers: Vec<Blocker>) {
        if self.ledger().get(id).is_none() {
            return;
        }
        let lingers = blockers.iter().any(|blocker| blocker.outside);
        self.notes.blockers.insert(id, blockers);
        if self.leases.ledger.set_lingering(id, lingers) {
            self.send(Input::Reconsider);
        }
    }

    /// Records whether outside processes have kept an ended lease's devices open for too long.
    pub(crate) fn set_stuck(&mut self, id: LeaseId, stuck: bool) {
        let leases = &mut self.notes.stuck;
        let changed = if stuck { leases.insert(id) } else { leases.remove(&id) };
        if changed {
            self.wakers.availability.send_replace(());
            self.wakers.leases.remove(&id);
        }
    }

    /// Records for each of these waiters whether its process is stopped.
    pub(crate) fn set_stopped(&mut self, waiters: Vec<(LeaseId, bool)>) {
        let mut changed = false;
        for (id, stopped) in waiters {
            changed |= self.leases.ledger.set_stopped(id, stopped);
        }
        if changed {
            self.send(Input::Reconsider);
        }
    }

    /// Records a warning event, and returns its sentence. `warning` must read well after "it".
    pub(crate) fn log_warning(
        &mut self,
        lease: &Lease,
        warning: String,
        cause: Option<Outcome>,
    ) -> String {
        let events = [Event::of_lease(lease, EventDetails::LeaseWarning { warning, cause })];
        self.journal.announce(&events);
        events[0].to_string()
    }

    /// Records a warning event, and writes it to the terminals of the lease's user.
    pub(crate) fn warn_user(&mut self, lease: &Lease, warning: String, cause: Option<Outcome>) {
        let text = self.log_warning(lease, warning, cause);
        Notice::new(self.ledger(), &self.isolation, lease, &text).deliver();
    }

    /// Stores the tallies of all live leases, and that those have lasted until now.
    pub fn save_usage(&mut self) {
        let ledger = &self.leases.ledger;
        if ledger.leases().next().is_some() {
            // The next call makes up for a failed write.
            drop(self.journal.commit(&[], |store| {
                ledger.holding().try_for_each(|lease| self.usage.save(lease.id, store))?;
                store.set_seen(clock::now())
            }));
        }
    }
}
