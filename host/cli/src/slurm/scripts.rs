//! The prolog, the epilog and the task prolog.
//!
//! If a prolog or an epilog fails, Slurm drains the node with a reason of its own, which nothing
//! would lift. So they fail only if a job could otherwise start without a lease.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use hostler_api::{
    Client, Code, Error, NewSlurmJob, SlurmDevice, SlurmJob, SlurmStep, SlurmVariables,
};
use hostler_core::printable;
use hostler_slurm::Commands;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::connection::RetryingClient;
use crate::output;

/// A plugin's own limits end its preparation or clean-up before this.
const STEP_TIME: Duration = Duration::from_secs(60 * 60);
/// For a job that needs no answer.
const SHORT_TIME: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Script {
    /// As Slurm's Prolog: make the job a lease, or send it back to the queue
    Prolog {
        #[command(flatten)]
        job: Job,
        /// The job's user
        #[arg(long, env = "SLURM_JOB_UID")]
        uid: u32,
        /// The node's name in Slurm
        #[arg(long, env = "SLURMD_NODENAME")]
        node: String,
        /// Where Slurm's commands are
        #[arg(long, value_name = "DIR", default_value = "/usr/bin")]
        bin_dir: PathBuf,
        /// Where slurm.conf is
        #[arg(long, value_name = "DIR", default_value = "/etc/slurm")]
        conf_dir: PathBuf,
    },
    /// As Slurm's Epilog: end the job's lease, and wait until its devices are clean
    Epilog(Job),
    /// As Slurm's TaskProlog: print the variables for the task's devices
    TaskProlog(Job),
}

#[derive(Args)]
pub struct Job {
    /// The job's id
    #[arg(long, env = "SLURM_JOB_ID")]
    job: u32,
    /// How long to wait for a daemon that is down
    #[arg(long, default_value = "30s", value_parser = hostler_core::duration::parse)]
    wait: Duration,
}

impl Job {
    fn daemon(&self, socket: &Path, timeout: Duration) -> RetryingClient {
        RetryingClient::silent(Client::new(socket).with_timeout(timeout), self.wait)
    }

    /// A daemon that hangs is found out here, since the real request may take long.
    async fn answering_daemon(&self, socket: &Path) -> anyhow::Result<RetryingClient> {
        if self.daemon(socket, self.wait.max(SHORT_TIME)).send(Client::ping).await.is_err() {
            bail!("the daemon does not answer");
        }
        Ok(self.daemon(socket, STEP_TIME))
    }
}

pub async fn run(script: Script, socket: &Path) -> anyhow::Result<()> {
    match script {
        Script::Prolog { job, uid, node, bin_dir, conf_dir } => {
            let Err(why) = prolog(&job, uid, socket).await else { return Ok(()) };
            let is_jobs_own = code_of(&why) == Some(Code::Invalid);
            let why = format!("job {} could not start: {why:#}", job.job);
            output::warning(&why);
            let slurm = Commands { node, bin_dir, conf_dir };
            // Without the drain, the node would turn away one job after another.
            if !is_jobs_own {
                slurm.drain(why.lines().next().unwrap_or_default().into())?;
            }
            Ok(slurm.send_back(job.job)?)
        }
        Script::Epilog(job) => {
            // A job without devices has no lease, and so need not wait for the daemon.
            let wait = if is_set("SLURM_JOB_GPUS") { job.wait } else { Duration::ZERO };
            if let Err(error) = epilog(&Job { wait, ..job }, socket).await {
                output::warning(&format!("the daemon will end the job's lease later: {error}"));
            }
            Ok(())
        }
        Script::TaskProlog(job) => match patient_task_prolog(&job, socket).await {
            Ok(lines) => output::print(&lines),
            Err(error) => {
                output::print(&print_line(&format!("the task cannot start: {error:#}")))?;
                Err(error)
            }
        },
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

fn indexes(variable: &str) -> anyhow::Result<Vec<u32>> {
    let list = std::env::var(variable).unwrap_or_default();
    let indexes = list.split_terminator(',').map(str::parse).collect::<Result<_, _>>();
    indexes.with_context(|| format!("{variable} is {list:?}, which is not a list of indexes"))
}

async fn prolog(job: &Job, uid: u32, socket: &Path) -> anyhow::Result<()> {
    let key = format!("slurm-{:016x}", RandomState::new().hash_one(job.job));
    let new = NewSlurmJob { job: job.job, uid, gpus: indexes("SLURM_JOB_GPUS")?, key };
    if new.gpus.is_empty() {
        // The daemon only renews its filter on slurmd's cgroups, so the job starts without it too.
        drop(Client::new(socket).with_timeout(SHORT_TIME).slurm_start(&new).await);
        return Ok(());
    }
    let mut daemon = job.answering_daemon(socket).await?;
    daemon.send(async |client| client.slurm_start(&new).await).await?;
    Ok(())
}

async fn epilog(job: &Job, socket: &Path) -> anyhow::Result<()> {
    let mut daemon = job.answering_daemon(socket).await?;
    daemon.send(async |client| client.slurm_end(job.job).await).await?;
    Ok(())
}

/// All tasks of a step start at once, and may be more than one user's connections.
async fn patient_task_prolog(job: &Job, socket: &Path) -> anyhow::Result<String> {
    let began = Instant::now();
    loop {
        match task_prolog(job, socket).await {
            Err(error) if code_of(&error) == Some(Code::TooMany) && began.elapsed() < job.wait => {
                tokio::time::sleep(RETRY_DELAY).await;
            }
            done => return done,
        }
    }
}

fn code_of(error: &anyhow::Error) -> Option<Code> {
    if let Error::Refused(refusal) = error.downcast_ref()? { Some(refusal.code) } else { None }
}

async fn task_prolog(job: &Job, socket: &Path) -> anyhow::Result<String> {
    if !is_set("SLURM_JOB_GPUS") && !is_set("SLURM_STEP_GPUS") {
        return Ok(String::new());
    }
    let mut daemon = job.daemon(socket, job.wait.max(SHORT_TIME));
    let is_down = |error: &Error| !matches!(error, Error::Refused(_) | Error::Unreadable(_));
    // The prolog has admitted the job, and Slurm confines it, so its steps outlive the daemon.
    let without = || Ok(print_line("the daemon does not answer, so no vendor's variables are set"));
    let found = match daemon.send(async |client| client.slurm_job(job.job).await).await {
        Err(error) if is_down(&error) => return without(),
        found => found?,
    };
    if found.lease.is_none() {
        // A job that is submitted from within another inherits that one's variables.
        if !is_set("SLURM_GPUS_ON_NODE") {
            return Ok(String::new());
        }
        bail!("job {} has no lease; `sinfo -R` or `hostler status` may say why", job.job);
    }
    let is_confined = found.confined;
    let step = step_of(found)?;
    if step.devices.is_empty() && is_set("SLURM_GPUS_ON_NODE") && is_confined {
        bail!("it can open no device of its lease; slurmd may need a restart to read gres.conf");
    }
    match daemon.send(async |client| client.slurm_variables(job.job, &step).await).await {
        Err(error) if is_down(&error) => without(),
        answer => Ok(lines(answer?)),
    }
}

/// Which of the job's devices this task has. Slurm may narrow them for a step, and again for each
/// task, and a vendor's library counts those that it can open. So the kernel is asked.
fn step_of(job: SlurmJob) -> anyhow::Result<SlurmStep> {
    let named = indexes("SLURM_STEP_GPUS")?;
    let has = |device: &SlurmDevice| {
        if job.confined {
            access(&device.node, Access::READ_OK) != Err(Errno::PERM)
        } else {
            named.is_empty() || device.index.is_some_and(|index| named.contains(&index))
        }
    };
    Ok(SlurmStep {
        devices: job.devices.iter().filter(|it| has(it)).map(|it| it.id.clone()).collect(),
    })
}

/// Slurm reads each line as a command, and knows no quoting.
fn lines(SlurmVariables { variables, warnings }: SlurmVariables) -> String {
    let line = |(name, value): (String, Option<String>)| match value {
        Some(value) if value.contains('\n') => {
            print_line(&format!("{name} is not set, because its value has several lines"))
        }
        Some(value) => format!("export {name}={value}\n"),
        None => format!("unset {name}\n"),
    };
    variables.into_iter().map(line).chain(warnings.iter().map(|it| print_line(it))).collect()
}

fn print_line(text: &str) -> String {
    format!("print hostler: {}\n", printable(&text.replace('\n', " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plugins_text_cannot_become_a_command_for_slurm() {
        let variables = [("A", Some("x y")), ("B", Some("1\nexport C=2")), ("D", None)];
        let variables = variables.map(|(name, it)| (name.into(), it.map(String::from))).into();
        assert_eq!(
            lines(SlurmVariables { variables, warnings: vec!["hot\nunset E".into()] }),
            "export A=x y\nprint hostler: B is not set, because its value has several lines\n\
             unset D\nprint hostler: hot unset E\n"
        );
    }
}
