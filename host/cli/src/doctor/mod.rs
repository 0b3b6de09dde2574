//! `hostler doctor`: what is wrong with this node, and what to do about it.

mod bookings;
mod bypasses;
mod daemon;
mod devices;
mod isolation;

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use hostler_api::Client;
use serde::Serialize;

use crate::output::{self, one_line};
use crate::screen::{BAD, GOOD, PLAIN, Screen, WARN};

/// The limit for each step, so that a health script gets an answer even if the daemon hangs.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Args)]
#[command(
    after_help = "The exit code is 1 if an error makes the node unfit for jobs, and 0 otherwise."
)]
pub struct Flags {
    /// Exit with 1 for warnings too
    #[arg(long)]
    strict: bool,
    /// Print only warnings and errors
    #[arg(long, short)]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Nothing is wrong, but something could be improved.
    Note,
    Warning,
    /// The node is not fit for jobs.
    Error,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    check: &'static str,
    text: String,
    remedy: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, text: impl Into<String>) {
        self.0.push(Finding { level: Level::Ok, check, text: text.into(), remedy: None });
    }

    /// Every finding other than `Ok` has a remedy.
    fn add(
        &mut self,
        level: Level,
        check: &'static str,
        text: impl Into<String>,
        remedy: impl Into<String>,
    ) {
        self.0.push(Finding { level, check, text: text.into(), remedy: Some(remedy.into()) });
    }
}

pub async fn doctor(socket: &Path, flags: Flags) -> anyhow::Result<()> {
    let mut findings = Findings::default();
    let mut client = Client::new(socket).with_timeout(TIMEOUT);
    isolation::kernel(&mut findings);
    match async { anyhow::Ok((client.status().await?, client.plugins().await?)) }.await {
        Ok((status, plugins)) => {
            daemon::check(&mut findings, &status, &plugins);
            isolation::check(&mut findings, &status, socket).await;
            devices::check(&mut findings, &status);
            bookings::check(&mut findings, &status);
            bypasses::check(&mut findings, Some(&status));
            daemon::other_notes(&mut findings, &status);
        }
        Err(error) => {
            let text = error.to_string().lines().next().unwrap_or_default().to_owned();
            let remedy =
                "start or restart the daemon and read its log, or name its socket with --socket";
            findings.add(Level::Error, "daemon", text, remedy);
            bypasses::check(&mut findings, None);
        }
    }
    let Findings(mut findings) = findings;
    let failing = if flags.strict { Level::Warning } else { Level::Error };
    let failures = findings.iter().filter(|finding| finding.level >= failing).count();
    findings.retain(|finding| !flags.quiet || finding.level >= Level::Warning);
    if flags.json {
        output::json(&findings)?;
    } else {
        let screen = Screen::of_stdout();
        output::print(&String::from_iter(findings.iter().map(|finding| show(finding, screen))))?;
    }
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}

/// Only the first line of an error starts with `ERROR`, since health checkers look for that.
fn show(Finding { level, check, text, remedy }: &Finding, screen: Screen) -> String {
    let (word, style) = match level {
        Level::Ok => ("ok", GOOD),
        Level::Note => ("note", PLAIN),
        Level::Warning => ("WARN", WARN),
        Level::Error => ("ERROR", BAD),
    };
    let mut shown = screen.labelled(word, style, &format!("{check}: {}", one_line(text)));
    let indent = Screen::LABEL_INDENT;
    shown.extend(remedy.iter().map(|it| screen.indented(&format!("{indent}help: {it}"), indent)));
    shown
}
