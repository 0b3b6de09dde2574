//! Accepts connections, and keeps any one caller from using up the daemon's descriptors or time.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use hostler_api::Code;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::UCred;
use tokio::net::{TcpListener, UnixListener};

use crate::error::refuse;
use crate::node::lock;

/// A connection that sends no request for this long is closed.
const IDLE: Duration = Duration::from_secs(60);
/// What a user may have beyond one connection for each of their leases.
const SPARE: usize = 64;
const TCP_CONNECTIONS: usize = 128;
/// A waiter costs up to this many descriptors.
const DESCRIPTORS_EACH: u64 = 4;

/// The other end of a connection to the Unix socket.
#[derive(Clone)]
pub struct Peer {
    pub credentials: UCred,
    pub socket: Arc<OwnedFd>,
}

/// By uid: how many connections are open, and where their requests line up.
#[derive(Clone, Default)]
struct Tally(Arc<Mutex<HashMap<u32, (usize, Line)>>>);

type Line = Arc<tokio::sync::Mutex<()>>;

struct Seat {
    tally: Tally,
    uid: u32,
    line: Line,
}

impl Tally {
    fn seat(&self, uid: u32, limit: usize) -> Option<Seat> {
        let mut users = lock(&self.0);
        let (count, line) = users.entry(uid).or_default();
        (*count < limit).then(|| *count += 1)?;
        Some(Seat { tally: self.clone(), uid, line: line.clone() })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut users = lock(&self.tally.0);
        if let Some((count, line)) = users.remove(&self.uid).filter(|&(count, _)| count > 1) {
            users.insert(self.uid, (count - 1, line));
        }
    }
}

/// Lets one of a user's requests begin for each time that the daemon looks for everybody else's.
/// The turn does not last until the answer, so a request that stalls or watches holds up nothing.
async fn take_turn(line: Line) {
    let turn = line.lock_owned().await;
    tokio::spawn(async move {
        tokio::task::yield_now().await;
        drop(turn);
    });
}

/// At most a quarter of the daemon's descriptors go to one user, or to the TCP port.
fn fair_share() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_EACH / 4).max(1) as usize
}

pub async fn accept_unix(
    listener: UnixListener,
    routes: Router,
    leases_per_user: impl Fn() -> usize,
) {
    let (tally, fair_share) = (Tally::default(), fair_share());
    loop {
        let accepted = listener.accept().await.and_then(|(stream, _)| {
            let socket = Arc::new(stream.as_fd().try_clone_to_owned()?);
            Ok((Peer { credentials: stream.peer_cred()?, socket }, stream))
        });
        let Some((peer, stream)) = or_pause(accepted).await else { continue };
        let uid = peer.credentials.uid();
        let limit = leases_per_user().saturating_add(SPARE).min(fair_share);
        match tally.seat(uid, if uid == 0 { usize::MAX } else { limit }) {
            Some(seat) => answer(stream, routes.clone(), Some(peer), seat),
            None => turn_away(stream, limit),
        }
    }
}

pub async fn accept_tcp(listener: TcpListener, routes: Router) {
    let (tally, limit) = (Tally::default(), TCP_CONNECTIONS.min(fair_share()));
    loop {
        let Some((stream, _)) = or_pause(listener.accept().await).await else { continue };
        match tally.seat(0, limit) {
            Some(seat) => answer(stream, routes.clone(), None, seat),
            None => turn_away(stream, limit),
        }
    }
}

/// With no descriptor left, trying again at once would only spin.
async fn or_pause<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        tracing::warn!("cannot accept a connection: {error}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    accepted.ok()
}

fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    peer: Option<Peer>,
    seat: Seat,
) {
    let (routes, line) = (TowerToHyperService::new(routes), seat.line.clone());
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        peer.iter().for_each(|peer| drop(request.extensions_mut().insert(peer.clone())));
        let (turn, answer) = (take_turn(line.clone()), routes.call(request));
        async {
            turn.await;
            answer.await
        }
    });
    tokio::spawn(async move {
        let mut http = http1::Builder::new();
        let served = http
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE)
            .serve_connection(TokioIo::new(stream), service);
        // How a connection ends is its client's business.
        let _ = served.await;
        drop(seat);
    });
}

/// Answers without reading, so that the descriptor is free again at once.
fn turn_away(stream: impl AsFd, limit: usize) {
    let refusal =
        refuse(Code::TooMany, format!("{limit} connections are open already, which is the limit"));
    let body = serde_json::to_string(&refusal).unwrap_or_default();
    let head = format!(
        "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-length: {}",
        body.len()
    );
    // A new socket has room for this, unless its client has gone.
    let _ = rustix::io::write(stream, format!("{head}\r\n\r\n{body}").as_bytes());
}
