//! Compares Hostler's values with those of a vendor's tool.

use std::fmt::Display;

use hostler_api::{Device, Link, Topology};
use hostler_core::{Scope, Value};
use rustix::fs::{Access, access};

use super::report::{NotPassed, Outcome, fail, skip};
use super::session::Session;
use crate::output::{counted, truncated};

pub const MIB: f64 = (1 << 20) as f64;
const DIFFERENCES_SHOWN: usize = 8;
/// The two readings are not taken at the same moment, so one difference does not prove a fault.
const ATTEMPTS: usize = 3;

pub struct Comparison {
    tool: &'static str,
    agreed: usize,
    differences: Vec<String>,
}

impl Comparison {
    pub fn with(tool: &'static str) -> Self {
        Self { tool, agreed: 0, differences: Vec::new() }
    }

    /// What the tool does not give is not compared. What only the tool gives is a difference.
    pub fn same<T: PartialEq + Display>(
        &mut self,
        what: String,
        ours: Option<T>,
        theirs: Option<T>,
    ) {
        self.compare(what, ours, theirs, |ours, theirs| ours == theirs);
    }

    pub fn near(&mut self, what: String, ours: Option<f64>, theirs: Option<f64>, within: f64) {
        let [ours, theirs] = [ours, theirs].map(|value| value.map(f64::round));
        self.compare(what, ours, theirs, |ours, theirs| (ours - theirs).abs() <= within);
    }

    fn compare<T: Display>(
        &mut self,
        what: String,
        ours: Option<T>,
        theirs: Option<T>,
        agree: impl Fn(&T, &T) -> bool,
    ) {
        let Some(theirs) = theirs else { return };
        let ours = match ours {
            Some(ours) if agree(&ours, &theirs) => return self.agreed += 1,
            Some(ours) => ours.to_string(),
            None => "missing".into(),
        };
        self.differ(format!("{what} is {ours} in Hostler and {theirs} in {}", self.tool));
    }

    /// Counts a value that the caller has found to be the same.
    pub fn agree(&mut self) {
        self.agreed += 1;
    }

    pub fn differ(&mut self, difference: String) {
        self.differences.push(difference);
    }

    pub fn lacks(&mut self, what: impl Display) {
        self.differ(format!("{} lists {what}, and Hostler does not", self.tool));
    }

    /// For a device that the tool does not list. In a container, sysfs shows devices that cannot
    /// be opened, and Hostler is right to list them as long as it does not lease them.
    pub fn unlisted(&mut self, device: &Device) {
        let mut own = device.nodes.iter().filter(|node| node.scope == Scope::Exclusive);
        let is_reachable = own.all(|node| access(&node.path, Access::READ_OK).is_ok());
        if device.withheld.is_none() && is_reachable {
            let (label, tool) = (&device.label, self.tool);
            self.differ(format!("Hostler offers {label}, and {tool} does not list it"));
        }
    }

    /// `subject` is what the values are of, like `8 GPUs`.
    pub fn outcome(self, subject: &str) -> Outcome {
        let Self { tool, agreed, differences } = self;
        match (agreed, differences.is_empty()) {
            (_, false) => fail(first_of(differences)),
            (0, true) => skip(format!("{tool} gives nothing to compare")),
            _ => {
                Ok(format!("Hostler and {tool} agree on {} of {subject}", counted(agreed, "value")))
            }
        }
    }
}

/// Joins sentences, of which a large node can have hundreds.
pub fn first_of(differences: Vec<String>) -> String {
    truncated(differences, DIFFERENCES_SHOWN, |more| format!("and {more} more")).join("; ")
}

/// Fails only if `attempt` fails after each of several health checks.
pub async fn with_retries(
    session: &mut Session<'_>,
    mut attempt: impl AsyncFnMut(&mut Session<'_>) -> Outcome,
) -> Outcome {
    for _ in 1..ATTEMPTS {
        match attempt(session).await {
            Err(NotPassed::Failed(_)) => tokio::time::sleep(session.check_interval).await,
            settled => return settled,
        }
    }
    attempt(session).await
}

pub fn text<'a>(device: &'a Device, attribute: &str) -> Option<&'a str> {
    match device.attributes.get(attribute)? {
        Value::Text(text) => Some(text),
        _ => None,
    }
}

pub fn integer(device: &Device, attribute: &str) -> Option<i64> {
    match device.attributes.get(attribute)? {
        Value::Integer(number) => Some(*number),
        _ => None,
    }
}

/// What jobs can use: the total, less the driver's reserve.
pub fn memory_mib(device: &Device) -> Option<f64> {
    let reserved = integer(device, "memory-reserved").unwrap_or_default();
    Some((integer(device, "memory")? as f64 - reserved as f64) / MIB)
}

pub fn used_mib(device: &Device) -> f64 {
    reading(device, "memory-used").unwrap_or_default() / MIB
}

pub fn reading(device: &Device, name: &str) -> Option<f64> {
    device.readings.get(name).copied()
}

pub fn links_between<'a>(topology: &'a Topology, a: &Device, b: &Device) -> Vec<&'a Link> {
    let joins = |link: &&Link| {
        let ends = [&topology.devices[link.a], &topology.devices[link.b]];
        ends.contains(&&a.id) && ends.contains(&&b.id)
    };
    topology.links.iter().filter(joins).collect()
}

/// A PCI address as sysfs writes it. Tools use capitals, and some a longer domain.
pub fn pci_address(text: &str) -> Option<String> {
    hostler_core::PciAddress::parse(text.trim()).map(|address| address.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn near(ours: Option<f64>, theirs: Option<f64>) -> Outcome {
        let mut comparison = Comparison::with("acme-smi");
        comparison.near("the heat".into(), ours, theirs, 2.0);
        comparison.outcome("1 card")
    }

    #[test]
    fn nothing_to_compare_is_no_agreement() {
        assert_eq!(near(Some(30.0), None), skip("acme-smi gives nothing to compare"));
        assert!(near(Some(30.0), Some(32.0)).is_ok());
        assert_eq!(
            near(Some(30.0), Some(33.0)),
            fail("the heat is 30 in Hostler and 33 in acme-smi")
        );
        assert_eq!(
            near(None, Some(33.0)),
            fail("the heat is missing in Hostler and 33 in acme-smi")
        );
    }
}
