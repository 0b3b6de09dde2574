//! Drains the node while Slurm could give a job a device that it must not have.
//!
//! Slurm cannot drain one device. A drain is ours if its reason begins with [`PREFIX`], so slurmctld
//! itself keeps that record, through a restart of either side.

use hostler_core::printable;
use hostler_engine::NodeState;

use crate::commands::{Commands, Error, Node};
use crate::edition::{Edition, UNREAD};
use crate::gres_conf::Gres;
use crate::leases::{Readiness, readiness};
use crate::numbering::locate;

const PREFIX: &str = "hostler: ";
const MAX_REASON: usize = 240;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wanted {
    Drained(String),
    Open,
    /// It is too early to tell, so the node stays as it is.
    Unknown,
}

/// `listed` is what `gres.conf` has, or why that cannot be used.
pub fn wanted(state: &NodeState, listed: &Result<Vec<Gres>, String>) -> Wanted {
    if let Some(maintenance) = state.ledger().maintenance() {
        return Wanted::Drained(format!("the node is in maintenance, {maintenance}"));
    }
    let listed = match listed {
        Ok(listed) => listed,
        Err(why) => return Wanted::Drained(why.clone()),
    };
    let of = |gres| match locate(state.ledger().inventory(), gres) {
        Ok(at) => readiness(state, at),
        Err(why) => Readiness::Blocked(why),
    };
    let all = Vec::from_iter(listed.iter().map(of));
    let blocked = all.iter().filter_map(|it| match it {
        Readiness::Blocked(why) => Some(why.as_str()),
        _ => None,
    });
    match Vec::from_iter(blocked)[..] {
        [] if all.contains(&Readiness::Pending) => Wanted::Unknown,
        [] => Wanted::Open,
        [only] => Wanted::Drained(only.into()),
        [first, ref rest @ ..] => Wanted::Drained(format!("{first} (and {} more)", rest.len())),
    }
}

/// The arguments of `scontrol update` that bring the node to the wanted state, if it is ours to
/// change.
fn changes(node: &Node, wanted: &Wanted) -> Vec<String> {
    let has = |flag: &str| node.state.iter().any(|it| it.starts_with(flag));
    let is_ours = node.reason.as_ref().is_some_and(|reason| reason.starts_with(PREFIX));
    // `scontrol reboot ASAP` drains too, and may keep our reason.
    if !is_ours && (node.reason.is_some() || has("DRAIN")) || has("REBOOT") {
        return Vec::new();
    }
    match wanted {
        Wanted::Drained(why) => {
            // scontrol strips quotes, and the reason must read back as it was written.
            let mut reason = format!("{PREFIX}{}", printable(why).replace('"', "'"));
            reason.truncate(reason.floor_char_boundary(MAX_REASON));
            let reason = reason.trim_end();
            if has("DRAIN") && node.reason.as_deref() == Some(reason) {
                return Vec::new();
            }
            vec!["State=DRAIN".into(), format!("Reason={reason}")]
        }
        // RESUME would also bring up a node that is down.
        Wanted::Open if is_ours && has("DRAIN") => vec!["State=UNDRAIN".into()],
        Wanted::Open | Wanted::Unknown => Vec::new(),
    }
}

impl Commands {
    /// Drains or undrains the node, unless somebody else has taken it out of service. Returns the
    /// node as it was.
    pub(crate) fn apply(&self, wanted: &Wanted, edition: &Edition) -> Result<Node, Error> {
        let node = self.show_node()?;
        let changes = match wanted {
            Wanted::Open | Wanted::Unknown if edition.is_unread_on(&node) => {
                changes(&node, &Wanted::Drained(format!("{UNREAD}; restart slurmd")))
            }
            _ => changes(&node, wanted),
        };
        if !changes.is_empty() {
            self.update_node(&Vec::from_iter(changes.iter().map(String::as_str)))?;
            tracing::info!(node = self.node, "told Slurm: {}", changes.join(" "));
        }
        Ok(node)
    }

    /// Drains the node, unless it is drained already. The daemon undrains it when all is well.
    pub fn drain(&self, why: String) -> Result<(), Error> {
        if self.show_node()?.reason.is_some() {
            return Ok(());
        }
        self.apply(&Wanted::Drained(why), &Edition::default()).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(state: &str, reason: Option<&str>, wanted: &Wanted) -> String {
        let state = state.split('+').map(String::from).collect();
        let node = Node { state, reason: reason.map(String::from), ..Node::default() };
        changes(&node, wanted).join(" ")
    }

    #[test]
    fn own_drain_is_made_once_kept_up_to_date_and_lifted() {
        let (fault, drain) =
            (Wanted::Drained("a \"b\"".into()), "State=DRAIN Reason=hostler: a 'b'");
        assert_eq!(change("MIXED", None, &fault), drain);
        assert_eq!(change("IDLE+DRAIN", Some("hostler: a 'b'"), &fault), "");
        assert_eq!(change("IDLE+DRAIN", Some("hostler: c"), &fault), drain);
        assert_eq!(change("IDLE+DRAIN", Some("hostler: c"), &Wanted::Unknown), "");
        assert_eq!(change("IDLE+DRAIN", Some("hostler: c"), &Wanted::Open), "State=UNDRAIN");
    }

    #[test]
    fn anybody_elses_drain_is_neither_overwritten_nor_lifted() {
        for (state, reason) in [
            ("IDLE+DRAIN", Some("new fans")),
            ("IDLE+DRAIN", None),
            ("DOWN", Some("Not responding")),
            ("MIXED+DRAIN+REBOOT_REQUESTED", Some("hostler: c")),
        ] {
            for wanted in [Wanted::Open, Wanted::Drained("a".into())] {
                assert_eq!(change(state, reason, &wanted), "", "{state} {reason:?}");
            }
        }
    }
}
