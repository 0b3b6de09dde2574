//! `hostler config check`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Subcommand;
use hostler_api::Client;
use hostler_core::{and_list, printable};
use hostler_daemon::{Drafts, Review};

use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Check whether the daemon would accept a configuration, and which changes need a restart
    Check {
        /// The file to check, together with the drop-in files in conf.d [default: the running
        /// daemon's, or else the one that a daemon would read]
        file: Option<PathBuf>,
        /// Check this file as if it were in conf.d, in place of any file there of the same name
        #[arg(long, value_name = "FILE")]
        drop_in: Option<PathBuf>,
        /// The name that the drop-in file will have in conf.d [default: its present name]
        #[arg(long, value_name = "NAME", requires = "drop_in")]
        name: Option<OsString>,
        /// Also send a test message to the configuration's [notify.NAME]
        #[arg(long, value_name = "NAME")]
        notify: Option<String>,
    },
}

pub async fn run(mut client: Client, command: Command) -> anyhow::Result<()> {
    let Command::Check { file, drop_in, name, notify } = command;
    let daemon = client.status().await.ok();
    let plugins = if daemon.is_some() { client.plugins().await? } else { Vec::new() };
    let review = hostler_daemon::review(Drafts { file, drop_in, name }, daemon.as_ref(), &plugins)?;
    review.warnings.iter().for_each(|warning| output::warning(warning));
    let mut lines = verdict(&review);
    if !review.needs_restart.is_empty() {
        let keys = and_list(&review.needs_restart);
        lines.push(match daemon {
            Some(_) => format!("the running daemon needs a restart for {keys}"),
            None => {
                format!("no daemon answers; if one is running, it needs a restart to change {keys}")
            }
        });
    }
    output::print(&output::lines(lines))?;
    if let Some(name) = notify {
        review.notify(&name)?;
        output::print(&format!("notify.{name} took the test\n"))?;
    }
    Ok(())
}

fn verdict(review: &Review) -> Vec<String> {
    let file = review.file.display();
    let first = match (review.exists, review.others.is_empty()) {
        (true, true) => format!("{file} is valid"),
        (true, false) => format!("{file} is valid, together with:"),
        (false, true) => format!("there is no {file}, so the defaults apply"),
        (false, false) => format!("there is no {file}, and these drop-in files are valid:"),
    };
    let others = review.others.iter().map(|it| format!("  {}", printable(&it.to_string_lossy())));
    std::iter::once(first).chain(others).collect()
}
