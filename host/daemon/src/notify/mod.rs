//! Sends events to the operator's programs and webhooks.
//!
//! Each target has a task that follows the stored event log from a stored cursor. Nothing is queued
//! in memory, and nothing that makes an event waits for a receiver.

mod child;
mod delivery;
mod follower;
mod message;
mod progress;
mod review;
mod target;
mod topic;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use follower::{Follower, Report};
use hostler_api::Problem;
use hostler_engine::runtime::lock;
use hostler_engine::store::{EventQuery, Store};
use hostler_engine::{Engine, Error};
pub use review::{send_test, warnings};
use target::Target;
pub use target::{Targets, check};
use tokio::sync::watch;
use tokio::task::AbortHandle;

/// The fact that holds each target's name, with the id of the last event that it is done with.
const CURSORS: &str = "notified";

#[derive(Default)]
pub struct Notifier {
    running: Mutex<BTreeMap<String, Running>>,
}

struct Running {
    target: watch::Sender<Target>,
    report: Arc<Mutex<Report>>,
    task: AbortHandle,
}

/// Returns the cursor with which a new target starts, so that it is sent no history. It may block.
pub fn starting_point(engine: &Engine, targets: &Targets) -> Result<u64, Error> {
    if targets.is_empty() {
        return Ok(0);
    }
    let newest = EventQuery { limit: 1, ..EventQuery::default() };
    Ok(Store::connect(&engine.paths.state)?.events(&newest)?.pop().map_or(0, |event| event.id))
}

impl Notifier {
    /// A target keeps its cursor for as long as its name stays. One that is failing tries again now.
    pub fn configure(&self, engine: &Arc<Engine>, targets: &Targets, starting_point: u64) {
        let mut running = lock(&self.running);
        for (_, removed) in running.extract_if(.., |name, _| !targets.contains_key(name)) {
            removed.task.abort();
        }
        let cursors = change_cursors(engine, |cursors| {
            cursors.retain(|name, _| targets.contains_key(name));
            for name in targets.keys() {
                cursors.entry(name.clone()).or_insert(starting_point);
            }
        });
        for (name, target) in targets {
            if let Some(running) = running.get(name) {
                running.target.send_replace(target.clone());
                continue;
            }
            let (target, report) = (watch::Sender::new(target.clone()), Arc::default());
            let follower = Follower {
                engine: engine.clone(),
                name: name.clone(),
                target: target.subscribe(),
                report: Arc::clone(&report),
            };
            let (engine, key) = (engine.clone(), name.clone());
            let save = move |cursor| {
                change_cursors(&engine, |cursors| {
                    cursors.insert(key.clone(), cursor);
                });
            };
            let task = tokio::spawn(follower.run(cursors[name], save)).abort_handle();
            running.insert(name.clone(), Running { target, report, task });
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        lock(&self.running).iter().flat_map(|(name, it)| lock(&it.report).problems(name)).collect()
    }
}

/// If the store fails, which `status` reports, a restart may send some events again.
fn change_cursors(
    engine: &Engine,
    change: impl FnOnce(&mut BTreeMap<String, u64>),
) -> BTreeMap<String, u64> {
    let journal = &engine.state().journal;
    let before: Vec<(String, u64)> = journal.fact(CURSORS).unwrap_or_default();
    let mut cursors = BTreeMap::from_iter(before.clone());
    change(&mut cursors);
    let after = Vec::from_iter(cursors.clone());
    if after != before {
        journal.set_fact(CURSORS, &after);
    }
    cursors
}
