//! Lets a plugin change the devices of a step.

use std::sync::Arc;

use hostler_core::{Device, Event, EventDetails, Scope};
use hostler_linux::control::{Action, Failure};

use crate::actions::Writable;
use crate::grant::matches;
use crate::imports::{State, attributes};
use crate::text::sanitised;
use crate::wit::control::{Error, Host};
use crate::{ActionLog, Hardware, Observation};

/// Each action is a process and an event, so a step gets only this many for each of its devices.
const ACTIONS_PER_DEVICE: usize = 32;

/// How far the writes of a step may reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Other jobs may be using the rest of a partition's card, so its PCI function is out of reach.
    Device,
    /// The caller has made sure that the whole card may be changed.
    Card,
}

/// A call in which a plugin may act.
pub(crate) struct Step {
    function: &'static str,
    reach: Reach,
    devices: Vec<Device>,
    log: Option<Arc<ActionLog>>,
    actions: usize,
}

impl Step {
    pub fn new(
        function: &'static str,
        reach: Reach,
        devices: &[Device],
        log: Option<Arc<ActionLog>>,
    ) -> Self {
        Self { function, reach, devices: devices.to_vec(), log, actions: 0 }
    }

    pub fn device(&self, id: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.id.as_str() == id)
    }

    /// Counts an action that changes how a whole card is split, or says why it is denied.
    pub fn begin_on_card(&mut self, id: &str) -> Result<Device, String> {
        self.actions += 1;
        let card = self.device(id).ok_or("that device is not one of this step's")?;
        if self.reach != Reach::Card {
            return Err(format!("{} may not change how a card is split", self.function));
        }
        if self.actions > ACTIONS_PER_DEVICE * self.devices.len() {
            return Err(format!("a step may act {ACTIONS_PER_DEVICE} times for each device"));
        }
        Ok(card.clone())
    }

    /// Records an action as an event. `action` is a noun phrase, like `a write of "1" to PATH`.
    pub fn record(&self, plugin: &str, device: &Device, action: String, error: Option<String>) {
        if let Some(log) = &self.log {
            let step = self.function.into();
            let details = EventDetails::DeviceControlled { step, action, error };
            log(Event::new(device.label(), details).on([&device.id]).by(plugin));
        }
    }
}

type Answer<T> = wasmtime::Result<Result<T, Error>>;

impl Host for State {
    fn write(&mut self, device: String, name: String, value: String) -> Answer<()> {
        let plugin = Arc::clone(&self.plugin);
        let answer = self.act("write", &name, &device, |hardware, device, reach| {
            let writable = plugin.grant.writes(&name).ok_or_else(undeclared)?;
            let is_own = matches!(writable, Writable::Node(_)) || device.parent.is_none();
            if reach == Reach::Device && !is_own {
                return Err(Error::Denied("other jobs may be using this partition's card".into()));
            }
            let (path, value) = attributes::find(hardware, device, writable, &value)?;
            Ok(Action::Write { path, value })
        });
        Ok(answer?.map(drop))
    }

    fn ioctl(&mut self, device: String, name: String, argument: Vec<u8>) -> Answer<Vec<u8>> {
        let plugin = Arc::clone(&self.plugin);
        self.act("ioctl", &name, &device, |hardware, device, _| {
            let ioctl = plugin.grant.ioctl(&name).ok_or_else(undeclared)?;
            if argument.len() != ioctl.size {
                let (given, size) = (argument.len(), ioctl.size);
                return Err(Error::Denied(format!("its argument has {size} bytes, not {given}")));
            }
            // The other nodes reach other devices too.
            let mut own = device.nodes.iter().filter(|node| node.scope == Scope::Exclusive);
            let node = own.find(|node| matches(&ioctl.node, &node.claim.to_string_lossy()));
            let node = node.ok_or(Error::NotFound)?;
            attributes::require_own_node(hardware, device, node)?;
            let (device, number) = (node.number, ioctl.number);
            Ok(Action::Ioctl { node: node.path.clone(), device, number, argument })
        })
    }
}

fn undeclared() -> Error {
    Error::Denied("its manifest names no such action".into())
}

impl State {
    /// `plan` turns the request into an action on the device, or refuses it.
    fn act(
        &mut self,
        kind: &str,
        name: &str,
        id: &str,
        plan: impl FnOnce(&Hardware, &Device, Reach) -> Result<Action, Error>,
    ) -> Answer<Vec<u8>> {
        self.count_call()?;
        self.meter.check()?;
        let answer = self.carry_out(name, id, plan);
        if let Err(Error::Denied(why)) = &answer {
            self.deny(|| format!("the {kind} {}: {}", sanitised(name), sanitised(why)));
        }
        // An action that was given up for being late fails the call, and the error names the limit.
        self.meter.check()?;
        Ok(answer)
    }

    fn carry_out(
        &mut self,
        name: &str,
        id: &str,
        plan: impl FnOnce(&Hardware, &Device, Reach) -> Result<Action, Error>,
    ) -> Result<Vec<u8>, Error> {
        let deny = |why: &str| Error::Denied(why.into());
        let (Some(step), Some(hardware), Some(deadline)) =
            (&mut self.step, &self.hardware, self.meter.deadline())
        else {
            return Err(deny("only a step may change a device"));
        };
        step.actions += 1;
        let device =
            step.device(id).ok_or_else(|| deny("that device is not one of this step's"))?;
        let action = plan(hardware, device, step.reach)?;
        let control = hardware.control.as_ref();
        let control = control.ok_or_else(|| deny("only the daemon changes real hardware"))?;
        if step.actions > ACTIONS_PER_DEVICE * step.devices.len() {
            return Err(deny(&format!(
                "a step may act {ACTIONS_PER_DEVICE} times for each device"
            )));
        }

        let (plugin, words) = (self.plugin.manifest.name.as_str(), describe(&action));
        // This comes first, since the action may take the machine down.
        tracing::info!(plugin, "{} of {} begins {words}", step.function, device.label());
        let outcome = control(device, &action, deadline);
        step.record(plugin, device, words, outcome.as_ref().err().map(ToString::to_string));
        hardware.report(|| Observation::Action { device, name, action: &action });
        outcome.map_err(|failure| {
            let errno = if let Failure::Refused(errno) = failure { errno } else { 0 };
            Error::Failed((errno, failure.to_string()))
        })
    }
}

fn describe(action: &Action) -> String {
    match action {
        Action::Write { path, value } => format!("a write of {value:?} to {path}"),
        Action::Ioctl { node, number, .. } => {
            format!("the ioctl {number:#x} on {}", node.display())
        }
    }
}
