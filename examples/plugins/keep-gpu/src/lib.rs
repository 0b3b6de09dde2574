//! Keeps one GPU for one group. The settings are `group` (lab) and `gpu` (0), an index or an id.

use hostler_sdk::admission::{Admission, Decision, Narrowing, Request};
use hostler_sdk::{Attributes, Device, Result, Value, context, settings};

hostler_sdk::manifest!("name = 'keep-gpu'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_admission!(KeepGpu);

pub struct KeepGpu;

impl Admission for KeepGpu {
    fn admit(request: &Request) -> Result<Decision> {
        let settings = settings::all();
        let group = settings.value("group").map_or(Some("lab"), |_| settings.text("group"));
        let group = group.ok_or("its setting `group` must be a text")?;
        let gpu = match settings.value("gpu").unwrap_or(&Value::Integer(0)) {
            Value::Integer(index) => index.to_string(),
            Value::Text(name) => name.clone(),
            _ => return Err("its setting `gpu` must be an index or an id".into()),
        };
        if request.requester.is_in(group) {
            return Ok(Decision::Accept);
        }
        // A card's id covers its partitions. Their indexes count only if the card is not listed.
        let all = context::devices();
        let card = |it: &Device| it.parent.as_ref().unwrap_or(&it.id).clone();
        let is_of_listed = |it: &Device| it.parent.iter().any(|id| all.iter().any(|d| d.id == *id));
        let has_index = |it: &Device| it.class == "gpu" && it.index.to_string() == gpu;
        let kept = all.iter().filter(|it| card(it) == gpu || has_index(it) && !is_of_listed(it));
        let except = Vec::from_iter(kept.map(card));
        // If the GPU is absent, it may come back while the request waits.
        let only = except.is_empty().then(|| all.iter().map(card).collect());
        let reason = format!("GPU {gpu} is kept for the group {group}");
        Ok(Decision::Narrow(Narrowing { only, except, ..Narrowing::because(reason) }))
    }
}

#[cfg(test)]
mod tests;
