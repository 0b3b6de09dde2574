//! Two operators, each of whom gives the daemon one task at a time and waits for its end.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Result, ensure};
use fastrand::Rng;
use hostler_api::{CardState, Health, ResetStage};
use hostler_test_support::fake_nvml::{GPUS, address};

use super::driver;
use super::evidence::{Kind, Task};
use crate::checks::same;
use crate::crash::api::call;
use crate::crash::campaign::pause;
use crate::crash::evidence::now;
use crate::crash::node::{log_line, nvml};
use crate::crash::patience::{kills_go_on, patiently};
use crate::crash::units::{LAID_OUT, RESET_ONLY, Unit};

/// The reason of a card that has the fault.
pub const XID: &str = "XID 119";
/// Each layout, with the driver's ids of its profiles in order.
const LAYOUTS: [(&str, &[u32]); 3] =
    [("2x3g.40gb", &[9, 9]), ("3g.40gb,2g.20gb", &[9, 14]), ("3x2g.20gb", &[14, 14, 14])];

pub struct Operator<'a> {
    /// The campaign adds its kills, and the operator starts again from 0 with each task.
    pub kills: &'a AtomicU32,
}

impl Operator<'_> {
    /// Orders resets, and logs faults for the daemon to reset by itself, in turn.
    pub fn reset_cards(&self, round: u32, mut rng: Rng) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        while self.goes_on(&tasks, &mut rng) {
            tasks.push(match (tasks.len() + round as usize) % 2 {
                0 => log_fault(rng.u32(RESET_ONLY))?,
                _ => order_reset(rng.u32(..GPUS)),
            });
        }
        Ok(tasks)
    }

    /// The card is whole again in the end.
    pub fn lay_out_card(&self, mut rng: Rng) -> Result<Vec<Task>> {
        let (mut tasks, mut is_whole) = (Vec::new(), true);
        while self.goes_on(&tasks, &mut rng) {
            is_whole = !is_whole && rng.bool();
            let layout = LAYOUTS[rng.usize(..LAYOUTS.len())];
            tasks.push(order_layout(if is_whole { None } else { Some(layout) }));
        }
        if !is_whole && tasks.iter().all(|task| task.done.is_some()) {
            tasks.push(order_layout(None));
        }
        Ok(tasks)
    }

    fn goes_on(&self, tasks: &[Task], rng: &mut Rng) -> bool {
        self.kills.store(0, Relaxed);
        pause(rng, 1500);
        self.kills.store(0, Relaxed);
        kills_go_on() && tasks.last().is_none_or(|task| task.done.is_some())
    }
}

fn order_reset(card: Unit) -> Task {
    let id = format!("GPU-{card}");
    let is_over = || {
        let resets = call(async |client| client.resets().await)?;
        let mut own = resets.iter().filter(|it| it.device.as_str() == id);
        ensure!(own.all(|it| it.stage.is_some_and(ResetStage::is_over)), "it is pending");
        Ok(())
    };
    let order = || call(async |client| client.reset(&id).await).map(drop);
    see_through(Kind::Reset, card, order, is_over)
}

fn log_fault(card: Unit) -> Result<Task> {
    let (id, given) = (format!("GPU-{card}"), now());
    let place = address(card).replace(".0", "");
    log_line(&format!("NVRM: Xid (PCI:{place}): 119, Timeout waiting for RPC from GSP"))?;
    let is_over = || {
        let runs = driver::resets()?;
        ensure!(runs.iter().any(|it| it.card == card && it.finished > Some(given)), "not reset");
        let devices = call(async |client| client.devices().await)?;
        let mut own = devices.iter().filter(|it| it.id.as_str() == id);
        ensure!(own.any(|it| it.health == Health::Healthy && it.reset.is_none()), "not well");
        Ok(())
    };
    let task = Task { given, ..see_through(Kind::Fault, card, || Ok(()), is_over) };
    if task.done.is_some() {
        // This starts a new count of automatic resets, whose pauses would otherwise keep growing.
        patiently(|| call(async |client| client.clear(&id).await))?;
    }
    Ok(task)
}

fn order_layout(layout: Option<(&str, &[u32])>) -> Task {
    let (id, name) = (format!("GPU-{LAID_OUT}"), layout.map_or("whole", |it| it.0));
    let is_over = || {
        let mut parts = nvml().parts(LAID_OUT)?;
        parts.iter_mut().for_each(|it| it.sort_unstable());
        ensure!(parts.as_deref() == layout.map(|it| it.1), "the driver has {parts:?}");
        let card = call(async |client| client.card(&id).await)?;
        same("its state", card.state, CardState::Ready)
    };
    let order = || call(async |client| client.set_layout(&id, name).await).map(drop);
    see_through(Kind::Layout(name.into()), LAID_OUT, order, is_over)
}

/// Repeats the order until a daemon acknowledges it, and never after that.
fn see_through(
    kind: Kind,
    card: Unit,
    order: impl Fn() -> Result<()>,
    is_over: impl Fn() -> Result<()>,
) -> Task {
    let given = now();
    let ordered = patiently(order);
    let acknowledged = now();
    let done = ordered.and_then(|()| patiently(is_over));
    let done = done.inspect_err(|error| println!("{kind:?} of GPU {card}: {error:#}")).ok();
    Task { kind, card, given, acknowledged, done: done.map(|()| now()) }
}
