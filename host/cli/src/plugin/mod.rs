//! `hostler plugin`: writing, trying and installing plugins.

use std::path::PathBuf;

use clap::Subcommand;

use crate::connection::Socket;
use crate::output::Format;
use crate::runtime::block_on;

mod archive;
mod assets;
mod build;
mod configuration;
mod history;
pub mod inspect;
mod install;
mod installation;
mod list;
mod new;
mod permit;
mod registry;
mod remove;
mod replay;
mod rollback;
mod sign;
mod signers;
mod test;
mod upgrade;

#[derive(Subcommand)]
pub enum Command {
    /// Create a working project for a new plugin
    New(new::Flags),
    /// Build a project in Rust or C, and print the plugin's path
    Build {
        /// The project's folder
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Write the WIT interfaces to a folder, for the tools of another language
    Wit {
        /// A new or empty folder
        dir: PathBuf,
    },
    /// Turn a WebAssembly component in any language into a plugin, by adding its manifest
    Embed(build::EmbedFlags),
    /// Show what a plugin is and what it asks for, without running it
    Inspect(inspect::Flags),
    /// Run a plugin in the daemon's sandbox, and check its answers
    Test(test::Flags),
    /// Replay a trace, or this node's past jobs, under different policies, and compare the results
    Replay(replay::Flags),
    /// Make a pair of keys for signing plugins
    Keygen(sign::Keygen),
    /// Sign a plugin, so that operators who trust the key can tell that it is yours and unchanged
    Sign(sign::Sign),
    /// Upload a plugin to an OCI registry
    Push(registry::Push),
    /// Install a plugin, after showing what it asks for and confirming the grant
    Install(install::Install),
    /// Return a plugin to its last version, with the grant that it had
    Rollback(rollback::Rollback),
    /// Remove a plugin and its grant
    Remove(remove::Remove),
    /// List the daemon's plugins and their state
    List(Format),
    #[command(name = registry::WORKER, hide = true)]
    LoginWorker { reference: hostler_registry::Reference },
}

pub fn run(command: Command, socket: &Socket) -> anyhow::Result<()> {
    match command {
        Command::New(flags) => new::new(&flags),
        Command::Build { dir } => build::build(&dir),
        Command::Wit { dir } => new::wit(&dir),
        Command::Embed(flags) => build::embed(&flags),
        Command::Inspect(flags) => inspect::run(&flags, socket),
        Command::Test(flags) => test::run(&flags),
        Command::Replay(flags) => replay::run(&flags, socket),
        Command::Keygen(flags) => sign::keygen(&flags),
        Command::Sign(flags) => sign::sign(&flags),
        Command::Push(flags) => registry::push(&flags, &inspect::read(&flags.file)?),
        Command::Install(flags) => block_on(install::install(flags, socket)),
        Command::Rollback(flags) => block_on(rollback::rollback(flags, socket)),
        Command::Remove(flags) => block_on(remove::remove(flags, socket)),
        Command::List(format) => block_on(list::list(socket.client(), format.json)),
        Command::LoginWorker { reference } => registry::worker(&reference),
    }
}
