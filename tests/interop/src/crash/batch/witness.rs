//! A submitted job that notes its start and its end, and is an ordinary witness in between.

use std::str::FromStr;

use anyhow::{Context, Result};
use clap::Args;
use procfs::process::Process;
use rustix::time::{ClockId, clock_gettime};

use super::evidence::{Finish, Start};
use crate::crash::evidence::{Time, now};
use crate::crash::witness;

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    #[command(flatten)]
    witness: witness::Flags,
    /// The exit codes, which the jobs and their attempts take in turn
    #[arg(long, value_delimiter = ',', required = true)]
    codes: Vec<u8>,
}

pub fn run(flags: &Flags) -> Result<()> {
    let submission = &flags.witness.name;
    let start = Start {
        began: now(),
        job: variable("HOSTLER_JOB_ID")?,
        lease: variable("HOSTLER_LEASE")?,
        attempt: variable("HOSTLER_ATTEMPT")?,
        restarts: variable("HOSTLER_RESTART_COUNT")?,
        pid: std::process::id(),
        forked: forked()?,
        finish: None,
    };
    witness::append(&format!("{submission}.starts"), &start)?;
    let name = name_of(submission, &start);
    if !witness::run(&witness::Flags { name: name.clone(), ..flags.witness })? {
        // It has saved its state and exits with 0, which must not read as a success.
        return Ok(());
    }
    let code = flags.codes[(start.job as usize + start.attempt as usize) % flags.codes.len()];
    witness::append(&format!("{name}.finish"), &Finish { time: now(), code })?;
    std::process::exit(code.into())
}

/// The name of an attempt's own notes. It has the pid, in case the attempt is started twice.
pub fn name_of(submission: &str, start: &Start) -> String {
    format!("{submission}-{}-{}-{}", start.job, start.attempt, start.pid)
}

pub fn starts_of(submission: &str) -> Result<Vec<Start>> {
    let mut starts: Vec<Start> = witness::read(&format!("{submission}.starts"))?;
    for start in &mut starts {
        start.finish = witness::read(&format!("{}.finish", name_of(submission, start)))?.pop();
    }
    Ok(starts)
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let number = std::env::var(name).ok().and_then(|text| text.parse().ok());
    number.with_context(|| format!("{name} is not a number"))
}

/// The kernel gives this time on another clock, and rounds it down to a tick.
fn forked() -> Result<Time> {
    let since_boot = Process::myself()?.stat()?.starttime * 1_000_000 / procfs::ticks_per_second();
    let (now, boot) = (now(), clock_gettime(ClockId::Boottime));
    Ok(now - (boot.tv_sec * 1_000_000 + boot.tv_nsec / 1000 - since_boot as Time))
}
