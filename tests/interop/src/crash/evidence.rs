//! What a campaign leaves for the checker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::SystemTime;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::batch::evidence::Submission;
use super::booking::evidence::Booking;
use super::outage::evidence::{Change, ResetRun, Task};
use super::units::{Gpus, cards_of};

/// Microseconds on the clock that all processes share.
pub type Time = i64;
/// The ids of the leases that a daemon listed.
pub type Listing = Observation<BTreeSet<u64>>;

pub const SECOND: Time = 1_000_000;

pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * SECOND + time.tv_nsec / 1000
}

/// Converts a time of the wall clock, which must not be set during a campaign.
pub fn time_of(wall: SystemTime) -> Time {
    static OFFSET: LazyLock<Time> = LazyLock::new(|| {
        // The thread may lose the CPU between the two clocks, which only lowers the difference.
        let readings = (0..10).map(|_| now() - micros(SystemTime::now()));
        readings.max().unwrap_or_default()
    });
    micros(wall) + *OFFSET
}

fn micros(wall: SystemTime) -> Time {
    wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as Time
}

#[derive(Default, Serialize, Deserialize)]
pub struct Evidence {
    /// Each `hostler run`, each attempt of a submitted job, and each booking that was granted.
    pub jobs: Vec<Job>,
    pub submissions: Vec<Submission>,
    pub bookings: Vec<Booking>,
    pub tasks: Vec<Task>,
    pub resets: Vec<ResetRun>,
    pub changes: Vec<Change>,
    /// What the daemons' event log says of leases and devices, in order.
    pub history: Vec<Entry>,
    /// When each daemon was killed.
    pub kills: Vec<Time>,
    /// The observations of a process that is behind the fence and has no lease.
    pub outsider: Vec<Observation<Gpus>>,
    pub listings: Vec<Listing>,
    /// What was still there, or still missing, once every job had ended.
    pub leaks: Vec<String>,
    /// How often each kind of fault was injected.
    pub done: BTreeMap<String, u32>,
}

impl Evidence {
    pub fn grant_of(&self, lease: u64) -> Option<&Entry> {
        self.history.iter().find(|it| it.lease == Some(lease) && it.fact == Fact::Granted)
    }

    /// The entry with which a lease's devices became free.
    pub fn end_of(&self, lease: u64) -> Option<&Entry> {
        self.history.iter().rfind(|it| it.lease == Some(lease))
    }

    /// For how much of this time a daemon was at work: from its first grant of a GPU to its death.
    /// On a busy machine it answers long before that, while it still loads its plugins.
    pub fn time_at_work(&self, from: Time, until: Time) -> Time {
        let grants =
            self.history.iter().filter(|it| it.fact == Fact::Granted && !it.gpus.is_empty());
        let mut began = BTreeMap::new();
        for grant in grants {
            let killed = self.kills.get(self.kills.partition_point(|&kill| kill < grant.time));
            began.entry(killed.copied().unwrap_or(Time::MAX)).or_insert(grant.time);
        }
        began.iter().map(|(&end, &start)| (end.min(until) - start.max(from)).max(0)).sum()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub time: Time,
    pub lease: Option<u64>,
    pub gpus: Gpus,
    pub fact: Fact,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Granted,
    /// A waiter is promised the GPUs, and preempts these leases.
    Preempts(BTreeSet<u64>),
    /// A booking is made on the GPUs, or moves to them.
    Booked,
    /// A lease that was preempted is gone.
    Preempted,
    /// A lease that ended in any other way is gone.
    Ended,
    Failed,
    /// A GPU's health has changed to anything but a failure.
    Usable,
    /// A GPU has failed with the fault that only a reset ends.
    NeedsReset,
    ResetOrdered,
    ResetDone,
    /// A reset has failed, or was withdrawn.
    ResetDropped,
    /// A step that changes a card is over.
    Repartitioned,
}

/// A waiter's preemption of other jobs.
#[derive(Clone, Copy)]
pub struct Nomination<'a> {
    pub entry: &'a Entry,
    /// The entries between `entry` and `result`.
    pub meanwhile: &'a [Entry],
    /// The waiter's next entry.
    pub result: Option<&'a Entry>,
}

impl Nomination<'_> {
    pub fn was_served(&self) -> bool {
        self.result.is_some_and(|it| it.fact == Fact::Granted && it.gpus == self.entry.gpus)
    }
}

pub fn nominations(history: &[Entry]) -> impl Iterator<Item = Nomination<'_>> {
    let entries = history.iter().enumerate();
    entries.filter(|(_, it)| matches!(it.fact, Fact::Preempts(_))).map(|(at, entry)| {
        let later = &history[at + 1..];
        let next = later.iter().position(|it| it.lease == entry.lease).unwrap_or(later.len());
        Nomination { entry, meanwhile: &later[..next], result: later.get(next) }
    })
}

/// A fact that held at some moment between two times.
#[derive(Clone, Serialize, Deserialize)]
pub struct Observation<T> {
    pub from: Time,
    pub until: Time,
    pub what: T,
}

impl<T> Observation<T> {
    pub fn of<E>(look: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let from = now();
        let what = look()?;
        Ok(Self { from, until: now(), what })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    /// The thousandths of each GPU that it asked for.
    pub share: u32,
    pub terms: Terms,
    /// The lease that the job's environment named, if the job ran.
    pub lease: Option<Lease>,
    /// What its first process could open, in order.
    pub first: Vec<Observation<Gpus>>,
    /// The same for a child that ignores SIGTERM.
    pub straggler: Vec<Observation<Gpus>>,
    /// When its first process got SIGUSR1.
    pub signals: Vec<Time>,
    /// The standard error of `hostler run`, or the output of a submitted job.
    pub stderr: String,
    pub outcome: Outcome,
}

impl Job {
    /// Whether it got the signal or the message. The attempts of a submission share their output.
    pub fn was_preempted(&self) -> bool {
        let lease = self.lease.as_ref().map(|it| format!("lease {}", it.id)).unwrap_or_default();
        !self.signals.is_empty() || self.stderr.contains(&format!("{lease} was preempted"))
    }
}

/// The ways in which a job has agreed to be ended.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Terms {
    pub preemptible: bool,
    pub limit: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    pub id: u64,
    pub gpus: Gpus,
}

impl Lease {
    /// What its job can open. A part needs its card's node too.
    pub fn nodes(&self) -> Gpus {
        &self.gpus | &cards_of(&self.gpus)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The job exited with this code, or was ended by a signal that its user did not send.
    Exited(Option<i32>),
    /// Its user killed or released it, or it reached its time limit.
    Ended,
    /// The request was never granted.
    Hung,
}

/// Evidence for the checkers' own tests.
#[cfg(test)]
pub mod planted {
    use super::*;

    pub fn seen<T>(time: Time, what: impl Into<T>) -> Observation<T> {
        Observation { from: time, until: time + 1, what: what.into() }
    }

    pub fn job(id: u64, gpu: u32, share: u32, times: [Time; 2]) -> Job {
        Job {
            name: format!("job-{id}"),
            share,
            terms: Terms::default(),
            lease: Some(Lease { id, gpus: [gpu].into() }),
            first: times.map(|time| seen(time, [gpu, gpu % 100])).into(),
            straggler: vec![seen(times[1] + 5, [])],
            signals: Vec::new(),
            stderr: format!("hostler: lease {id} waits for 1 GPU"),
            outcome: Outcome::Exited(Some(0)),
        }
    }

    pub fn entry(time: Time, lease: u64, gpus: impl Into<Gpus>, fact: Fact) -> Entry {
        Entry { time, lease: Some(lease), gpus: gpus.into(), fact }
    }
}
