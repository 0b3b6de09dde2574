//! `hostler logs`. It reads a job's file itself, so the daemon never opens a user's file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use hostler_api::{Job, JobFilter};
use rustix::fs::OFlags;

use super::reference::{JobRef, find, resolve_all};
use super::{runner, words};
use crate::connection::{RetryingClient, Socket};
use crate::output::{self, note};

const POLL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Flags {
    /// A job, like 21 or 20_3, or an array, whose jobs are printed in turn
    #[arg(value_name = "JOB")]
    job: JobRef,
    /// Wait for the job to start, and print its output until it ends
    #[arg(long, short)]
    follow: bool,
}

pub async fn logs(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let mut client = socket.client();
    let [id] = resolve_all(&mut client, std::slice::from_ref(&flags.job)).await?[..] else {
        bail!("name one job, or one array");
    };
    let mut jobs = client.jobs(&JobFilter { id: Some(id), ..JobFilter::default() }).await?;
    let Some(first) = jobs.first() else { bail!("there is no job {id}") };
    match first {
        Job { batch: false, .. } => {
            bail!(
                "job {id} was not submitted with `hostler submit`, so Hostler has not kept its output"
            )
        }
        Job { output: None, user, .. } => {
            bail!("only {user} or an admin may read job {id}'s output")
        }
        _ => {}
    }
    // An array's jobs may all write to one file, which is then followed until the array ends.
    let has_one_file = jobs.iter().all(|job| job.output == first.output);
    if has_one_file {
        jobs.sort_by_key(|job| job.attempts == 0);
        jobs.truncate(1);
    }
    if flags.follow {
        runner::revive_quietly(socket).await;
    }
    let mut daemon = RetryingClient::until(client, None);
    for job in jobs {
        let awaited = if has_one_file { id } else { job.id };
        if !has_one_file && job.attempts == 0 && (!flags.follow || job.state.is_over()) {
            continue;
        }
        if !has_one_file && !output::print_more(&format!("==> {} <==\n", words::id(&job)))? {
            break;
        }
        if job.attempts == 0 && !job.state.is_over() {
            note(format!("job {} has not started: {}", words::id(&job), job.reason));
        }
        let (mut file, mut has_ended) = (None, !flags.follow);
        loop {
            if file.is_none() {
                file = open(&job)?;
            }
            match file.as_mut().map(|file| io::copy(file, &mut io::stdout())).transpose() {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                copied => copied?,
            };
            io::Write::flush(&mut io::stdout())?;
            if has_ended {
                break;
            }
            has_ended = daemon.send(async |it| it.progress(awaited, POLL).await).await?.ended;
        }
        if file.is_none() {
            let now = daemon.send(async |client| find(client, job.id).await).await?;
            match now.filter(|job| job.state.is_over() || job.attempts > 0) {
                Some(job) if has_one_file => bail!("{}", no_file(&job)),
                Some(job) => note(no_file(&job)),
                None => {}
            }
        }
    }
    Ok(())
}

fn no_file(job: &Job) -> String {
    let path = job.output.as_deref().unwrap_or_default();
    format!("job {} has no output in {path}; {}", words::id(job), job.reason)
}

/// Returns `None` if there is no such file yet.
fn open(job: &Job) -> anyhow::Result<Option<File>> {
    let path =
        job.output.as_ref().context("the array is too large to print; name one of its jobs")?;
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
    let file = match File::options().read(true).custom_flags(flags).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.with_context(|| format!("cannot read {path}"))?,
    };
    // The job's user chose the path, and must not lead an admin into printing another's file.
    let (found, me) = (file.metadata()?, rustix::process::geteuid().as_raw());
    if !found.is_file() || me != job.uid && found.uid() != job.uid {
        bail!("the output of job {} goes to {path}, which is not a file of {}'s", job.id, job.user);
    }
    Ok(Some(file))
}
