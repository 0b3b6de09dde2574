//! The commands about jobs.

use std::process::ExitCode;

use clap::Subcommand;

use crate::connection::Socket;

#[derive(Subcommand)]
pub enum Command {}

pub fn run(command: Command, _: &Socket) -> anyhow::Result<ExitCode> {
    match command {}
}
