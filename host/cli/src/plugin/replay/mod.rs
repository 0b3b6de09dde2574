//! `hostler plugin replay`: runs a trace through the ledger with each pair of policies.

mod clock;
mod metrics;
mod number;
mod policies;
mod report;
mod rings;
mod sheet;
mod trace;
mod workload;

use std::path::PathBuf;
use std::{panic, thread};

use anyhow::{Context, ensure};
use clap::Args;
use hostler_core::{Amount, Inventory, printable};
use hostler_daemon::Workbench;
use hostler_sandbox::{Interface, Plugin};

use crate::{Format, output, workbench};
use metrics::Metrics;
use policies::Loader;
use report::Report;
use rings::Rings;
use trace::Trace;
use workload::{GPU, Job, Shape, Workload, gpus};

const MOST_RUNS: usize = 16;

#[derive(Args)]
pub struct Flags {
    /// A CSV file with the columns num_gpu, gpu_milli, creation_time, scheduled_time and
    /// deletion_time
    trace: PathBuf,
    /// A bundled ordering policy or a .wasm file; repeat it or use commas
    #[arg(long, value_name = "POLICY", value_delimiter = ',', default_value = "fifo,fair-share")]
    ordering: Vec<String>,
    /// The same for placement. Each runs with each ordering
    #[arg(
        long,
        value_name = "POLICY",
        value_delimiter = ',',
        default_value = "topology,first-fit"
    )]
    placement: Vec<String>,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    node: workbench::Flags,
    #[command(flatten)]
    format: Format,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let runs = flags.ordering.len() * flags.placement.len();
    ensure!(runs <= MOST_RUNS, "those policies make {runs} pairs, and the limit is {MOST_RUNS}");
    let cannot = || format!("cannot replay {}", flags.trace.display());
    let mut trace = Trace::read(&flags.trace).with_context(cannot)?;
    let bench = flags.node.open()?;
    let loader = Loader { bench: &bench, flags: &flags.node };
    let (orderings, placements) = (
        flags.ordering.iter().map(|name| (name.trim(), Interface::Ordering)),
        flags.placement.iter().map(|name| (name.trim(), Interface::Placement)),
    );
    // So that each is compiled once, and the runs find it in the cache.
    side_by_side(orderings.chain(placements), |(name, kind)| loader.load(name, kind).map(drop))?;

    let inventory = inventory(&bench).with_context(cannot)?;
    let workload =
        Workload::new(inventory, bench.queues(), &trace.tasks, &flags.shape, &mut trace.skipped);
    if workload.jobs.is_empty() {
        let reasons = report::reasons(&trace.skipped);
        let reasons = String::from_iter(reasons.iter().map(|it| format!("\n  {}", printable(it))));
        anyhow::bail!("{}: it has no task that can run{reasons}", cannot());
    }

    let rings = Rings::of(&workload.inventory);
    let pairs = flags.ordering.iter().flat_map(|a| flags.placement.iter().map(move |b| (a, b)));
    let runs = side_by_side(pairs, |(ordering, placement)| {
        let mut pair = loader.pair(ordering.trim(), placement.trim())?;
        let history = clock::replay(&workload, &mut pair)?;
        Ok(Metrics::of(&workload, &history, rings.as_ref(), pair))
    })?;

    let report = Report {
        simulation: flags.node.simulation(),
        gpus: gpus(&workload.inventory).len(),
        rows: trace.rows,
        jobs: workload.jobs.len(),
        notes: notes(&trace, &workload, &flags.shape),
        skipped: trace.skipped,
        users_from: trace.users_from,
        runs,
    };
    if flags.format.json { output::json(&report) } else { output::print(&report.text()?) }?;
    report.runs.iter().for_each(warn_of_failures);
    Ok(())
}

fn inventory(bench: &Workbench) -> anyhow::Result<Inventory> {
    let discover = |vendor: &Plugin| {
        let found = vendor.discoverer(bench.hardware.clone()).map(|mut it| it.discover());
        Ok(found.transpose()?.unwrap_or_default())
    };
    let vendors = bench.bundled_vendors()?;
    let found = side_by_side(vendors.iter(), discover)?;
    let names = vendors.iter().map(|vendor| vendor.manifest().name.as_str());
    let mut inventory = Inventory::join(names.zip(&found));
    bench.annotate(&mut inventory);
    let gpus = gpus(&inventory);
    ensure!(
        !gpus.is_empty(),
        "this node has no GPUs; name one that has, like --simulate dgx1-v100"
    );
    // Sharing is off by default, which would refuse much of a trace.
    if !gpus.iter().any(|&at| inventory.is_shareable(at)) {
        inventory.share(Some(GPU), Amount(1));
    }
    Ok(inventory)
}

/// How the trace was taken, where a reader might think otherwise.
fn notes(trace: &Trace, workload: &Workload, shape: &Shape) -> Vec<String> {
    let mut notes = Vec::new();
    match trace.users_from {
        Some("user") => {}
        Some(column) => notes.push(format!("there is no user column, so each {column} is a user")),
        None => notes.push("there is no user or qos column, so all tasks are one user's".into()),
    }
    let mut count = |what: &str, applies: fn(&Job) -> bool| {
        let count = workload.jobs.iter().filter(|job| applies(job)).count();
        notes.extend((count > 0).then(|| format!("{what}: {count}")));
    };
    count("tasks that book a share of a GPU", |job| job.lease.request.part.is_some());
    count("tasks that their time limit ends", |job| job.outlasts_its_limit);
    count("tasks whose gpu_spec is ignored", |job| job.names_a_model);
    if shape.whole {
        notes.push("each share is rounded up to a whole GPU".into());
    }
    if shape.stretch != 1.0 {
        notes.push(format!("the times between arrivals are multiplied by {}", shape.stretch));
    }
    if gpus(&workload.inventory).len() > rings::MOST_GPUS {
        notes.push(format!("rings are not measured on more than {} GPUs", rings::MOST_GPUS));
    }
    notes
}

fn warn_of_failures(run: &Metrics) {
    let Metrics { ordering, placement, .. } = run;
    let roles =
        [(ordering, placement, "oldest request"), (placement, ordering, "first free devices")];
    for (own, partner, fallback) in roles {
        if let Some(first) = &own.first_failure {
            output::warning(&printable(&format!(
                "{} failed {} of {} calls beside {}, and the host took the {fallback}; first: {first}",
                own.policy, own.failures, own.calls, partner.policy
            )));
        }
    }
}

/// Works on each item on a thread of its own.
fn side_by_side<T: Send, R: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> anyhow::Result<R> + Sync,
) -> anyhow::Result<Vec<R>> {
    let work = &work;
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.map(|item| scope.spawn(move || work(item))));
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|p| panic::resume_unwind(p)))
            .collect()
    })
}
