//! `hostler config check`.

use std::path::PathBuf;

use clap::Subcommand;
use hostler_api::Client;
use hostler_core::and_list;

use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Check whether the daemon would accept a configuration, and which changes need a restart
    Check {
        /// The file to check [default: the running daemon's, or else the one that a daemon would
        /// read]
        file: Option<PathBuf>,
        /// Also send a test message to the file's [notify.NAME]
        #[arg(long, value_name = "NAME")]
        notify: Option<String>,
    },
}

pub async fn run(mut client: Client, command: Command) -> anyhow::Result<()> {
    let Command::Check { file, notify } = command;
    let daemon = client.status().await.ok();
    let plugins = if daemon.is_some() { client.plugins().await? } else { Vec::new() };
    let review = hostler_daemon::review(file.as_deref(), daemon.as_ref(), &plugins)?;
    review.warnings.iter().for_each(|warning| output::warning(warning));
    let file = review.file.display();
    let mut lines = vec![match review.exists {
        true => format!("{file} is valid"),
        false => format!("there is no {file}, so the defaults apply"),
    }];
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
