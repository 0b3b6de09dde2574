//! Serves the requests of one connection, and counts what each of them buffers.

use std::pin::Pin;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::Method;
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use hostler_api::{Code, LARGEST_SUBMISSION, Refusal};
use hostler_engine::error::failed;
use hostler_engine::throttle::Kind;
use hyper::Request;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::Refused;
use super::clients::{Admitted, Connection};
use super::connections::Peer;

/// Applies to a request's head, including the idle time before it, and again to its body.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The most that is buffered of a request's line and headers.
const MAX_HEAD: usize = 16 << 10;
const MAX_BODY: usize = 64 << 10;
/// How much of an answer is written before other connections get their turn.
const PART: usize = 64 << 10;
/// The one route whose answer is a stream.
const BACKUP: &str = "/v1/backup";
/// The requests of these routes may be large, since they can list each job of an array.
const JOBS: &str = "/v1/jobs";

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    peer: Option<Peer>,
    mut admitted: Admitted,
) {
    let connection = admitted.connection.clone();
    let service = service_fn(move |mut request: Request<Incoming>| {
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        let answer = answer(request, routes.clone(), connection.clone());
        // Boxed, so that an idle connection does not pay for it.
        Box::pin(async { Ok::<_, std::convert::Infallible>(answer.await) })
    });
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_HEAD)
        .max_header_size(MAX_HEAD)
        // Otherwise hyper may copy an answer into a buffer of its own, where it is not counted.
        .writev(true)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        biased;
        () = admitted.closing() => {}
        // An error here concerns only the client.
        _ = served => {}
    }
}

async fn answer(request: Request<Incoming>, routes: Router, connection: Connection) -> Response {
    let is_streamed = request.uri().path() == BACKUP;
    let response = respond(request, routes, &connection).await.into_response();
    if is_streamed && response.status().is_success() {
        // Only admins get a backup, and hyper buffers one part at a time, so it is not counted.
        return response;
    }
    let (mut head, body) = response.into_parts();
    match axum::body::to_bytes(body, usize::MAX).await {
        Ok(bytes) => {
            // hyper drops the bytes when the kernel has taken the last of them.
            let bytes = Bytes::from_owner(connection.send(bytes));
            if bytes.len() <= PART {
                return Response::from_parts(head, bytes.into());
            }
            head.headers.insert(CONTENT_LENGTH, bytes.len().into());
            Response::from_parts(head, in_parts(bytes))
        }
        Err(error) => Refused(failed(error)).into_response(),
    }
}

/// Without a pause between the parts, a client that reads quickly would keep the thread until it had
/// the whole answer.
fn in_parts(answer: Bytes) -> Body {
    Body::from_stream(futures_util::stream::unfold(answer, |mut rest| async move {
        if rest.is_empty() {
            return None;
        }
        tokio::task::yield_now().await;
        let part = rest.split_to(rest.len().min(PART));
        Some((Ok::<_, std::convert::Infallible>(part), rest))
    }))
}

async fn respond(
    request: Request<Incoming>,
    routes: Router,
    connection: &Connection,
) -> Result<Response, Refused> {
    let (head, body) = request.into_parts();
    // Only the socket takes submissions, and only it names a peer.
    let submits = head.uri.path().starts_with(JOBS) && head.extensions.get::<Peer>().is_some();
    let limit = if submits { LARGEST_SUBMISSION } else { MAX_BODY };
    let size = body.size_hint().exact().map_or(limit, |it| it.min(limit as u64) as usize);
    let _counted = connection.count_body(size);
    // The body is read before the throttle, so that a stalled request delays no other.
    let body = timeout(REQUEST_TIMEOUT, read(body, size, limit)).await;
    let body =
        body.map_err(|_| Refusal::new(Code::Invalid, "the body did not come within a minute"))??;
    let kind = kind_of(&head.method, head.uri.path());
    let request = Request::from_parts(head, Body::from(body));
    let handler = async { TowerToHyperService::new(routes).call(request).await };
    Ok(connection.throttle.clone().run(kind, handler).await.into_response())
}

fn kind_of(method: &Method, path: &str) -> Kind {
    match path {
        "/v1/ping" => Kind::Lookup,
        "/v1/usage" | BACKUP => Kind::LongReport,
        "/v1/placements" => Kind::Report,
        _ if !method.is_safe() => Kind::Change,
        _ if path.starts_with("/v1/leases/") => Kind::Lookup,
        _ if path.starts_with("/v1/runners") => Kind::Lookup,
        _ => Kind::Report,
    }
}

/// Copies each piece, since many small ones would each keep a whole buffer of hyper's alive.
async fn read(mut body: Incoming, size: usize, limit: usize) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::with_capacity(size);
    while let Some(frame) = std::future::poll_fn(|it| Pin::new(&mut body).poll_frame(it)).await {
        let unreadable =
            |error| Refusal::new(Code::Invalid, format!("cannot read the body: {error}"));
        let piece = frame.map_err(unreadable)?.into_data().unwrap_or_default();
        if bytes.len() + piece.len() > limit {
            let why = format!("a request's body may have at most {limit} bytes");
            return Err(Refusal::new(Code::TooLarge, why));
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes)
}
