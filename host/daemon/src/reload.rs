//! Reloads the configuration files. A change is applied whole, or not at all.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_api::ConfigError;
use hostler_core::{Event, EventDetails, awaits_restart};
use hostler_engine::accounts::Accounts;
use hostler_engine::files::require_protected_file;
use hostler_engine::polling::sleep_to_tick;
use hostler_engine::runtime::off_thread;
use hostler_engine::stamp::Stamp;
use hostler_engine::{Error, InvalidSetting};
use hostler_linux::ReadLeasedFile;
use tokio::signal::unix::Signal;

use crate::config::{ActiveConfig, ConfigFiles, Source, drop_ins};
use crate::daemon::Daemon;
use crate::notify;

/// A file must stay unchanged this long, because a script may write it in several steps.
const POLL_INTERVAL: Duration = Duration::from_millis(300);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(30);

enum ReloadError {
    /// A file changed while they were read.
    Changing,
    /// Closing the file changes no stamp, so it is tried again at each poll.
    BeingWritten(PathBuf),
    /// The text is wrong on any machine, so only a change can help.
    Refused(Error),
    /// The cause may be temporary, such as a lack of descriptors or an unreachable user directory.
    Failed(Error),
}

/// All that applying a file needs.
struct Prepared {
    next: ActiveConfig,
    accounts: Accounts,
    /// The keys whose values differ from those in force.
    changed: Vec<String>,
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
                last = daemon.config_stamp();
                sleep_to_tick(POLL_INTERVAL).await;
            }
            () = sleep_to_tick(POLL_INTERVAL) => {}
        }
        let stamp = daemon.config_stamp();
        let is_stable = std::mem::replace(&mut last, stamp) == stamp && stamp.is_some();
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
            Err(ReloadError::BeingWritten(file)) => {
                let problem = "another process has it open for writing";
                refuse(&daemon, stamp, &Source::empty(&file).error(None, problem));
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
    let files = read_all(path, &running.files);
    if daemon.config_stamp() != stamp {
        return Err(ReloadError::Changing);
    }
    let files = files?;
    if !forced {
        require_none_emptied(&files, &running.files).map_err(ReloadError::Refused)?;
    }
    let mut config = files.parse().map_err(ReloadError::Refused)?;
    config.check_accounts().map_err(|invalid| files.locate(invalid))?;
    let needs_restart = config.needs_restart(&running.status.fixed);
    let status = files.status(running.status.fixed, needs_restart);
    let changed = Vec::from_iter(files.differences(&running.files));
    config.restore_fixed(&running.config);
    let settings = config.settings();
    let accounts = settings.accounts()?;
    let last_event = notify::starting_point(&daemon.engine, &config.notify)?;
    let fenced = daemon.engine.fence.follow(&settings);
    fenced.map_err(|error| files.locate(InvalidSetting::at(&["fence", "mode"], error)))?;
    let (config, files) = (Arc::new(config), Arc::new(files));
    let next = ActiveConfig { config, files, status, notifier: running.notifier };
    Ok(Prepared { next, accounts, changed, last_event })
}

fn read_all(path: &Path, running: &ConfigFiles) -> Result<ConfigFiles, ReloadError> {
    // A missing main file is fine only if there never was one, so deleting it lifts no pin or
    // fence. A drop-in may go, because that is how a package is removed.
    let main = if !path.exists() && running.main.text.is_empty() {
        Source::empty(path)
    } else {
        read(&require_protected_file(path)?, path)?
    };
    let mut files = ConfigFiles::new(main, drop_ins::folder_of(path));
    for file in files.list()? {
        file.require_protected()?;
        files.add(read(&file.content, &file.path)?).map_err(ReloadError::Refused)?;
    }
    Ok(files)
}

/// Reads `file`, and calls it `path`.
fn read(file: &Path, path: &Path) -> Result<Source, ReloadError> {
    let file = ReadLeasedFile::open(file).map_err(Error::file("read", path))?;
    let file = file.ok_or_else(|| ReloadError::BeingWritten(path.into()))?;
    Ok(Source::read_from(file.file(), path)?)
}

/// A file that has become empty is more often half written than meant to be so.
fn require_none_emptied(files: &ConfigFiles, running: &ConfigFiles) -> Result<(), Error> {
    let had_text = |path: &Path| running.sources().any(|old| old.path == path && !old.is_blank());
    if files.main.is_blank() && !running.main.is_blank() {
        let problem = "it is empty\n  help: to go back to the defaults, send the daemon SIGHUP";
        return Err(files.main.error(None, problem));
    }
    let problem = "it is empty\n  help: delete the file, or send the daemon SIGHUP";
    let emptied = files.drop_ins.iter().find(|new| new.is_blank() && had_text(&new.path));
    emptied.map_or(Ok(()), |file| Err(file.error(None, problem)))
}

/// Nothing here can fail, and no request is answered in between.
fn apply(
    daemon: &Daemon,
    Prepared { next, accounts, mut changed, last_event }: Prepared,
    stamp: Option<Stamp>,
    forced: bool,
) {
    let (engine, before) = (&daemon.engine, std::mem::replace(&mut *daemon.config(), next.clone()));
    let needs_restart = next.status.needs_restart;
    awaits_restart(&needs_restart).iter().for_each(|note| tracing::warn!("{note}"));
    if forced || !changed.is_empty() || before.status.error.is_some() {
        changed.retain(|key| !needs_restart.contains(key));
        announce(daemon, EventDetails::ConfigReloaded { changed, needs_restart });
    }
    engine.set_accounts(accounts);
    next.notifier.configure(engine, &next.config.notify, last_event);
    if next.config != before.config {
        daemon.front_ends.configure(&next.config);
        engine.configure(next.config.settings());
        daemon.log_missing_policies();
    }
    engine.set_config_stamp(stamp);
}

fn refuse(daemon: &Daemon, stamp: Option<Stamp>, error: &Error) {
    let (file, line) = match error {
        Error::Config { path, line, .. } => (Some(path.to_string_lossy().into()), *line),
        Error::File { path, .. } => (Some(path.to_string_lossy().into()), None),
        Error::Unprotected { path, .. } => (Some(path.clone()), None),
        _ => (None, None),
    };
    let error = ConfigError { file, line, message: error.to_string() };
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
