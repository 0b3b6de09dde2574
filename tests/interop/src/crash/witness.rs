//! A job that repeatedly records which GPUs the kernel lets it open, and when it gets SIGUSR1.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use hostler_test_support::fake_nvml::GPUS;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::evidence::{Lease, Observation, now};
use super::node::nvml;
use super::units::{Gpus, PLACES, SPLITTABLE, Unit, gpus_of, part};

const PAUSE: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct Flags {
    pub name: String,
    /// End after this long
    #[arg(long)]
    pub ms: Option<u64>,
    /// Leave a child behind that only SIGKILL ends
    #[arg(long)]
    pub straggler: bool,
    /// End with 0 this long after SIGUSR1, which is otherwise only noted
    #[arg(long)]
    pub saves_ms: Option<u64>,
}

pub fn notes(name: &str) -> PathBuf {
    format!("/tmp/{name}").into()
}

/// Returns whether it got to its end, and did not stop for a signal.
pub fn run(flags: &Flags) -> Result<bool> {
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(watch(flags))
}

async fn watch(Flags { name, ms, straggler, saves_ms }: &Flags) -> Result<bool> {
    let mut warnings = signal(SignalKind::user_defined1())?;
    if let Ok(id) = std::env::var("HOSTLER_LEASE") {
        let gpus = gpus_of(std::env::var("HOSTLER_DEVICES")?.split_terminator(','))?;
        let lease = Lease { id: id.parse()?, gpus };
        append(&format!("{name}.lease"), &lease)?;
    }
    if *straggler {
        let script = format!("trap '' TERM; exec harness crash witness {name}.straggler");
        Command::new("sh").args(["-c", &script]).stderr(Stdio::null()).spawn()?;
    }
    let (mut file, began) = (File::create(notes(name))?, Instant::now());
    let (nodes, mut warned) = (nodes(), None);
    let is_past = |since: Instant, ms: &Option<u64>| {
        ms.is_some_and(|ms| since.elapsed() >= Duration::from_millis(ms))
    };
    loop {
        // Each record is one write, because the job may be killed at any moment.
        let note = Observation::of(|| openable(&nodes))?;
        file.write_all((serde_json::to_string(&note)? + "\n").as_bytes())?;
        if is_past(began, ms) {
            return Ok(true);
        }
        if warned.is_some_and(|warned| is_past(warned, saves_ms)) {
            return Ok(false);
        }
        if timeout(PAUSE, warnings.recv()).await.is_ok() {
            append(&format!("{name}.signals"), &now())?;
            warned.get_or_insert_with(Instant::now);
        }
    }
}

fn nodes() -> Vec<(Unit, PathBuf)> {
    let parts = SPLITTABLE.into_iter().flat_map(|card| PLACES.map(move |place| (card, place)));
    let parts = parts.map(|(card, place)| (part(card, place), nvml().part_node(card, place)));
    (0..GPUS).map(|card| (card, nvml().node(card))).chain(parts).collect()
}

fn openable(nodes: &[(Unit, PathBuf)]) -> Result<Gpus> {
    let mut gpus = Gpus::new();
    for (unit, node) in nodes {
        match open(node, OFlags::RDONLY, Mode::empty()) {
            // The node has no driver, which the kernel finds out after the device filter.
            Err(Errno::NXIO) => _ = gpus.insert(*unit),
            Err(Errno::PERM) => {}
            // A part's node is made with the first such part, and gets its mode a moment later.
            Err(Errno::NOENT | Errno::ACCESS) if *unit >= GPUS => {}
            other => bail!("opening {} gives {other:?}", node.display()),
        }
    }
    Ok(gpus)
}

/// Adds a line with one write, so that several processes can share a file.
pub fn append(name: &str, note: &impl Serialize) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(notes(name))?;
    Ok(file.write_all((serde_json::to_string(note)? + "\n").as_bytes())?)
}

/// Returns a witness's notes. Of several in a row that agree, the first and the last say all.
pub fn observations(name: &str) -> Result<Vec<Observation<Gpus>>> {
    let text = fs::read_to_string(notes(name)).unwrap_or_default();
    let lines = Vec::from_iter(text.split_inclusive('\n').filter(|line| line.ends_with('\n')));
    let runs =
        lines.chunk_by(|a, b| a.rfind('[').map(|at| &a[at..]) == b.rfind('[').map(|at| &b[at..]));
    let ends = runs.flat_map(|run| run.iter().step_by(run.len().max(2) - 1));
    Ok(ends.map(|line| serde_json::from_str(line)).collect::<Result<_, _>>()?)
}

/// Returns the complete lines of a witness's file. There are none if the witness never ran.
pub fn read<T: DeserializeOwned>(name: &str) -> Result<Vec<T>> {
    let text = fs::read_to_string(notes(name)).unwrap_or_default();
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    Ok(lines.map(serde_json::from_str).collect::<Result<_, _>>()?)
}
