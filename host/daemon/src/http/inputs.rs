//! Extractors that parse the parts of a request, or refuse it with a message.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use axum::http::request::Parts;
use hostler_api::{Code, Refusal};
use hostler_core::LeaseId;
use hostler_engine::Engine;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::table::{Describe, Operation};
use super::{PeerIdentity, Refused};

pub type EngineState = State<Arc<Engine>>;

impl<T> Describe for State<T> {}

impl Describe for PeerIdentity {}

#[derive(Deserialize, JsonSchema)]
pub struct LeasePath {
    pub id: LeaseId,
}

impl<S: Send + Sync> FromRequestParts<S> for LeasePath {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refused> {
        let path = Path::from_request_parts(parts, state).await;
        Ok(path
            .map_err(|_| Refusal::new(Code::Invalid, "the id of a lease or a job is a number"))?
            .0)
    }
}

impl Describe for LeasePath {
    fn describe(operation: &mut Operation<'_>) {
        operation.parameters::<Self>("path");
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct DevicePath {
    /// An id, an index or a PCI address.
    pub device: String,
}

impl<S: Send + Sync> FromRequestParts<S> for DevicePath {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refused> {
        let path = Path::from_request_parts(parts, state).await;
        Ok(path.map_err(|rejection| Refusal::new(Code::Invalid, rejection.body_text()))?.0)
    }
}

impl Describe for DevicePath {
    fn describe(operation: &mut Operation<'_>) {
        operation.parameters::<Self>("path");
    }
}

pub struct QueryParams<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for QueryParams<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refused> {
        let query = Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|rejection| Refusal::new(Code::Invalid, rejection.body_text()))?.0))
    }
}

impl<T: JsonSchema> Describe for QueryParams<T> {
    fn describe(operation: &mut Operation<'_>) {
        operation.parameters::<T>("query");
    }
}

/// Ignores the content type, so that a plain `curl -d` works.
pub struct JsonBody<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = Refused;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refused> {
        parse(&body(request).await?).map(Self)
    }
}

impl<T: JsonSchema> Describe for JsonBody<T> {
    fn describe(operation: &mut Operation<'_>) {
        operation.takes::<T>(true);
    }
}

/// A body that may be left out.
pub struct OptionalBody<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Default> FromRequest<S> for OptionalBody<T> {
    type Rejection = Refused;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refused> {
        let body = body(request).await?;
        Ok(Self(if body.is_empty() { T::default() } else { parse(&body)? }))
    }
}

impl<T: JsonSchema> Describe for OptionalBody<T> {
    fn describe(operation: &mut Operation<'_>) {
        operation.takes::<T>(false);
    }
}

async fn body(request: Request) -> Result<Bytes, Refused> {
    let body = Bytes::from_request(request, &()).await;
    Ok(body.map_err(|rejection| Refusal::new(Code::Invalid, rejection.body_text()))?)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refused> {
    // Serde would otherwise accept a list in place of an object.
    if !body.trim_ascii_start().starts_with(b"{") {
        let why = r#"the body must be a JSON object, like {"resources": {"gpu": 2}}"#;
        return Err(Refusal::new(Code::Invalid, why).into());
    }
    let json = Json::from_bytes(body);
    Ok(json.map_err(|rejection| Refusal::new(Code::Invalid, rejection.body_text()))?.0)
}
