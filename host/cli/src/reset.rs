//! `hostler reset`.

use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use hostler_api::{Client, Device, Error, Reset, ResetStage};
use hostler_core::and_list;
use tokio::time::{Instant, sleep};

use crate::describe;
use crate::output::{self, note};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long the daemon may be away. The next daemon finishes the reset.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Flags {
    /// The device's id, index or PCI address; a partition stands for its whole card
    device: String,
    /// Return once the reset is ordered; the daemon carries it out either way
    #[arg(long)]
    no_wait: bool,
    /// Cancel a reset that is still waiting for the device to be free
    #[arg(long, conflicts_with = "no_wait")]
    cancel: bool,
    /// Print the reset as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(mut client: Client, flags: &Flags) -> anyhow::Result<()> {
    if flags.cancel {
        let reset = client.cancel_reset(&flags.device).await?;
        note(format!("the reset of {} is cancelled", reset.label));
        return if flags.json { output::json(&reset) } else { Ok(()) };
    }
    let devices = client.devices().await?;
    let mut reset = client.reset(&flags.device).await?;
    let companions = devices.iter().filter(|it| reset.companions.contains(&it.id));
    let labels = and_list([&reset.label].into_iter().chain(companions.map(|it| &it.label)));
    note(format!(
        "plugin {} will reset {labels}; until then, no new lease starts there",
        reset.plugin
    ));
    if !flags.no_wait {
        reset = follow(&mut client, reset).await?;
    }
    if flags.json {
        output::json(&reset)?;
    }
    let Reset { label, error, .. } = &reset;
    match reset.stage {
        Some(ResetStage::Failed) => {
            bail!("the reset of {label} failed: {}", error.as_deref().unwrap_or_default())
        }
        Some(ResetStage::Cancelled) => bail!("the reset of {label} was cancelled"),
        Some(ResetStage::Done) => note(format!("{label} has been reset")),
        _ => return Ok(()),
    }
    let was_reset = |it: &&Device| it.id == reset.device || reset.companions.contains(&it.id);
    for device in client.devices().await?.iter().filter(was_reset) {
        let advice = device.reason.as_ref().and(device.advice());
        note(describe::device(device) + &advice.map(|it| format!("; {it}")).unwrap_or_default());
    }
    Ok(())
}

/// Returns the reset once it is over, and says meanwhile what holds it up.
async fn follow(client: &mut Client, mut reset: Reset) -> anyhow::Result<Reset> {
    let (mut said, mut answered) = (None, Instant::now());
    while reset.stage.is_some_and(|stage| !stage.is_over()) {
        let progress = match (&reset.waits_for, reset.stage) {
            (Some(what), Some(ResetStage::Waiting)) => Some(format!(
                "waiting for {what}; `hostler reset --cancel {}` calls it off",
                reset.device
            )),
            (Some(what), _) => Some(format!("waiting for {what}")),
            (None, Some(ResetStage::Resetting)) => Some(format!("resetting {}", reset.label)),
            (None, _) => None,
        };
        if progress.is_some() && progress != said {
            progress.iter().for_each(note);
            said = progress;
        }
        sleep(POLL_INTERVAL).await;
        let resets = match client.resets().await {
            Err(Error::Unreachable { .. } | Error::Interrupted(_))
                if answered.elapsed() < RESTART_TIMEOUT =>
            {
                continue;
            }
            resets => resets?,
        };
        answered = Instant::now();
        let latest = resets.into_iter().find(|it| it.device == reset.device);
        reset = latest.with_context(|| format!("the reset of {} was withdrawn", reset.label))?;
    }
    Ok(reset)
}
