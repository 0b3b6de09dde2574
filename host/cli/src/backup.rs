//! `hostler backup` and `hostler restore`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use hostler_api::Client;
use hostler_daemon::Options;
use hostler_engine::backup::Backup;

use crate::connection::Socket;
use crate::output;

#[derive(Args)]
pub struct Flags {
    /// The backup file
    file: PathBuf,
    /// The folder that holds the store [default: the daemon's, or /var/lib/hostler]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A configuration file that names the store's folder [default: /etc/hostler/hostler.toml]
    #[arg(long, value_name = "FILE", conflicts_with = "state_dir")]
    config: Option<PathBuf>,
}

/// How the store is reached.
enum Source {
    Daemon(Client),
    Folder(PathBuf),
}

impl Flags {
    async fn source(&self, socket: &Socket) -> anyhow::Result<Source> {
        if let Some(folder) = &self.state_dir {
            return Ok(Source::Folder(std::path::absolute(folder)?));
        }
        let options = Options { config: self.config.clone(), ..Options::default() };
        if self.config.is_some() {
            return Ok(Source::Folder(hostler_daemon::paths(&options)?.state));
        }
        let path = socket.path();
        let mut client = Client::new(&path);
        match client.ping().await {
            Ok(()) => return Ok(Source::Daemon(client)),
            Err(hostler_api::Error::Unreachable { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        let paths = hostler_daemon::paths(&options)?;
        // The default store may belong to a different daemon from the one that was named.
        if socket.named().is_some() && paths.socket != path {
            bail!(
                "no daemon answers at {}, so its store cannot be found\n  \
                 help: name the folder with --state-dir",
                path.display()
            );
        }
        Ok(Source::Folder(paths.state))
    }
}

pub async fn backup(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let (source, file) = (flags.source(socket).await?, flags.file.display());
    let backup = Backup::begin(&flags.file)?;
    match source {
        Source::Folder(state) => backup.copy_from(&state)?,
        Source::Daemon(mut client) => {
            let mut download = client.backup().await?;
            while let Some(part) = download.next_part().await? {
                backup.draft().write_all(&part).with_context(|| format!("cannot write {file}"))?;
            }
        }
    }
    backup.finish()?;
    output::note(format!("the store is backed up in {file}"));
    Ok(())
}

pub async fn restore(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let file = flags.file.display();
    let Source::Folder(state) = flags.source(socket).await? else {
        bail!(
            "cannot restore {file}: the daemon is running\n  \
             help: stop it first, as with `systemctl stop hostler`"
        );
    };
    let restored = hostler_engine::backup::restore(&flags.file, &state)?;
    output::note(format!("the store in {} is restored from {file}", state.display()));
    if let Some(kept) = restored.kept {
        output::note(format!("the previous store is kept in {}", kept.display()));
    }
    for booking in restored.lost_bookings {
        output::warning(&format!(
            "the booking of {booking} is not in the backup; ask its user to book again"
        ));
    }
    if let Some(window) = restored.changed_window {
        output::warning(&format!("{window}, as at the time of the backup"));
    }
    if restored.unreadable {
        output::warning(
            "the previous store could not be read, so reservations made since the backup are not \
             known; ask their users to reserve again",
        );
    }
    Ok(())
}
