//! The connection of a runner, or of a job that is starting, to the daemon.

use std::path::PathBuf;
use std::time::Duration;

use hostler_api::{Client, Error};

use super::spool::Spool;
use crate::connection::{RetryingClient, Socket};

/// How often it looks whether there is still a reason to wait for the daemon.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Link {
    daemon: RetryingClient,
    folder: PathBuf,
}

impl Link {
    pub fn new(socket: &Socket, spool: &Spool) -> Self {
        let daemon = RetryingClient::silent(socket.client(), CHECK_INTERVAL);
        Self { daemon, folder: spool.folder.clone() }
    }

    /// Waits for a daemon that is down, for as long as the runner's folder exists.
    pub async fn send<T>(
        &mut self,
        request: impl AsyncFn(&mut Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            match self.daemon.send(&request).await {
                Err(Error::Unreachable { .. } | Error::Interrupted(_) | Error::Silent { .. })
                    if self.folder.try_exists().unwrap_or(true) => {}
                answer => return answer,
            }
        }
    }
}
