//! How commands reach the daemon: finding its socket, and retrying while it restarts.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use hostler_api::{Client, Error};

use crate::output::note;

pub const SOCKET_VARIABLE: &str = "HOSTLER_SOCKET";
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const RESTART_TIME: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Socket {
    /// The daemon's socket [default: /run/hostler/hostler.sock, or else that of your own daemon]
    #[arg(long, global = true, env = SOCKET_VARIABLE, value_name = "PATH", display_order = 900)]
    socket: Option<PathBuf>,
}

impl Socket {
    pub fn at(path: PathBuf) -> Self {
        Self { socket: Some(path) }
    }

    /// The path that the user gave, if any.
    pub fn named(&self) -> Option<&Path> {
        self.socket.as_deref()
    }

    /// The path that the user gave, in a form that works from any folder.
    pub fn absolute(&self) -> Option<PathBuf> {
        std::path::absolute(self.named()?).ok()
    }

    pub fn path(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(hostler_api::paths::find_socket)
    }

    pub fn client(&self) -> Client {
        Client::new(&self.path())
    }
}

/// A client that repeats a request while the daemon is down.
pub struct RetryingClient {
    client: Client,
    /// How long each outage may last.
    max_outage: Duration,
    deadline: Option<Instant>,
    /// Without a sign that a daemon exists, a failure is reported at once.
    daemon_exists: bool,
    silent: bool,
}

impl RetryingClient {
    /// Waits long enough for the daemon to restart.
    pub fn new(client: Client) -> Self {
        Self {
            client,
            max_outage: RESTART_TIME,
            deadline: None,
            daemon_exists: false,
            silent: false,
        }
    }

    /// Waits until the deadline, or for ever if there is none.
    pub fn until(client: Client, deadline: Option<Instant>) -> Self {
        Self { deadline, max_outage: Duration::MAX, ..Self::new(client) }
    }

    /// Waits, without a message, for a daemon that is known to exist.
    pub fn silent(client: Client, max_outage: Duration) -> Self {
        Self { client, max_outage, deadline: None, daemon_exists: true, silent: true }
    }

    /// The request must be safe to send twice.
    pub async fn send<T>(
        &mut self,
        request: impl AsyncFn(&mut Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut first_failure: Option<Instant> = None;
        let mut reported = self.silent;
        loop {
            let answer = request(&mut self.client).await;
            self.daemon_exists |= !matches!(answer, Err(Error::Unreachable { .. }));
            let waited = match answer {
                Err(Error::Unreachable { .. } | Error::Interrupted(_)) => Duration::ZERO,
                Err(Error::Silent { time, .. }) => time,
                _ => return answer,
            };
            let outage = first_failure.map_or(waited, |since| since.elapsed());
            let is_late = self.deadline.is_some_and(|time| time <= Instant::now());
            if outage >= self.max_outage || is_late || !self.daemon_exists {
                return answer;
            }
            // A running daemon also drops connections, when it has too many.
            if !reported && !matches!(answer, Err(Error::Interrupted(_))) {
                reported = true;
                note("the daemon is not answering; waiting for it to come back");
            }
            first_failure.get_or_insert_with(Instant::now);
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}
