//! Checks what a plugin returns. Nothing from one reaches the daemon any other way.

mod card;
mod decision;
mod device;
mod findings;
mod needs;
mod nodes;
mod plan;
mod report;

pub(crate) use card::card;
pub(crate) use decision::decision;
pub use findings::Omissions;
pub(crate) use findings::findings;
use hostler_core::{Choice, Offer, Ranking, Situation};
pub(crate) use needs::needs;
pub use needs::{DriverFile, LEASE_FOLDER, Mount, Needs, WARNING};
pub use plan::ResetPlan;
pub(crate) use plan::plan;
pub(crate) use report::report;

use crate::Violation;
use crate::text::sanitised;
use crate::wit::{ordering, placement};

const MAX_PROCESSES: usize = 4096;
const MAX_PID: u32 = 1 << 22;

fn at_most(limit: usize, what: &'static str, count: usize) -> Result<(), Violation> {
    if count > limit { Err(Violation::TooMany { what, count, limit }) } else { Ok(()) }
}

pub(crate) fn choice(answer: placement::Choice, offer: &Offer) -> Result<Choice, Violation> {
    let offered = offer.demands.iter().map(|demand| demand.candidates.len()).sum::<usize>();
    // The limit is generous, so that a near miss gets the more specific error below.
    at_most(2 * offered + 8, "devices", answer.devices.len())?;
    let devices = answer.devices.into_iter().map(|device| device as usize).collect();
    Ok(offer.accept(devices, sanitised(&answer.reason))?)
}

pub(crate) fn ranking(
    turns: Vec<ordering::Turn>,
    situation: &Situation,
) -> Result<Ranking, Violation> {
    // The limit is generous, so that a near miss gets the more specific error below.
    at_most(2 * situation.waiters.len() + 8, "turns", turns.len())?;
    let turns = turns.into_iter().map(|turn| (turn.waiter as usize, sanitised(&turn.reason)));
    Ok(situation.accept(turns.collect())?)
}

pub(crate) fn processes(mut pids: Vec<u32>) -> Result<Vec<u32>, Violation> {
    at_most(MAX_PROCESSES, "processes", pids.len())?;
    if let Some(&pid) = pids.iter().find(|&&pid| pid > MAX_PID) {
        return Err(Violation::Process(pid));
    }
    pids.sort_unstable();
    pids.dedup();
    Ok(pids)
}
