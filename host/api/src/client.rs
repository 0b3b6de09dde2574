//! A client that keeps one connection, and makes another when that has gone.

use std::error::Error as StdError;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hostler_core::{LeaseId, LeaseState};
use http_body_util::{BodyExt, Full};
use hyper::Method;
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::net::UnixStream;

use crate::{
    Device, Event, EventFilter, Extension, Injection, Lease, NewContainer, NewLease, NewPlacement,
    Note, Placement, Plugin, Refusal, Status, Usage, UsageFilter,
};

/// How long a daemon may take over an answer that it is not asked to hold back.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was sent.
    #[error(
        "cannot reach the daemon at {}: {cause}\n  help: start `hostler daemon`, or name its \
         socket with --socket or HOSTLER_SOCKET",
        socket.display()
    )]
    Unreachable { socket: PathBuf, cause: io::Error },
    /// The request may or may not have taken effect.
    #[error("lost the connection to the daemon: {0}")]
    Interrupted(Box<dyn StdError + Send + Sync>),
    #[error("cannot read the daemon's answer: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error(transparent)]
    Refused(Refusal),
}

fn interrupted(cause: impl StdError + Send + Sync + 'static) -> Error {
    Error::Interrupted(cause.into())
}

fn device_route(device: &str, rest: &str) -> String {
    format!("/v1/devices/{}/{rest}", utf8_percent_encode(device, NON_ALPHANUMERIC))
}

#[derive(Debug)]
pub struct Client {
    socket: PathBuf,
    connection: Option<SendRequest<Full<Bytes>>>,
}

impl Client {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.into(), connection: None }
    }

    pub async fn ping(&mut self) -> Result<(), Error> {
        self.get::<IgnoredAny>("/v1/ping").await.map(drop)
    }

    pub async fn status(&mut self) -> Result<Status, Error> {
        self.get("/v1/status").await
    }

    pub async fn plugins(&mut self) -> Result<Vec<Plugin>, Error> {
        self.get("/v1/plugins").await
    }

    pub async fn lease(&mut self, request: &NewLease) -> Result<Lease, Error> {
        self.call(Method::POST, "/v1/leases", serde_json::to_vec(request)?, PATIENCE).await
    }

    pub async fn container(&mut self, container: &NewContainer) -> Result<Lease, Error> {
        self.call(Method::POST, "/v1/containers", serde_json::to_vec(container)?, PATIENCE).await
    }

    pub async fn leases(&mut self) -> Result<Vec<Lease>, Error> {
        self.get("/v1/leases").await
    }

    pub async fn lease_by_id(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.get(&format!("/v1/leases/{id}")).await
    }

    /// A reservation, with the variables for this process.
    pub async fn environment(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.call(Method::POST, &format!("/v1/leases/{id}/environment"), Vec::new(), PATIENCE).await
    }

    pub async fn extend(&mut self, id: LeaseId, time_ms: u64) -> Result<Lease, Error> {
        let body = serde_json::to_vec(&Extension { time_ms })?;
        self.call(Method::POST, &format!("/v1/leases/{id}/extend"), body, PATIENCE).await
    }

    pub async fn place(&mut self, request: &NewPlacement) -> Result<Placement, Error> {
        self.call(Method::POST, "/v1/placements", serde_json::to_vec(request)?, PATIENCE).await
    }

    /// Makes this process the job of a lease that has none, or of a new one on a reservation.
    pub async fn enter(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.call(Method::POST, &format!("/v1/leases/{id}/enter"), Vec::new(), PATIENCE).await
    }

    /// The lease once it has left `state`, or as it is after `timeout`.
    pub async fn watch(
        &mut self,
        id: LeaseId,
        state: LeaseState,
        timeout: Duration,
    ) -> Result<Lease, Error> {
        let route = format!("/v1/leases/{id}?while={state}&timeout_ms={}", timeout.as_millis());
        self.call(Method::GET, &route, Vec::new(), timeout + PATIENCE).await
    }

    pub async fn release(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.call(Method::DELETE, &format!("/v1/leases/{id}"), Vec::new(), PATIENCE).await
    }

    pub async fn events(&mut self, filter: &EventFilter) -> Result<Vec<Event>, Error> {
        let route =
            format!("/v1/events?{}", serde_urlencoded::to_string(filter).map_err(interrupted)?);
        let patience = PATIENCE + Duration::from_millis(filter.timeout_ms.unwrap_or(0));
        self.call(Method::GET, &route, Vec::new(), patience).await
    }

    pub async fn usage(&mut self, filter: &UsageFilter) -> Result<Usage, Error> {
        let query = serde_urlencoded::to_string(filter).map_err(interrupted)?;
        // It may have years to read, after other reports.
        self.call(Method::GET, &format!("/v1/usage?{query}"), Vec::new(), 10 * PATIENCE).await
    }

    pub async fn drain(
        &mut self,
        device: &str,
        note: Option<String>,
    ) -> Result<Vec<Device>, Error> {
        let body = serde_json::to_vec(&Note { note })?;
        self.call(Method::POST, &device_route(device, "drain"), body, PATIENCE).await
    }

    pub async fn undrain(&mut self, device: &str) -> Result<Vec<Device>, Error> {
        self.call(Method::DELETE, &device_route(device, "drain"), Vec::new(), PATIENCE).await
    }

    pub async fn clear(&mut self, device: &str) -> Result<Vec<Device>, Error> {
        self.call(Method::DELETE, &device_route(device, "faults"), Vec::new(), PATIENCE).await
    }

    pub async fn begin_maintenance(&mut self, note: Option<String>) -> Result<Status, Error> {
        self.call(Method::POST, "/v1/maintenance", serde_json::to_vec(&Note { note })?, PATIENCE)
            .await
    }

    pub async fn end_maintenance(&mut self) -> Result<Status, Error> {
        self.call(Method::DELETE, "/v1/maintenance", Vec::new(), 2 * PATIENCE).await
    }

    pub async fn inject(&mut self, injection: &Injection) -> Result<Vec<Device>, Error> {
        self.call(Method::POST, "/v1/simulation", serde_json::to_vec(injection)?, PATIENCE).await
    }

    pub(crate) async fn get<T: DeserializeOwned>(&mut self, route: &str) -> Result<T, Error> {
        self.call(Method::GET, route, Vec::new(), PATIENCE).await
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &mut self,
        method: Method,
        route: &str,
        body: Vec<u8>,
        patience: Duration,
    ) -> Result<T, Error> {
        let request = hyper::Request::builder().method(method).uri(route).header("host", "hostler");
        let request = request.body(Full::from(body)).map_err(interrupted)?;
        let exchange = async {
            let mut connection = self.connect().await?;
            let (head, body) =
                connection.send_request(request).await.map_err(interrupted)?.into_parts();
            let body = body.collect().await.map_err(interrupted)?.to_bytes();
            self.connection = Some(connection);
            if head.status.is_success() {
                Ok(serde_json::from_slice(&body)?)
            } else {
                Err(Error::Refused(serde_json::from_slice(&body)?))
            }
        };
        tokio::time::timeout(patience, exchange).await.map_err(interrupted)?
    }

    async fn connect(&mut self) -> Result<SendRequest<Full<Bytes>>, Error> {
        if let Some(mut kept) = self.connection.take()
            && kept.ready().await.is_ok()
        {
            return Ok(kept);
        }
        let stream = UnixStream::connect(&self.socket).await;
        let stream =
            stream.map_err(|cause| Error::Unreachable { socket: self.socket.clone(), cause })?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(interrupted)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}
