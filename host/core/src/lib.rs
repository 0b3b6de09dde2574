//! What Hostler knows and decides: the inventory, the scheduler, and the life of a lease.
//!
//! Nothing here does I/O or reads a clock, so every rule can be tested on its own.

#![forbid(unsafe_code)]

mod activity;
mod admission;
mod alternatives;
mod amount;
mod availability;
mod comparison;
mod device;
pub mod duration;
mod eligible;
mod event;
mod exit;
mod fabric;
mod facts;
mod fence;
#[cfg(test)]
mod fuzzing;
mod giving_way;
mod health;
mod impossible;
mod inventory;
mod job;
mod lease;
mod ledger;
mod lifecycle;
mod messages;
mod offer;
mod order;
mod overlaps;
pub mod partitions;
mod past_use;
mod pci;
mod portion;
mod process;
mod queue;
mod refusal;
mod request;
mod reset;
mod restriction;
mod selector;
mod signal;
pub mod size;
mod slow_links;
mod speeds;
mod text;
mod timestamp;
mod wall_clock;
mod words;
mod workload;

pub use activity::{
    CountedUse, DeviceSample, DeviceUse, Idle, IdleFinding, IdleResponse, IdleRule, IdleWatch,
    LeaseShare, Meter, Reclaim, SpareDevices, Tally, UsageBy, UsageRow, Window,
};
pub use admission::{Application, ApplicationKind, Decision, Narrowing};
pub use amount::{Amount, Amounts, CardShare, Holdings, InvalidAmount, Quantities, WHOLE};
pub use availability::{Availability, Drain, Maintenance, MaintenanceWindow};
pub use comparison::Comparison;
pub use device::{
    Attributes, Device, DeviceId, DeviceNode, DeviceNumber, InvalidId, Labels, Scope, Steps, Value,
};
pub use eligible::EligibleDevices;
pub use event::{Event, EventDetails, EventKind};
pub use exit::Exit;
pub use facts::{Facts, FactsWanted, Holding, LocalTime, Readings, Requester};
pub use fence::FenceMode;
pub use health::{
    Condition, Fault, Health, HealthRecord, Occasion, Reading, Remedy, Report, Trigger, Verdict,
};
pub use impossible::Impossible;
pub use inventory::{Findings, Inventory, Link, UnknownDevice};
pub use job::{JobId, JobState, LONGEST_JOB_NAME, is_job_name, shortened_command};
pub use lease::{
    Allocation, Booking, Claim, Ending, Grant, Isolation, Lease, LeaseId, LeaseKind, LeaseState,
    Nomination, Now, Outcome, Reservation, Shares, Terms, Uptime, User,
};
pub use ledger::{
    AccountId, Applicant, BookingDenied, Claimed, Competitor, Conflict, Estimate, EstimateContext,
    LaterJobs, Ledger, Limited, NoEstimate, Obstacle, Order, Place, QueuePosition, Repartition,
    Spare, WaitReason, WaitReasons,
};
pub use lifecycle::{
    Change, Context, Executor, ExtensionDenied, Input, Policies, ProcessStatus, Rejection, State,
    Step, Transition,
};
pub use messages::{awaits_restart, blocked_by, occupied_by};
pub use offer::{BadChoice, Choice, Demand, Offer};
pub use order::{Account, BadRanking, Ranking, Situation, Waiter};
pub use past_use::PastUse;
pub use pci::{PciAddress, PciSlot};
pub use portion::Portion;
pub use process::{Blocker, Occupant};
pub use queue::{BookingRules, Members, NoQueue, PreemptionRules, Queue, Queues};
pub use refusal::{Code, Refusal};
pub use request::{Options, Request, RequestSpec, is_option_name, subjects};
pub use reset::{AutoReset, Reach, Reset, ResetAttempts, ResetMethod, ResetRules, ResetStage};
pub use restriction::Restriction;
pub use selector::Selector;
pub use signal::WarningSignal;
pub use slow_links::{Measurement, SlowLink, Speeds};
pub use speeds::LinkGauges;
pub use text::{and_list, bytes, excerpt, percentage, printable, short_list, span};
pub use timestamp::Timestamp;
pub use wall_clock::{WallClock, local_time, moved};
pub use workload::{Manager, Workload};
