//! `hostler release`.

use std::time::{Duration, Instant};

use anyhow::bail;
use clap::Args;
use hostler_api::{Client, Code, Error, Refusal};
use hostler_core::{LeaseId, LeaseState};

use crate::output::note;
use crate::request;

#[derive(Args)]
pub struct Flags {
    /// The lease's id, as `hostler leases` shows it
    #[arg(value_name = "LEASE", value_parser = request::id)]
    lease: u64,
    /// How long to wait for its processes to end; the lease stays released if they take longer
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    #[arg(value_parser = hostler_core::duration::parse)]
    wait: Duration,
    /// Do not wait for its processes to end
    #[arg(long, conflicts_with = "wait")]
    no_wait: bool,
}

pub async fn release(mut client: Client, flags: &Flags) -> anyhow::Result<()> {
    let (id, started) = (LeaseId(flags.lease), Instant::now());
    client.release(id).await?;
    if flags.no_wait {
        note(format!("lease {id} is releasing"));
        return Ok(());
    }
    loop {
        let left = flags.wait.saturating_sub(started.elapsed());
        match client.watch(id, LeaseState::Releasing, left.min(Duration::from_secs(60))).await {
            Err(Error::Refused(Refusal { code: Code::Ended | Code::TimedOut, .. })) => break,
            Err(error) => bail!(error),
            Ok(lease) if left.is_zero() => {
                bail!("lease {id} still has its devices: {}", lease.reason)
            }
            Ok(_) => {}
        }
    }
    note(format!("lease {id} is released"));
    Ok(())
}
