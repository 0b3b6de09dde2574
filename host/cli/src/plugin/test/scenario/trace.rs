//! What the plugins have done, and what has gone wrong, since a scenario's last action.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use hostler_core::{Device, and_list};
use hostler_engine::runtime::lock;
use hostler_linux::control::Action;
use hostler_sandbox::{CallError, Observation, Observer};
use hostler_sim::Simulation;

use super::script::FileChange;

/// A call that changes devices, or something that a plugin did in such a call.
#[derive(Clone, PartialEq)]
pub enum Step {
    /// `prepare`, `clean-up` or `reset`.
    Call {
        function: &'static str,
        devices: Vec<String>,
    },
    /// `set-split`, `create` or `remove`, with its arguments.
    Partition {
        function: &'static str,
        card: String,
        arguments: Vec<String>,
    },
    Write {
        device: String,
        name: String,
        value: String,
    },
    Ioctl {
        device: String,
        name: String,
        hex: String,
    },
    Program(Vec<String>),
}

impl Step {
    pub fn call(function: &'static str, devices: &[Device]) -> Self {
        Self::Call { function, devices: devices.iter().map(Device::label).collect() }
    }

    /// A pattern may leave out a part's start and an ioctl's argument.
    pub fn is_like(&self, pattern: &Self) -> bool {
        let mut step = self.clone();
        match (&mut step, pattern) {
            (Self::Partition { arguments, .. }, Self::Partition { arguments: given, .. }) => {
                arguments.truncate(given.len());
            }
            (Self::Ioctl { hex, .. }, Self::Ioctl { hex: given, .. }) if given.is_empty() => {
                hex.clear();
            }
            _ => {}
        }
        step == *pattern
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call { function, devices } => write!(f, "{function} of {}", and_list(devices)),
            Self::Partition { function, card, arguments } => {
                write!(f, "{function} {} on {card}", arguments.join(" "))
            }
            Self::Write { device, name, value } => write!(f, "write {name} {value:?} on {device}"),
            Self::Ioctl { device, name, hex } if hex.is_empty() => {
                write!(f, "ioctl {name} on {device}")
            }
            Self::Ioctl { device, name, hex } => write!(f, "ioctl {name} {hex} on {device}"),
            Self::Program(command) => write!(f, "program {}", command.join(" ")),
        }
    }
}

#[derive(Default)]
pub struct Entries {
    /// In order, each with whether a line has expected it.
    pub steps: Vec<(Step, bool)>,
    /// The plugins' notes for the history, each with its device's label.
    pub events: Vec<(String, String)>,
    /// Those that no line has expected yet.
    pub failures: Vec<String>,
    /// Discovery and health checks run programs too, which are no steps.
    is_in_step: bool,
}

#[derive(Clone, Default)]
pub struct Trace {
    entries: Arc<Mutex<Entries>>,
    /// What the next write or ioctl changes. Unlike the entries, it outlasts a scenario's action.
    on_action: Arc<Mutex<Vec<FileChange>>>,
}

impl Trace {
    pub fn entries(&self) -> MutexGuard<'_, Entries> {
        lock(&self.entries)
    }

    pub fn on_action(&self, change: FileChange) {
        lock(&self.on_action).push(change);
    }

    pub fn fail(&self, failure: impl ToString) {
        let (failures, failure) = (&mut self.entries().failures, failure.to_string());
        // A check that fails does so in every round.
        if !failures.contains(&failure) {
            failures.push(failure);
        }
    }

    /// Notes a step, all that the plugin does in `call`, and its failure.
    pub fn step(
        &self,
        step: Step,
        call: impl FnOnce() -> Result<(), CallError>,
    ) -> Result<(), String> {
        self.entries().steps.push((step, false));
        self.entries().is_in_step = true;
        let result = call().map_err(|error| error.to_string());
        self.entries().is_in_step = false;
        result.inspect_err(|why| self.fail(why))
    }

    pub fn observer(&self, simulation: Arc<Simulation>) -> Arc<Observer> {
        let trace = self.clone();
        Arc::new(move |seen| {
            let step = match seen {
                Observation::Program { command, .. } => Step::Program(command),
                Observation::Action { device, name, action } => {
                    for FileChange { path, value } in lock(&trace.on_action).drain(..) {
                        if let Err(error) = simulation.write(&path, &value) {
                            trace.fail(format!("in `on-action`: {error}"));
                        }
                    }
                    let (device, name) = (device.label(), name.into());
                    match action {
                        Action::Write { value, .. } => {
                            Step::Write { device, name, value: value.clone() }
                        }
                        Action::Ioctl { argument, .. } => {
                            let hex = argument.iter().map(|byte| format!("{byte:02x}")).collect();
                            Step::Ioctl { device, name, hex }
                        }
                    }
                }
                _ => return,
            };
            let mut entries = trace.entries();
            if entries.is_in_step {
                entries.steps.push((step, false));
            }
        })
    }
}
