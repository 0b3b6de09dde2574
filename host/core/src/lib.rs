//! What Hostler knows and decides: the inventory and the ledger.
//!
//! Nothing here does I/O or reads a clock, so every rule can be tested on its own.

#![forbid(unsafe_code)]

mod activity;
mod device;
mod event;
mod health;
mod inventory;
mod lease;
mod ledger;
mod offer;
mod order;
mod refusal;
mod request;
mod text;
mod words;

pub use activity::{IdleRule, Meter, Part, Scene, Tally, Window};
pub use device::{
    Attributes, Device, DeviceId, DeviceNode, DeviceNumber, InvalidId, Scope, Steps, Value,
};
pub use event::EventKind;
pub use health::{
    Condition, Health, Judgement, Occasion, Reading, Remedy, Report, Trigger, Verdict,
};
pub use inventory::{Findings, Inventory, Link, UnknownDevice};
pub use lease::{Grant, Held, Isolation, Lease, LeaseId, LeaseState, Outcome, Uptime, User};
pub use ledger::{Fitness, Ledger, Place};
pub use offer::{BadChoice, Choice, Demand, Offer, WHOLE};
pub use order::{Account, BadRanking, Quantities, Ranking, Situation, Waiter};
pub use refusal::Impossible;
pub use request::{Options, Request};
pub use text::{and_list, percentage, printable};
