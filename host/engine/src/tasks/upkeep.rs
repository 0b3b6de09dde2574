//! The periodic tasks for deadlines, usage, the store's log and the wall clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use crate::error::failed;
use crate::polling::{NEARLY_A_SECOND, sleep_to_tick};
use crate::store::Disk;
use crate::{Engine, clock};

/// This many changes make about four megabytes of log.
const CHANGES_PER_CHECKPOINT: u64 = 500;
const CHECKPOINT_WITHIN: Duration = Duration::from_secs(60);
/// Sleeps are limited, because uptime advances while the machine is suspended and timers do not.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub async fn run_deadlines(engine: Arc<Engine>) {
    let timer = engine.state().wakers.timer.clone();
    loop {
        let next = engine.state().tick();
        tokio::task::yield_now().await;
        // The timeout and the notification both mean that another tick is due.
        let _ = timeout(next.unwrap_or(MAX_SLEEP).min(MAX_SLEEP), timer.notified()).await;
    }
}

/// Saves the leases' usage, so that a crash loses at most a minute of it.
pub async fn save_usage(engine: Arc<Engine>) {
    loop {
        sleep(Duration::from_secs(60)).await;
        engine.state().save_usage();
    }
}

pub async fn checkpoint_store(engine: Arc<Engine>) {
    let (mut checkpointed, mut checkpointed_at) = (0, Instant::now());
    loop {
        sleep_to_tick(NEARLY_A_SECOND).await;
        let (changes, urgent) = {
            let mut state = engine.state();
            let unsynced = std::mem::take(&mut state.journal.unsynced);
            let store = state.journal.store();
            // On a full disk, a checkpoint lets the log be written over.
            (store.changes(), unsynced || store.last_error().is_some())
        };
        let stale = changes > checkpointed && checkpointed_at.elapsed() > CHECKPOINT_WITHIN;
        if urgent || stale || changes - checkpointed >= CHANGES_PER_CHECKPOINT {
            drop(engine.state().journal.store().prune_events().map_err(failed));
            (checkpointed, checkpointed_at) =
                (engine.state().journal.store().changes(), Instant::now());
            let checkpoint = |disk: &mut Disk| disk.sync().and_then(|()| disk.checkpoint());
            drop(engine.on_disk(checkpoint).await.map_err(failed));
        }
    }
}

/// Records steps of the wall clock. Bookings follow them, and the next boot uses them to date this
/// boot's leases.
pub async fn follow_clock(engine: Arc<Engine>) {
    let mut recorded = None;
    loop {
        let wall = clock::wall();
        let stepped = wall.ahead_ms;
        engine.state().set_wall_clock(wall);
        if recorded != Some(stepped) {
            let changed = engine.state().journal.store().save_clock_step(stepped, clock::now());
            recorded = changed.is_ok().then_some(stepped);
            if changed.unwrap_or(false) {
                tracing::info!(seconds = stepped / 1000, "the wall clock has been set");
                drop(engine.sync_store().await.map_err(failed));
            }
        }
        sleep_to_tick(NEARLY_A_SECOND).await;
    }
}
