//! The process that a runner starts for each attempt. It enters the lease and becomes the command.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, anyhow};
use hostler_api::{JobStart, Launch, Lease, output_path};
use hostler_core::and_list;
use rustix::fs::OFlags;

use super::link::Link;
use super::spool::{RUNNER_VARIABLE, Spool, Spooled};
use crate::command::{CannotRun, exit_code, set_variables};
use crate::connection::{SOCKET_VARIABLE, Socket};
use crate::output::{self, note};
use crate::runtime::block_on;
use crate::{cpus, limits, waiting};

/// The first argument of this process. It is not a subcommand, so that no job pays for the parser.
pub const LAUNCH_WORKER: &str = "launch-worker";

/// Returns only if the command could not be started. The arguments are the daemon's socket, the
/// runner's folder, and the [`Launch`] as JSON.
pub fn launch(mut arguments: impl Iterator<Item = std::ffi::OsString>) -> ExitCode {
    let mut read = || {
        let mut next = || arguments.next().context("an argument is missing");
        let (socket, folder) = (Socket::at(next()?.into()), PathBuf::from(next()?));
        let launch: Launch = serde_json::from_slice(next()?.as_encoded_bytes())?;
        anyhow::Ok((socket, Spool { folder }, launch))
    };
    let error = match read() {
        Ok((socket, spool, launch)) => become_job(&socket, &spool, &launch),
        Err(error) => error,
    };
    output::error(&error);
    exit_code(&error)
}

fn become_job(socket: &Socket, spool: &Spool, launch: &Launch) -> anyhow::Error {
    let start = |error: Option<&anyhow::Error>| {
        let error = error.map(|error| format!("{error:#}"));
        let start = JobStart { lease: launch.lease, pid: std::process::id(), error };
        let mut daemon = Link::new(socket, spool);
        block_on(async { Ok(daemon.send(async |client| client.start_job(&start).await).await?) })
    };
    let runners_log = io::stderr().as_fd().try_clone_to_owned();
    let error = match prepare(spool, launch) {
        Err(error) => error,
        Ok(spooled) => match start(None) {
            Err(refusal) => {
                // The job was cancelled, or another process has become it. That is not its output.
                drop(runners_log.map(nix::unistd::dup2_stderr));
                return refusal;
            }
            Ok(lease) => {
                let Err(error) = exec(socket, spool, launch, &spooled, lease);
                error
            }
        },
    };
    // This gives `hostler jobs` the cause, which may be that there is no output file.
    drop(start(Some(&error)));
    error
}

/// The output is opened before the lease is entered. At that moment the daemon notes the job's
/// stderr, where it later writes why the job is being ended.
fn prepare(spool: &Spool, launch: &Launch) -> anyhow::Result<Spooled> {
    // A job that signals its process group must not reach the runner.
    rustix::process::setsid()?;
    let spooled = spool.read(&launch.key)?;
    spooled.settings.set_umask();
    let folder = Path::new(&spooled.settings.folder);
    std::env::set_current_dir(folder)
        .with_context(|| format!("cannot enter {}", folder.display()))?;
    let path = output_path(&spooled.output, launch.job, launch.submission, launch.array_index);
    redirect_output(Path::new(&path)).with_context(|| format!("cannot write to {path}"))?;
    Ok(spooled)
}

fn redirect_output(path: &Path) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    // A pipe that nobody reads would hold the devices and never start the job.
    let no_wait = OFlags::NONBLOCK.bits().cast_signed();
    let file = File::options().create(true).append(true).custom_flags(no_wait).open(path)?;
    rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
    nix::unistd::dup2_stdout(&file)?;
    Ok(nix::unistd::dup2_stderr(&file)?)
}

fn exec(
    socket: &Socket,
    spool: &Spool,
    launch: &Launch,
    spooled: &Spooled,
    mut lease: Lease,
) -> anyhow::Result<Infallible> {
    let environment = lease.environment.take().ok_or_else(|| anyhow!("{}", lease.reason))?;
    if launch.attempt > 1 {
        note(format!("attempt {} of job {}", launch.attempt, launch.job));
    }
    waiting::warn_of_denied_node(&lease);
    let differences = spooled.settings.set_scheduling();
    if !differences.is_empty() {
        note(format!(
            "the runner was started again from elsewhere, so this job lacks its submitter's {}",
            and_list(differences)
        ));
    }
    if spooled.bind_cpus && !lease.devices.is_empty() {
        cpus::bind(&lease.cpus)?;
    }
    let words = spooled.command_of(launch.array_index)?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    spooled.settings.give_environment(&mut command);
    command.envs(limits::variables(|name| spooled.settings.variable(name).cloned()));
    set_variables(&mut command, environment);
    command.env(SOCKET_VARIABLE, socket.path()).envs([
        ("HOSTLER_JOB_ID", launch.job.to_string()),
        ("HOSTLER_ATTEMPT", launch.attempt.to_string()),
        ("HOSTLER_RESTART_COUNT", launch.attempt.saturating_sub(1).to_string()),
        (RUNNER_VARIABLE, spool.runner()),
    ]);
    if let Some(index) = launch.array_index {
        command.env("HOSTLER_ARRAY_ID", launch.submission.to_string());
        command.env("HOSTLER_ARRAY_INDEX", index.to_string());
    }
    spooled.settings.set_limits().context("cannot set the job's limits")?;
    Err(CannotRun { program: words[0].clone(), cause: command.exec() }.into())
}
