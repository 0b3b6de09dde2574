//! The routes. `docs/api.md` describes them.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, PathRejection, QueryRejection};
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use hostler_api::{self as api, Code, Refusal, Watch};
use hostler_core::{Lease, LeaseId, LeaseState, Outcome};
use serde::de::DeserializeOwned;

use super::{Refused, Visitor, care, names, page, reserving, watching};
use crate::books::ended;
use crate::error::{failed, refuse};
use crate::node::Node;
use crate::{admission, metrics, supervision, views};

const MAX_BODY: usize = 64 << 10;
const USUAL_WATCH: Duration = Duration::from_secs(30);
pub(super) const LONGEST_WATCH: Duration = Duration::from_secs(300);

pub(super) type Shared = State<Arc<Node>>;
pub(super) type Body = Result<Bytes, BytesRejection>;
pub(super) type Id = Result<Path<LeaseId>, PathRejection>;
pub(super) type Answer<T> = Result<Json<T>, Refused>;

pub fn read_only(node: Arc<Node>) -> Router {
    let names = axum::middleware::from_fn_with_state(node.clone(), names::require_known);
    finish(reading().merge(page::files()), node).layer(names)
}

pub fn all(node: Arc<Node>) -> Router {
    let router = reading()
        .merge(care::orders())
        .merge(reserving::routes())
        .route("/v1/leases", post(request))
        .route("/v1/leases/{id}", get(watch).delete(release))
        .route("/v1/leases/{id}/enter", post(enter))
        .route("/v1/usage", get(usage))
        .route("/v1/placements", post(place));
    finish(router, node)
}

fn reading() -> Router<Arc<Node>> {
    Router::new()
        .route("/v1/ping", get(async || Json(serde_json::Map::new())))
        .route("/v1/status", get(async |node: Shared| Json(views::status(&node, &node.books()))))
        .route("/v1/devices", get(async |node: Shared| Json(views::devices(&node, &node.books()))))
        .route("/v1/leases", get(async |node: Shared| Json(views::leases(&node, &node.books()))))
        .route("/v1/queues", get(async |node: Shared| Json(views::queues(&node.books()))))
        .route("/metrics", get(scrape))
        .route("/v1/events", get(care::events))
        .route("/v1/overview", get(watching::overview))
        .route("/v1/topology", get(watching::topology))
        .route("/v1/utilisation", get(watching::utilisation))
        .route("/v1/plugins", get(async |node: Shared| Json(views::plugins(&node, &node.books()))))
}

fn finish(router: Router<Arc<Node>>, node: Arc<Node>) -> Router {
    router
        .fallback(async |uri: Uri| {
            Refused(refuse(Code::NotFound, format!("there is no route {}", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Refused(refuse(
                Code::WrongMethod,
                format!("{} does not take {method} here", uri.path()),
            ))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(node)
}

async fn scrape(State(node): Shared) -> Result<impl IntoResponse, Refused> {
    let text = metrics::scrape(&node).await.map_err(failed)?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}

async fn request(
    State(node): Shared,
    visitor: Visitor,
    body: Body,
) -> Result<(StatusCode, Json<api::Lease>), Refused> {
    let (account, socket) = (visitor.account.clone(), visitor.socket.clone());
    let id = admission::request(node.clone(), account, socket, parse(body)?).await?;
    let lease = reserving::settled(&node, show(&node, &visitor, id)?.0).await?;
    let waits = matches!(lease.state, LeaseState::Waiting | LeaseState::Preparing);
    Ok((if waits { StatusCode::ACCEPTED } else { StatusCode::CREATED }, lease))
}

async fn enter(State(node): Shared, visitor: Visitor, id: Id) -> Answer<api::Lease> {
    let id = lease_id(id)?;
    require_say(&visitor, node.books().lease(id)?)?;
    let id = admission::enter(node.clone(), &visitor.account, visitor.socket.clone(), id).await?;
    show(&node, &visitor, id)
}

async fn watch(
    State(node): Shared,
    visitor: Visitor,
    id: Id,
    watch: Result<Query<Watch>, QueryRejection>,
) -> Answer<api::Lease> {
    let id = lease_id(id)?;
    let Query(watch) = watch.map_err(|rejection| refuse(Code::Invalid, rejection.body_text()))?;
    let patience = watch.timeout_ms.map_or(USUAL_WATCH, Duration::from_millis).min(LONGEST_WATCH);
    let own = node.books().lease(id)?.user.uid == visitor.account.user.uid;
    if own {
        node.books().renew(id, watch.state.map_or(Duration::ZERO, |_| patience));
    }
    if let Some(state) = watch.state {
        // Either way, the answer is the lease as it then is.
        let _ = tokio::time::timeout(patience, supervision::changes(&node, id, state)).await;
    }
    show(&node, &visitor, id)
}

async fn release(State(node): Shared, visitor: Visitor, id: Id) -> Answer<api::Lease> {
    let id = lease_id(id)?;
    let shown = {
        let mut books = node.books();
        let mut lease = books.lease(id)?.clone();
        require_say(&visitor, &lease)?;
        books.release(id, Outcome::Released)?;
        // One that had no process is gone already.
        lease.outcome.get_or_insert(Outcome::Released);
        views::lease(&node, &books, &lease)
    };
    reserving::settled(&node, shown).await
}

async fn place(State(node): Shared, visitor: Visitor, body: Body) -> Answer<api::Placement> {
    Ok(Json(admission::place(&node, &visitor.account, parse(body)?).await?))
}

async fn usage(
    State(node): Shared,
    filter: Result<Query<api::UsageFilter>, QueryRejection>,
) -> Answer<api::Usage> {
    let Query(filter) = filter.map_err(|rejection| refuse(Code::Invalid, rejection.body_text()))?;
    Ok(Json(crate::usage::report(&node, filter).await?))
}

/// The lease, with its environment if the visitor is the process that is to become the command.
fn show(node: &Node, visitor: &Visitor, id: LeaseId) -> Answer<api::Lease> {
    let mut books = node.books();
    let mut lease = views::lease(node, &books, books.lease(id)?);
    if lease.state == LeaseState::Active && lease.pid.is_some() && lease.pid == visitor.pid {
        // Told that it is isolated when it is not, it would take the node's first GPU for its own.
        if books.job(id).map(|job| job.has_strayed()).transpose().map_err(failed)? == Some(true) {
            books.release(id, Outcome::Moved)?;
            return Err(ended(books.lease(id)?).into());
        }
        lease.environment = Some(books.environment(id)?);
        lease.nodes = books.lease(id)?.nodes().map(|node| node.path.clone()).collect();
    }
    Ok(Json(lease))
}

pub(super) fn require_say(visitor: &Visitor, lease: &Lease) -> Result<(), Refusal> {
    if visitor.account.admin || visitor.account.user.uid == lease.user.uid {
        return Ok(());
    }
    let (id, owner) = (lease.id, &lease.user.name);
    Err(refuse(
        Code::Forbidden,
        format!("lease {id} belongs to {owner}; only they or an admin may act on it"),
    ))
}

pub(super) fn lease_id(id: Id) -> Result<LeaseId, Refusal> {
    id.map(|Path(id)| id).map_err(|_| refuse(Code::Invalid, "a lease's id is a number"))
}

/// Whatever the content type says, so that `curl -d` works as it is typed.
pub(super) fn parse<T: DeserializeOwned>(body: Body) -> Result<T, Refusal> {
    let body = body.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => {
            refuse(Code::TooLarge, format!("a request's body may have at most {MAX_BODY} bytes"))
        }
        _ => refuse(Code::Invalid, rejection.body_text()),
    })?;
    // Serde would take a list for a record, field by field.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(refuse(
            Code::Invalid,
            r#"the body must be a JSON object, like {"resources": {"gpu": 2}}"#,
        ));
    }
    let parsed = Json::from_bytes(&body);
    parsed
        .map(|Json(value)| value)
        .map_err(|rejection| refuse(Code::Invalid, rejection.body_text()))
}
