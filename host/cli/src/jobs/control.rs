//! `hostler cancel`, `hold`, `resume` and `reorder`.

use anyhow::bail;
use clap::{ArgGroup, Args};
use hostler_api::{Client, JobSelection, Reordering};

use super::reference::{JobRef, resolve_all};
use super::words;
use crate::output::{self, note};

#[derive(Args)]
#[group(skip)]
#[command(group(ArgGroup::new("which").required(true).multiple(true)))]
pub struct Flags {
    /// Jobs or arrays, like 21, or 20_3 for index 3 of array 20
    #[arg(value_name = "JOB", group = "which")]
    jobs: Vec<JobRef>,
    /// Your jobs that have this name
    #[arg(long, value_name = "TEXT", group = "which")]
    name: Option<String>,
    /// Your jobs that have not started; with JOB or --name, only those of them
    #[arg(long, group = "which")]
    waiting: bool,
    /// All of your jobs
    #[arg(long, group = "which", conflicts_with = "jobs")]
    all: bool,
    /// Act on this user's jobs and not on your own; only an admin may
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// Print the ids of the jobs as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
#[group(skip)]
#[command(group(ArgGroup::new("how").required(true)))]
pub struct ReorderFlags {
    #[command(flatten)]
    pub jobs: Flags,
    /// The new priority; a job goes before its user's jobs that have a lower one
    #[arg(long, value_name = "N", group = "how", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Go before all other jobs, and preempt any preemptible one; only an admin may
    #[arg(long, group = "how")]
    front: bool,
}

impl ReorderFlags {
    pub fn action(&self) -> Action {
        Action::Reorder { priority: self.priority, front: self.front }
    }
}

#[derive(Clone, Copy)]
pub enum Action {
    Reorder { priority: Option<i32>, front: bool },
    Cancel,
    Hold,
    Resume,
}

pub async fn act(mut client: Client, action: Action, flags: &Flags) -> anyhow::Result<()> {
    let selection = JobSelection {
        ids: resolve_all(&mut client, &flags.jobs).await?,
        name: flags.name.clone(),
        waiting: flags.waiting,
        all: flags.all,
        user: flags.user.clone(),
    };
    let (changed, done, wanted) = match action {
        Action::Cancel if flags.waiting => {
            (client.cancel(&selection).await?, "cancelled", "waiting")
        }
        Action::Cancel => (client.cancel(&selection).await?, "cancelled", "waiting or running"),
        Action::Hold => (client.hold(&selection).await?, "held", "submitted and waiting"),
        Action::Resume => (client.resume(&selection).await?, "resumed", "held"),
        Action::Reorder { priority, front } => {
            let reordering = Reordering { jobs: selection, priority, front };
            (client.reorder(&reordering).await?, "reordered", "waiting or held")
        }
    };
    if flags.json {
        return output::json(&changed);
    }
    match (&Vec::from_iter(changed.jobs.iter().map(|id| id.0))[..], &flags.name) {
        // A mistyped name must not pass for a sweep that has been stopped.
        ([], Some(name)) => bail!("no job with the name {name:?} is {wanted}"),
        ([], None) => note(format!("nothing was {done}, because no such job is {wanted}")),
        ([id], _) => note(format!("{done} job {id}")),
        (ids, _) => note(format!("{done} {} jobs: {}", ids.len(), words::ranges(ids))),
    }
    Ok(())
}
