//! Follows the daemons' event log, which alone says when a waiter was promised devices, and which.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result, ensure};
use hostler_api::{Event, EventDetails};
use hostler_core::{Condition, Outcome};
use hostler_test_support::programs::output;

use super::evidence::{Entry, Fact, gpus_of, nominations, time_of};
use crate::checks::eventually;

pub struct History {
    follower: Child,
    events: Arc<Mutex<Vec<Event>>>,
}

impl History {
    /// A daemon must be answering. The follower waits for each later one.
    pub fn follow() -> Result<Self> {
        let mut command = Command::new("hostler");
        command.args(["events", "--follow", "--json"]).stdout(Stdio::piped());
        let mut follower = command.spawn()?;
        let lines = BufReader::new(follower.stdout.take().context("no pipe")?).lines();
        let history = Self { follower, events: Arc::default() };
        let events = history.events.clone();
        thread::spawn(move || {
            for event in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
                events.lock().unwrap_or_else(PoisonError::into_inner).push(event);
            }
        });
        history.catch_up()?;
        Ok(history)
    }

    fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn catch_up(&self) -> Result<()> {
        eventually(|| {
            let latest = output(Command::new("hostler").args(["events", "--json", "-n", "1"]))?;
            let latest = serde_json::from_str::<Vec<Event>>(&latest)?.pop().context("no event")?;
            let is_read = self.events().last().is_some_and(|it| it.id >= latest.id);
            ensure!(is_read, "the follower has not got to event {}", latest.id);
            Ok(())
        })
    }

    /// Whether a waiter has lately preempted jobs, and still waits for them to go.
    pub fn is_preempting(&self) -> bool {
        const LATELY: usize = 50;
        let events = self.events();
        let entries = events[events.len().saturating_sub(LATELY)..].iter();
        let entries = Vec::from_iter(entries.filter_map(|event| entry(event).ok()?));
        nominations(&entries).any(|it| it.result.is_none())
    }

    pub fn entries(&self) -> Result<Vec<Entry>> {
        self.catch_up()?;
        self.events().iter().filter_map(|event| entry(event).transpose()).collect()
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
        HealthChanged { health: Condition::Unhealthy, .. } => Fact::Failed,
        HealthChanged { .. } => Fact::Usable,
        _ => return Ok(None),
    };
    let gpus = gpus_of(event.devices.iter().map(|id| id.as_str()))?;
    Ok(Some(Entry { time: time_of(event.time), lease: event.lease.map(|id| id.0), gpus, fact }))
}
