//! `hostler slurm`: Slurm's configuration for this node, and the scripts that slurmd runs.

mod files;
mod scripts;

use std::path::Path;
use std::time::Duration;

use anyhow::bail;
use clap::Subcommand;
use hostler_api::{Client, SlurmSetup};

use crate::output::{self, Format};

/// Long enough for each of the daemon's calls to a slurmctld that does not answer.
const CHECK_TIME: Duration = Duration::from_secs(120);

#[derive(Subcommand)]
pub enum Command {
    /// Print gres.conf for this node, with the node's line for slurm.conf in a comment
    Show(Format),
    /// Write gres.conf and the scripts for slurmd, and print the lines for slurm.conf
    Write(files::Flags),
    /// Say where Slurm's configuration and this node differ, and exit with 1 if they do
    Check(Format),
    #[command(flatten)]
    Script(scripts::Script),
}

pub async fn run(command: Command, socket: &Path) -> anyhow::Result<()> {
    let mut client = Client::new(socket).with_timeout(CHECK_TIME);
    match command {
        Command::Show(Format { json: true }) => output::json(&client.slurm_setup(false).await?),
        Command::Show(_) => {
            let SlurmSetup { gres_conf, node_line, notes, .. } = client.slurm_setup(false).await?;
            notes.iter().for_each(output::note);
            output::print(&format!("{gres_conf}# In slurm.conf: {node_line}\n"))
        }
        Command::Write(flags) => files::write(client, &flags, socket).await,
        Command::Check(Format { json }) => check(&client.slurm_setup(true).await?, json),
        Command::Script(script) => scripts::run(script, socket).await,
    }
}

fn check(setup: &SlurmSetup, json: bool) -> anyhow::Result<()> {
    let SlurmSetup { node, problems, .. } = setup;
    if json {
        output::json(problems)?;
    } else if problems.is_empty() {
        output::print(&format!("Slurm's configuration matches {node}\n"))?;
    } else {
        let line = |it: &_| format!("{}\n", hostler_core::printable(&format!("{it}")));
        output::print(&String::from_iter(problems.iter().map(line)))?;
    }
    if !problems.is_empty() {
        bail!("Slurm's configuration does not match {node}");
    }
    Ok(())
}
