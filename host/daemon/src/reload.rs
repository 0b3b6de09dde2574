//! Reloads the configuration file. A change is applied whole, or not at all.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hostler_api::{ConfigError, Configuration};
use hostler_core::{Event, EventDetails, awaits_restart};
use hostler_engine::accounts::Accounts;
use hostler_engine::files::require_protected_file;
use hostler_engine::polling::sleep_to_tick;
use hostler_engine::runtime::off_thread;
use hostler_engine::stamp::Stamp;
use hostler_engine::{Error, InvalidSetting};
use hostler_linux::ReadLeasedFile;
use tokio::signal::unix::Signal;

use crate::config::{ActiveConfig, Source};
use crate::daemon::Daemon;
use crate::notify;

/// A file must stay unchanged this long, because a script may write it in several steps.
const POLL_INTERVAL: Duration = Duration::from_millis(300);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(30);

enum ReloadError {
    /// It changed while it was read.
    Changing,
    /// Closing the file changes no stamp, so it is tried again at each poll.
    BeingWritten,
    /// The text is wrong on any machine, so only a change can help.
    Refused(Error),
    /// The cause may be temporary, such as a lack of descriptors or an unreachable user directory.
    Failed(Error),
}

/// All that applying a file needs.
struct Prepared {
    next: ActiveConfig,
    accounts: Accounts,
    /// New targets of notifications get the events after this one.
    last_event: u64,
}

/// When a file that has not changed is tried again.
#[derive(Clone, Copy)]
struct Retry {
    since: Instant,
    after: Duration,
    forced: bool,
}

impl From<Error> for ReloadError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub async fn follow(daemon: Daemon, mut hangup: Signal) {
    let engine = &daemon.engine;
    let (mut last, mut forced, mut being_written) = (engine.config_stamp(), false, false);
    let mut retry: Option<Retry> = None;
    loop {
        tokio::select! {
            Some(()) = hangup.recv() => {
                forced = true;
                last = Stamp::of(&engine.paths.config);
                sleep_to_tick(POLL_INTERVAL).await;
            }
            () = sleep_to_tick(POLL_INTERVAL) => {}
        }
        let stamp = Stamp::of(&engine.paths.config);
        let is_stable = std::mem::replace(&mut last, stamp) == stamp;
        let changed = stamp != engine.config_stamp();
        let due = retry.filter(|retry| !changed && retry.since.elapsed() >= retry.after);
        if !is_stable || !(forced || being_written || changed || due.is_some()) {
            continue;
        }
        forced |= due.is_some_and(|retry| retry.forced);
        retry = None;
        let shared = daemon.clone();
        match off_thread(move || prepare(&shared, stamp, forced)).await {
            Err(ReloadError::Changing) => continue,
            Err(ReloadError::BeingWritten) => {
                let problem = "another process has it open for writing";
                refuse(&daemon, stamp, &Source::empty(&engine.paths.config).error(None, problem));
                being_written = true;
                continue;
            }
            Err(ReloadError::Refused(error)) => refuse(&daemon, stamp, &error),
            Err(ReloadError::Failed(error)) => {
                refuse(&daemon, stamp, &error);
                let after = due.map_or(FIRST_RETRY, |last| (2 * last.after).min(MAX_RETRY));
                retry = Some(Retry { since: Instant::now(), after, forced });
            }
            Ok(prepared) => apply(&daemon, prepared, stamp, forced),
        }
        (forced, being_written) = (false, false);
    }
}

/// Does all that can fail or block. The fence comes last, as the one step that changes anything.
fn prepare(daemon: &Daemon, stamp: Option<Stamp>, forced: bool) -> Result<Prepared, ReloadError> {
    let (path, running) = (&daemon.engine.paths.config, daemon.config().clone());
    // A missing file is fine only if there never was one, so deleting it lifts no pin or fence.
    let never_had_one = stamp.is_none() && running.source.text.is_empty();
    let source = if never_had_one { Ok(Source::empty(path)) } else { read(path) };
    if Stamp::of(path) != stamp {
        return Err(ReloadError::Changing);
    }
    let source = source?;
    if source.text.trim().is_empty() && source.text != running.source.text && !forced {
        let problem = "it is empty\n  help: to go back to the defaults, send the daemon SIGHUP";
        return Err(ReloadError::Refused(source.error(None, problem)));
    }
    let mut config = source.parse().map_err(ReloadError::Refused)?;
    config.check_accounts().map_err(|invalid| source.locate(invalid))?;
    let status = Configuration {
        loaded: SystemTime::now(),
        error: None,
        needs_restart: config.needs_restart(&running.status.fixed),
        ..running.status
    };
    config.restore_fixed(&running.config);
    let settings = config.settings();
    let accounts = settings.accounts()?;
    let last_event = notify::starting_point(&daemon.engine, &config.notify)?;
    let fenced = daemon.engine.fence.follow(&settings);
    fenced.map_err(|error| source.locate(InvalidSetting::at(&["fence", "mode"], error)))?;
    let (config, source) = (Arc::new(config), Arc::new(source));
    let next = ActiveConfig { config, source, status, notifier: running.notifier };
    Ok(Prepared { next, accounts, last_event })
}

fn read(path: &Path) -> Result<Source, ReloadError> {
    let real = require_protected_file(path)?;
    let file = ReadLeasedFile::open(&real).map_err(Error::file("read", path))?;
    Ok(Source::read_from(file.ok_or(ReloadError::BeingWritten)?.file(), path)?)
}

/// Nothing here can fail, and no request is answered in between.
fn apply(
    daemon: &Daemon,
    Prepared { next, accounts, last_event }: Prepared,
    stamp: Option<Stamp>,
    forced: bool,
) {
    let (engine, before) = (&daemon.engine, std::mem::replace(&mut *daemon.config(), next.clone()));
    let needs_restart = next.status.needs_restart;
    awaits_restart(&needs_restart).iter().for_each(|note| tracing::warn!("{note}"));
    let mut changed = Vec::from_iter(next.source.differences(&before.source));
    if forced || !changed.is_empty() || before.status.error.is_some() {
        changed.retain(|key| !needs_restart.contains(key));
        announce(daemon, EventDetails::ConfigReloaded { changed, needs_restart });
    }
    engine.set_accounts(accounts);
    next.notifier.configure(engine, &next.config.notify, last_event);
    if next.config != before.config {
        daemon.front_ends.configure(&next.config);
        engine.configure(next.config.settings());
        engine.state().missing_policies().iter().for_each(|why| tracing::warn!("{why}"));
    }
    engine.set_config_stamp(stamp);
}

fn refuse(daemon: &Daemon, stamp: Option<Stamp>, error: &Error) {
    let line = if let Error::Config { line, .. } = error { *line } else { None };
    let error = ConfigError { line, message: error.to_string() };
    if daemon.config().status.error.replace(error.clone()).as_ref() != Some(&error) {
        tracing::warn!("the configuration stays as it was: {}", error.message);
        let reason = error.message.lines().next().unwrap_or_default().into();
        announce(daemon, EventDetails::ConfigRefused { reason });
    }
    if daemon.engine.config_stamp() != stamp {
        daemon.engine.set_config_stamp(stamp);
    }
}

fn announce(daemon: &Daemon, details: EventDetails) {
    daemon.engine.state().journal.announce(&[Event::new("the configuration", details)]);
}
