//! `hostler wait`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use hostler_core::span;

use super::reference::{JobRef, find_any, resolve_all};
use super::{runner, words};
use crate::connection::{RetryingClient, Socket};
use crate::output::note;

/// How often it checks that the user's runners are still running.
const POLL: Duration = Duration::from_secs(5);
/// `EX_TEMPFAIL`, as for a `hostler run` that gives up.
const TIMED_OUT: u8 = 75;

#[derive(Args)]
#[command(after_help = "The exit code is 0 only if every job succeeded, and 75 after --timeout.")]
pub struct Flags {
    /// Jobs or arrays, like 21, or 20_3 for index 3 of array 20
    #[arg(value_name = "JOB", required = true)]
    jobs: Vec<JobRef>,
    /// Give up after this long, like 90s or 2h; the jobs go on
    #[arg(long, value_name = "DURATION", value_parser = hostler_core::duration::parse)]
    timeout: Option<Duration>,
}

pub async fn wait(flags: &Flags, socket: &Socket) -> anyhow::Result<ExitCode> {
    let (mut client, began) = (socket.client(), Instant::now());
    let ids = resolve_all(&mut client, &flags.jobs).await?;
    let deadline = flags.timeout.and_then(|limit| began.checked_add(limit));
    let mut daemon = RetryingClient::until(client, deadline);
    // A mistyped id should not surface after hours of waiting for the others.
    for &id in &ids {
        daemon.send(async |client| client.progress(id, Duration::ZERO).await).await?;
    }
    runner::revive_quietly(socket).await;
    let mut code = ExitCode::SUCCESS;
    for id in ids {
        let progress = loop {
            let left = deadline.map_or(POLL, |it| it.saturating_duration_since(Instant::now()));
            let progress = daemon.send(async |it| it.progress(id, left.min(POLL)).await).await?;
            if progress.ended {
                break progress;
            }
            if let Some(limit) = flags.timeout.filter(|&limit| began.elapsed() >= limit) {
                note(format!(
                    "job {id} has not ended after {}: {}",
                    span(limit),
                    words::counts(&progress)
                ));
                return Ok(TIMED_OUT.into());
            }
            runner::revive_quietly(socket).await;
        };
        if !progress.has_succeeded() {
            let job = daemon.send(async |client| find_any(client, id).await).await?;
            let name = job.as_ref().map_or("", |job| &job.name);
            note(words::ending(id, name, &progress, job.as_ref().filter(|job| job.id == id)));
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
