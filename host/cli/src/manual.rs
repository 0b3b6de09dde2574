//! Shell completions and man pages, made from the same definitions as `--help`.

use std::path::Path;

use anyhow::Context;
use clap::Command;
use clap_complete::Shell;

use crate::output;

pub fn completions(shell: Shell, all: Command) -> anyhow::Result<()> {
    // The generators would offer the hidden subcommands too.
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = Command::new("hostler").version(env!("CARGO_PKG_VERSION"));
    command = command.args(all.get_arguments()).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "hostler", &mut script);
    output::print(&String::from_utf8(script)?)
}

pub fn man_pages(folder: &Path, command: Command) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write man pages to {}", folder.display()))
}
