//! The routes that a live view polls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use hostler_api::{Overview, Topology, UtilisationFilter, UtilisationHistory};

use super::inputs::{Asked, Shared};
use crate::node::lock;
use crate::views;

const KEPT_AT_LEAST: Duration = Duration::from_secs(1);
const KEPT_AT_MOST: Duration = Duration::from_secs(10);
/// An overview is kept this many times as long as it took, since it locks the books.
const KEPT_FOR_ITS_COST: u32 = 100;

/// The latest overview, and until when it serves. So many viewers cost the books no more than one.
pub type LatestOverview = Option<(Arc<Overview>, Instant)>;

pub async fn overview(State(node): Shared) -> Json<Arc<Overview>> {
    let (mut latest, began) = (lock(&node.overview), Instant::now());
    if let Some((overview, _)) = latest.as_ref().filter(|(_, until)| began < *until) {
        return Json(overview.clone());
    }
    let name = super::names::own_name();
    let overview = Arc::new(views::overview(&node, &node.books(), name));
    let kept = (began.elapsed() * KEPT_FOR_ITS_COST).clamp(KEPT_AT_LEAST, KEPT_AT_MOST);
    *latest = Some((overview.clone(), began + kept));
    Json(overview)
}

pub async fn topology(State(node): Shared) -> Json<Topology> {
    let inventory = node.books().ledger().inventory().clone();
    Json(views::topology(&inventory))
}

pub async fn utilisation(
    State(node): Shared,
    Asked(filter): Asked<UtilisationFilter>,
) -> Json<UtilisationHistory> {
    Json(lock(&node.utilisation).last(filter.last.unwrap_or(usize::MAX)))
}
