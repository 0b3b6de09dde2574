//! Every route. `docs/reference/api.md` describes them.

use std::net::IpAddr;
use std::sync::LazyLock;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, Uri, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router};
use hostler_api::{Code, Refusal, Usage, UsageFilter};
use hostler_engine::error::failed;
use serde_json::{Map, Value};

use super::anonymous::{self, Anonymous};
use super::inputs::{EngineState, QueryParams};
use super::rendered::Rendered;
use super::table::{Describe, Operation, Table};
use super::{
    LargeAnswer, Refused, backup, events, host_names, jobs, leases, operator, overview, page,
    partitions, reservations, resets, slurm, yarn,
};
use crate::daemon::Daemon;
use crate::{metrics, views};

/// Returns the routes for a TCP port on this address.
pub fn read_only(daemon: Daemon, address: IpAddr) -> Router {
    let mut routes = finish(read_only_table().router.merge(page::files()), daemon.clone());
    // The listener's address decides, because a proxy can bring any caller in over loopback.
    if !address.to_canonical().is_loopback() {
        let hide = from_fn_with_state(daemon.clone(), anonymous::hide_names);
        routes = routes.layer(hide).layer(Extension(anonymous::RedactionLock::default()));
    }
    routes.layer(from_fn_with_state(daemon, host_names::require_known))
}

pub fn all(daemon: Daemon) -> Router {
    finish(full_table().router, daemon)
}

#[rustfmt::skip]
fn read_only_table() -> Table {
    Table::default()
        .get("/v1/ping", "ping", "Answer at once", async || Json(Map::new()))
        .get("/v1/status", "getStatus", "The whole node",
            async |daemon: State<Daemon>| Rendered::build(|| views::status(&daemon)).await)
        .get("/v1/devices", "listDevices", "The devices",
            async |engine: EngineState| {
                let devices = views::devices(&engine, &engine.state());
                Rendered::of(devices).await
            })
        .get("/v1/leases", "listLeases", "The live leases",
            async |daemon: State<Daemon>| Rendered::build(|| views::leases(&daemon)).await)
        .get("/v1/queues", "listQueues", "The queues",
            async |daemon: State<Daemon>| Rendered::build(|| views::queues(&daemon)).await)
        .get("/v1/plugins", "listPlugins", "The plugins",
            async |daemon: State<Daemon>| {
                daemon.engine.search_programs().await;
                let config_stamp = daemon.config_stamp();
                Json(views::plugins(&daemon, &daemon.engine.state(), config_stamp))
            })
        .get("/v1/events", "listEvents", "The history of events", events::events)
        .get("/v1/overview", "getOverview", "The node in a bounded answer", overview::overview)
        .get("/v1/waiters", "searchWaiters", "Search the waiting requests", overview::waiters)
        .get("/v1/usage/week", "getWeeksUsage", "Device-hours of the last week", overview::last_week)
        .get("/v1/topology", "getTopology", "The links between devices", overview::topology)
        .get("/v1/utilisation", "getUtilisation", "Recent utilisation", overview::utilisation)
        .get("/v1/openapi.json", "getOpenApi", "This description", openapi)
        .get("/metrics", "getMetrics", "Metrics for Prometheus", scrape)
}

#[rustfmt::skip]
fn full_table() -> Table {
    jobs::routes(read_only_table())
        .post("/v1/leases", "createLease", "Ask for a lease", leases::request)
        .get("/v1/leases/{id}", "getLease", "A lease, or its next change", leases::watch)
        .delete("/v1/leases/{id}", "releaseLease", "End a lease and its processes", leases::release)
        .post("/v1/leases/{id}/enter", "enterLease", "Become a lease's job", leases::enter)
        .post("/v1/leases/{id}/environment", "getEnvironment", "A reservation's variables",
            reservations::environment)
        .post("/v1/leases/{id}/extend", "extendLease", "Lengthen a time limit", reservations::extend)
        .post("/v1/containers", "leaseToContainer", "Make a container a job", leases::container)
        .post("/v1/placements", "place", "What a request would get", leases::place)
        .get("/v1/usage", "getUsage", "Device-hours held and used", usage)
        .get("/v1/backup", "getBackup", "A copy of the store", backup::send)
        .post("/v1/devices/{device}/drain", "drain", "Keep a device from new leases", operator::drain)
        .delete("/v1/devices/{device}/drain", "undrain", "Let it be leased again", operator::undrain)
        .delete("/v1/devices/{device}/faults", "clear", "Forget a device's faults", operator::clear)
        .post("/v1/devices/{device}/reset", "reset", "Have a device reset", resets::order)
        .delete("/v1/devices/{device}/reset", "cancelReset", "Call that off", resets::cancel)
        .get("/v1/resets", "listResets", "Each card's latest reset", resets::list)
        .get("/v1/partitions", "listCards", "The cards that can be split", partitions::list)
        .get("/v1/devices/{device}/layout", "getLayout", "How a card is split", partitions::show)
        .post("/v1/devices/{device}/layout", "setLayout", "Give a card a layout", partitions::set)
        .delete("/v1/devices/{device}/layout", "forgetLayout", "Stop keeping its layout",
            partitions::forget)
        .post("/v1/maintenance", "beginMaintenance", "Stop granting", operator::begin_maintenance)
        .delete("/v1/maintenance", "endMaintenance", "Grant again", operator::end_maintenance)
        .post("/v1/maintenance/schedule", "scheduleMaintenance", "Plan maintenance ahead",
            operator::schedule_maintenance)
        .delete("/v1/maintenance/schedule", "cancelMaintenance", "Drop that plan",
            operator::cancel_maintenance)
        .post("/v1/simulation", "inject", "Change the simulated hardware", operator::inject)
        .get("/v1/slurm", "getSlurmSetup", "What Slurm's configuration should say", slurm::setup)
        .post("/v1/slurm/jobs", "startSlurmJob", "Lease for a Slurm job", slurm::start)
        .get("/v1/slurm/jobs/{id}", "getSlurmJob", "Its lease and devices", slurm::show)
        .post("/v1/slurm/jobs/{id}/variables", "getSlurmVariables", "For a task", slurm::variables)
        .delete("/v1/slurm/jobs/{id}", "endSlurmJob", "End its lease", slurm::end)
        .get("/v1/yarn/offer", "getYarnOffer", "What a NodeManager may offer", yarn::offer)
        .post("/v1/yarn/leases", "createYarnLease", "Lease for a YARN container", yarn::request)
        .post("/v1/yarn/leases/{id}/enter", "enterYarnLease", "Become its job", yarn::enter)
        .get("/v1/yarn/leases/{id}/docker", "getYarnDocker", "Ready it for Docker", yarn::docker)
        .post("/v1/yarn/leases/{id}/docker", "attachYarnDocker", "Name its job", yarn::attach)
        .delete("/v1/yarn/leases/{id}", "releaseYarnLease", "End it", yarn::release)
}

fn finish(router: Router<Daemon>, daemon: Daemon) -> Router {
    router
        .fallback(async |uri: Uri| {
            Refused(Refusal::new(Code::NotFound, format!("there is no route {}", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let why = format!("{} does not take {method} here", uri.path());
            Refused(Refusal::new(Code::WrongMethod, why))
        })
        // `exchange` has applied the limits already.
        .layer(DefaultBodyLimit::disable())
        .with_state(daemon)
}

async fn openapi() -> Json<&'static Value> {
    static DESCRIPTION: LazyLock<Value> =
        LazyLock::new(|| full_table().openapi(&read_only_table()));
    Json(&DESCRIPTION)
}

async fn usage(
    State(engine): EngineState,
    QueryParams(filter): QueryParams<UsageFilter>,
) -> LargeAnswer<Usage> {
    Ok(Rendered::of(crate::usage::report(&engine, filter).await?).await)
}

struct Scrape(String);

async fn scrape(
    State(daemon): State<Daemon>,
    anonymous: Option<Extension<Anonymous>>,
) -> Result<Scrape, Refused> {
    Ok(Scrape(metrics::scrape(&daemon, anonymous.is_some()).await.map_err(failed)?))
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], self.0).into_response()
    }
}

impl Describe for Scrape {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers_text(metrics::CONTENT_TYPE);
    }
}
