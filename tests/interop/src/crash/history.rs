//! Follows the daemons' event log, which alone says when a waiter was promised devices, and which.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result, ensure};
use hostler_api::{Event, EventDetails};
use hostler_core::{Condition, Outcome};
use hostler_test_support::programs::output;

use super::evidence::{Entry, Fact, Time, nominations, time_of};
use super::outage::operators::XID;
use super::units::gpus_of;
use crate::checks::eventually;

pub struct History {
    follower: Child,
    log: Arc<Mutex<Log>>,
}

#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    last_id: u64,
    /// Why the follower has stopped reading.
    error: Option<String>,
}

impl Log {
    fn add(&mut self, line: &str) -> Result<()> {
        let event: Event = serde_json::from_str(line)?;
        self.entries.extend(entry(&event)?);
        self.last_id = event.id;
        Ok(())
    }
}

impl History {
    /// A daemon must be answering. The follower waits for each later one.
    pub fn follow() -> Result<Self> {
        let mut command = Command::new("hostler");
        command.args(["events", "--follow", "--json"]).stdout(Stdio::piped());
        let mut follower = command.spawn()?;
        let lines = BufReader::new(follower.stdout.take().context("no pipe")?).lines();
        let history = Self { follower, log: Arc::default() };
        let log = history.log.clone();
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
                if let Err(error) = log.add(&line) {
                    log.error = Some(format!("{error}: {line}"));
                    return;
                }
            }
        });
        history.catch_up()?;
        Ok(history)
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn catch_up(&self) -> Result<()> {
        let latest = eventually(|| {
            let latest = output(Command::new("hostler").args(["events", "--json", "-n", "1"]))?;
            Ok(serde_json::from_str::<Vec<Event>>(&latest)?.pop().context("no event")?.id)
        })?;
        eventually(|| {
            let Log { last_id, error, .. } = &*self.log();
            ensure!(*last_id >= latest, "the follower has not got to event {latest}: {error:?}");
            Ok(())
        })
    }

    /// Whether a waiter has lately preempted jobs, and still waits for them to go.
    pub fn is_preempting(&self) -> bool {
        const LATELY: usize = 50;
        let entries = &self.log().entries;
        nominations(&entries[entries.len().saturating_sub(LATELY)..]).any(|it| it.result.is_none())
    }

    pub fn has_granted_since(&self, time: Time) -> bool {
        let log = self.log();
        let mut latest = log.entries.iter().rev().take_while(|it| it.time > time);
        latest.any(|it| it.fact == Fact::Granted && !it.gpus.is_empty())
    }

    pub fn entries(&self) -> Result<Vec<Entry>> {
        self.catch_up()?;
        Ok(self.log().entries.clone())
    }
}

impl Drop for History {
    fn drop(&mut self) {
        let _ = self.follower.kill().and_then(|()| self.follower.wait());
    }
}

fn entry(event: &Event) -> Result<Option<Entry>> {
    use EventDetails::*;
    let fact = match event.details.as_ref().context("an event has no details")? {
        LeaseGranted { .. } => Fact::Granted,
        LeasePreempts { victims } => Fact::Preempts(victims.iter().map(|id| id.0).collect()),
        LeaseBooked { .. } => Fact::Booked,
        LeaseWarning { warning, .. } if warning.starts_with("is now booked on") => Fact::Booked,
        LeaseEnded { ending } if ending.outcome == Outcome::Preempted => Fact::Preempted,
        LeaseEnded { .. } => Fact::Ended,
        ResetOrdered { .. } => Fact::ResetOrdered,
        ResetEnded { error: None } => Fact::ResetDone,
        ResetEnded { .. } | ResetCancelled { .. } => Fact::ResetDropped,
        DeviceRepartitioned { .. } => Fact::Repartitioned,
        HealthChanged { reason: Some(reason), .. } if reason.contains(XID) => Fact::NeedsReset,
        HealthChanged { health: Condition::Unhealthy, .. } => Fact::Failed,
        HealthChanged { .. } => Fact::Usable,
        _ => return Ok(None),
    };
    let gpus = gpus_of(event.devices.iter().map(|id| id.as_str()))?;
    Ok(Some(Entry { time: time_of(event.time), lease: event.lease.map(|id| id.0), gpus, fact }))
}
