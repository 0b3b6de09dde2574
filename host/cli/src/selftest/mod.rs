//! `hostler selftest`: checks Hostler against this node's real hardware and the vendors' tools.
//!
//! Whatever can hang in a driver runs in a child process, which is given a deadline.

mod all_nodes;
mod amd;
mod bandwidth;
mod comparison;
mod config;
mod files;
mod idle;
mod job;
mod leases;
mod listings;
mod nvidia;
mod owners;
mod rdma;
mod report;
mod session;
mod tool;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use files::Files;
use hostler_api::{Plugin, PluginState};
use job::Job;
use report::{Checked, Outcome, Report, Verdict, fail, skip};
use session::Session;

use crate::output;
use crate::private_daemon::{self, PrivateDaemon};
use crate::runtime::{block_on, interruption};

/// The subcommand under which the self-test starts this program again.
pub const WORKER: &str = "selftest-worker";
const INTERRUPTED: u8 = 130;

#[derive(Args)]
#[command(
    after_help = "The exit code is 0 if devices were checked and no check failed, 1 if a check \
                  failed, 2 for a wrong flag, 3 if nothing could be checked, and 130 if the test \
                  was interrupted."
)]
pub struct Flags {
    /// The folder for the report and the capture [default: the current folder, if it is writable]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Lease only this device, by index or PCI address; repeat it or use commas
    #[arg(long, value_name = "DEVICE", value_delimiter = ',')]
    device: Vec<String>,
    /// How long one step may take; starting a driver may take six times as long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = timeout)]
    timeout: Duration,
    /// The configuration file that says how devices are found [default: the daemon's, if there is
    /// one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Simulate the hardware, as `hostler daemon` does; the result then says nothing about this
    /// node
    #[arg(long, value_name = "NODE")]
    simulate: Option<OsString>,
    /// Print and save the report as JSON
    #[arg(long)]
    json: bool,
}

fn timeout(text: &str) -> Result<Duration, String> {
    let time = hostler_core::duration::parse(text).map_err(|error| error.to_string())?;
    let is_sensible = (Duration::from_secs(1)..=Duration::from_secs(3600)).contains(&time);
    is_sensible.then_some(time).ok_or("expected a duration from 1s to 1h".into())
}

#[derive(Subcommand)]
pub enum Worker {
    Job,
    #[command(flatten)]
    Nvidia(nvidia::Worker),
}

pub fn run_worker(worker: Worker) -> anyhow::Result<()> {
    match worker {
        Worker::Job => job::serve(),
        Worker::Nvidia(worker) => nvidia::run_worker(worker),
    }
}

pub fn run(flags: &Flags, socket: Option<&Path>) -> ExitCode {
    ExitCode::from(block_on(test_and_clean_up(flags, socket)).unwrap_or_else(|error| {
        output::error(&error);
        Verdict::Inconclusive.exit_code()
    }))
}

async fn test_and_clean_up(flags: &Flags, socket: Option<&Path>) -> anyhow::Result<u8> {
    let interrupted = interruption()?;
    let files = Files::choose(flags.output.as_deref())?;
    let scratch = private_daemon::scratch_folder("hostler-selftest-")?;
    let (mut report, mut daemon) = (Report::new(!flags.json), None);
    let tested = tokio::select! {
        tested = test(flags, socket, scratch.path(), &mut report, &mut daemon) => Some(tested),
        () = interrupted => None,
    };
    if let Some(daemon) = daemon
        && let Err(error) = daemon.stop(flags.timeout).await
    {
        report.add(None, "clean-up", Err(error.into()));
    }
    let Some(tested) = tested else {
        output::note("interrupted, so there is no result");
        return Ok(INTERRUPTED);
    };
    let capture = tested?;
    let text = report.finish()?;
    let mut written =
        vec![files.write(if flags.json { "report.json" } else { "report.txt" }, &text)?];
    written.extend(capture.map(|capture| files.write("capture.json", &capture)).transpose()?);
    written.iter().for_each(|file| output::note(format!("wrote {}", file.display())));
    output::note("names, serial numbers and network addresses are left out, for safe sharing");
    if let Some(drop_in) = bandwidth::drop_in(report.bandwidth()) {
        output::note(format!(
            "also wrote {}, which names the devices by their ids; to have placement use it, \
             install it as conf.d/bandwidth.toml",
            files.write("bandwidth.toml", &drop_in)?.display()
        ));
    }
    Ok(report.verdict().exit_code())
}

/// Gives the capture, if one could be made.
async fn test(
    flags: &Flags,
    socket: Option<&Path>,
    scratch: &Path,
    report: &mut Report,
    daemon: &mut Option<PrivateDaemon>,
) -> anyhow::Result<Option<String>> {
    let mut session = Session::find(flags, socket, scratch, report).await?;
    if session.in_maintenance {
        let why = "the node is in maintenance, so nothing may open its devices";
        session.report.add(None, "devices", skip(why));
        return Ok(None);
    }
    // The driver's start is timed first, because the daemon then keeps it running.
    let began = Instant::now();
    let start = nvidia::time_start(&session).await;
    if let Err(error) = &start
        && began.elapsed() >= session.start_timeout()
    {
        // A daemon and a capture would each wait as long again.
        session.report.add(Some(nvidia::PLUGIN), "start-time", Err(error.clone()));
        session.report.add(None, "devices", skip("the driver does not start"));
        return Ok(None);
    }
    let started = session.start(daemon, began.elapsed()).await;
    let nvidia = match started {
        Ok(()) => Some(nvidia::compare(&mut session, start).await),
        Err(error) => {
            session.report.add(None, "daemon", Err(error.into()));
            None
        }
    };
    if let Some(nvidia) = &nvidia {
        amd::compare(&mut session).await;
        rdma::compare(&mut session).await;
        listings::compare(&mut session).await;
        skip_other_vendors(&mut session);
        let before = session.client.plugins().await.map_err(Into::into);
        let has_leased = lease_each_kind(&mut session, nvidia).await;
        let outcome = match check_plugins(&mut session, before).await {
            Ok(_) if !has_leased => skip("it needs a lease"),
            outcome => outcome,
        };
        session.report.add(None, "plugins", outcome);
    }
    let (capture, outcome) = match session.capture().await {
        Ok((text, outcome)) => (Ok(text), outcome),
        Err(error) => (Err(error.clone()), Err(error)),
    };
    if let Some(nvidia) = &nvidia {
        nvidia::check_capture(&mut session, nvidia, &capture);
    }
    session.report.add(None, "capture", outcome);
    Ok(capture.ok())
}

fn skip_other_vendors(session: &mut Session) {
    let mut plugins = Vec::from_iter(session.status().devices.iter().map(|it| it.plugin.clone()));
    plugins.dedup();
    plugins.retain(|it| ![nvidia::PLUGIN, amd::PLUGIN, rdma::PLUGIN].contains(&it.as_str()));
    plugins.retain(|it| listings::VENDORS.iter().all(|vendor| vendor.plugin != it));
    for plugin in plugins {
        session.report.add(Some(&plugin), "discovery", skip("no tool is known to compare it with"));
    }
}

/// Tells whether any job got a device.
async fn lease_each_kind(session: &mut Session<'_>, nvidia: &nvidia::Baseline) -> bool {
    let kinds = idle::kinds(session.status());
    if kinds.is_empty() {
        session.report.add(None, "lease", skip("Hostler finds no device on this node"));
        return false;
    }
    let mut has_leased = false;
    let mut outsider = Job::start(session, None).await;
    for kind in kinds {
        let is_nvidia = kind.plugin == nvidia::PLUGIN;
        let reason_to_skip =
            |device: &_| if is_nvidia { nvidia.reason_to_skip(device) } else { None };
        let Some(mut leased) = leases::begin(session, &kind, reason_to_skip).await else {
            let mut names = leases::UNDER_LEASE.to_vec();
            if is_nvidia {
                names.extend(nvidia::UNDER_LEASE.into_iter().chain([nvidia::MEMORY_CAP]));
            }
            for name in names {
                session.report.add(Some(&kind.plugin), name, skip("it needs a lease"));
            }
            continue;
        };
        has_leased = true;
        leases::check_denial(session, &mut leased, &mut outsider).await;
        if is_nvidia {
            nvidia::check_job(session, nvidia, &mut leased, &mut outsider).await;
        }
        let device = leased.device.clone();
        leases::end(session, leased).await;
        if is_nvidia {
            nvidia::check_memory_cap(session, &device).await;
        }
    }
    nvidia::check_bandwidth(session, nvidia).await;
    bandwidth::skip_other_vendors(session);
    amd::check_spare_cards(session, &mut outsider).await;
    for vendor in listings::VENDORS {
        all_nodes::check(session, vendor.plugin, &mut outsider).await;
    }
    if let Ok(outsider) = outsider {
        outsider.finish().await;
    }
    has_leased
}

/// The daemon falls back when a plugin's call fails, so the other checks may not show the failure.
async fn check_plugins(session: &mut Session<'_>, before: Checked<Vec<Plugin>>) -> Outcome {
    let (before, now) = (before?, session.client.plugins().await?);
    let failures = |plugin: &Plugin| plugin.calls.iter().map(|calls| calls.failures).sum::<u64>();
    let problem = |plugin: &Plugin| {
        let earlier = before.iter().find(|it| it.name == plugin.name).map_or(0, failures);
        let how = match (failures(plugin).saturating_sub(earlier), plugin.state) {
            (count @ 1.., _) => format!("failed in {count} of its calls"),
            (0, PluginState::Quarantined) => "has failed so often that it is not called".into(),
            // On an installed daemon, the failed call may have been for somebody else's job long
            // ago.
            (0, PluginState::Failing) if session.is_private => "failed in its last call".into(),
            (0, _) => return None,
        };
        let error = plugin.error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        Some(format!("plugin {} {how}{error}", plugin.name))
    };
    match Vec::from_iter(now.iter().filter_map(problem)) {
        problems if problems.is_empty() => Ok("no plugin call failed during the test".into()),
        problems => fail(problems.join("; ")),
    }
}
