//! What the operators and the fake driver leave for the checker.

use serde::{Deserialize, Serialize};

use crate::crash::evidence::Time;
use crate::crash::units::Unit;

/// Something that the daemon has to see through by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    pub kind: Kind,
    pub card: Unit,
    /// When the operator first tried to give the order, or the fault was about to be logged.
    pub given: Time,
    pub acknowledged: Time,
    /// When the operator saw that it was over, if that ever happened.
    pub done: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Reset,
    /// A fault that needs a reset, which nobody orders.
    Fault,
    Layout(String),
}

/// One run of `nvidia-smi --gpu-reset`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ResetRun {
    pub card: Unit,
    pub began: Time,
    /// `None` if it was killed.
    pub finished: Option<Time>,
}

/// The driver has made or removed a part, or changed a card's mode.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Change {
    pub unit: Unit,
    pub time: Time,
}
