//! Checks what a plugin returns. Nothing from one reaches the daemon any other way.

mod device;
mod findings;
mod nodes;
mod report;

use hostler_core::{Choice, Offer, Ranking, Situation, printable};

use crate::Offence;
use crate::grant::{Grant, is_plain_path, is_variable_name, selects_devices};
use crate::wit::discovery::{Needs, Variable};
use crate::wit::{ordering, placement};

pub use findings::Objections;
pub(crate) use findings::findings;
pub(crate) use report::report;

const MAX_SENTENCE: usize = 512;
const MAX_VARIABLES: usize = 32;
/// Half of what the kernel lets `exec` pass in one variable.
const MAX_VALUE: usize = 64 << 10;
const MAX_MOUNTS: usize = 256;
const MAX_PROCESSES: usize = 4096;
const MAX_PID: u32 = 1 << 22;

/// A plugin's text, made short and safe for a terminal or a log.
pub(crate) fn shown(text: &str) -> String {
    let escaped = printable(&text[..text.ceil_char_boundary(MAX_SENTENCE + 1)]);
    if escaped.len() <= MAX_SENTENCE {
        return escaped.into_owned();
    }
    format!("{}…", &escaped[..escaped.floor_char_boundary(MAX_SENTENCE)])
}

fn at_most(limit: usize, what: &'static str, count: usize) -> Result<(), Offence> {
    if count > limit { Err(Offence::TooMany { what, count, limit }) } else { Ok(()) }
}

pub(crate) fn choice(answer: placement::Choice, offer: &Offer) -> Result<Choice, Offence> {
    let offered = offer.demands.iter().map(|demand| demand.candidates.len()).sum::<usize>();
    // Generous, so that a near miss gets the more telling error below.
    at_most(2 * offered + 8, "devices", answer.devices.len())?;
    let devices = answer.devices.into_iter().map(|device| device as usize).collect();
    Ok(offer.accept(devices, shown(&answer.reason))?)
}

pub(crate) fn ranking(
    turns: Vec<ordering::Turn>,
    situation: &Situation,
) -> Result<Ranking, Offence> {
    // Generous, so that a near miss gets the more telling error below.
    at_most(2 * situation.waiters.len() + 8, "turns", turns.len())?;
    let turns = turns.into_iter().map(|turn| (turn.waiter as usize, shown(&turn.reason)));
    Ok(situation.accept(turns.collect())?)
}

pub(crate) fn processes(mut pids: Vec<u32>) -> Result<Vec<u32>, Offence> {
    at_most(MAX_PROCESSES, "processes", pids.len())?;
    if let Some(&pid) = pids.iter().find(|&&pid| pid > MAX_PID) {
        return Err(Offence::Process(pid));
    }
    pids.sort_unstable();
    pids.dedup();
    Ok(pids)
}

/// Mounts are checked but not returned: a job outside a container has the node's files already.
pub(crate) fn variables(
    needs: Needs,
    grant: &Grant,
) -> Result<Vec<(String, Option<String>)>, Offence> {
    at_most(MAX_VARIABLES, "variables", needs.variables.len())?;
    at_most(MAX_MOUNTS, "mounts", needs.mounts.len())?;
    for mount in &needs.mounts {
        if !grant.mounts(&mount.host_path) || !is_plain_path(&mount.container_path) {
            let (from, to) = (shown(&mount.host_path), shown(&mount.container_path));
            return Err(Offence::Mount(format!("{from} at {to}")));
        }
    }
    let values = needs.variables.iter().filter_map(|variable| variable.value.as_ref());
    at_most(2 * MAX_VALUE, "bytes of variables", values.map(String::len).sum())?;
    needs.variables.into_iter().map(|each| variable(each, grant)).collect()
}

fn variable(variable: Variable, grant: &Grant) -> Result<(String, Option<String>), Offence> {
    let Variable { name, value } = variable;
    if !is_variable_name(&name) || name.starts_with("HOSTLER_") {
        return Err(Offence::ReservedVariable(shown(&name)));
    }
    let granted = grant.names_variable(&name);
    if !granted && !selects_devices(&name) {
        return Err(Offence::Variable(name));
    }
    if let Some(value) = &value {
        at_most(MAX_VALUE, "bytes in one variable", value.len())?;
        // A list of numbers or ids names no file, and means nothing to a shell.
        let plain = || value.bytes().all(|b| b.is_ascii_alphanumeric() || b",-_.:".contains(&b));
        if !(plain() || granted && printable(value) == *value) {
            return Err(Offence::Value { name, value: shown(value) });
        }
    }
    Ok((name, value))
}
