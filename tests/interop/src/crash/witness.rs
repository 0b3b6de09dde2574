//! A job that repeatedly records which GPUs the kernel lets it open.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use hostler_test_support::fake_nvml::GPUS;
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::evidence::{Gpus, Lease, Observation};
use super::node::nvml;

const PAUSE: Duration = Duration::from_millis(10);

#[derive(Args)]
pub struct Flags {
    pub name: String,
    /// End after this long
    #[arg(long)]
    pub ms: Option<u64>,
    /// Leave a child behind that only SIGKILL ends
    #[arg(long)]
    pub straggler: bool,
}

fn notes(name: &str) -> PathBuf {
    format!("/tmp/{name}").into()
}

pub fn run(Flags { name, ms, straggler }: &Flags) -> Result<()> {
    if let Ok(id) = std::env::var("HOSTLER_LEASE") {
        let devices = std::env::var("HOSTLER_DEVICES")?;
        let gpus = devices.split_terminator(',').map(|id| id.trim_start_matches("GPU-").parse());
        let lease = Lease { id: id.parse()?, gpus: gpus.collect::<Result<_, _>>()? };
        append(&format!("{name}.lease"), &lease)?;
    }
    if *straggler {
        let script = format!("trap '' TERM; exec harness crash witness {name}.straggler");
        Command::new("sh").args(["-c", &script]).stderr(Stdio::null()).spawn()?;
    }
    let (mut file, began) = (File::create(notes(name))?, Instant::now());
    loop {
        // Each record is one write, because the job may be killed at any moment.
        file.write_all((serde_json::to_string(&Observation::of(openable)?)? + "\n").as_bytes())?;
        if ms.is_some_and(|ms| began.elapsed() >= Duration::from_millis(ms)) {
            return Ok(());
        }
        sleep(PAUSE);
    }
}

fn openable() -> Result<Gpus> {
    let mut gpus = Gpus::new();
    for minor in 0..GPUS {
        match File::open(nvml().node(minor)).map_err(|error| Errno::from_io_error(&error)) {
            // The node has no driver, which the kernel finds out after the device filter.
            Err(Some(Errno::NXIO)) => _ = gpus.insert(minor),
            Err(Some(Errno::PERM)) => {}
            other => bail!("opening GPU {minor} gives {other:?}"),
        }
    }
    Ok(gpus)
}

/// Adds a line with one write, so that several processes can share a file.
pub fn append(name: &str, note: &impl Serialize) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(notes(name))?;
    Ok(file.write_all((serde_json::to_string(note)? + "\n").as_bytes())?)
}

/// Returns the complete lines of a witness's file. There are none if the witness never ran.
pub fn read<T: DeserializeOwned>(name: &str) -> Result<Vec<T>> {
    let text = fs::read_to_string(notes(name)).unwrap_or_default();
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    Ok(lines.map(serde_json::from_str).collect::<Result<_, _>>()?)
}
