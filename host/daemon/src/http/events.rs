//! The route for reading the history, and for waiting until it grows.

use std::time::Duration;

use axum::extract::State;
use hostler_api::{Event, EventFilter, Refusal};
use hostler_engine::Engine;
use hostler_engine::error::failed;
use hostler_engine::store::{EventQuery, StoredEvent};
use hostler_engine::throttle::long_poll;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::inputs::{EngineState, QueryParams};
use super::operator::devices_named;
use super::rendered::Rendered;
use super::{LargeAnswer, MAX_LONG_POLL};

const DEFAULT_EVENTS: u32 = 100;
const MAX_EVENTS: u32 = 1000;

/// A search may read the whole history, so searches run one at a time and use only one core.
static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);

pub async fn events(
    State(engine): EngineState,
    QueryParams(filter): QueryParams<EventFilter>,
) -> LargeAnswer<Vec<Event>> {
    let devices = filter.device.as_deref().map(|name| devices_named(&engine, name)).transpose()?;
    let limit = filter.limit.unwrap_or(DEFAULT_EVENTS).min(MAX_EVENTS);
    let mut query = EventQuery { after: filter.after, kind: filter.kind, devices, limit };
    let until =
        Instant::now() + Duration::from_millis(filter.timeout_ms.unwrap_or(0)).min(MAX_LONG_POLL);
    loop {
        // Subscribing before the search ensures that no event is missed.
        let next = engine.state().journal.next_event(query.kind, query.devices.clone());
        let (events, newest) = search(&engine, query.clone()).await?;
        // What has been searched once is not searched again.
        query.after = query.after.max(newest);
        if !events.is_empty()
            || Instant::now() >= until
            || long_poll(timeout_at(until, next)).await.is_err()
        {
            // A follower's few events need not wait for others' reports.
            let are_few = events.len() <= DEFAULT_EVENTS as usize;
            return Ok(if are_few { Rendered::here(&events) } else { Rendered::of(events).await });
        }
    }
}

/// Returns the matching events, and the id of the newest event that was searched.
async fn search(engine: &Engine, query: EventQuery) -> Result<(Vec<Event>, Option<u64>), Refusal> {
    let permit = ONE_AT_A_TIME.acquire().await.map_err(failed)?;
    let read = engine.read_store(move |store| {
        let _permit = permit;
        let newest = store.events(&EventQuery { limit: 1, ..EventQuery::default() })?.pop();
        Ok((store.events(&query)?.into_iter().map(view).collect(), newest.map(|event| event.id)))
    });
    read.await
}

fn view(event: StoredEvent) -> Event {
    let StoredEvent { id, time, kind, text, details, devices, lease, plugin } = event;
    let details = serde_json::from_value(details).ok();
    Event { id, time, kind, text, details, devices, lease, plugin }
}
