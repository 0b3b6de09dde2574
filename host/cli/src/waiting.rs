//! Waiting for a lease's turn, through any restart of the daemon.

use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;
use clap::Args;
use hostler_api::{Client, Code, Error, Lease, NewLease, Refusal, Wish};
use hostler_core::LeaseState;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::output::note;

const RECONNECT_EVERY: Duration = Duration::from_millis(100);
/// How long a request that may not wait allows a daemon to restart.
const RESTART: Duration = Duration::from_secs(10);

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// Give up after this long, like 90s or 2h [default: wait for as long as it takes]
    #[arg(long, value_name = "DURATION", value_parser = hostler_core::duration::parse)]
    wait: Option<Duration>,
    /// Give up at once if the devices are busy
    #[arg(long, conflicts_with = "wait")]
    no_wait: bool,
}

pub fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Flags {
    /// One that this process waits for, and that is safe to send twice.
    pub fn request(&self, wish: Wish, time: Option<Duration>) -> NewLease {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        NewLease {
            time_ms: time.map(millis),
            wait: !self.no_wait,
            wait_ms: self.wait.map(millis),
            enter: true,
            key: Some(format!("run-{}-{}", std::process::id(), now.as_nanos())),
            ..wish.into()
        }
    }

    pub fn daemon(&self, client: Client) -> Daemon {
        Daemon::new(client, if self.no_wait { Some(RESTART) } else { self.wait })
    }
}

/// A daemon that may restart at any moment.
pub struct Daemon {
    client: Client,
    /// A daemon that was never there is not waited for.
    met: bool,
    gives_up: Option<Instant>,
}

impl Daemon {
    fn new(client: Client, patience: Option<Duration>) -> Self {
        let gives_up = patience.and_then(|patience| Instant::now().checked_add(patience));
        Self { client, met: false, gives_up }
    }

    /// For requests that wait for nothing else.
    pub fn briefly(client: Client) -> Self {
        Self::new(client, Some(RESTART))
    }

    /// Each request is safe to send twice.
    pub async fn ask<T>(
        &mut self,
        request: impl AsyncFn(&mut Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut told = false;
        loop {
            let answer = request(&mut self.client).await;
            self.met |= !matches!(answer, Err(Error::Unreachable { .. }));
            let lost = matches!(answer, Err(Error::Unreachable { .. } | Error::Interrupted(_)));
            if !lost || !self.met || self.gives_up.is_some_and(|time| time <= Instant::now()) {
                return answer;
            }
            if !std::mem::replace(&mut told, true) {
                note("the daemon has gone; keeping this place until it is back");
            }
            tokio::time::sleep(RECONNECT_EVERY).await;
        }
    }

    /// The lease once it is active. Meanwhile the user is told why it is not.
    pub async fn granted(&mut self, mut lease: Lease) -> anyhow::Result<Lease> {
        let (id, mut shown) = (lease.id, None);
        while let Some(position) = lease.position {
            if shown.replace((position, lease.stranded)) != Some((position, lease.stranded)) {
                let standing = if lease.stranded {
                    ", which cannot be had for now".into()
                } else {
                    format!(" at position {position}")
                };
                note(format!("lease {id} waits for {}{standing}: {}", lease.request, lease.reason));
            }
            // A grant wakes it at once. This is only how often it hears of its position.
            let refresh = Duration::from_millis(1000 + 50 * position.min(1000) as u64);
            lease = self.watch(&lease, refresh).await?;
        }
        if lease.state == LeaseState::Preparing && !lease.request.options.is_empty() {
            note(format!("lease {id} has its devices, which are being prepared"));
        }
        while lease.state == LeaseState::Preparing {
            lease = self.watch(&lease, Duration::from_secs(60)).await?;
        }
        if let Some(outcome) = lease.outcome {
            let error = format!("lease {id} has ended: {}", lease.reason);
            bail!(Error::Refused(Refusal { code: outcome.into(), error }));
        }
        Ok(lease)
    }

    async fn watch(&mut self, lease: &Lease, timeout: Duration) -> Result<Lease, Error> {
        self.ask(async |client| client.watch(lease.id, lease.state, timeout).await).await
    }
}

/// Says what the process that is to use a lease should know.
pub fn caution(lease: &Lease) {
    if lease.simulated {
        note("this node is simulated");
    }
    lease.warnings.iter().for_each(note);
    if let Some(node) =
        lease.nodes.iter().find(|node| access(*node, Access::READ_OK) == Err(Errno::PERM))
    {
        note(format!(
            "{} is leased, but another device filter denies it here: a container's, a service's, \
             or an old fence that `hostler unfence` lifts",
            node.display()
        ));
    }
}

/// 75 is for "try again later".
pub fn busy(error: &anyhow::Error) -> Option<ExitCode> {
    let Error::Refused(refusal) = error.downcast_ref()? else { return None };
    matches!(refusal.code, Code::Busy | Code::TimedOut).then(|| 75.into())
}
