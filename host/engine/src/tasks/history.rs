//! Keeps the history of leases within `history.keep`.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hostler_linux::boot;
use tokio::time::sleep;

use crate::error::failed;
use crate::{Engine, clock, store};

const PRUNE_INTERVAL: Duration = Duration::from_secs(60 * 60);
const PAUSE_BETWEEN_BATCHES: Duration = Duration::from_millis(20);
const MAX_CLOCK_JUMP: Duration = Duration::from_secs(24 * 60 * 60);
/// The fact that holds the latest time at which the history was pruned.
const PRUNED_FACT: &str = "tidied";

pub async fn prune(engine: Arc<Engine>) {
    let mut reloads = engine.settings.subscribe();
    let pruned =
        engine.state().journal.store().json_fact::<Option<SystemTime>>(PRUNED_FACT).ok().flatten();
    let (pruned, began) = (pruned.unwrap_or_else(clock::now), Instant::now());
    loop {
        // A clock that is far ahead at boot is trusted only gradually, which leaves time to correct
        // it. A clock that is set ahead later is not trusted in this boot.
        let now = clock::now().min(boot::wall_clock());
        let now = now.min(pruned + MAX_CLOCK_JUMP + 2 * began.elapsed());
        let stored = engine.state().journal.store().set_json_fact(PRUNED_FACT, &now.max(pruned));
        drop(stored.map_err(failed));
        let prune_batch = || {
            let state = engine.state();
            let (store, keep) = (state.journal.store(), state.settings.history.keep);
            Ok::<_, store::Error>(
                store.drop_old_leases(keep, now)? || store.drop_old_submissions()?,
            )
        };
        while prune_batch().map_err(failed).unwrap_or(false) {
            sleep(PAUSE_BETWEEN_BATCHES).await;
        }
        tokio::select! {
            () = sleep(PRUNE_INTERVAL) => {}
            _ = reloads.changed() => {}
        }
    }
}
