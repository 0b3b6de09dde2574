//! Answers that grow with the node, its queue or its history, and so are built on another thread.

use std::marker::PhantomData;

use axum::Json;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use hostler_api::Refusal;
use hostler_engine::error::failed;
use hostler_engine::reporter::Reporter;
use schemars::JsonSchema;
use serde::Serialize;

use super::Refused;
use super::table::{Describe, Operation};

/// A `T` in JSON.
pub struct Rendered<T>(Result<Bytes, Refusal>, PhantomData<fn() -> T>);

impl<T: Serialize + 'static> Rendered<T> {
    /// Calls `prepare` here to copy what it needs of the node's state. The function that it returns
    /// builds the answer on the thread for reports.
    pub async fn build<F: FnOnce() -> T + Send + 'static>(prepare: impl FnOnce() -> F) -> Self {
        let reporter = Reporter::acquire().await;
        let build = prepare();
        reporter.run(|| Self::here(&build())).await
    }

    /// For an answer that only has to be written out.
    pub async fn of(answer: T) -> Self
    where
        T: Send,
    {
        Self::build(|| || answer).await
    }

    /// Writes an answer out on the calling thread.
    pub fn here(answer: &T) -> Self {
        Self::from_json(serde_json::to_vec(answer).map(Bytes::from).map_err(failed))
    }

    pub fn from_json(json: Result<Bytes, Refusal>) -> Self {
        Self(json, PhantomData)
    }

    pub fn json(&self) -> Option<Bytes> {
        self.0.clone().ok()
    }
}

impl<T> IntoResponse for Rendered<T> {
    fn into_response(self) -> Response {
        self.0
            .map(|json| ([(CONTENT_TYPE, "application/json")], json))
            .map_err(Refused)
            .into_response()
    }
}

impl<T: JsonSchema> Describe for Rendered<T> {
    fn describe(operation: &mut Operation<'_>) {
        Json::<T>::describe(operation);
    }
}
