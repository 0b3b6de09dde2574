//! Waits for a lease to be granted, even if the daemon restarts meanwhile.

use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use hostler_api::{Client, Code, Error, Lease, NewLease, Obstacle, Refusal, RequestSpec};
use hostler_core::LeaseState;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::connection::RetryingClient;
use crate::describe;
use crate::output::note;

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

pub fn millis_since_1970(time: SystemTime) -> u64 {
    millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

impl Flags {
    /// Builds a request that this process waits for. Its key makes it safe to send twice.
    pub fn request(&self, spec: RequestSpec, time: Option<Duration>) -> NewLease {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        NewLease {
            time_ms: time.map(millis),
            wait: !self.no_wait,
            wait_ms: self.wait.map(millis),
            enter: true,
            key: Some(format!("run-{}-{}", std::process::id(), now.as_nanos())),
            ..spec.into()
        }
    }

    pub fn client(&self, client: Client) -> RetryingClient {
        if self.no_wait {
            return RetryingClient::new(client);
        }
        RetryingClient::until(client, self.wait.and_then(|wait| Instant::now().checked_add(wait)))
    }
}

/// What the user has been told of a wait. A sweep has hundreds of waiters on one terminal, so each
/// prints only what is news.
#[derive(Default)]
struct Told {
    /// Whether it waited for its devices, whether it was stranded, and its kind of reason.
    kind: Option<(bool, bool, Option<Obstacle>)>,
    is_next: bool,
    estimate: bool,
}

impl Told {
    /// Returns whether the lease's state is news, and takes it that the user is then told.
    fn update(&mut self, lease: &Lease) -> bool {
        let kind = Some((lease.position.is_some(), lease.stranded, lease.obstacle));
        let is_next = self.is_next || lease.position == Some(1);
        let estimate = self.estimate || has_estimate(lease);
        let is_news = (kind, is_next, estimate) != (self.kind, self.is_next, self.estimate);
        *self = Self { kind, is_next, estimate };
        is_news
    }
}

/// Whether the daemon has worked out when it will start, or why that cannot be told.
fn has_estimate(lease: &Lease) -> bool {
    lease.estimated_start.is_some() || lease.no_estimate.is_some()
}

/// Returns the lease once it is active. Meanwhile the user is told what it is waiting for.
pub async fn until_granted(daemon: &mut RetryingClient, mut lease: Lease) -> Result<Lease, Error> {
    const FAR_BACK: usize = 8;
    const ESTIMATE_DUE: Duration = Duration::from_secs(2);
    let (id, mut told) = (lease.id, Told::default());
    lease.admission.iter().for_each(note);
    // When many requests come at once, the estimate is late. Waiting for it saves each a line.
    if lease.position > Some(FAR_BACK) && !has_estimate(&lease) {
        let state = lease.state;
        lease = daemon.send(async |client| client.watch(id, state, ESTIMATE_DUE).await).await?;
    }
    while matches!(lease.state, LeaseState::Waiting | LeaseState::Preparing) {
        if told.update(&lease) {
            print_progress(&lease);
        }
        // A grant ends the wait at once, so this only sets how often the position is refreshed.
        let position = lease.position.unwrap_or(0).min(1000) as u64;
        let (state, refresh) = (lease.state, Duration::from_millis(1000 + 50 * position));
        lease = daemon.send(async |client| client.watch(id, state, refresh).await).await?;
    }
    if lease.state == LeaseState::Releasing {
        let code = lease.outcome.map_or(Code::Ended, Code::from);
        let error = format!("lease {id} has ended: {}", lease.reason);
        return Err(Error::Refused(Refusal { code, error }));
    }
    Ok(lease)
}

fn print_progress(lease: &Lease) {
    let Lease { id, request, wants, reason, position, stranded, .. } = lease;
    match (position, stranded) {
        (Some(_), true) => {
            note(format!(
                "lease {id} waits for {wants}, which this node cannot provide for now: {reason}"
            ));
        }
        (Some(at), _) => {
            let estimate = describe::estimate(lease.estimated_start, lease.no_estimate.as_deref());
            let estimate = estimate.map(|it| format!("; {it}")).unwrap_or_default();
            note(format!("lease {id} waits for {wants} at position {at}: {reason}{estimate}"));
        }
        (None, _) if request.options.is_empty() => {}
        (None, _) => note(format!("lease {id} has its devices, which are being prepared")),
    }
}

/// Prints what the user of a lease should know before using it.
pub fn print_warnings(lease: &Lease) {
    if lease.simulated {
        note("this node is simulated");
    }
    lease.warnings.iter().for_each(note);
    warn_of_denied_node(lease);
}

pub fn warn_of_denied_node(lease: &Lease) {
    if let Some(node) =
        lease.nodes.iter().find(|node| access(*node, Access::READ_OK) == Err(Errno::PERM))
    {
        note(format!(
            "{} is leased, but another device filter denies it here; the filter may belong to a \
             container or a service, or be an old fence that `hostler unfence` removes",
            node.display()
        ));
    }
}

/// Exit code 75 is `EX_TEMPFAIL`, which means "try again later".
pub fn busy_exit_code(error: &anyhow::Error) -> Option<ExitCode> {
    let Error::Refused(refusal) = error.downcast_ref()? else { return None };
    matches!(refusal.code, Code::Busy | Code::TimedOut).then(|| 75.into())
}
