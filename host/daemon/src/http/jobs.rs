//! The routes of jobs, and of the runners that start submitted ones.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use hostler_api::{
    self as api, ChangedJobs, Code, JobFilter, JobSelection, JobStart, JobWatch, NewJobs, Progress,
    Refusal, Reordering, Runner, RunnerReport, Submitted, Work, WorkRequest,
};
use hostler_engine::throttle::long_poll;
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::inputs::{JsonBody, LeasePath, QueryParams};
use super::rendered::Rendered;
use super::table::Table;
use super::{Answer, LargeAnswer, MAX_LONG_POLL, PeerIdentity, leases};
use crate::daemon::Daemon;

#[rustfmt::skip]
pub fn routes(table: Table) -> Table {
    table
        .get("/v1/jobs", "listJobs", "Running, waiting and past jobs", list)
        .post("/v1/jobs", "submitJobs", "Queue a job or an array for a runner", submit)
        .get("/v1/jobs/{id}/progress", "getProgress", "Wait for a job or an array", progress)
        .post("/v1/jobs/cancel", "cancelJobs", "End jobs in one step", cancel)
        .post("/v1/jobs/hold", "holdJobs", "Keep submitted jobs from starting", hold)
        .post("/v1/jobs/resume", "resumeJobs", "Let held jobs start", resume)
        .post("/v1/jobs/reorder", "reorderJobs", "Change the order of waiting jobs", reorder)
        .get("/v1/runners", "listRunners", "The caller's runners that have work", runners)
        .post("/v1/runners/work", "getWork", "Wait for jobs to start", work)
        .post("/v1/runners/start", "startJob", "Become a submitted job", start)
        .post("/v1/runners/report", "reportWork", "Report exits", report)
}

async fn list(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    QueryParams(filter): QueryParams<JobFilter>,
) -> LargeAnswer<Vec<api::Job>> {
    let found = crate::jobs::find(&daemon, filter).await?;
    Ok(Rendered::build(|| crate::jobs::describe(&daemon, peer.account, found)).await)
}

async fn submit(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(new): JsonBody<NewJobs>,
) -> Answer<Submitted> {
    Ok(Json(daemon.front_ends.batch.submit(&peer.account, peer.socket, new).await?))
}

async fn progress(
    State(daemon): State<Daemon>,
    LeasePath { id }: LeasePath,
    QueryParams(watch): QueryParams<JobWatch>,
) -> Answer<Progress> {
    let limit = Duration::from_millis(watch.timeout_ms.unwrap_or(0)).min(MAX_LONG_POLL);
    // After the end or a timeout alike, the answer is how far the job has come.
    let _ = long_poll(timeout(limit, daemon.front_ends.batch.ended(id))).await;
    let states = daemon.engine.read_store(move |store| store.job_states(id)).await?;
    if states.is_empty() {
        return Err(Refusal::new(Code::NotFound, format!("there is no job {id}")).into());
    }
    let progress = Progress::of(&states);
    if progress.ended {
        // A script goes on from this answer, so a power cut must not have the job run again.
        long_poll(daemon.engine.sync()).await?;
    }
    Ok(Json(progress))
}

async fn cancel(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(selection): JsonBody<JobSelection>,
) -> Answer<ChangedJobs> {
    let jobs = daemon.front_ends.batch.cancel(&peer.account, &selection).await?;
    Ok(Json(ChangedJobs { jobs }))
}

async fn hold(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(selection): JsonBody<JobSelection>,
) -> Answer<ChangedJobs> {
    let jobs = daemon.front_ends.batch.set_held(&peer.account, &selection, true).await?;
    Ok(Json(ChangedJobs { jobs }))
}

async fn resume(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(selection): JsonBody<JobSelection>,
) -> Answer<ChangedJobs> {
    let jobs = daemon.front_ends.batch.set_held(&peer.account, &selection, false).await?;
    Ok(Json(ChangedJobs { jobs }))
}

async fn reorder(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(reordering): JsonBody<Reordering>,
) -> Answer<ChangedJobs> {
    let jobs = daemon.front_ends.batch.reorder(&peer.account, &reordering).await?;
    Ok(Json(ChangedJobs { jobs }))
}

async fn runners(State(daemon): State<Daemon>, peer: PeerIdentity) -> Json<Vec<Runner>> {
    Json(daemon.front_ends.batch.runners(peer.account.user.uid))
}

async fn work(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(request): JsonBody<WorkRequest>,
) -> Answer<Work> {
    let batch = &daemon.front_ends.batch;
    let limit = Duration::from_millis(request.timeout_ms).min(MAX_LONG_POLL);
    Ok(Json(batch.work(&peer.account, peer.pid, peer.socket, &request, limit).await?))
}

async fn start(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(start): JsonBody<JobStart>,
) -> Answer<api::Lease> {
    daemon.front_ends.batch.start(&peer.account, peer.socket.clone(), &start).await?;
    leases::show(&daemon, &peer, start.lease).await
}

async fn report(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(report): JsonBody<RunnerReport>,
) -> Answer<Map<String, Value>> {
    daemon.front_ends.batch.report(peer.account.user.uid, &report)?;
    Ok(Json(Map::new()))
}
