//! Reads the events of a watch, which come one to a line.

use std::time::Duration;

use http_body_util::BodyExt;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::client::Body;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::error::Error;

/// Far more than the largest object that the API server stores.
const LONGEST_LINE: usize = 8 << 20;

pub struct Watch {
    body: Body,
    unread: Vec<u8>,
    /// By then the server should have ended the watch, so the connection is dead.
    deadline: Instant,
}

pub enum Change {
    Stored(ResourceSlice),
    Deleted(ResourceSlice),
    /// Only a version from which to resume.
    Bookmark(String),
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Value,
}

impl Watch {
    pub(super) fn new(body: Body, lifetime: Duration) -> Self {
        Self { body, unread: Vec::new(), deadline: Instant::now() + lifetime }
    }

    /// Returns `None` once the server has ended the watch. It may be dropped at any point.
    pub async fn next(&mut self) -> Result<Option<Change>, Error> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return parse(self.unread.drain(..=end).as_slice()).map(Some);
            }
            if self.unread.len() > LONGEST_LINE {
                return Err(Error::Malformed("an event is too long".into()));
            }
            let frame = timeout_at(self.deadline, self.body.frame()).await;
            let frame = frame.map_err(|_| Error::Unreachable("the watch fell silent".into()))?;
            let Some(frame) = frame else { return Ok(None) };
            if let Some(data) = frame.map_err(|error| Error::unreachable(&error))?.data_ref() {
                self.unread.extend_from_slice(data);
            }
        }
    }
}

fn parse(line: &[u8]) -> Result<Change, Error> {
    let Event { r#type, object } = serde_json::from_slice(line).map_err(Error::malformed)?;
    // Going through text again spares the binary a second copy of the slice's deserialiser.
    let text = object.to_string().into_bytes();
    let slice = || serde_json::from_slice(&text).map_err(Error::malformed);
    match r#type.as_str() {
        "ADDED" | "MODIFIED" => Ok(Change::Stored(slice()?)),
        "DELETED" => Ok(Change::Deleted(slice()?)),
        "BOOKMARK" => {
            let version = object["metadata"]["resourceVersion"].as_str();
            Ok(Change::Bookmark(version.unwrap_or_default().into()))
        }
        _ => {
            let status = object["code"].as_u64().and_then(|code| code.try_into().ok());
            let pause = object["details"]["retryAfterSeconds"].as_u64().map(Duration::from_secs);
            Err(Error::refused(status.unwrap_or(500), &text, pause))
        }
    }
}

#[cfg(test)]
mod fuzzing {
    use super::*;

    #[test]
    fn event_of_a_watch_is_read_or_refused_in_a_short_line() {
        let events = [
            r#"{"type":"ADDED","object":{"metadata":{"name":"a"},"spec":{"driver":"hostler","pool":{"name":"n1","generation":1,"resourceSliceCount":1}}}}"#,
            r#"{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"12"}}}"#,
            r#"{"type":"ERROR","object":{"code":429,"message":"busy","details":{"retryAfterSeconds":3}}}"#,
        ];
        hostler_test_support::fuzz::run(&events, |mutant| match parse(&mutant.bytes) {
            Ok(_) => true,
            Err(error) => {
                let message = error.to_string();
                assert!(message.len() < 2000 && !message.contains(['\x1b', '\0']), "{message:?}");
                !matches!(error, Error::Malformed(_))
            }
        });
    }
}
