//! An API client that keeps one connection open, and reconnects when it is lost.

use std::error::Error as StdError;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hostler_core::{LeaseId, LeaseState, Refusal, span};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::containers::NewContainer;
use crate::devices::Device;
use crate::events::{Event, EventFilter};
use crate::leases::Lease;
use crate::maintenance::{MaintenanceEnd, NewMaintenanceWindow, Note, ScheduledMaintenance};
use crate::overview::Topology;
use crate::plugins::Plugin;
use crate::requests::{Entry, Extension, NewLease, NewPlacement, Placement};
use crate::resets::Reset;
use crate::simulation::Injection;
use crate::status::Status;
use crate::usage::{Usage, UsageFilter};
use crate::yarn::{DockerContainer, NewYarnLease, YarnKey, YarnOffer};

const MINUTE: Duration = Duration::from_secs(60);
const FINAL_POLL: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was sent.
    #[error(
        "cannot reach the daemon at {socket}: {cause}\n  help: start `hostler daemon`, or name its \
         socket with --socket or HOSTLER_SOCKET"
    )]
    Unreachable { socket: PathBuf, cause: io::Error },
    /// The request may or may not have taken effect.
    #[error("lost the connection to the daemon: {0}")]
    Interrupted(Box<dyn StdError + Send + Sync>),
    /// The request may or may not have taken effect.
    #[error("the daemon at {socket} does not answer: no reply came within {}", span(*time))]
    Silent { socket: PathBuf, time: Duration },
    #[error("cannot read the daemon's answer: {0}")]
    Unreadable(serde_json::Error),
    #[error(transparent)]
    Refused(Refusal),
}

fn interrupted(cause: impl StdError + Send + Sync + 'static) -> Error {
    Error::Interrupted(cause.into())
}

fn refusal(body: &[u8]) -> Error {
    serde_json::from_slice(body).map_or_else(Error::Unreadable, Error::Refused)
}

fn request(method: Method, route: &str, body: Vec<u8>) -> Result<Request<Full<Bytes>>, Error> {
    let request = Request::builder().method(method).uri(route).header("host", "hostler");
    request.body(Full::from(body)).map_err(interrupted)
}

pub(crate) fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub(crate) fn to_json(body: &impl Serialize) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(body).map_err(interrupted)
}

pub(crate) fn query(filter: &impl Serialize) -> Result<String, Error> {
    serde_urlencoded::to_string(filter).map_err(interrupted)
}

/// An answer that may be too large to hold in memory.
#[derive(Debug)]
pub struct Download {
    body: Incoming,
    socket: PathBuf,
    timeout: Duration,
}

impl Download {
    /// Returns `None` at the end of the answer.
    pub async fn next_part(&mut self) -> Result<Option<Bytes>, Error> {
        let time = self.timeout;
        let frame = timeout(time, self.body.frame()).await;
        let frame = frame.map_err(|_| Error::Silent { socket: self.socket.clone(), time })?;
        Ok(frame.transpose().map_err(interrupted)?.and_then(|frame| frame.into_data().ok()))
    }
}

#[derive(Debug)]
pub struct Client {
    socket: PathBuf,
    connection: Option<SendRequest<Full<Bytes>>>,
    timeout: Duration,
}

impl Client {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.into(), connection: None, timeout: MINUTE }
    }

    /// Sets how long the daemon may take to answer, in addition to any wait that a request asks
    /// for.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub async fn ping(&mut self) -> Result<(), Error> {
        self.get::<IgnoredAny>("/v1/ping").await.map(drop)
    }

    pub async fn status(&mut self) -> Result<Status, Error> {
        self.get("/v1/status").await
    }

    pub async fn devices(&mut self) -> Result<Vec<Device>, Error> {
        self.get("/v1/devices").await
    }

    pub async fn plugins(&mut self) -> Result<Vec<Plugin>, Error> {
        self.get("/v1/plugins").await
    }

    pub async fn topology(&mut self) -> Result<Topology, Error> {
        self.get("/v1/topology").await
    }

    pub async fn lease(&mut self, request: &NewLease) -> Result<Lease, Error> {
        self.post("/v1/leases", request).await
    }

    pub async fn container(&mut self, container: &NewContainer) -> Result<Lease, Error> {
        self.post("/v1/containers", container).await
    }

    pub async fn leases(&mut self) -> Result<Vec<Lease>, Error> {
        self.get("/v1/leases").await
    }

    pub async fn lease_by_id(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.get(&format!("/v1/leases/{id}")).await
    }

    /// A reservation, with the variables for this process.
    pub async fn environment(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.without_body(Method::POST, &format!("/v1/leases/{id}/environment")).await
    }

    pub async fn extend(&mut self, id: LeaseId, time_ms: u64) -> Result<Lease, Error> {
        self.post(&format!("/v1/leases/{id}/extend"), &Extension { time_ms }).await
    }

    pub async fn place(&mut self, request: &NewPlacement) -> Result<Placement, Error> {
        self.post("/v1/placements", request).await
    }

    /// Makes this process the job of a lease that has none. On a reservation, it makes a new lease.
    pub async fn enter(&mut self, id: LeaseId, entry: &Entry) -> Result<Lease, Error> {
        self.post(&format!("/v1/leases/{id}/enter"), entry).await
    }

    /// The lease once it has left `state`, or as it is after `timeout`.
    pub async fn watch(
        &mut self,
        id: LeaseId,
        state: LeaseState,
        timeout: Duration,
    ) -> Result<Lease, Error> {
        let route = format!("/v1/leases/{id}?while={state}&timeout_ms={}", timeout.as_millis());
        self.call(Method::GET, &route, Vec::new(), timeout).await
    }

    pub async fn release(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.without_body(Method::DELETE, &format!("/v1/leases/{id}")).await
    }

    pub async fn events(&mut self, filter: &EventFilter) -> Result<Vec<Event>, Error> {
        let wait = Duration::from_millis(filter.timeout_ms.unwrap_or(0));
        self.call(Method::GET, &format!("/v1/events?{}", query(filter)?), Vec::new(), wait).await
    }

    pub async fn usage(&mut self, filter: &UsageFilter) -> Result<Usage, Error> {
        let route = format!("/v1/usage?{}", query(filter)?);
        // The report may cover years of history, and may wait for other reports.
        self.call(Method::GET, &route, Vec::new(), 9 * MINUTE).await
    }

    /// A copy of the store, as an SQLite file.
    pub async fn backup(&mut self) -> Result<Download, Error> {
        let request = request(Method::GET, "/v1/backup", Vec::new())?;
        // The store may hold years of history, and other backups may be ahead of this one.
        let time = self.timeout.saturating_add(9 * MINUTE);
        let exchange = async {
            let answer = self.connect().await?.send_request(request).await.map_err(interrupted)?;
            if answer.status().is_success() {
                return Ok(answer.into_body());
            }
            let body = answer.into_body().collect().await.map_err(interrupted)?.to_bytes();
            Err(refusal(&body))
        };
        let body = timeout(time, exchange).await;
        let body = body.map_err(|_| Error::Silent { socket: self.socket.clone(), time })??;
        Ok(Download { body, socket: self.socket.clone(), timeout: self.timeout })
    }

    pub async fn drain(
        &mut self,
        device: &str,
        note: Option<String>,
    ) -> Result<Vec<Device>, Error> {
        self.post(&format!("/v1/devices/{}/drain", escaped(device)), &Note { note }).await
    }

    pub async fn undrain(&mut self, device: &str) -> Result<Vec<Device>, Error> {
        self.without_body(Method::DELETE, &format!("/v1/devices/{}/drain", escaped(device))).await
    }

    pub async fn clear(&mut self, device: &str) -> Result<Vec<Device>, Error> {
        self.without_body(Method::DELETE, &format!("/v1/devices/{}/faults", escaped(device))).await
    }

    /// Returns once the reset is ordered. [`Self::resets`] shows how it goes.
    pub async fn reset(&mut self, device: &str) -> Result<Reset, Error> {
        self.without_body(Method::POST, &format!("/v1/devices/{}/reset", escaped(device))).await
    }

    pub async fn cancel_reset(&mut self, device: &str) -> Result<Reset, Error> {
        self.without_body(Method::DELETE, &format!("/v1/devices/{}/reset", escaped(device))).await
    }

    pub async fn resets(&mut self) -> Result<Vec<Reset>, Error> {
        self.without_body(Method::GET, "/v1/resets").await
    }

    pub async fn begin_maintenance(&mut self, note: Option<String>) -> Result<Status, Error> {
        self.post("/v1/maintenance", &Note { note }).await
    }

    /// The daemon first finds and checks every device.
    pub async fn end_maintenance(&mut self, reset: &[String]) -> Result<Status, Error> {
        let end = MaintenanceEnd { reset: (!reset.is_empty()).then(|| reset.join(",")) };
        self.call(Method::DELETE, &format!("/v1/maintenance?{}", query(&end)?), Vec::new(), MINUTE)
            .await
    }

    pub async fn schedule_maintenance(
        &mut self,
        window: &NewMaintenanceWindow,
    ) -> Result<ScheduledMaintenance, Error> {
        self.post("/v1/maintenance/schedule", window).await
    }

    pub async fn cancel_maintenance(&mut self) -> Result<Status, Error> {
        self.call(Method::DELETE, "/v1/maintenance/schedule", Vec::new(), Duration::ZERO).await
    }

    pub async fn inject(&mut self, injection: &Injection) -> Result<Vec<Device>, Error> {
        self.post("/v1/simulation", injection).await
    }

    pub async fn yarn_offer(&mut self, types: &[String]) -> Result<YarnOffer, Error> {
        self.get(&format!("/v1/yarn/offer?types={}", escaped(&types.join(",")))).await
    }

    pub async fn yarn_lease(&mut self, request: &NewYarnLease) -> Result<Lease, Error> {
        self.post("/v1/yarn/leases", request).await
    }

    pub async fn yarn_enter(&mut self, id: LeaseId, key: &str) -> Result<Lease, Error> {
        self.post(&format!("/v1/yarn/leases/{id}/enter"), &YarnKey { key: key.into() }).await
    }

    pub async fn yarn_docker(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.get(&format!("/v1/yarn/leases/{id}/docker")).await
    }

    pub async fn yarn_attach(
        &mut self,
        id: LeaseId,
        container: &DockerContainer,
    ) -> Result<Lease, Error> {
        self.post(&format!("/v1/yarn/leases/{id}/docker"), container).await
    }

    pub async fn yarn_release(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.without_body(Method::DELETE, &format!("/v1/yarn/leases/{id}")).await
    }

    pub(crate) async fn get<T: DeserializeOwned>(&mut self, route: &str) -> Result<T, Error> {
        self.without_body(Method::GET, route).await
    }

    pub(crate) async fn without_body<T: DeserializeOwned>(
        &mut self,
        method: Method,
        route: &str,
    ) -> Result<T, Error> {
        self.call(method, route, Vec::new(), Duration::ZERO).await
    }

    pub(crate) async fn post<T: DeserializeOwned>(
        &mut self,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        self.call(Method::POST, route, to_json(body)?, Duration::ZERO).await
    }

    /// The daemon may take `extra_time` longer for this answer than for others.
    pub(crate) async fn call<T: DeserializeOwned>(
        &mut self,
        method: Method,
        route: &str,
        body: Vec<u8>,
        extra_time: Duration,
    ) -> Result<T, Error> {
        let request = request(method, route, body)?;
        let time = self.timeout.saturating_add(extra_time);
        let exchange = async {
            let mut connection = self.connect().await?;
            let (head, body) =
                connection.send_request(request).await.map_err(interrupted)?.into_parts();
            let body = body.collect().await.map_err(interrupted)?.to_bytes();
            self.connection = Some(connection);
            if head.status.is_success() {
                serde_json::from_slice(&body).map_err(Error::Unreadable)
            } else {
                Err(refusal(&body))
            }
        };
        let mut exchange = Box::pin(exchange);
        let mut answer = timeout(time, &mut exchange).await;
        if answer.is_err() {
            // After Ctrl-Z and `fg` the time is up, but the answer may have arrived meanwhile.
            answer = timeout(FINAL_POLL, &mut exchange).await;
        }
        drop(exchange);
        answer.map_err(|_| Error::Silent { socket: self.socket.clone(), time })?
    }

    async fn connect(&mut self) -> Result<SendRequest<Full<Bytes>>, Error> {
        if let Some(mut open) = self.connection.take()
            && open.ready().await.is_ok()
        {
            return Ok(open);
        }
        let mut stream = UnixStream::connect(&self.socket).await;
        // Other clients have filled the socket's backlog, so wait for the daemon to accept them.
        while stream.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            tokio::time::sleep(Duration::from_millis(1)).await;
            stream = UnixStream::connect(&self.socket).await;
        }
        let stream =
            stream.map_err(|cause| Error::Unreachable { socket: self.socket.clone(), cause })?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(interrupted)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}
