//! How soon a line in the kernel log takes its device out of use.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_api::{Client, EventFilter, Health};
use hostler_core::EventKind;

use super::Daemon;

const FAULTS: u32 = 200;
const PATIENCE: Duration = Duration::from_secs(60);

pub fn run() -> Result<()> {
    let daemon = Daemon::start("hgx-h100")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut times = runtime.block_on(faults(daemon.folder.path()))?;
    times.sort_unstable();
    let at = |percent: usize| times[(times.len() - 1) * percent / 100];
    println!(
        "kernel log line to device withheld: p50 {:.2?}, p99 {:.2?}, {FAULTS} faults",
        at(50),
        at(99)
    );
    Ok(())
}

/// From the write of a log record until a client that watches has heard of the fault. The daemon
/// withholds the device before it tells anybody.
async fn faults(folder: &Path) -> Result<Vec<Duration>> {
    let (mut client, started) = (Client::new(&folder.join("socket")), Instant::now());
    let devices = loop {
        match client.status().await {
            Ok(status) if !status.devices.is_empty() => break status.devices,
            _ => tokio::time::sleep(Duration::from_millis(20)).await,
        }
        ensure!(started.elapsed() < PATIENCE, "the daemon did not start");
    };
    let mut log = File::options().append(true).open(folder.join("state/sim/kmsg"))?;
    let mut times = Vec::new();
    for (sequence, device) in (0..FAULTS).zip(devices.iter().cycle()) {
        let latest = client.events(&EventFilter { limit: Some(1), ..Default::default() }).await?;
        let next = EventFilter {
            after: latest.last().map(|event| event.id),
            kind: Some(EventKind::Health),
            timeout_ms: Some(PATIENCE.as_millis() as u64),
            ..Default::default()
        };
        let address = device.pci.as_ref().context("a GPU has no address")?;
        let record = format!(
            "3,{sequence},{sequence}000000,-;NVRM: GPU {address}: GPU has fallen off the bus.\n"
        );
        // As a real fault does, it finds the daemon asleep.
        tokio::time::sleep(Duration::from_millis(20)).await;
        let logged = Instant::now();
        log.write_all(record.as_bytes())?;
        client.events(&next).await?;
        times.push(logged.elapsed());

        let now = client.status().await?.devices;
        let sick = Vec::from_iter(
            now.iter().filter(|now| now.health == Health::Unhealthy && now.withheld.is_some()),
        );
        ensure!(
            sick.len() == 1 && sick[0].id == device.id,
            "the fault did not withhold its device"
        );
        client.clear(device.id.as_str()).await?;
    }
    Ok(times)
}
