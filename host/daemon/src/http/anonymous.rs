//! Takes the names out of what a port serves beyond loopback, where every pod or host can read it.
//!
//! Text in JSON is hidden unless its field is listed here, so a new field gives nothing away. Keys
//! and numbers stay, so a table by user must be in `REMOVED`, and a new id of one in `ZEROED`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::middleware::Next;
use axum::response::Response;
use hostler_engine::error::failed;
use hostler_engine::runtime::off_thread;
use serde_json::Value;
use tokio::sync::Mutex;

use super::Refused;
use super::table::Describe;
use crate::daemon::Daemon;

const HIDDEN: &str = "(hidden)";
const NOTE: &str = "this port hides names, notes and reasons, since it is not on a loopback \
                    address; see them with `hostler status`, or set listen-details = true";

/// Text that neither a user nor a workload chooses, and that names neither.
#[rustfmt::skip]
const SHOWN: &[&str] = &[
    // Devices.
    "id", "device", "devices", "unguarded", "label", "resource", "class", "model", "pci", "parent",
    "health", "health_source", "remedy", "owner", "steps", "scope", "cpus", "promised",
    "resetter", "companions", "stage", "next_reset",
    // The node, its queues and its plugins.
    "node", "version", "simulation", "isolation", "isolation_reason", "mode", "needs_restart",
    "name", "queue", "placement", "ordering", "plugin", "digest", "exports", "function",
    // Leases, events and refusals.
    "state", "outcome", "obstacle", "front_end", "kind", "code", "type", "signal",
    // What a usage report's rows are. On this port they are never users.
    "by",
    // Times.
    "time", "created", "granted", "ends", "since", "health_since", "loaded", "warned", "reclaim",
    "until", "complete_since", "waiting_since", "estimated_start", "start", "end", "period",
];
/// Tables that describe the hardware, whatever their keys.
const SHOWN_WHOLE: &[&str] = &["advice", "attributes", "labels", "libraries"];
/// Lists that say something of each user.
const EMPTIED: &[&str] = &["accounts", "denials", "problems"];
/// What a user or a site's rules have chosen, and which an answer may lack.
const REMOVED: &[&str] = &["admission", "options", "restrictions", "select"];
const ZEROED: &[&str] = &["uid", "pid"];

/// Marks a request whose answer must name nobody. Handlers that do not answer in JSON check it.
#[derive(Clone)]
pub struct Anonymous;

impl Describe for Option<Extension<Anonymous>> {}

/// Answers are redacted one at a time, because parsing one takes many times its size in memory.
#[derive(Clone, Default)]
pub struct RedactionLock(Arc<Mutex<()>>);

pub async fn hide_names(
    State(daemon): State<Daemon>,
    Extension(RedactionLock(permit)): Extension<RedactionLock>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refused> {
    if daemon.config().config.listen_details || request.uri().path() == "/v1/openapi.json" {
        return Ok(next.run(request).await);
    }
    request.extensions_mut().insert(Anonymous);
    let response = next.run(request).await;
    let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|it| it == "application/json");
    if !is_json || response.status().is_client_error() {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(failed)?;
    let permit = permit.lock_owned().await;
    let hidden = off_thread(move || {
        let (_permit, mut answer) = (permit, serde_json::from_slice(&bytes)?);
        hide("", &mut answer);
        serde_json::to_vec(&answer)
    });
    head.headers.remove(CONTENT_LENGTH);
    Ok(Response::from_parts(head, hidden.await.map_err(failed)?.into()))
}

fn hide(field: &str, value: &mut Value) {
    match value {
        // What a lease asked for, like `2 GPUs (rack=a)`, without its selectors.
        Value::String(text) if field == "wants" => {
            text.truncate(text.find(" (").unwrap_or(text.len()));
        }
        Value::String(text) if !SHOWN.contains(&field) => *text = HIDDEN.into(),
        Value::Number(_) if ZEROED.contains(&field) => *value = 0.into(),
        // An empty list would make a node with problems look healthy.
        Value::Array(notes) if field == "notes" => *notes = vec![NOTE.into()],
        Value::Array(items) if EMPTIED.contains(&field) => items.clear(),
        Value::Array(items) => items.iter_mut().for_each(|item| hide(field, item)),
        Value::Object(_) if SHOWN_WHOLE.contains(&field) => {}
        Value::Object(wants) if field == "wants" => {
            wants.values_mut().for_each(|want| hide(field, want));
        }
        Value::Object(fields) => {
            fields.retain(|name, _| !REMOVED.contains(&name.as_str()));
            fields.iter_mut().for_each(|(name, value)| hide(name, value));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_of_an_unknown_field_is_hidden_and_figures_stay() {
        let mut answer = json!([{
            "id": 7, "state": "active", "uid": 1000, "later": {"more": ["alice"], "count": 2},
            "request": {"options": {"alice": "x"}}, "wants": {"7": "2 GPUs (team=alice)"},
        }]);
        hide("", &mut answer);
        let expected = json!([{
            "id": 7, "state": "active", "uid": 0, "later": {"more": [HIDDEN], "count": 2},
            "request": {}, "wants": {"7": "2 GPUs"},
        }]);
        assert_eq!(answer, expected);
    }
}
