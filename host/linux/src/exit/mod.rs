//! Finds out how a process ended, although the daemon is not its parent.
//!
//! No one source is enough. `/proc` answers until the parent has reaped the process, and a pidfd
//! only afterwards. On kernels whose pidfds cannot answer, process events take their place.

mod connector;
mod events;
mod pidfd;
mod threads;
mod zombie;

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hostler_core::Exit;

use self::events::{Listener, Subscription};
use crate::{Feature, Process, ProcessId};

/// How long an answer may take after the process has ended. The next lease waits meanwhile.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    Known(Exit),
    /// The process still runs, or the kernel is about to say.
    Pending,
    Unknown,
}

/// The sources that this kernel offers to this daemon.
#[derive(Debug)]
pub(crate) struct ExitSources {
    zombies: bool,
    pidfds: bool,
    /// `None` if pidfds make it needless.
    events: Option<Arc<Listener>>,
}

impl ExitSources {
    pub fn probe(disabled: &[Feature]) -> Self {
        let uses = |feature| !disabled.contains(&feature);
        let pidfds = uses(Feature::PidfdExit) && pidfd::is_supported();
        let events = (!pidfds && uses(Feature::ProcessEvents)).then(Listener::start);
        let events = events.transpose().unwrap_or_else(|error| {
            tracing::info!("the exit status of most jobs will be unknown: {error}");
            None
        });
        Self { zombies: uses(Feature::ZombieExit), pidfds, events }
    }
}

/// Asks the sources about one process.
#[derive(Debug)]
pub(crate) struct ExitWatch {
    sources: Arc<ExitSources>,
    id: ProcessId,
    subscription: OnceLock<Option<Subscription>>,
    seen_ended: OnceLock<Instant>,
    exit: OnceLock<Exit>,
}

impl ExitWatch {
    pub fn new(sources: Arc<ExitSources>, id: ProcessId) -> Self {
        let (subscription, seen_ended, exit) = (OnceLock::new(), OnceLock::new(), OnceLock::new());
        Self { sources, id, subscription, seen_ended, exit }
    }

    /// Only the events that follow the first call are heard.
    pub fn listen(&self) {
        self.subscription.get_or_init(|| {
            let subscribed = self.sources.events.as_ref()?.subscribe(self.id);
            subscribed.inspect_err(|error| tracing::warn!("{error}")).ok()
        });
    }

    /// `process` is `None` if it had ended before the daemon could open it.
    pub fn status(&self, process: Option<&Process>) -> ExitStatus {
        if let Some(&exit) = self.exit.get() {
            return ExitStatus::Known(exit);
        }
        if process.is_some_and(|process| !process.has_ended()) {
            return ExitStatus::Pending;
        }
        let may_wait = self.seen_ended.get_or_init(Instant::now).elapsed() < PATIENCE;
        let zombie = if self.sources.zombies { zombie::exit_of(self.id) } else { None };
        let status = match (zombie, process, self.subscription.get()) {
            (Some(exit), ..) => ExitStatus::Known(exit),
            (None, Some(process), _) if self.sources.pidfds => {
                pidfd::exit_of(process.as_fd()).map_or(ExitStatus::Pending, ExitStatus::Known)
            }
            (None, _, Some(Some(subscription))) => subscription.status(may_wait),
            _ => ExitStatus::Unknown,
        };
        match status {
            ExitStatus::Known(exit) => ExitStatus::Known(*self.exit.get_or_init(|| exit)),
            ExitStatus::Pending if may_wait => ExitStatus::Pending,
            _ => ExitStatus::Unknown,
        }
    }
}

/// Decodes a status in the form that `wait` gives.
fn decode(status: i32) -> Exit {
    if libc::WIFEXITED(status) {
        Exit::Code(libc::WEXITSTATUS(status) as u8)
    } else {
        Exit::Signal(libc::WTERMSIG(status) as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn core_dump_is_not_part_of_the_signals_number() {
        let expected = [Exit::SUCCESS, Exit::Code(255), Exit::Signal(11), Exit::Signal(11)];
        assert_eq!([0, 0xff00, 11, 0x80 | 11].map(decode), expected);
    }
}
