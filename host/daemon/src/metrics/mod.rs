//! What `GET /metrics` serves. `docs/reference/metrics.md` lists every metric.
//!
//! A scrape copies what the daemon already knows. It calls no plugin, driver or file.

mod counters;
mod daemon;
mod devices;
mod dra;
mod leases;
mod plugins;
mod queues;
mod readings;
mod resets;
mod resources;
mod samples;

use std::fmt;
use std::time::Instant;

use hostler_batch::Unleased;
use hostler_core::Ledger;
use hostler_engine::reporter::Reporter;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;
pub use prometheus_text::CONTENT_TYPE;
use samples::{Metric, SampleSet, gauge};

use crate::daemon::Daemon;

const PAUSE: Metric<0> =
    gauge("hostler_scrape_pause_seconds", [], "For how long this scrape kept requests waiting.");

/// Uses Prometheus's text format, which every scraper reads. `promtool` reads no other.
pub async fn scrape(daemon: &Daemon, anonymous: bool) -> Result<String, fmt::Error> {
    let reporter = Reporter::acquire().await;
    let (mut samples, ledger, unleased) = snapshot(daemon);
    let write = move || {
        queues::show(&mut samples, &ledger, &unleased.backlog(&ledger));
        if anonymous {
            samples.hide_names();
        }
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(samples));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    };
    reporter.run(write).await
}

/// Takes all samples under one lock, so that they are consistent. The queues' samples cost more
/// with each waiter, so for those it only copies what they need.
fn snapshot(daemon: &Daemon) -> (SampleSet, Ledger, Unleased) {
    let (mut samples, state, began) = (SampleSet::default(), daemon.engine.state(), Instant::now());
    let states = crate::views::states(&state);
    devices::show(&mut samples, &state, &states);
    resets::show(&mut samples, &state);
    let utilisations = readings::show(&mut samples, &state);
    resources::show(&mut samples, &state, &states, &utilisations);
    leases::show(&mut samples, &state);
    let (ledger, unleased) = (state.ledger().snapshot(), daemon.front_ends.batch.unleased());
    counters::show(&mut samples, &state.counters, state.ledger());
    plugins::show(&mut samples, &daemon.engine.registry(), &state);
    daemon::show(&mut samples, daemon, &state);
    daemon.front_ends.dra.publication().inspect(|it| dra::show(&mut samples, it));
    samples.set(&PAUSE, [], began.elapsed().as_secs_f64());
    (samples, ledger, unleased)
}
