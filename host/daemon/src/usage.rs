//! Reports on the history of leases.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hostler_api::{Code, Refusal, Usage, UsageBy, UsageFilter, UsageRow};
use hostler_engine::error::failed;
use hostler_engine::{Engine, clock};
use tokio::sync::{Mutex, Semaphore};

const WEEK: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// A report may read a million leases, so reports run one at a time and use only one core.
static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);

const MIN_CACHE_TIME: Duration = Duration::from_secs(10);
const MAX_CACHE_TIME: Duration = Duration::from_mins(30);
/// The last week's report is cached this many times as long as it took.
const CACHE_TIME_FACTOR: u32 = 100;

/// A report and its expiry. A failure is kept too, so that viewers cannot have it repeated.
type Cached = Arc<Mutex<Option<(Result<Arc<Usage>, Refusal>, Instant)>>>;

/// The reports on the last week, which all viewers of the page share.
#[derive(Clone, Default)]
pub struct LastWeek {
    by_user: Cached,
    by_queue: Cached,
}

impl LastWeek {
    /// The rows are by user, or with `hide_names` by queue.
    pub async fn get(&self, engine: Arc<Engine>, hide_names: bool) -> Result<Arc<Usage>, Refusal> {
        let (by, cached) = if hide_names {
            (UsageBy::Queue, &self.by_queue)
        } else {
            (UsageBy::User, &self.by_user)
        };
        let mut cached = cached.clone().lock_owned().await;
        let began = Instant::now();
        if let Some((usage, _)) = cached.as_ref().filter(|(_, until)| began < *until) {
            return usage.clone();
        }
        // In a task of its own, the report is finished and kept even if its caller hangs up.
        let refresh = tokio::spawn(async move {
            let usage = report(&engine, UsageFilter { since: None, until: None, by }).await;
            let time = (began.elapsed() * CACHE_TIME_FACTOR).clamp(MIN_CACHE_TIME, MAX_CACHE_TIME);
            cached.insert((usage.map(Arc::new), Instant::now() + time)).0.clone()
        });
        refresh.await.map_err(failed)?
    }
}

pub async fn report(engine: &Engine, filter: UsageFilter) -> Result<Usage, Refusal> {
    let permit = ONE_AT_A_TIME.acquire().await.map_err(failed)?;
    let (stepped, by) = (clock::measure_steps(), filter.by);
    let now = hostler_core::moved(clock::now(), stepped);
    let until = filter.until.map_or(now, |until| until.min(now));
    let since = filter.since.unwrap_or((until - WEEK).max(SystemTime::UNIX_EPOCH));
    if since > until {
        return Err(Refusal::new(Code::Invalid, "the period would end before it begins"));
    }
    engine.state().save_usage();
    let read = engine.read_store(move |store| {
        let _permit = permit;
        Ok((store.usage(by, [since, until, now], stepped)?, store.dropped_until()?))
    });
    let (mut rows, dropped) = read.await?;
    if by == UsageBy::Device {
        rows = in_inventory_order(engine, rows);
    } else {
        rows.sort_by(|a, b| {
            a.resource.cmp(&b.resource).then(b.held_hours.total_cmp(&a.held_hours))
        });
    }
    let complete_since = dropped.filter(|&dropped| dropped > since);
    Ok(Usage { since, until, complete_since, by, rows, simulated: engine.simulation.is_some() })
}

/// A device that nobody has held is listed too, and one that has gone comes last.
fn in_inventory_order(engine: &Engine, mut held: Vec<UsageRow>) -> Vec<UsageRow> {
    let inventory = engine.state().ledger().inventory().clone();
    let mut rows = Vec::new();
    for device in inventory.devices() {
        let (name, resource) = (device.id.to_string(), device.resource.clone());
        let row = held.iter().position(|row| row.name == name && row.resource == resource);
        let unused =
            || device.withheld.is_none().then(|| UsageRow { name, resource, ..Default::default() });
        let row = row.map(|at| held.remove(at)).or_else(unused);
        rows.extend(row.map(|row| UsageRow { label: Some(device.label()), ..row }));
    }
    rows.extend(held);
    rows
}
