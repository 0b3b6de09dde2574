//! The routes that a live view polls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::{Extension, Json};
use hostler_api::{
    Code, Overview, Refusal, Topology, Usage, UtilisationFilter, UtilisationHistory, WaiterFilter,
    Waiters,
};
use hostler_engine::runtime::lock;
use hostler_engine::throttle::long_poll;

use super::Answer;
use super::anonymous::Anonymous;
use super::inputs::{EngineState, QueryParams};
use crate::daemon::Daemon;
use crate::views;

const MIN_CACHE_TIME: Duration = Duration::from_secs(1);
const MAX_CACHE_TIME: Duration = Duration::from_secs(10);
/// Building an overview holds the engine's lock, so it is cached this many times as long as it
/// took.
const CACHE_TIME_FACTOR: u32 = 100;
/// In characters. Each word of a search is looked for in every waiter.
const MAX_SEARCH: usize = 200;

pub async fn overview(State(daemon): State<Daemon>) -> Json<Arc<Overview>> {
    let (mut latest, began) = (lock(&daemon.overview), Instant::now());
    if let Some((overview, _)) = latest.as_ref().filter(|(_, until)| began < *until) {
        return Json(overview.clone());
    }
    let name = super::host_names::host_name();
    let overview = Arc::new(views::overview(&daemon, name));
    let cache_time = (began.elapsed() * CACHE_TIME_FACTOR).clamp(MIN_CACHE_TIME, MAX_CACHE_TIME);
    *latest = Some((overview.clone(), began + cache_time));
    Json(overview)
}

pub async fn waiters(
    State(daemon): State<Daemon>,
    anonymous: Option<Extension<Anonymous>>,
    QueryParams(WaiterFilter { search }): QueryParams<WaiterFilter>,
) -> Answer<Waiters> {
    if search.chars().count() > MAX_SEARCH {
        let why = format!("a search may have at most {MAX_SEARCH} characters");
        return Err(Refusal::new(Code::Invalid, why).into());
    }
    Ok(Json(views::waiters(&daemon, &search, anonymous.is_some()).await?))
}

pub async fn last_week(
    State(daemon): State<Daemon>,
    anonymous: Option<Extension<Anonymous>>,
) -> Answer<Arc<Usage>> {
    // A long history takes seconds to read, and the page's other requests must not wait for that.
    Ok(Json(long_poll(daemon.last_week.get(daemon.engine.clone(), anonymous.is_some())).await?))
}

pub async fn topology(State(engine): EngineState) -> Json<Topology> {
    let inventory = engine.state().ledger().inventory().clone();
    Json(views::topology(&inventory))
}

pub async fn utilisation(
    State(daemon): State<Daemon>,
    QueryParams(filter): QueryParams<UtilisationFilter>,
) -> Json<UtilisationHistory> {
    Json(lock(&daemon.utilisation).last(filter.last.unwrap_or(usize::MAX)))
}
