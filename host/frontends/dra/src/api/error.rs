//! Why a call to the API server has failed.

use std::fmt::Display;
use std::time::Duration;

use hostler_core::excerpt;
use serde::Deserialize;

const LONGEST_MESSAGE: usize = 400;
/// A server that asks for a longer pause is asked again after this one.
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setup(String),
    #[error("the API server cannot be reached: {0}")]
    Unreachable(String),
    #[error("the API server answered {status}: {message}")]
    Refused { status: u16, message: String, retry_after: Option<Duration> },
    #[error("the cluster has no node {0}")]
    NoNode(String),
    #[error("a message to or from the API server is malformed: {0}")]
    Malformed(String),
}

impl Error {
    /// `body` is a `Status`, unless a proxy has answered.
    pub(super) fn refused(status: u16, body: &[u8], retry_after: Option<Duration>) -> Self {
        #[derive(Deserialize)]
        struct Status {
            message: String,
        }
        let message = serde_json::from_slice::<Status>(body)
            .map_or_else(|_| String::from_utf8_lossy(body).into_owned(), |it| it.message);
        let retry_after = retry_after.map(|it| it.min(LONGEST_PAUSE));
        Self::Refused { status, message: excerpt(message.trim(), LONGEST_MESSAGE), retry_after }
    }

    /// The innermost cause is the one that says what happened.
    pub(super) fn unreachable(error: &(dyn std::error::Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |it| it.source()).last().unwrap_or(error);
        Self::Unreachable(excerpt(&cause.to_string(), LONGEST_MESSAGE))
    }

    pub(super) fn malformed(error: impl Display) -> Self {
        Self::Malformed(excerpt(&error.to_string(), LONGEST_MESSAGE))
    }

    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }

    pub fn is_not_found(&self) -> bool {
        self.status() == Some(404)
    }

    /// Whether the object itself is at fault, so that another may well be accepted.
    pub fn is_invalid(&self) -> bool {
        matches!(self.status(), Some(400 | 413 | 422))
    }

    /// The pause that the server has asked for.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Refused { retry_after, .. } = self { *retry_after } else { None }
    }
}
