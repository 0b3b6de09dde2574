//! Gives a guest one device, for at most two hours.

use hostler_sdk::Result;
use hostler_sdk::admission::{Admission, Decision, Narrowing, Request};

#[cfg(test)]
mod tests;

hostler_sdk::manifest!(
    r#"
name = "acme"
version = "0.1.0"
options = []
"#
);
hostler_sdk::export_admission!(Rule);

const TWO_HOURS_MS: u64 = 2 * 3600 * 1000;

struct Rule;

impl Admission for Rule {
    fn admit(request: &Request) -> Result<Decision> {
        if !request.requester.is_in("guests") {
            return Ok(Decision::Accept);
        }
        // `devices` are those that the request names. They may or may not be part of a count.
        let counted: u32 = request.wants.iter().map(|want| want.count).sum();
        if counted > 1 || request.devices.len() > 1 {
            return Ok(Decision::Refuse("a guest may ask for one device at a time".into()));
        }
        let narrowing = Narrowing::because("a guest's job may last two hours");
        Ok(Decision::Narrow(Narrowing { time_limit_ms: Some(TWO_HOURS_MS), ..narrowing }))
    }
}
