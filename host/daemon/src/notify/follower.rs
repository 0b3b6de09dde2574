//! The task that sends one target its events.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hostler_api::Problem;
use hostler_core::{printable, span};
use hostler_engine::Engine;
use hostler_engine::runtime::{lock, off_thread};
use hostler_engine::store::{self, EventQuery, Store, StoredEvent};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::delivery::{Failure, Receiver, deliver};
use super::progress::{Answer, Next, Progress};
use super::target::Target;
use super::topic::{self, Topic};

const TOPIC: &str = "notifications";
/// A busy node makes a target read the log no more often than this.
const READ_INTERVAL: Duration = Duration::from_millis(250);
const PAGE: u32 = 64;
const SHOW_GIVEN_UP: Duration = Duration::from_secs(24 * 60 * 60);

/// What the operator should know about a target.
#[derive(Default)]
pub struct Report {
    /// When the failures began, and the reason for the latest.
    failing: Option<(Instant, String)>,
    /// When an event was last given up, and which.
    given_up: Option<(Instant, String)>,
}

impl Report {
    pub fn problems(&self, name: &str) -> Vec<Problem> {
        let problem = |text, remedy| Problem { remedy: Some(remedy), ..Problem::new(TOPIC, text) };
        let failing = self.failing.iter().map(|(since, why)| {
            let time = span(Duration::from_secs(since.elapsed().as_secs()));
            problem(
                format!("notify.{name} has been failing for {time}: {why}"),
                format!("its events are kept; try it with `hostler config check --notify {name}`"),
            )
        });
        let recent = self.given_up.iter().filter(|(time, _)| time.elapsed() < SHOW_GIVEN_UP);
        let given_up = recent.map(|(_, what)| {
            let remedy = "`hostler events --json` has the event".into();
            problem(format!("notify.{name} {what}"), remedy)
        });
        failing.chain(given_up).collect()
    }
}

pub struct Follower {
    pub engine: Arc<Engine>,
    pub name: String,
    pub target: watch::Receiver<Target>,
    pub report: Arc<Mutex<Report>>,
}

/// The first wanted event after some id, or else the id up to which there is none.
enum Found {
    Event(Box<StoredEvent>),
    NoneUpTo(u64),
}

impl Follower {
    pub async fn run(mut self, cursor: u64, save_cursor: impl Fn(u64)) {
        let mut new_events = self.engine.state().journal.changes();
        let mut progress = Progress::at(cursor);
        loop {
            let (target, before) = (self.target.borrow_and_update().clone(), progress.cursor);
            new_events.mark_unchanged();
            let step = self.step(&target, &mut progress).await;
            if progress.cursor != before {
                save_cursor(progress.cursor);
            }
            match step {
                Step::Again => {}
                // The timeout and a reload both mean that the next attempt is due.
                Step::Wait => {
                    drop(timeout(progress.delay(target.retry), self.target.changed()).await)
                }
                Step::Idle => {
                    tokio::select! {
                        _ = new_events.changed() => {}
                        _ = self.target.changed() => {}
                    }
                    sleep(READ_INTERVAL).await;
                }
            }
        }
    }

    async fn step(&self, target: &Target, progress: &mut Progress) -> Step {
        let ready = match self.find(target, progress.cursor).await {
            Ok(Found::Event(event)) => return self.send_oldest(target, *event, progress).await,
            Ok(Found::NoneUpTo(id)) => {
                progress.cursor = id;
                // A missing program should be reported before there is a fault to tell.
                let target = target.clone();
                off_thread(move || Receiver::of(&target).map(drop)).await
            }
            Err(failure) => Err(failure),
        };
        self.note(ready.as_ref().err());
        if ready.is_ok() {
            *progress = Progress::at(progress.cursor);
            return Step::Idle;
        }
        progress.record_failure();
        Step::Wait
    }

    async fn send_oldest(
        &self,
        target: &Target,
        event: StoredEvent,
        progress: &mut Progress,
    ) -> Step {
        let id = event.id;
        let sent = if progress.is_taken(id) { Ok(()) } else { self.send(target, event).await };
        let next = progress.record_oldest(id, answer(&sent));
        if let (Next::GiveUp, Err(Failure { reason, .. })) = (&next, &sent) {
            let what = format!("gave up on event {id}, as its receiver takes others: {reason}");
            tracing::warn!("notify.{} {what}", self.name);
            lock(&self.report).given_up = Some((Instant::now(), what));
        } else {
            self.note(sent.as_ref().err());
        }
        match next {
            Next::Continue | Next::GiveUp => Step::Again,
            Next::Wait => Step::Wait,
            Next::TryAfter(after) => {
                let trial = match self.find(target, after).await {
                    Ok(Found::Event(it)) => Some((it.id, answer(&self.send(target, *it).await))),
                    Ok(Found::NoneUpTo(_)) | Err(_) => None,
                };
                progress.record_later(trial);
                Step::Wait
            }
        }
    }

    async fn find(&self, target: &Target, after: u64) -> Result<Found, Failure> {
        let topics = target.events.clone();
        let found = self.engine.read_store(move |store| first_wanted(store, &topics, after)).await;
        found.map_err(|refusal| Failure::outage(refusal.error))
    }

    async fn send(&self, target: &Target, event: StoredEvent) -> Result<(), Failure> {
        let (name, target) = (self.name.clone(), target.clone());
        let simulation = self.engine.simulation.clone();
        off_thread(move || deliver(&name, &target, simulation.as_deref(), &event)).await
    }

    /// Logs a failure once, however often it repeats.
    fn note(&self, failure: Option<&Failure>) {
        let (mut report, name) = (lock(&self.report), &self.name);
        let before = report.failing.take();
        let Some(Failure { reason, output, .. }) = failure else {
            before.iter().for_each(|_| tracing::info!("notify.{name} works again"));
            return;
        };
        let reason = printable(reason).into_owned();
        if before.as_ref().is_none_or(|(_, earlier)| *earlier != reason) {
            let output = Some(printable(output)).filter(|output| !output.is_empty());
            tracing::warn!(output = output.as_deref(), "notify.{name} is failing: {reason}");
        }
        report.failing = Some((before.map_or_else(Instant::now, |(since, _)| since), reason));
    }
}

enum Step {
    Again,
    /// Wait before the next attempt.
    Wait,
    /// Wait for a new event.
    Idle,
}

fn answer(sent: &Result<(), Failure>) -> Answer {
    match sent {
        Ok(()) => Answer::Taken,
        Err(failure) if failure.is_outage => Answer::Outage,
        Err(_) => Answer::Refused,
    }
}

fn first_wanted(store: &Store, topics: &[Topic], mut after: u64) -> Result<Found, store::Error> {
    loop {
        let page =
            store.events(&EventQuery { after: Some(after), limit: PAGE, ..Default::default() })?;
        let is_last = page.len() < PAGE as usize;
        for event in page {
            if topic::selects(topics, &event) {
                return Ok(Found::Event(event.into()));
            }
            after = event.id;
        }
        if is_last {
            return Ok(Found::NoneUpTo(after));
        }
    }
}
