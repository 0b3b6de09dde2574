//! `hostler events`.

use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hostler_api::{Client, Event, EventFilter};
use hostler_core::EventKind;

use crate::connection::RetryingClient;
use crate::output;
use crate::waiting::millis;

const LONG_POLL: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Flags {
    /// Keep printing events as they happen, even if the daemon restarts
    #[arg(long, short)]
    follow: bool,
    /// How many of the latest events to print, up to 1000; with --follow, 0 prints only new ones
    #[arg(long, short = 'n', value_name = "N", default_value = "100")]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=1000))]
    last: u32,
    /// Print only events about this device
    #[arg(long)]
    device: Option<String>,
    /// Print only events of this kind
    #[arg(long)]
    #[arg(value_parser = PossibleValuesParser::new(EventKind::ALL.iter().map(|kind| kind.word()))
        .try_map(|word| EventKind::from_word(&word).ok_or("unknown kind")))]
    kind: Option<EventKind>,
    /// Print a JSON list, or with --follow one JSON object per line
    #[arg(long)]
    json: bool,
}

pub async fn events(mut client: Client, flags: Flags) -> anyhow::Result<()> {
    let Flags { follow, last, device, kind, json } = flags;
    // Even if none is printed, the latest event says where the new ones begin.
    let mut filter = EventFilter { limit: Some(last.max(1)), device, kind, ..Default::default() };
    let mut events = client.events(&filter).await?;
    let latest = events.last().map_or(0, |event| event.id);
    events.truncate(last as usize);
    if json && !follow {
        return output::json(&events);
    }
    if !json {
        output::note_simulation(&client.status().await?);
    }
    (filter.after, filter.limit, filter.timeout_ms) = (Some(latest), None, Some(millis(LONG_POLL)));
    let mut daemon = RetryingClient::silent(client, Duration::MAX);
    loop {
        for event in events {
            filter.after = Some(event.id);
            if !output::print_more(&(line(&event, json)? + "\n"))? {
                return Ok(());
            }
        }
        if !follow {
            return Ok(());
        }
        events = daemon.send(async |client| client.events(&filter).await).await?;
    }
}

fn line(event: &Event, json: bool) -> anyhow::Result<String> {
    if json {
        return Ok(serde_json::to_string(event)?);
    }
    let time = humantime::format_rfc3339_seconds(event.time);
    Ok(format!("{time}  {:8}  {}", event.kind, hostler_core::printable(&event.text)))
}
