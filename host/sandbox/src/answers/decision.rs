//! Checks the form of an admission plugin's answer. The ledger keeps it within the host's limits.

use std::collections::BTreeSet;
use std::time::Duration;

use hostler_core::{Decision, DeviceId, Narrowing, excerpt};

use super::at_most;
use crate::Violation;
use crate::text::sanitised;
use crate::wit::admission as wit;

const MAX_IDS: usize = 2048;
const MAX_QUEUE_NAME: usize = 128;
/// No request may ask for longer.
const TEN_YEARS: Duration = Duration::from_hours(10 * 365 * 24);

pub(crate) fn decision(answer: wit::Decision) -> Result<Decision, Violation> {
    Ok(match answer {
        wit::Decision::Accept => Decision::Accept,
        wit::Decision::Refuse(why) => Decision::Refuse(reason(&why)?),
        wit::Decision::Narrow(narrowing) => {
            if narrowing.time_limit_ms == Some(0) {
                return Err(Violation::Decision(
                    "a time limit of 0; it should refuse instead".into(),
                ));
            }
            Decision::Narrow(Narrowing {
                reason: reason(&narrowing.reason)?,
                queue: narrowing.queue.map(|name| excerpt(&name, MAX_QUEUE_NAME)),
                time: narrowing.time_limit_ms.map(|ms| Duration::from_millis(ms).min(TEN_YEARS)),
                only: narrowing.only.map(ids).transpose()?,
                except: ids(narrowing.except)?,
            })
        }
    })
}

fn reason(text: &str) -> Result<String, Violation> {
    match text.trim() {
        "" => Err(Violation::Decision("no reason, and the user must be told one".into())),
        text => Ok(sanitised(text)),
    }
}

/// An id need not be known: a card may be absent now, or be listed only as its partitions' parent.
fn ids(ids: Vec<String>) -> Result<BTreeSet<DeviceId>, Violation> {
    at_most(MAX_IDS, "device ids", ids.len())?;
    let invalid = |id| Violation::Decision(format!("\"{}\" as a device's id", sanitised(id)));
    ids.iter().map(|id| id.parse().map_err(|_| invalid(id))).collect()
}
