//! `hostler plugin test`: runs a plugin in the daemon's sandbox, and checks what it answers.

mod admission;
mod discovery;
mod health;
mod log;
mod ordering;
mod partitioning;
mod placement;
mod recovery;
mod report;
mod scenario;

use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use hostler_core::and_list;
use hostler_daemon::Workbench;
use hostler_sandbox::{Interface, Plugin};
use report::{Report, Verdict};

use super::inspect;
use crate::output::{self, Format};
use crate::workbench;

#[derive(Args)]
pub struct Flags {
    /// The plugin's .wasm file
    file: PathBuf,
    /// Play these scenarios on a simulated node, in place of the general checks
    #[arg(long, value_name = "FILE", num_args = 1.., group = workbench::SIMULATED)]
    scenario: Vec<PathBuf>,
    #[command(flatten)]
    node: workbench::Flags,
    #[command(flatten)]
    format: Format,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    if !flags.scenario.is_empty() {
        return scenario::run(flags);
    }
    let source = inspect::read(&flags.file)?;
    let bench = flags.node.open()?;
    let plugin = flags.node.load(&bench, &flags.file, source)?;
    let mut report = Report::new(&plugin, flags.node.simulation());

    let (tried, log) =
        log::collect(&plugin.manifest().name, || test_all(&plugin, &bench, &mut report));
    tried?;
    let status = plugin.status();
    if !status.calls.is_empty() {
        let help = "ask for it in the manifest's [capabilities], or do without it; `environment` \
                    and policies cannot access hardware";
        let denied = status.denied.get(..1).unwrap_or_default();
        report.check("it stays within its grant", Verdict::unless(denied, help));
    }
    report.finish(status, log);

    if flags.format.json {
        output::json(&report)?;
    } else {
        output::print(&report.text()?)?;
    }
    let failed = report.failed();
    ensure!(failed.is_empty(), "{} does not conform: it failed {}", report.name, and_list(failed));
    Ok(())
}

fn test_all(plugin: &Plugin, bench: &Workbench, report: &mut Report) -> anyhow::Result<()> {
    for interface in Interface::ALL.into_iter().filter(|&interface| plugin.exports(interface)) {
        match interface {
            Interface::Discovery => discovery::test(plugin, &bench.hardware, report),
            Interface::Placement => placement::test(plugin, bench, report)?,
            Interface::Health => health::test(plugin, bench, report)?,
            Interface::Recovery => recovery::test(plugin, bench, report)?,
            Interface::LeaseCleanUp => recovery::test_clean_up(plugin, report),
            Interface::Partitioning => partitioning::test(plugin, bench, report),
            Interface::Ordering => ordering::test(plugin, bench, report)?,
            Interface::Admission => admission::test(plugin, bench, report)?,
        }
    }
    Ok(())
}
