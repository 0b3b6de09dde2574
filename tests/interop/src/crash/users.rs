//! Users who run one job after another, and kill or release some of them.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use super::evidence::{Job, Lease, Outcome};
use super::{HOME, witness};
use crate::checks::PATIENCE;

pub const USERS: [&str; 3] = ["alice", "bob", "carol"];
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Each value for `--gpus`, with the thousandths of each GPU that it asks for.
pub const REQUESTS: [(&str, u32); 8] = [
    ("0", 0),
    ("0.5", 500),
    ("0.5", 500),
    ("1", 1000),
    ("2", 1000),
    ("2", 1000),
    ("3", 1000),
    ("4", 1000),
];

/// Runs the words as this user, behind the fence. The child becomes that command.
pub fn login(user: &str, words: &str) -> Command {
    let script = format!(
        "echo 0 >/sys/fs/cgroup/user.slice/{user}/cgroup.procs && \
         exec setpriv --reuid {user} --regid {user} --init-groups {words}"
    );
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).env("HOME", format!("/home/{user}"));
    shell
}

/// A job that has ended, but whose straggler may still be taking notes.
pub struct Attempt {
    name: String,
    share: u32,
    outcome: Outcome,
}

impl Attempt {
    pub fn make(user: &str, name: String, rng: &mut Rng) -> Result<Self> {
        let (gpus, share) = REQUESTS[rng.usize(..REQUESTS.len())];
        let straggler = if rng.u8(..3) == 0 { "--straggler" } else { "" };
        let ms = rng.u64(..1200);
        let witness = format!("harness crash witness {name} --ms {ms} {straggler}");
        let mut run = login(user, &format!("hostler run --gpus {gpus} -- {witness}"));
        let mut child = run.stderr(File::create(stderr_file(&name))?).spawn()?;

        let delay = Duration::from_millis(rng.u64(..1500));
        let ends_it = rng.u8(..4) == 0;
        let releases = rng.bool();
        let outcome = match wait(&mut child, if ends_it { delay } else { 2 * PATIENCE })? {
            Outcome::Hung if ends_it => {
                if releases && let Some(lease) = lease_of(&name)? {
                    login(user, &format!("hostler release {}", lease.id)).output()?;
                }
                Outcome::Ended
            }
            outcome => outcome,
        };
        child.kill()?;
        child.wait()?;
        Ok(Self { name, share, outcome })
    }

    /// Whether the request was refused, as it is while no daemon answers.
    pub fn was_refused(&self) -> bool {
        self.outcome == Outcome::Exited(Some(125))
    }

    pub fn with_notes(self) -> Result<Job> {
        let Self { name, share, outcome } = self;
        let stderr = fs::read_to_string(stderr_file(&name))?;
        job_from_notes(name, share, stderr, outcome)
    }
}

pub fn job_from_notes(name: String, share: u32, stderr: String, outcome: Outcome) -> Result<Job> {
    Ok(Job {
        lease: lease_of(&name)?,
        first: witness::read(&name)?,
        straggler: witness::read(&format!("{name}.straggler"))?,
        name,
        share,
        stderr,
        outcome,
    })
}

fn stderr_file(name: &str) -> String {
    format!("{HOME}/stderr/{name}")
}

fn lease_of(name: &str) -> Result<Option<Lease>> {
    Ok(witness::read(&format!("{name}.lease"))?.pop())
}

fn wait(child: &mut Child, longest: Duration) -> Result<Outcome> {
    let began = Instant::now();
    loop {
        match child.try_wait()? {
            Some(status) => return Ok(Outcome::Exited(status.code())),
            None if began.elapsed() >= longest => return Ok(Outcome::Hung),
            None => sleep(POLL_INTERVAL),
        }
    }
}
