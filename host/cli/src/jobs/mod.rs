//! The commands about jobs.

mod array;
mod control;
mod flags;
mod list;
mod logs;
mod name;
pub mod notify;
mod reference;
mod runner;
mod submit;
mod wait;
mod words;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Subcommand;
use control::Action;
pub use flags::JobFlags;
pub use runner::{LAUNCH_WORKER, launch};

use crate::connection::Socket;
use crate::runtime::block_on;

#[derive(Subcommand)]
pub enum Command {
    /// Queue a command to run later, with its output in a file
    Submit(Box<submit::Flags>),
    /// List your running, waiting and recent jobs
    Jobs(list::Flags),
    /// Print a submitted job's output
    Logs(logs::Flags),
    /// Wait until jobs have ended
    Wait(wait::Flags),
    /// End jobs, whether they wait or run
    Cancel(control::Flags),
    /// Keep submitted jobs from starting
    Hold(control::Flags),
    /// Let held jobs start
    Resume(control::Flags),
    /// Change the order of your waiting jobs or, as an admin, move any job to the front
    Reorder(control::ReorderFlags),
    /// Start your runner, the process that starts your submitted jobs, if it has stopped
    Runner {
        /// Start it even if its jobs were submitted from another sandbox, or under other limits
        #[arg(long)]
        force: bool,
    },
    #[command(name = runner::RUNNER_WORKER, hide = true)]
    RunnerWorker { folder: PathBuf },
    #[command(name = notify::WATCHER, hide = true)]
    NotifyWorker,
}

pub fn run(command: Command, socket: &Socket) -> anyhow::Result<ExitCode> {
    let act = |action, flags| control::act(socket.client(), action, flags);
    let done = match &command {
        Command::Submit(flags) => block_on(submit::submit(flags, socket)),
        Command::Jobs(flags) => block_on(list::jobs(flags, socket)),
        Command::Logs(flags) => block_on(logs::logs(flags, socket)),
        Command::Wait(flags) => return block_on(wait::wait(flags, socket)),
        Command::Cancel(flags) => block_on(act(Action::Cancel, flags)),
        Command::Hold(flags) => block_on(act(Action::Hold, flags)),
        Command::Resume(flags) => block_on(async {
            act(Action::Resume, flags).await?;
            runner::revive_quietly(socket).await;
            Ok(())
        }),
        Command::Reorder(flags) => block_on(act(flags.action(), &flags.jobs)),
        Command::Runner { force } => block_on(runner::revive(socket, *force)),
        Command::RunnerWorker { folder } => {
            runner::serve(runner::Spool { folder: folder.clone() }, socket)
        }
        Command::NotifyWorker => block_on(notify::watch(socket)),
    };
    done.map(|()| ExitCode::SUCCESS)
}
