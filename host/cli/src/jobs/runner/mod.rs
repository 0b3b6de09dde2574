//! A user's runner: the process of their own that starts their submitted jobs.

mod launch;
mod link;
mod login;
mod place;
mod sandbox;
mod serve;
mod settings;
mod shutdown;
mod spool;
mod systemd;
mod unit;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, bail};
pub use launch::{LAUNCH_WORKER, launch};
use nix::unistd::{Gid, Group};
pub use serve::serve;
pub use settings::Settings;
pub use spool::{Spool, Spooled};

use crate::connection::Socket;
use crate::output::{self, note};

/// The hidden command that is the runner.
pub const RUNNER_WORKER: &str = "runner-worker";
const LARGEST_LOG: u64 = 1 << 20;

/// Starts the runner unless it is running, and says if it will not outlive a logout.
pub async fn ensure(spool: &Spool, socket: &Socket) -> anyhow::Result<()> {
    keep_running(spool, socket).await.map(drop)
}

/// Starts a runner that has work and no process, or replaces one that can now be kept alive for
/// longer. Returns the pid of a runner that it has left as it is.
async fn keep_running(spool: &Spool, socket: &Socket) -> anyhow::Result<Option<i32>> {
    let _lock = spool.lock()?;
    let runners = socket.client().runners().await?;
    let Some(runner) = runners.iter().find(|it| it.runner == spool.runner()) else {
        return Ok(None);
    };
    let pid = runner.pid;
    let mut threat = pid.and_then(login::threat_to);
    let is_kept = pid.is_some() && !(threat.is_some() && login::can_outlive_logout());
    if !is_kept {
        start(spool, socket)?;
        let runners = socket.client().runners().await.unwrap_or_default();
        let started = runners.iter().find(|it| it.runner == spool.runner());
        threat = started.and_then(|it| login::threat_to(it.pid?));
        if pid.is_some() && threat.is_none() {
            note(
                "the jobs that start from now on will outlive a logout; any that are running \
                 already will still be ended at logout",
            );
        }
    }
    threat.iter().for_each(|text| output::warning(text));
    Ok(if is_kept { pid } else { None })
}

/// `hostler runner`: starts each of the user's runners that has work and is not running, or that
/// can now be kept alive past a logout.
pub async fn revive(socket: &Socket, force: bool) -> anyhow::Result<()> {
    let runners = if Spool::any_has_work() { socket.client().runners().await? } else { Vec::new() };
    if runners.is_empty() {
        note("no runner is needed, because you have no submitted job left");
    }
    for runner in runners {
        let Some(spool) = Spool::named(&runner.runner) else {
            let root = Spool::root();
            note(format!(
                "runner {} is not in {}, so it is not started here",
                runner.runner,
                root.display()
            ));
            continue;
        };
        if !force && !spool.suits_this_process(&socket.path()) {
            note(match runner.pid {
                Some(pid) => format!("runner {} is running as process {pid}", runner.runner),
                None => format!(
                    "runner {} is not started, because its jobs were submitted from another sandbox \
                     or under other limits; run this command there, or add --force to run them here",
                    runner.runner
                ),
            });
            continue;
        }
        match keep_running(&spool, socket).await? {
            Some(pid) => note(format!("runner {} is running as process {pid}", runner.runner)),
            None => note(format!("started runner {}", runner.runner)),
        }
    }
    Ok(())
}

/// Starts the user's missing runners on the way to something else. If that fails, the jobs
/// themselves say that they have no runner.
pub async fn revive_quietly(socket: &Socket) {
    if !Spool::any_has_work() || std::env::var_os("HOSTLER_LEASE").is_some() {
        return;
    }
    let runners = socket.client().runners().await.unwrap_or_default();
    for runner in runners.iter().filter(|runner| runner.pid.is_none()) {
        if let Some(spool) = Spool::named(&runner.runner)
            && spool.suits_this_process(&socket.path())
            && let Err(error) = keep_running(&spool, socket).await
        {
            output::warning(&format!("{error:#}"));
        }
    }
}

/// Returns once the daemon knows the new runner.
fn start(spool: &Spool, socket: &Socket) -> anyhow::Result<()> {
    let (program, socket) = (own_program()?, std::path::absolute(socket.path())?);
    let scope = login::prepare(&program, &socket);
    let plain = [program, RUNNER_WORKER.into(), spool.folder.clone(), "--socket".into(), socket];
    let plain = plain.map(OsString::from);
    // `sg` stays as the runner's parent, so it goes into the scope too.
    let best = [scope, in_group_of(spool, plain.to_vec())].concat();
    // If systemd or `sg` refuses, the jobs still run, and their user is told what they lack.
    spawn(spool, &best)
        .or_else(|error| if best == plain { Err(error) } else { spawn(spool, &plain) })
}

/// The kernel marks the path once an upgrade has replaced the file, as during a long `hostler wait`.
fn own_program() -> anyhow::Result<PathBuf> {
    let path = std::env::current_exe()?;
    let bytes = path.as_os_str().as_bytes();
    Ok(OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).into())
}

fn spawn(spool: &Spool, words: &[OsString]) -> anyhow::Result<()> {
    let path = spool.log();
    if path.metadata().is_ok_and(|log| log.len() > LARGEST_LOG) {
        fs::rename(&path, path.with_extension("old"))?;
    }
    let log = File::options().create(true).read(true).append(true).open(&path);
    let mut log = log.with_context(|| format!("cannot write to {}", path.display()))?;
    let start_of_log = log.seek(std::io::SeekFrom::End(0))?;
    let mut command = Command::new(&words[0]);
    // The runner outlives this submission, and must not pass its secrets on to later ones.
    command.args(&words[1..]).current_dir("/").env_clear().envs([systemd::runtime_folder()]);
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.try_clone()?);
    let mut runner = command.spawn().context("cannot start your runner")?;
    let mut answer = Vec::new();
    if let Some(output) = runner.stdout.take() {
        output.take(serve::READY.len() as u64).read_to_end(&mut answer)?;
    }
    if answer != serve::READY.as_bytes() {
        log.seek(std::io::SeekFrom::Start(start_of_log))?;
        let said = std::io::read_to_string(log)?;
        bail!("cannot start your runner: {}", said.trim().trim_start_matches("error: "));
    }
    Ok(())
}

/// Has `sg` start a runner whose jobs were submitted after `newgrp`, if it is started from elsewhere.
fn in_group_of(spool: &Spool, words: Vec<OsString>) -> Vec<OsString> {
    let wrapped = || {
        let gid = spool.settings()?.gid;
        let is_member = rustix::process::getgroups().ok()?.iter().any(|it| it.as_raw() == gid);
        if gid == rustix::process::getegid().as_raw() || !is_member {
            return None;
        }
        let group = Group::from_gid(Gid::from_raw(gid)).ok()??.name;
        let words: Vec<&str> = words.iter().map(|word| word.to_str()).collect::<Option<_>>()?;
        let line = format!("exec {}", shlex::try_join(words).ok()?);
        Some(vec![which::which("sg").ok()?.into(), group.into(), "-c".into(), line.into()])
    };
    wrapped().unwrap_or(words)
}
