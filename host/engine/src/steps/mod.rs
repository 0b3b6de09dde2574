//! Runs the slow steps that the state machine starts, and tells it when each is done.

mod grace;
mod job;
mod reservation;
mod reservation_processes;
mod vendor;

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Input, Lease, LeaseId, LeaseState, Step};
pub use job::unconfine;
use tokio::sync::mpsc;
use tokio::time::sleep;
pub use vendor::{clean_shared, prepare};

use crate::Engine;
use crate::processes::outsiders;

/// How long processes outside a lease may take to close its devices, before it counts as stuck.
const SLOW_TO_CLOSE: Duration = Duration::from_secs(10);

pub async fn run_all(engine: Arc<Engine>, mut steps: mpsc::UnboundedReceiver<(LeaseId, Step)>) {
    while let Some((id, step)) = steps.recv().await {
        let engine = engine.clone();
        // A job is watched for long, and a thousand may wait. Such a task should be small.
        match step {
            Step::Watch => tokio::spawn(watch(engine, id)),
            _ => tokio::spawn(run(engine, id, step)),
        };
    }
}

async fn watch(engine: Arc<Engine>, id: LeaseId) {
    let job = engine.state().isolation.job(id).cloned();
    match job {
        Some(job) => job::watch(&engine, id, job).await,
        None => reservation::watch(&engine, id).await,
    }
}

async fn run(engine: Arc<Engine>, id: LeaseId, step: Step) {
    let Some(lease) = engine.state().ledger().get(id).cloned() else { return };
    let job = engine.state().isolation.job(id).cloned();
    match (step, &job) {
        (Step::Watch, _) => return,
        (Step::Grace, Some(job)) => grace::let_save(&engine, &lease, job).await,
        (Step::Grace, None) => {}
        (Step::Prepare, _) => return vendor::prepare_and_report(&engine, &lease).await,
        (Step::Notify, Some(job)) => job::notify(&engine, &lease, job).await,
        (Step::Notify, None) => reservation::notify(&engine, &lease).await,
        (Step::Terminate, Some(job)) => job::terminate(&engine, &lease, job).await,
        (Step::Terminate, None) => reservation_processes::terminate(&engine, &lease).await,
        (Step::AwaitHolders, _) => await_holders(&engine, &lease).await,
        (Step::CleanUp, _) => vendor::clean_up(&engine, &lease).await,
    }
    let mut state = engine.state();
    state.send(Input::Finished(id, step));
    if state.awaits_store(id) {
        // A manager that waits for these devices need not wait for the store.
        state.wakers.leases.remove(&id);
    }
}

async fn await_holders(engine: &Engine, lease: &Lease) {
    if lease.is_external() {
        // Its manager may have given the devices to another workload while the daemon was down. The
        // front end then discards this lease, so that nothing is cleaned under that workload.
        drop(engine.started.subscribe().wait_for(|&started| started).await);
    }
    let until_discarded = async {
        let released = || engine.wait_while(lease.id, LeaseState::Releasing);
        tokio::select! {
            () = released() => return,
            () = sleep(SLOW_TO_CLOSE) => engine.state().set_stuck(lease.id, true),
        }
        released().await;
    };
    tokio::select! {
        biased;
        () = until_discarded => {}
        () = outsiders::wait_for_holders(engine, lease) => {}
    }
    let mut state = engine.state();
    state.set_stuck(lease.id, false);
    state.set_blockers(lease.id, Vec::new());
}
