//! The fake machine's side of `control`: it notes each action, and a test says what that does.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::rc::Rc;
use std::time::Duration;

use super::{Machine, STATE};
use crate::control::Cause;

type OnWrite = dyn Fn(&Machine, &str, &str) -> Result<(), Cause>;
type OnIoctl = dyn Fn(&Machine, &str, &mut [u8]) -> Result<(), Cause>;
type OnWait = dyn Fn(&Machine, Duration);

#[derive(Default)]
pub(super) struct Actions {
    taken: Vec<String>,
    writes: BTreeMap<String, Rc<OnWrite>>,
    ioctls: BTreeMap<String, Rc<OnIoctl>>,
    on_wait: Option<Rc<OnWait>>,
    waited: Duration,
}

impl Machine {
    /// What the write of this name does. `effect` gets the device's id and the value. A write
    /// without an effect succeeds and changes nothing.
    pub fn on_write(
        &self,
        name: &str,
        effect: impl Fn(&Machine, &str, &str) -> Result<(), Cause> + 'static,
    ) -> &Self {
        STATE.with_borrow_mut(|state| state.actions.writes.insert(name.into(), Rc::new(effect)));
        self
    }

    /// What the ioctl of this name does. `effect` gets the device's id and the argument. An ioctl
    /// without an effect succeeds and changes nothing.
    pub fn on_ioctl(
        &self,
        name: &str,
        effect: impl Fn(&Machine, &str, &mut [u8]) -> Result<(), Cause> + 'static,
    ) -> &Self {
        STATE.with_borrow_mut(|state| state.actions.ioctls.insert(name.into(), Rc::new(effect)));
        self
    }

    /// What happens during each pause of [`wait_for`](crate::recovery::wait_for), which takes no
    /// time on this machine. `effect` gets the sum of the pauses so far.
    pub fn on_wait(&self, effect: impl Fn(&Machine, Duration) + 'static) -> &Self {
        STATE.with_borrow_mut(|state| state.actions.on_wait = Some(Rc::new(effect)));
        self
    }

    /// Each write and ioctl that the plugin asked for, like `card-0 reset 1`: the device's id, the
    /// action's name, and the value, or the argument in hexadecimal.
    pub fn actions(&self) -> Vec<String> {
        STATE.with_borrow(|state| state.actions.taken.clone())
    }
}

pub(crate) fn write(device: &str, name: &str, value: &str) -> Result<(), Cause> {
    note(device, name, value);
    let effect = STATE.with_borrow(|state| state.actions.writes.get(name).cloned());
    effect.map_or(Ok(()), |effect| effect(&Machine(PhantomData), device, value))
}

pub(crate) fn ioctl(device: &str, name: &str, argument: &[u8]) -> Result<Vec<u8>, Cause> {
    note(device, name, &String::from_iter(argument.iter().map(|byte| format!("{byte:02x}"))));
    let mut argument = argument.to_vec();
    if let Some(effect) = STATE.with_borrow(|state| state.actions.ioctls.get(name).cloned()) {
        effect(&Machine(PhantomData), device, &mut argument)?;
    }
    Ok(argument)
}

pub(crate) fn sleep(pause: Duration) {
    let (effect, waited) = STATE.with_borrow_mut(|state| {
        state.actions.waited += pause;
        (state.actions.on_wait.clone(), state.actions.waited)
    });
    if let Some(effect) = effect {
        effect(&Machine(PhantomData), waited);
    }
}

pub(super) fn note(device: &str, name: &str, value: &str) {
    let line = format!("{device} {name} {value}");
    STATE.with_borrow_mut(|state| state.actions.taken.push(line.trim_end().into()));
}
