//! Users who run one job after another, and kill or release some of them.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use hostler_core::{DeviceId, LeaseState};

use super::evidence::{Job, Lease, Outcome, Terms, now};
use super::units::LAID_OUT;
use super::{HOME, api, patience, terms, witness};

pub const USERS: [&str; 3] = ["alice", "bob", "carol"];
const POLL_INTERVAL: Duration = Duration::from_millis(20);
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

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ordinary,
    /// It asks for a part, which may have to be made.
    OnPart,
    Urgent,
}

/// A job that has ended, but whose straggler may still be taking notes.
pub struct Attempt {
    name: String,
    share: u32,
    terms: Terms,
    outcome: Outcome,
}

impl Attempt {
    pub fn make(user: &str, name: String, role: Role, rng: &mut Rng) -> Result<Self> {
        let is_urgent = role == Role::Urgent;
        let (mut gpus, share) = REQUESTS[rng.usize(usize::from(is_urgent)..REQUESTS.len())];
        // Left to chance, most urgent jobs would find free GPUs, or only jobs that have to stay.
        let target = if is_urgent && rng.u8(..4) > 0 { preemptible_gpu(rng) } else { None };
        if target.is_some() && share == 1000 {
            gpus = ["1", "1", "2"][rng.usize(..3)];
        }
        let device = target.map(|id| format!("--device {id}")).unwrap_or_default();
        let profile = ["3g.40gb", "2g.20gb"][rng.usize(..2)];
        let (wants, share) = match role {
            Role::OnPart => (format!("--resource nvidia.com/mig-{profile}=1"), 1000),
            _ => (format!("--gpus {gpus} {device}"), share),
        };
        let terms::Choice { terms, flags, reaction } = match rng.u8(..6) {
            _ if is_urgent => terms::urgent(rng),
            0 => terms::limited(),
            _ => terms::ordinary(rng),
        };
        let straggler = if rng.u8(..3) == 0 { "--straggler" } else { "" };
        // A preemptible job runs for long enough to be worth preempting.
        let longest = if terms.preemptible { 3000 } else { 1000 };
        let (ms, began) = (rng.u64(..if is_urgent { 300 } else { longest }), now());
        let witness = format!("harness crash witness {name} --ms {ms} {straggler} {reaction}");
        let mut run = login(user, &format!("hostler run {wants} {flags} -- {witness}"));
        let mut child = run.stderr(File::create(stderr_file(&name))?).spawn()?;

        let delay = Duration::from_millis(rng.u64(..1500));
        let ends_it = rng.u8(..4) == 0 && !is_urgent;
        let releases = rng.bool();
        let outcome = match wait(&mut child, ends_it.then_some(delay))? {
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
        let is_out_of_time = terms.limit.is_some_and(|limit| now() - began >= limit)
            && fs::read_to_string(stderr_file(&name))?.contains("reached its time limit");
        Ok(Self {
            name,
            share,
            terms,
            outcome: if is_out_of_time { Outcome::Ended } else { outcome },
        })
    }

    /// Whether the request was refused, as it is while no daemon answers.
    pub fn was_refused(&self) -> bool {
        self.outcome == Outcome::Exited(Some(125))
    }

    pub fn with_notes(self) -> Result<Job> {
        let Self { name, share, terms, outcome } = self;
        let stderr = fs::read_to_string(stderr_file(&name))?;
        job_from_notes(name, share, terms, stderr, outcome)
    }
}

pub fn job_from_notes(
    name: String,
    share: u32,
    terms: Terms,
    stderr: String,
    outcome: Outcome,
) -> Result<Job> {
    Ok(Job {
        lease: lease_of(&name)?,
        first: witness::observations(&name)?,
        straggler: witness::observations(&format!("{name}.straggler"))?,
        signals: witness::read(&format!("{name}.signals"))?,
        name,
        share,
        terms,
        stderr,
        outcome,
    })
}

/// A GPU that a preemptible job has and nobody has booked, if a daemon answers and knows of one. It
/// is none that an operator may split, or that exists only as a part.
fn preemptible_gpu(rng: &mut Rng) -> Option<DeviceId> {
    let leases = api::leases().ok()?;
    let booked =
        Vec::from_iter(leases.iter().flat_map(|it| &it.booking).flat_map(|it| &it.devices));
    let willing = leases.iter().filter(|it| it.preemptible && it.state == LeaseState::Active);
    let gpus = willing.flat_map(|it| &it.devices).filter(|id| !booked.contains(id));
    let laid_out = format!("GPU-{LAID_OUT}");
    let gpus = gpus.filter(|id| id.as_str().starts_with("GPU-") && id.as_str() != laid_out);
    rng.choice(Vec::from_iter(gpus)).cloned()
}

fn stderr_file(name: &str) -> String {
    format!("{HOME}/stderr/{name}")
}

fn lease_of(name: &str) -> Result<Option<Lease>> {
    Ok(witness::read(&format!("{name}.lease"))?.pop())
}

fn wait(child: &mut Child, longest: Option<Duration>) -> Result<Outcome> {
    let began = Instant::now();
    let is_up = || longest.map_or_else(patience::is_exhausted, |it| began.elapsed() >= it);
    loop {
        match child.try_wait()? {
            Some(status) => return Ok(Outcome::Exited(status.code())),
            None if is_up() => return Ok(Outcome::Hung),
            None => sleep(POLL_INTERVAL),
        }
    }
}
