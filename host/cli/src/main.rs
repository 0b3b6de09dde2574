//! The `hostler` binary: the daemon, its clients and its workers.

mod atomic_write;
mod backup;
mod capture;
mod command;
mod config;
mod connection;
mod cpus;
mod daemon;
mod demo;
mod describe;
mod doctor;
mod drain;
mod events;
mod extend;
mod gres;
mod health_check;
mod hook;
mod jobs;
mod launchers;
mod limits;
mod list;
mod local_time;
mod maintenance;
mod manual;
mod output;
mod partition;
mod place;
mod planned;
mod plugin;
mod private_daemon;
mod private_file;
mod progress;
mod queues;
mod release;
mod request;
mod reserve;
mod reset;
mod run;
mod runtime;
mod screen;
mod selftest;
mod shell;
mod sim;
mod slurm;
mod slurm_flags;
mod status;
mod topology;
mod try_open;
mod unfence;
mod usage;
mod waiting;
mod workbench;
mod yarn;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use hostler_engine::STDERR_WORKER;
use hostler_engine::hardware::{COMPILE_WORKER, CONTROL_WORKER, NVML_WORKER};
#[cfg(test)]
use hostler_test_support::fuzz;

use crate::connection::Socket;
use crate::output::Format;
use crate::runtime::block_on;

/// Lease GPUs and other accelerators to jobs, and keep each job to its own devices
#[derive(Parser)]
#[command(name = "hostler", version)]
struct Cli {
    #[command(flatten)]
    socket: Socket,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command on leased devices
    Run(run::Flags),
    #[command(flatten)]
    Jobs(jobs::Command),
    /// Reserve devices for all of your processes, and print the variables to export
    Reserve(reserve::Flags),
    /// Extend a reservation, or a job that has a time limit
    Extend(extend::Flags),
    /// Show who holds each device, and who is waiting
    Status(status::Flags),
    /// Check that the daemon answers, for example as a liveness probe
    Ping,
    /// List the devices
    Devices(Format),
    /// List the links between devices, and say which are slow
    Topology(Format),
    /// List the current leases
    Leases(list::LeaseFlags),
    /// List the queues, with their limits and users
    Queues(Format),
    /// Show which devices a request would get, and why, without leasing them
    Place(place::Flags),
    /// End a lease and its processes
    Release(release::Flags),
    /// Show the history of health changes, leases and plugins
    Events(events::Flags),
    /// Show how many device-hours were held, and how many were used
    Usage(usage::Flags),
    #[command(flatten)]
    Device(drain::Command),
    /// Reset a device as soon as it is free, and check it
    Reset(reset::Flags),
    /// Show how cards are split into parts, or give a card a layout
    Partition(partition::Flags),
    /// Take the whole node out of service, or put it back
    #[command(subcommand)]
    Maintenance(maintenance::Command),
    /// Inject faults into a simulated node
    #[command(subcommand)]
    Sim(sim::Command),
    /// Run the daemon that leases this node's devices
    Daemon(daemon::Flags),
    /// Copy the daemon's store into a file, whether or not the daemon is running
    Backup(backup::Flags),
    /// Replace the store with a backup, while the daemon is stopped
    Restore(backup::Flags),
    /// Check a configuration file
    #[command(subcommand)]
    Config(config::Command),
    /// Create, test and install plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Remove the fence that denies devices to processes without a lease; it needs no daemon
    Unfence(unfence::Flags),
    /// Record this node's hardware in a file that `hostler daemon --simulate` can replay
    Capture(capture::Flags),
    /// Check this node for problems, and say how to fix each
    Doctor(doctor::Flags),
    /// Test Hostler on this node's real hardware, and write a report that can be shared
    Selftest(selftest::Flags),
    /// Print the completion script for a shell
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
    /// Write the man pages to a folder
    Man {
        /// The folder, which is created if it does not exist
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Configure Slurm for this node's devices, and make its jobs leases
    #[command(subcommand)]
    Slurm(slurm::Command),
    /// Run a short demonstration on a simulated node
    Demo,
    /// Hooks that a container runtime calls
    #[command(subcommand, hide = true)]
    Hook(hook::Command),
    /// Commands that the adapter in a YARN NodeManager calls
    #[command(hide = true)]
    Yarn(yarn::Flags),
    #[command(name = try_open::TRY_OPEN, hide = true)]
    TryOpen { nodes: Vec<PathBuf> },
    #[command(name = NVML_WORKER, hide = true)]
    NvmlWorker {
        #[arg(long)]
        library: Option<PathBuf>,
        #[arg(long)]
        driver_root: Option<PathBuf>,
        #[arg(long, default_value = "/")]
        discovery_root: PathBuf,
    },
    #[command(name = COMPILE_WORKER, hide = true)]
    CompileWorker,
    #[command(name = CONTROL_WORKER, hide = true)]
    ControlWorker,
    #[command(name = STDERR_WORKER, hide = true)]
    StderrWorker { message: String },
    #[command(subcommand, name = selftest::WORKER, hide = true)]
    SelftestWorker(selftest::Worker),
}

/// The command line of `hostler run` alone. Defining every other command would delay each job.
#[derive(Parser)]
struct RunCli {
    #[command(flatten)]
    socket: Socket,
    #[command(subcommand)]
    command: RunCommand,
}

#[derive(Subcommand)]
enum RunCommand {
    Run(run::Flags),
}

/// Help and errors always come from the whole definition.
fn parse() -> Cli {
    if std::env::args_os().nth(1).is_some_and(|first| first == "run")
        && let Ok(RunCli { socket, command: RunCommand::Run(flags) }) = RunCli::try_parse()
    {
        return Cli { socket, command: Command::Run(flags) };
    }
    Cli::try_parse().unwrap_or_else(|error| slurm_flags::explain(error, Cli::command()).exit())
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == jobs::LAUNCH_WORKER) {
        return jobs::launch(std::env::args_os().skip(2));
    }
    let Cli { socket, command } = parse();
    let runs_a_job = matches!(command, Command::Run(_));
    let waits = matches!(command, Command::Run(_) | Command::Reserve(_));
    let error = match dispatch(command, &socket) {
        Ok(code) => return code,
        Err(error) => error,
    };
    output::error(&error);
    let otherwise = if runs_a_job { command::exit_code(&error) } else { ExitCode::FAILURE };
    let busy = if waits { waiting::busy_exit_code(&error) } else { None };
    busy.or(yarn::unavailable_exit_code(&error)).unwrap_or(otherwise)
}

fn dispatch(command: Command, socket: &Socket) -> anyhow::Result<ExitCode> {
    let client = || socket.client();
    let done = match command {
        Command::Run(flags) => {
            let environment = block_on(run::acquire(&flags, socket))?;
            Err(run::exec(&flags, environment, socket).into())
        }
        Command::Jobs(command) => return jobs::run(command, socket),
        Command::Status(flags) => block_on(status::status(client(), flags)),
        Command::Reserve(flags) => block_on(reserve::reserve(&flags, socket)),
        Command::Extend(flags) => block_on(extend::extend(client(), &flags)),
        Command::Ping => block_on(async { Ok(client().ping().await?) }),
        Command::Devices(format) => block_on(list::devices(client(), format.json)),
        Command::Topology(format) => block_on(topology::topology(client(), format.json)),
        Command::Leases(flags) => block_on(list::leases(client(), flags)),
        Command::Queues(format) => block_on(queues::queues(client(), format.json)),
        Command::Place(flags) => block_on(place::place(client(), flags)),
        Command::Release(flags) => block_on(release::release(client(), &flags)),
        Command::Events(flags) => block_on(events::events(client(), flags)),
        Command::Usage(flags) => block_on(usage::usage(client(), flags)),
        Command::Device(command) => block_on(drain::run(client(), command)),
        Command::Reset(flags) => block_on(reset::run(client(), &flags)),
        Command::Partition(flags) => block_on(partition::run(client(), flags)),
        Command::Maintenance(command) => block_on(maintenance::run(client(), command)),
        Command::Sim(command) => block_on(sim::run(client(), command)),
        Command::Daemon(flags) => daemon::run(flags, socket.named()),
        Command::Backup(flags) => block_on(backup::backup(&flags, socket)),
        Command::Restore(flags) => block_on(backup::restore(&flags, socket)),
        Command::Config(command) => block_on(config::run(client(), command)),
        Command::Plugin(command) => plugin::run(command, socket),
        Command::Unfence(flags) => unfence::unfence(&flags),
        Command::Capture(flags) => capture::run(&flags),
        Command::Doctor(flags) => block_on(doctor::doctor(&socket.path(), flags)),
        Command::Selftest(flags) => return Ok(selftest::run(&flags, socket.named())),
        Command::Completions { shell } => manual::completions(shell, Cli::command()),
        Command::Man { folder } => manual::man_pages(&folder, Cli::command()),
        Command::Demo => block_on(demo::run()),
        Command::Hook(command) => block_on(hook::run(command, &socket.path())),
        Command::Slurm(command) => block_on(slurm::run(command, &socket.path())),
        Command::Yarn(flags) => block_on(yarn::run(flags, &socket.path())),
        Command::TryOpen { nodes } => try_open::try_open(&nodes),
        Command::NvmlWorker { library, driver_root, discovery_root } => {
            let (library, driver_root) = (library.as_deref(), driver_root.as_deref());
            Ok(hostler_linux::nvml::serve(library, driver_root, &discovery_root)?)
        }
        Command::CompileWorker => Ok(hostler_sandbox::compile_worker()?),
        Command::ControlWorker => Ok(hostler_linux::control::serve()?),
        Command::StderrWorker { message } => Ok(hostler_engine::stderr_worker(&message)?),
        Command::SelftestWorker(worker) => selftest::run_worker(worker),
    };
    done.map(|()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod fuzzing {
    use super::*;

    /// This reaches the parser of each flag's value. No command is run.
    #[test]
    fn command_line_is_read_or_refused() {
        let lines = [
            "run --gpus 0.5 --time 1:30:00 --signal USR1@2m --min-memory 40G --name a -- b",
            "submit --gres gpu:a100:2 --array 0-99%4 --after 7,20_[1-3] --retries 2 -- b",
            "reserve --gpus 2 --at 2030-01-05T09:00",
            "usage --since 7d --until 2030-01-31",
        ];
        let command = std::cell::RefCell::new(Cli::command());
        hostler_test_support::fuzz::run(&lines, |mutant| {
            let line = format!("hostler {}", mutant.text());
            let matches = command.borrow_mut().try_get_matches_from_mut(line.split(' '));
            matches.map_err(|error| error.to_string()).is_ok()
        });
    }
}
