//! What goes into the state machine, what it needs from outside, and why it may refuse.

use std::time::Duration;

use super::Transition;
use crate::{
    BookingDenied, Choice, DeviceId, EligibleDevices, Ending, EventDetails, Exit, Impossible,
    Lease, LeaseId, LeaseState, Ledger, Maintenance, Now, Outcome, Queue, Ranking, Situation,
    WaitReasons,
};

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "it is handled at once, and not kept")]
pub enum Input {
    /// A new lease, which is granted, queued if it may `wait`, or refused. One that comes with a
    /// grant is only recorded: its devices are a manager's choice, or those of its outer lease.
    Submit { lease: Lease, wait: bool },
    /// A new reservation whose booking has a period and no devices yet. An `admin` is not bound by
    /// the rules on how soon and how far ahead it may begin.
    Book { lease: Lease, admin: bool },
    /// A reservation is in use, so that it does not lapse if it was booked.
    Used(LeaseId),
    /// A live lease from the store, after a restart. Its steps begin again.
    Restore(Lease),
    /// A process has become the lease's job.
    Attach(LeaseId),
    /// The client of a waiter without a process will ask after it again within this time.
    Renew(LeaseId, Duration),
    /// Lets a lease last for `time` from its grant. Saying so twice changes nothing.
    Extend { id: LeaseId, time: Duration, user: String, admin: bool },
    /// Replaces a lease's names or other details, if that can be stored.
    Update(Lease, Option<EventDetails>),
    /// Replaces a lease to match what has already happened outside, even if the store fails.
    Correct(Lease),
    /// Ends a lease, perhaps with a cause for its user to read.
    End(LeaseId, Outcome, Option<String>),
    /// Has a reservation release some of its devices, with a cause for its user to read.
    GiveBack { id: LeaseId, devices: Vec<DeviceId>, why: String },
    /// A job's first process has ended, which ends its lease. A lease that has ended already keeps
    /// its outcome, and gains the exit status if it has none.
    Exited(LeaseId, Option<Exit>),
    /// Frees the devices of a lease that has ended, without the rest of its teardown.
    Discard(LeaseId),
    /// The result of [`Step::Prepare`].
    Prepared(LeaseId, Result<(), String>),
    /// A step of a teardown is done.
    Finished(LeaseId, Step),
    /// The devices or the queues have changed, so a waiter may be able to start.
    Reconsider,
    /// The time that [`next_tick`](super::State::next_tick) gave has come.
    Tick,
}

/// Slow work that the executor does for a lease. A restart repeats it, so that must be safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Watch its job, or the process that asked for a reservation, and end the lease with that.
    Watch,
    /// Have the vendor's plugin get its devices ready.
    Prepare,
    /// Tell its processes why they are about to be ended.
    Notify,
    /// Send a preempted job its signal, and wait until it has ended or its grace time is over.
    Grace,
    /// End its processes.
    Terminate,
    /// Wait until no process outside the lease has its devices open.
    AwaitHolders,
    /// Have the vendor's plugin clean its devices.
    CleanUp,
}

pub struct Context<'a> {
    pub now: Now,
    pub policies: &'a dyn Policies,
    pub executor: &'a mut dyn Executor,
}

/// The choices that plugins make. The ledger checks their answers.
pub trait Policies {
    fn rank(&self, queue: &Queue, situation: &Situation) -> Ranking;
    fn choose(&self, ledger: &Ledger, eligible: EligibleDevices, lease: &Lease) -> Choice;
}

/// The state machine's effects on the world.
pub trait Executor {
    /// Writes a transition and its event, all or nothing.
    fn store(&mut self, transition: &Transition) -> Result<(), String>;
    /// Tells the kernel what a stored lease may open. The ledger does not have the change yet.
    fn enforce(&mut self, ledger: &Ledger, lease: &Lease) -> Result<(), String>;
    /// Follows a change of the ledger. It may withhold the devices that a lease has just freed.
    fn applied(&mut self, ledger: &mut Ledger, transition: &Transition, before: Option<LeaseState>);
    /// Starts a step in the background.
    fn start(&mut self, id: LeaseId, step: Step);
    /// Of a lease's job, or the process that waits for it. Without one, it counts as running.
    fn process_status(&self, lease: &Lease) -> ProcessStatus;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessStatus {
    Running,
    /// It could not use a grant, so it is passed over.
    Stopped,
    Ended,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Rejection {
    Unknown(LeaseId),
    Ended(LeaseId, Ending),
    /// Waiting would not help.
    Impossible(Impossible),
    /// It would have to wait, and may not. With its request in words.
    Busy(String, WaitReasons),
    NotBooked {
        /// The request and its period, in words.
        what: String,
        why: BookingDenied,
        /// The earliest later start that could be booked, in words.
        next: Option<String>,
    },
    /// The lease has a job already.
    Entered(LeaseId),
    /// No process can enter an external lease. With its manager's title, unless that is turned off.
    External(LeaseId, Option<&'static str>),
    NotExtended(LeaseId, ExtensionDenied),
    /// Nothing has changed, because the store failed with this error.
    NotStored(String),
    /// The store failed, but the change stands.
    EndNotStored(LeaseId, String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum ExtensionDenied {
    Waiting,
    Unlimited,
    Shorter {
        has: Duration,
        asked: Duration,
    },
    Maintenance(Maintenance),
    /// With the queue's own explanation.
    QueueLimit(String),
    /// It was backfilled, and an earlier request still waits for what it holds.
    Backfilled,
    /// It would run into a booking or scheduled maintenance, which is given in words.
    Conflict(String),
}
