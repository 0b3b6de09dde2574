//! Keeps one GPU for one group. The settings are `group` (lab) and `gpu` (0).

use hostler_sdk::admission::{Admission, Decision, Narrowing, Request};
use hostler_sdk::{Attributes, Device, Result, context, settings};

hostler_sdk::manifest!("name = 'keep-gpu'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_admission!(KeepGpu);

pub struct KeepGpu;

impl Admission for KeepGpu {
    fn admit(request: &Request) -> Result<Decision> {
        let settings = settings::all();
        let group = settings.value("group").map_or(Some("lab"), |_| settings.text("group"));
        let index = settings.value("gpu").map_or(Some(0), |_| settings.integer("gpu"));
        let (group, index) =
            group.zip(index).ok_or("`group` must be a text, and `gpu` a number")?;
        if request.requester.is_in(group) {
            return Ok(Decision::Accept);
        }
        // A card's id covers its partitions. Their indexes count only if the card is not listed.
        let all = context::devices();
        let card = |it: &Device| it.parent.as_ref().unwrap_or(&it.id).clone();
        let is_of_listed = |it: &Device| it.parent.iter().any(|id| all.iter().any(|d| d.id == *id));
        let kept = all.iter().filter(|it| it.class == "gpu" && i64::from(it.index) == index);
        let except = Vec::from_iter(kept.filter(|it| !is_of_listed(it)).map(card));
        // If the GPU is absent, it may come back while the request waits.
        let only = except.is_empty().then(|| all.iter().map(card).collect());
        let reason = format!("GPU {index} is kept for the group {group}");
        Ok(Decision::Narrow(Narrowing { only, except, ..Narrowing::because(reason) }))
    }
}

#[cfg(test)]
mod tests;
