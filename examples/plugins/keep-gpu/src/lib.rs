//! Keeps one GPU for one group. The settings are `group` (lab) and `gpu` (0).

use hostler_sdk::admission::{Admission, Decision, Narrowing, Request};
use hostler_sdk::{Attributes, Device, Result, context, settings};

hostler_sdk::manifest!("name = 'keep-gpu'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_admission!(KeepGpu);

pub struct KeepGpu;

impl Admission for KeepGpu {
    fn admit(request: &Request) -> Result<Decision> {
        let settings = settings::all();
        let group = settings.text("group").unwrap_or("lab");
        let index = settings.integer("gpu").unwrap_or(0);
        if request.requester.is_in(group) {
            return Ok(Decision::Accept);
        }
        // Partitions have indexes of their own, and the card's id covers them.
        let is_kept =
            |it: &&Device| it.class == "gpu" && it.parent.is_none() && i64::from(it.index) == index;
        let except = context::devices().iter().filter(is_kept).map(|it| it.id.clone()).collect();
        let reason = format!("GPU {index} is kept for the group {group}");
        Ok(Decision::Narrow(Narrowing { except, ..Narrowing::because(reason) }))
    }
}

#[cfg(test)]
mod tests;
