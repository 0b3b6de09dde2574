//! Admits one group only at night. The settings are `group` (students), `from` (20) and `until` (7).

use hostler_sdk::admission::{Admission, Decision, Narrowing, Request};
use hostler_sdk::{Attributes, Result, settings};

hostler_sdk::manifest!("name = 'night-only'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_admission!(NightOnly);

pub struct NightOnly;

impl Admission for NightOnly {
    fn admit(request: &Request) -> Result<Decision> {
        let settings = settings::all();
        let group = settings.value("group").map_or(Some("students"), |_| settings.text("group"));
        let group = group.ok_or("its setting `group` must be a text")?;
        // A job may be submitted by day. It then waits, since each attempt is judged too.
        if !request.requester.is_in(group) || request.kind == "submission" {
            return Ok(Decision::Accept);
        }
        let hour = |name, usual| match settings.value(name).map(|_| settings.integer(name)) {
            None => Ok(usual),
            Some(Some(hour @ 0..24)) => Ok(hour as u8),
            Some(_) => Err(format!("its setting `{name}` must be an hour from 0 to 23")),
        };
        let (from, until) = (hour("from", 20)?, hour("until", 7)?);
        let reason = format!("the group {group} runs only from {from}:00 to {until}:00");
        let left = request.starts.ms_until(until);
        if request.starts.ms_until(from) < left {
            return Ok(Decision::Refuse(reason));
        }
        Ok(Decision::Narrow(Narrowing { time_limit_ms: Some(left), ..Narrowing::because(reason) }))
    }
}

#[cfg(test)]
mod tests;
