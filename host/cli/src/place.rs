//! `hostler place`.

use std::time::Duration;

use anyhow::bail;
use clap::{ArgGroup, Args};
use hostler_api::{Client, NewPlacement};

use crate::output::{self, lines, or_dash, table};
use crate::waiting::millis;
use crate::{describe, request};

#[derive(Args)]
#[group(skip)]
#[command(group(ArgGroup::new(request::REQUIRED_GROUP).required(true).multiple(true)))]
pub struct Flags {
    #[command(flatten)]
    request: request::Flags,
    /// Choose as if only these devices were free; repeat it or use commas
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    among: Option<Vec<String>>,
    /// The job's time limit, like 90m; a short job may be able to start sooner
    #[arg(long, value_name = "DURATION", value_parser = hostler_core::duration::parse)]
    time: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn place(mut client: Client, flags: Flags) -> anyhow::Result<()> {
    let among = flags.among.map(|names| names.iter().map(|name| name.trim().into()).collect());
    let (time_ms, spec) = (flags.time.map(millis), flags.request.spec()?);
    let placement =
        client.place(&NewPlacement { among, time_ms, wait: true, ..spec.into() }).await?;
    placement.admission.iter().for_each(output::note);
    let estimate = describe::estimate(placement.estimated_start, placement.no_estimate.as_deref());
    if flags.json {
        output::json(&placement)?;
    }
    if placement.waits && placement.devices.is_empty() {
        bail!(Vec::from_iter([placement.reason].into_iter().chain(estimate)).join("; "));
    }
    if flags.json {
        return Ok(());
    }
    let status = client.status().await?;
    output::note_simulation(&status);
    let chosen = status.devices.into_iter().filter(|device| placement.devices.contains(&device.id));
    let rows = chosen.map(|it| [it.label, it.model, or_dash(it.numa_node), it.id.to_string()]);
    let list = table(["DEVICE", "MODEL", "NUMA", "ID"], rows)?;
    let wait = estimate.map(|estimate| format!("a job could not have them now; {estimate}"));
    output::print(&format!("{list}\n{}", lines([placement.reason].into_iter().chain(wait))))
}
