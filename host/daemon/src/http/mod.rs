//! The listeners: the Unix socket, whose callers the kernel names, and a TCP port for reading.

mod anonymous;
mod backup;
mod clients;
mod connections;
mod events;
mod exchange;
#[cfg(test)]
mod fuzzing;
mod host_names;
mod inputs;
mod jobs;
mod leases;
mod operator;
mod overview;
mod page;
mod partitions;
mod rendered;
mod reservations;
mod resets;
mod routes;
mod slurm;
mod table;
mod yarn;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use connections::Peer;
use hostler_api::{Code, Refusal};
use hostler_engine::Error;
use hostler_engine::accounts::Account;
use tokio::net::{TcpListener, UnixListener};

pub use self::operator::simulated_fault;
use crate::daemon::Daemon;

const MAX_LONG_POLL: Duration = Duration::from_secs(300);

type Answer<T> = Result<Json<T>, Refused>;
type LargeAnswer<T> = Result<rendered::Rendered<T>, Refused>;

pub fn bind_tcp(address: SocketAddr) -> Result<std::net::TcpListener, Error> {
    let listener = std::net::TcpListener::bind(address);
    let listener = listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
    listener.map_err(|cause| Error::Unusable(format!("cannot listen on {address}: {cause}")))
}

/// Answers in the background for as long as the runtime lasts.
pub fn serve(
    daemon: &Daemon,
    unix: std::os::unix::net::UnixListener,
    tcp: Option<std::net::TcpListener>,
) -> io::Result<()> {
    let (routes, engine) = (routes::all(daemon.clone()), daemon.engine.clone());
    let per_user = move || engine.settings().leases.per_user;
    tokio::spawn(connections::accept_unix(UnixListener::from_std(unix)?, routes, per_user));
    if let Some(tcp) = tcp {
        tracing::info!(address = %tcp.local_addr()?, "listening, read-only");
        let routes = routes::read_only(daemon.clone(), tcp.local_addr()?.ip());
        tokio::spawn(connections::accept_tcp(TcpListener::from_std(tcp)?, routes));
    }
    Ok(())
}

/// The process that made the connection, as the kernel reports it.
pub struct PeerIdentity {
    account: Account,
    pid: Option<i32>,
    socket: Arc<OwnedFd>,
}

impl FromRequestParts<Daemon> for PeerIdentity {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, daemon: &Daemon) -> Result<Self, Refused> {
        let Some(Peer { credentials, socket }) = parts.extensions.remove() else {
            return Err(Refusal::new(Code::Forbidden, "this needs the daemon's Unix socket").into());
        };
        let account = daemon.engine.accounts().of(credentials.uid(), credentials.gid()).await;
        Ok(Self { account, pid: credentials.pid(), socket })
    }
}

pub struct Refused(Refusal);

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::Invalid => StatusCode::BAD_REQUEST,
            Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Code::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Code::Busy | Code::Conflict | Code::Moved => StatusCode::CONFLICT,
            Code::Impossible => StatusCode::UNPROCESSABLE_ENTITY,
            Code::Ended | Code::TimedOut => StatusCode::GONE,
            Code::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(self.0)).into_response()
    }
}
