//! Refuses a request that has no time limit, unless an admin makes it.

use hostler_sdk::Result;
use hostler_sdk::admission::{Admission, Decision, Request};

hostler_sdk::manifest!("name = 'require-time'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_admission!(RequireTime);

pub struct RequireTime;

impl Admission for RequireTime {
    fn admit(request: &Request) -> Result<Decision> {
        if request.requester.time_limit_ms.is_some() || request.admin {
            return Ok(Decision::Accept);
        }
        let remedy = match request.kind.as_str() {
            "container" => "start the container within `hostler run --time 4h`",
            _ => "give one, like --time 4h",
        };
        Ok(Decision::Refuse(format!("every job here needs a time limit; {remedy}")))
    }
}

#[cfg(test)]
mod tests;
