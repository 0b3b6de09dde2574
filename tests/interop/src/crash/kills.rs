//! Chooses the moment of each kill, and the faults that come before it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use super::SWAPPED;
use super::campaign::pause;
use super::evidence::{Evidence, Observation, now};
use super::history::History;
use super::node::{Node, configure};
use super::outage::driver;
use super::units::LOSABLE;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long a kill waits for a preemption to fall into.
const AMBUSH: Duration = Duration::from_millis(600);
/// On a busy machine, daemons could die too young ever to grant a lease or finish a task. If that has
/// been so for this many kills, the next daemon gets some time for it.
const WITHOUT_A_GRANT: usize = 5;
const WITH_ONE_TASK: u32 = 10;
const RESPITE: Duration = Duration::from_secs(5);

pub struct Killer<'a> {
    pub node: &'a mut Node,
    pub history: &'a History,
    pub rng: Rng,
    pub evidence: &'a mut Evidence,
    /// For each operator, how many kills the present task has seen.
    pub task_ages: &'a [AtomicU32],
}

impl Killer<'_> {
    /// Kills the daemon that has just been started, and starts the next.
    pub fn kill_and_restart(&mut self) -> Result<()> {
        if self.rng.u8(..5) == 0 {
            pause(&mut self.rng, 150);
            self.count("kills of a daemon within 150 ms of its start");
        } else {
            self.evidence.listings.push(Observation::of(|| self.node.leases())?);
            self.let_it_work()?;
            self.count("kills of a daemon that was answering");
        }
        self.node.kill()?;
        self.evidence.kills.push(now());
        self.task_ages.iter().for_each(|age| _ = age.fetch_add(1, Relaxed));
        pause(&mut self.rng, 30);
        self.node.start()
    }

    fn let_it_work(&mut self) -> Result<()> {
        let lately = self.evidence.kills.iter().rev().nth(WITHOUT_A_GRANT).copied();
        wait(RESPITE, || lately.is_none_or(|since| self.history.has_granted_since(since)));
        for age in self.task_ages.iter().filter(|age| age.load(Relaxed) >= WITH_ONE_TASK) {
            wait(RESPITE, || age.load(Relaxed) == 0);
            age.store(0, Relaxed);
        }

        // One daemon in three dies as soon as the driver is seen to reset or change a card.
        let (is_aimed, before) = (self.rng.u8(..3) == 0, driver::progress());
        let strikes = || is_aimed && driver::progress() != before;
        for _ in 0..self.rng.u8(..3) {
            if !wait(Duration::from_millis(self.rng.u64(..250)), strikes) {
                self.inject_fault()?.into_iter().for_each(|what| self.count(what));
            }
        }
        if self.rng.u8(..5) == 0 {
            wait(AMBUSH, || strikes() || self.history.is_preempting());
        } else {
            wait(Duration::from_millis(self.rng.u64(..350)), strikes);
        }
        if strikes() {
            // A change is over within milliseconds, and a reset takes longer.
            let longest = if self.rng.bool() { 5 } else { 60 };
            pause(&mut self.rng, longest);
        }
        Ok(())
    }

    /// Returns the name under which the injected fault is counted.
    fn inject_fault(&mut self) -> Result<Option<&'static str>> {
        let Self { node, rng, .. } = self;
        Ok(match rng.u8(..6) {
            0 | 1 => node.kill_worker()?.then_some("kills of the NVML worker"),
            2 => node.swap_plugin(rng.usize(..SWAPPED.len())).map(|()| Some("plugins swapped"))?,
            3 => configure(["topology", "spread"][rng.usize(..2)]).map(|()| Some("reloads"))?,
            4 => node.fail(rng.u32(LOSABLE), rng.bool()).map(|()| Some("GPUs that were lost"))?,
            _ => node.clear_faults().map(|()| None)?,
        })
    }

    fn count(&mut self, what: &str) {
        *self.evidence.done.entry(what.into()).or_default() += 1;
    }
}

/// Returns whether the condition ended the wait.
fn wait(longest: Duration, is_met: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !is_met() {
        let Some(left) = longest.checked_sub(began.elapsed()) else {
            return false;
        };
        sleep(left.min(POLL_INTERVAL));
    }
    true
}
