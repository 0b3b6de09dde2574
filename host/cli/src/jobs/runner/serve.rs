//! The runner's process. It starts the jobs that the daemon names, reports how they exit, and ends
//! when its user has no submitted job left.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use hostler_api::{Error, FinishedSubmission, Launch, LaunchExit, RunnerReport, WorkRequest};
use hostler_core::{Exit, JobId, LeaseId};
use tokio::sync::{Notify, mpsc};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::launch::LAUNCH_WORKER;
use super::link::Link;
use super::settings::lift_soft_limits;
use super::shutdown::{Shutdown, is_being_stopped};
use super::spool::Spool;
use crate::connection::Socket;
use crate::jobs::notify::Notice;
use crate::jobs::reference::find;
use crate::output::{self, note};
use crate::runtime::{block_on, interruption};

/// What the runner prints, and then closes its output, once the daemon knows it.
pub const READY: &str = "ready";
const LONG_POLL: Duration = Duration::from_secs(120);
/// How long the runner waits after a refusal, as when the daemon's disk is full.
const RETRY: Duration = Duration::from_secs(1);
/// An exit that the daemon has not heard of after this long is saved in a file.
const SAVE_AFTER: Duration = Duration::from_millis(200);
/// A report must fit in a request's body.
const REPORTED_AT_ONCE: usize = 64;

enum Occasion {
    Started(Launch),
    Finished(FinishedSubmission),
}

struct Runner {
    spool: Spool,
    socket: Socket,
    /// The leases that have a process of this runner's, until the daemon has heard of its exit.
    launched: RefCell<BTreeMap<LeaseId, LaunchExit>>,
    /// The finished submissions, until the daemon has heard that they are closed.
    closing: RefCell<BTreeSet<JobId>>,
    unreported: RefCell<RunnerReport>,
    has_news: Notify,
    has_reported: Notify,
}

pub fn serve(spool: Spool, socket: &Socket) -> anyhow::Result<()> {
    detach()?;
    let runner = Rc::new(Runner {
        spool,
        socket: Socket::at(socket.path()),
        launched: RefCell::default(),
        closing: RefCell::default(),
        unreported: RefCell::default(),
        has_news: Notify::new(),
        has_reported: Notify::new(),
    });
    block_on(LocalSet::new().run_until(async {
        // Catching these also gives the jobs the default actions, whatever the submitter ignored.
        let interrupted = interruption()?;
        tokio::select! {
            biased;
            () = interrupted => runner.report_shutdown().await,
            failed = runner.report() => failed,
            done = runner.work() => done,
        }
    }))
}

/// Lets go of the submitter's terminal, folder and open files.
fn detach() -> anyhow::Result<()> {
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    lift_soft_limits();
    let open = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<i32> = open.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // One of them was the listing's own, and is closed already.
        let _ = nix::unistd::close(descriptor);
    }
    Ok(())
}

impl Runner {
    fn daemon(&self) -> Link {
        Link::new(&self.socket, &self.spool)
    }

    async fn work(self: &Rc<Self>) -> anyhow::Result<()> {
        let (occasions, pending) = mpsc::unbounded_channel();
        spawn_local(self.clone().notify_all(pending));
        let (mut daemon, mut is_first) = (self.daemon(), true);
        let (mut announced, mut shutdown) = (BTreeSet::new(), Shutdown::default());
        // The daemon waits for these before it judges the jobs of an earlier runner.
        for exits in self.spool.saved_exits().chunks(REPORTED_AT_ONCE) {
            let report = RunnerReport { exits: exits.into(), closed: Vec::new() };
            daemon.send(async |client| client.report(&report).await).await?;
        }
        loop {
            let request = WorkRequest {
                runner: self.spool.runner(),
                take_over: is_first,
                launched: self.launched.borrow().keys().copied().collect(),
                closing: self.closing.borrow().iter().copied().collect(),
                timeout_ms: if is_first { 0 } else { LONG_POLL.as_millis() as u64 },
            };
            let work = match daemon.send(async |client| client.work(&request).await).await {
                Ok(work) => work,
                Err(error) if is_first => return Err(error.into()),
                Err(error) => {
                    pause_after(error).await?;
                    continue;
                }
            };
            if std::mem::take(&mut is_first) {
                output::print(READY)?;
                std::io::Write::flush(&mut std::io::stdout())?;
                nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
            }
            if !work.launches.is_empty() && shutdown.has_begun() {
                sleep(RETRY).await;
                continue;
            }
            for launch in work.launches {
                self.launch(&launch);
                if launch.first && announced.insert(launch.submission) {
                    occasions.send(Occasion::Started(launch))?;
                }
            }
            for finished in work.finished {
                announced.remove(&finished.id);
                self.closing.borrow_mut().insert(finished.id);
                occasions.send(Occasion::Finished(finished))?;
            }
            if work.done {
                break;
            }
        }
        while !self.launched.borrow().is_empty() || !self.closing.borrow().is_empty() {
            self.has_reported.notified().await;
        }
        let runners = daemon.send(async |client| client.runners().await).await?;
        if runners.iter().all(|it| it.runner != self.spool.runner()) {
            self.spool.remove_abandoned();
        }
        Ok(())
    }

    fn launch(self: &Rc<Self>, launch: &Launch) {
        let spawn = || {
            // This is the runner's own program, even after an upgrade has replaced the file.
            let mut command = Command::new("/proc/self/exe");
            command
                .arg0("hostler")
                .arg(LAUNCH_WORKER)
                .arg(self.socket.path())
                .arg(&self.spool.folder);
            command.arg(serde_json::to_string(launch)?).stdin(Stdio::null());
            tokio::process::Command::from(command).spawn()
        };
        let (this, child) = (self.clone(), spawn());
        let pid = child.as_ref().ok().and_then(|child| child.id()).unwrap_or(0);
        let Launch { job, lease, .. } = *launch;
        let mut report = LaunchExit { job, lease, pid, exit: None, error: None, shutdown: false };
        self.launched.borrow_mut().insert(lease, report.clone());
        spawn_local(async move {
            match child {
                Ok(mut child) => {
                    let byte = |number: Option<i32>| number?.try_into().ok();
                    let status = child.wait().await.ok();
                    report.exit =
                        status.and_then(|it| Exit::of(byte(it.code()), byte(it.signal())));
                }
                Err(error) => {
                    report.error = Some(format!("its runner cannot start a process: {error}"));
                    // A shortage of processes or memory should not fail a whole array in a moment.
                    sleep(RETRY).await;
                }
            }
            this.unreported.borrow_mut().exits.push(report.clone());
            this.has_news.notify_one();
            sleep(SAVE_AFTER).await;
            if let Some(unheard) = this.launched.borrow_mut().get_mut(&lease) {
                unheard.exit = report.exit;
                this.spool.save_exit(&report).unwrap_or_else(|error| log(&format!("{error:#}")));
            }
        });
    }

    /// When systemd stops the runner, the jobs get SIGTERM too. One that then exits with 0 has not succeeded.
    async fn report_shutdown(&self) -> anyhow::Result<()> {
        let launched = self.launched.take().into_values().filter(|it| it.exit.is_none());
        let exits = Vec::from_iter(launched.map(|it| LaunchExit { shutdown: true, ..it }));
        if exits.is_empty() || !is_being_stopped() {
            return Ok(());
        }
        for exits in exits.chunks(REPORTED_AT_ONCE) {
            let report = RunnerReport { exits: exits.into(), closed: Vec::new() };
            // Without a daemon, the jobs count as ended by the reboot.
            timeout(RETRY * 5, self.socket.client().report(&report)).await??;
        }
        Ok(())
    }

    async fn report(&self) -> anyhow::Result<()> {
        let mut daemon = self.daemon();
        loop {
            let report = {
                let RunnerReport { exits, closed } = &mut *self.unreported.borrow_mut();
                let exits = exits.split_off(exits.len().saturating_sub(REPORTED_AT_ONCE));
                RunnerReport { exits, closed: std::mem::take(closed) }
            };
            if report.exits.is_empty() && report.closed.is_empty() {
                self.has_news.notified().await;
                continue;
            }
            while let Err(error) = daemon.send(async |client| client.report(&report).await).await {
                pause_after(error).await?;
            }
            self.launched
                .borrow_mut()
                .retain(|&id, _| report.exits.iter().all(|it| it.lease != id));
            self.closing.borrow_mut().retain(|id| !report.closed.contains(id));
            self.has_reported.notify_one();
        }
    }

    /// Takes one occasion at a time, so that a user hears of a start before the end.
    async fn notify_all(self: Rc<Self>, mut occasions: mpsc::UnboundedReceiver<Occasion>) {
        while let Some(occasion) = occasions.recv().await {
            if let Err(error) = self.notify(&occasion).await {
                log(&format!("{error:#}"));
            }
            if let Occasion::Finished(FinishedSubmission { id, key, .. }) = occasion {
                self.spool.remove(&key);
                self.unreported.borrow_mut().closed.push(id);
                self.has_news.notify_one();
            }
        }
    }

    async fn notify(&self, occasion: &Occasion) -> anyhow::Result<()> {
        let (Occasion::Started(Launch { key, .. })
        | Occasion::Finished(FinishedSubmission { key, .. })) = occasion;
        // Without the file, the user has been told already, or the job has failed for the lack of it.
        let Ok(spooled) = self.spool.read(key) else { return Ok(()) };
        let Some(notifier) = &spooled.notify else { return Ok(()) };
        let notice = match occasion {
            Occasion::Started(launch) => Notice::start(launch.submission, &spooled.name),
            Occasion::Finished(FinishedSubmission { id, progress, .. }) => {
                let job = self.daemon().send(async |client| find(client, *id).await).await?;
                Notice::end(*id, &spooled.name, progress, job.as_ref())
            }
        };
        let prepare = |command: &mut Command| {
            spooled.settings.give_environment(command);
            // The job may have failed because its folder is gone, which its user should still hear.
            if std::path::Path::new(&spooled.settings.folder).is_dir() {
                command.current_dir(&spooled.settings.folder);
            }
        };
        notifier.send(&notice, prepare).await
    }
}

/// Waits after a refusal, and fails after any other error.
async fn pause_after(error: Error) -> Result<(), Error> {
    let Error::Refused(refusal) = error else { return Err(error) };
    log(&refusal.error);
    sleep(RETRY).await;
    Ok(())
}

fn log(text: &str) {
    note(format!("{}: {text}", humantime::format_rfc3339_seconds(SystemTime::now())));
}
