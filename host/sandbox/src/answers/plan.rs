//! Checks a plan for a reset.

use hostler_core::{Attributes, Device};

use super::at_most;
use super::device::{Flaws, attributes};
use crate::Violation;
use crate::text::sanitised;
use crate::wit::recovery;

const MAX_SERVICES: usize = 16;

/// The fields are documented in `wit/recovery.wit`.
#[derive(Clone, Debug, PartialEq)]
pub struct ResetPlan {
    pub companions: Vec<Device>,
    pub services: Vec<String>,
    pub attributes: Attributes,
}

pub(crate) fn plan(
    answer: recovery::Plan,
    others: &[Device],
    warning: &mut Option<String>,
) -> Result<ResetPlan, Violation> {
    // The limit is generous, so that a near miss gets the more specific error below.
    at_most(2 * others.len() + 8, "companions", answer.companions.len())?;
    at_most(MAX_SERVICES, "services", answer.services.len())?;
    let mut companions = Vec::new();
    for id in &answer.companions {
        let device = others.iter().find(|device| device.id.as_str() == id);
        let device = device.ok_or_else(|| Violation::Companion(sanitised(id)))?;
        if !companions.contains(device) {
            companions.push(device.clone());
        }
    }
    let mut flaws = Flaws(None);
    let attributes = attributes(answer.attributes, &mut flaws);
    *warning = flaws.0.or(warning.take());
    let services = answer.services.iter().map(|name| sanitised(name)).collect();
    Ok(ResetPlan { companions, services, attributes })
}
