//! The routes that a live view polls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::{Extension, Json};
use hostler_api::{
    Code, Overview, Refusal, Topology, Usage, UtilisationFilter, UtilisationHistory, WaiterFilter,
    Waiters,
};
use hostler_engine::reporter::Reporter;
use hostler_engine::runtime::lock;
use hostler_engine::throttle::long_poll;

use super::anonymous::Anonymous;
use super::inputs::{EngineState, QueryParams};
use super::rendered::Rendered;
use super::{Answer, LargeAnswer};
use crate::daemon::Daemon;
use crate::views;

const MIN_CACHE_TIME: Duration = Duration::from_secs(1);
const MAX_CACHE_TIME: Duration = Duration::from_secs(10);
/// An overview is cached this many times as long as it took to build.
const CACHE_TIME_FACTOR: u32 = 100;
/// In characters. Each word of a search is looked for in every waiter.
const MAX_SEARCH: usize = 200;

pub async fn overview(State(daemon): State<Daemon>) -> Rendered<Overview> {
    if let Some(overview) = cached_overview(&daemon) {
        return overview;
    }
    let reporter = Reporter::acquire().await;
    // Another viewer may have had one built meanwhile.
    if let Some(overview) = cached_overview(&daemon) {
        return overview;
    }
    let (began, build) = (Instant::now(), views::overview(&daemon, super::host_names::host_name()));
    let render = move || {
        let overview = Rendered::here(&build());
        let time = (began.elapsed() * CACHE_TIME_FACTOR).clamp(MIN_CACHE_TIME, MAX_CACHE_TIME);
        *lock(&daemon.overview) = overview.json().map(|json| (json, began + time));
        overview
    };
    reporter.run(render).await
}

fn cached_overview(daemon: &Daemon) -> Option<Rendered<Overview>> {
    let (json, expiry) = lock(&daemon.overview).clone()?;
    (Instant::now() < expiry).then(|| Rendered::from_json(Ok(json)))
}

pub async fn waiters(
    State(daemon): State<Daemon>,
    anonymous: Option<Extension<Anonymous>>,
    QueryParams(WaiterFilter { search }): QueryParams<WaiterFilter>,
) -> LargeAnswer<Waiters> {
    if search.chars().count() > MAX_SEARCH {
        let why = format!("a search may have at most {MAX_SEARCH} characters");
        return Err(Refusal::new(Code::Invalid, why).into());
    }
    let submissions = views::submissions_of(&daemon.engine, &search).await?;
    let find = || views::waiters(&daemon, &search, submissions, anonymous.is_some());
    Ok(Rendered::build(find).await)
}

pub async fn last_week(
    State(daemon): State<Daemon>,
    anonymous: Option<Extension<Anonymous>>,
) -> Answer<Arc<Usage>> {
    // A long history takes seconds to read, and the page's other requests must not wait for that.
    Ok(Json(long_poll(daemon.last_week.get(daemon.engine.clone(), anonymous.is_some())).await?))
}

pub async fn topology(State(engine): EngineState) -> Rendered<Topology> {
    let inventory = engine.state().ledger().inventory().clone();
    Rendered::build(|| move || views::topology(&inventory)).await
}

pub async fn utilisation(
    State(daemon): State<Daemon>,
    QueryParams(filter): QueryParams<UtilisationFilter>,
) -> Rendered<UtilisationHistory> {
    let history = lock(&daemon.utilisation).last(filter.last.unwrap_or(usize::MAX));
    Rendered::of(history).await
}
