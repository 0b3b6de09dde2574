//! `hostler status`: who holds what, whether they use it, and what is broken.

mod devices;
mod fence;
mod front_ends;
mod timeline;
mod waiters;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::{Duration, SystemTime};

use clap::Args;
use hostler_api::{Client, Device, Lease, Status};
use hostler_core::{Amount, LeaseState};

pub use self::front_ends::publication;
use crate::describe::{faults, health, remaining, since, when};
use crate::output::{self, some_of};
use crate::planned;
use crate::screen::{self, Screen};

const TIMEOUT: Duration = Duration::from_secs(10);
const SHARES_NAMED: usize = 8;
const DEVICES_NAMED: usize = 8;

#[derive(Args)]
pub struct Flags {
    /// Keep the display up to date, even if the daemon restarts
    #[arg(long, short)]
    watch: bool,
    /// How often to refresh
    #[arg(long, short = 'n', value_name = "DURATION", default_value = "1s", requires = "watch")]
    #[arg(value_parser = hostler_core::duration::parse)]
    interval: Duration,
    /// Print JSON; with --watch, one object per line
    #[arg(long)]
    json: bool,
}

pub async fn status(client: Client, flags: Flags) -> anyhow::Result<()> {
    let mut client = client.with_timeout(TIMEOUT);
    let status = client.status().await?;
    match flags {
        Flags { watch: true, .. } => watch(client, status, flags).await,
        Flags { json: true, .. } => output::json(&status),
        _ => output::print(&overview(&status, Screen::of_stdout())),
    }
}

async fn watch(mut client: Client, mut status: Status, flags: Flags) -> anyhow::Result<()> {
    const MIN_INTERVAL: Duration = Duration::from_millis(100);
    let redraws = !flags.json && std::io::stdout().is_terminal();
    let (mut last_answer, mut lost) = (SystemTime::now(), false);
    if redraws {
        output::print(Screen::CLEAR)?;
    }
    loop {
        let screen = Screen::of_stdout();
        let silence = format!("The daemon has not answered for {}.", since(last_answer));
        let frame = match (lost, redraws) {
            (true, true) => {
                let warning = screen.sentence(&format!("{silence} Its last answer was:"));
                let warning = screen.paint(screen::BAD, &warning);
                screen.frame(&(warning + &fit_to_height(&status, screen)))
            }
            (false, true) => screen.frame(&fit_to_height(&status, screen)),
            (false, false) if flags.json => serde_json::to_string(&status)? + "\n",
            (false, false) => overview(&status, screen) + "\n",
            (true, false) => {
                output::note(silence);
                String::new()
            }
        };
        if !output::print_more(&frame)? {
            return Ok(());
        }
        tokio::time::sleep(flags.interval.max(MIN_INTERVAL)).await;
        match client.status().await {
            Ok(latest) => (status, last_answer, lost) = (latest, SystemTime::now(), false),
            _ => lost = true,
        }
    }
}

pub fn overview(status: &Status, screen: Screen) -> String {
    with_rows(status, screen, usize::MAX)
}

/// A live view cannot scroll, so it omits devices to make room for the text below the table.
fn fit_to_height(status: &Status, screen: Screen) -> String {
    let over = (overview(status, screen).lines().count() + 1).saturating_sub(screen.height);
    let rows = status.devices.len().saturating_sub(over + usize::from(over > 0));
    with_rows(status, screen, rows.max(screen.height / 3))
}

fn with_rows(status: &Status, screen: Screen, rows: usize) -> String {
    let mut header =
        Vec::from_iter(status.simulation.iter().map(|it| format!("simulated node: {it}")));
    header.push(format!("isolation: {} ({})", status.isolation, status.isolation_reason));
    if let Some(by) = &status.maintenance {
        header.push(format!("maintenance: {by} {} ago", since(by.since)));
    } else if let Some(window) = &status.scheduled_maintenance {
        header.push(format!("maintenance: scheduled to begin {}", when(window.start)));
    }
    header.extend(fence::summary(status));
    header.extend(front_ends::owners(status));
    header.extend(publication(status).map(|it| format!("DRA: {it}")));

    let mut remarks = faults(status);
    remarks.extend(status.devices.iter().filter_map(|device| shares(status, device)));
    for lease in status.leases.iter().filter(|it| it.state == LeaseState::Releasing) {
        let Lease { id, reason, .. } = lease;
        remarks.push(format!("lease {id} ({}) is releasing: {reason}", lease.holder()));
    }
    for lease in status.leases.iter().filter(|it| it.reservation && it.state == LeaseState::Active)
    {
        let Lease { id, user, .. } = lease;
        remarks.push(format!("lease {id} ({user}) is reserved {}", remaining(lease)));
    }
    for lease in status.leases.iter().filter(|it| !it.promised.is_empty()) {
        let labels = lease.promised.iter().map(|id| planned::label(status, id));
        let devices = some_of(labels, DEVICES_NAMED);
        let verb = if lease.promised.len() == 1 { "is" } else { "are" };
        remarks.push(format!("{devices} {verb} kept for lease {} ({})", lease.id, lease.holder()));
    }
    remarks.extend(front_ends::workloads(status));
    remarks.extend(fence::denials(status));
    // A note may have a second line with help.
    remarks.extend(status.notes.iter().flat_map(|note| note.lines().map(String::from)));

    let (waiting, on_hold) = waiters::counts(status);
    let bookings = planned::bookings(status).count();
    let held = status.devices.iter().filter(|device| !device.leases.is_empty()).count();
    let mut counts = vec![format!("{held} of {} held", status.devices.len())];
    let mut unhealthy = BTreeMap::new();
    for word in status.devices.iter().map(health).filter(|word| *word != "healthy") {
        *unhealthy.entry(word).or_insert(0) += 1;
    }
    let others = unhealthy.into_iter().chain([
        ("waiting", waiting),
        ("on hold", on_hold),
        (if bookings == 1 { "booking" } else { "bookings" }, bookings),
        ("noted below", status.notes.len()),
    ]);
    counts.extend(others.filter(|&(_, count)| count > 0).map(|(what, n)| format!("{n} {what}")));
    header.push(format!("now: {}", counts.join(", ")));

    let sentences = |all: Vec<String>| all.iter().map(|it| screen.sentence(it)).collect::<String>();
    let table = match status.devices[..] {
        [] => "This node has no devices.\n".into(),
        _ => devices::table(status, screen, rows),
    };
    let waiters = sentences(waiters::lines(status));
    let timeline = timeline::show(status, screen);
    let parts = [sentences(header), table, waiters, sentences(remarks), timeline];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
}

fn shares(status: &Status, device: &Device) -> Option<String> {
    let share = |lease: &Lease| {
        let share = lease.shares.get(&device.id)?;
        let how = lease.memory_caps.get(&device.id).map_or("watched", |cap| cap.word());
        Some(format!("{share} to lease {} ({}, {how})", lease.id, lease.holder()))
    };
    let free = Amount(Amount::ONE.0.saturating_sub(device.booked.0));
    let outermost = status.leases.iter().filter(|lease| lease.within.is_none());
    let list = some_of(outermost.filter_map(share), SHARES_NAMED);
    (!list.is_empty()).then(|| format!("{} is shared: {list}; {free} is free", device.label))
}
