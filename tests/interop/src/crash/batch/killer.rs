//! Kills runners, and the processes that are becoming jobs, at random moments.

use std::collections::BTreeSet;

use anyhow::Result;
use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use crate::crash::campaign::pause;
use crate::crash::node::{among_newest, processes};
use crate::crash::patience::kills_go_on;

pub const RUNNER: &str = "runner-worker";
pub const LAUNCH: &str = "launch-worker";
/// The names under which the kills are counted.
pub const RUNNER_KILLS: &str = "kills of a runner";
pub const LAUNCH_KILLS: &str = "kills of a process that was becoming a job";
/// A process that becomes a job is there for only some milliseconds, so it has to be waited for.
const LOOKS: usize = 100;
const NEWEST: usize = 4;

#[derive(Default)]
pub struct Kills {
    pub runners: u32,
    /// Their pids. Some will have become the job just before the signal came.
    pub launches: BTreeSet<u32>,
}

pub fn run(mut rng: Rng) -> Result<Kills> {
    let mut kills = Kills::default();
    while kills_go_on() {
        pause(&mut rng, 1000);
        let launches = (0..LOOKS).map(|_| {
            pause(&mut rng, 20);
            among_newest(NEWEST, LAUNCH)
        });
        let launch = launches.flatten().flatten().next();
        // Runners too are killed mostly while one of them is starting a job.
        let kills_runner = rng.bool();
        let victim = if kills_runner { rng.choice(processes(RUNNER)?) } else { launch };
        pause(&mut rng, 10);
        match victim {
            Some(pid) if kill_process(pid, Signal::KILL).is_err() => {}
            Some(_) if kills_runner => kills.runners += 1,
            Some(pid) => _ = kills.launches.insert(pid.as_raw_pid().unsigned_abs()),
            None => {}
        }
    }
    Ok(kills)
}
