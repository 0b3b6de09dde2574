//! `hostler plugin`: writing, trying and installing plugins.

use std::path::Path;

use clap::Subcommand;

use crate::{Format, block_on};

mod list;

#[derive(Subcommand)]
pub enum Command {
    /// List the daemon's plugins, and how each is doing
    List(Format),
}

/// `socket` is the daemon's, for the commands that need one.
pub fn run(command: Command, socket: &Path) -> anyhow::Result<()> {
    match command {
        Command::List(format) => block_on(list::list(socket, format.json)),
    }
}
