//! `hostler plugin replay`: runs a trace through the ledger with each pair of policies.

mod alibaba;
mod backlog;
mod classes;
mod file;
mod fixed_width;
mod jobs;
mod metrics;
mod number;
mod policies;
mod report;
mod rings;
mod sacct;
mod sheet;
mod simulation;
mod surroundings;
mod totals;
mod trace;
mod workload;

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use classes::ClassFlags;
use hostler_core::{Amount, Inventory, PreemptionRules, printable, span};
use hostler_daemon::Workbench;
use hostler_sandbox::{Interface, Plugin};
use metrics::Metrics;
use policies::Loader;
use report::Report;
use rings::Rings;
use trace::{GPU, Trace};
use workload::{Job, Template, Workload, WorkloadFlags, gpus};

use crate::connection::Socket;
use crate::output::{self, Format};
use crate::runtime::block_on;
use crate::{progress, workbench};

const MAX_RUNS: usize = 16;
/// Each run needs memory for every task, so no more than this many go on at once.
const MAX_THREADS: usize = 4;

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true).args(["trace", "history"])))]
pub struct Flags {
    /// The output of `sacct -P` or of `hostler jobs --all --json`, or a CSV file with the columns
    /// num_gpu, gpu_milli, creation_time, scheduled_time and deletion_time
    trace: Option<PathBuf>,
    /// Replay the jobs that have run on this node, from the running daemon
    #[arg(long)]
    history: bool,
    /// With --history, take only the jobs that ran within this time, like 7d [default: all]
    #[arg(long, value_name = "DURATION", conflicts_with = "trace")]
    #[arg(value_parser = hostler_core::duration::parse)]
    since: Option<Duration>,
    /// The ordering policy: a bundled one or a .wasm file. To compare several, use commas
    #[arg(long, value_name = "POLICY", value_delimiter = ',', default_value = "fifo,fair-share")]
    ordering: Vec<String>,
    /// The placement policy, named in the same way. Each one runs with each ordering policy
    #[arg(
        long,
        value_name = "POLICY",
        value_delimiter = ',',
        default_value = "topology,first-fit"
    )]
    placement: Vec<String>,
    #[command(flatten)]
    shape: WorkloadFlags,
    #[command(flatten)]
    classes: ClassFlags,
    #[command(flatten)]
    node: workbench::Flags,
    #[command(flatten)]
    format: Format,
}

pub fn run(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let runs = flags.ordering.len() * flags.placement.len();
    ensure!(runs <= MAX_RUNS, "those policies make {runs} pairs, and the limit is {MAX_RUNS}");
    let reading = progress::spinner("reading the trace");
    let (source, trace) = match &flags.trace {
        Some(path) => (path.display().to_string(), file::read(path)),
        None => ("this node's history".into(), block_on(jobs::fetch(socket.client(), flags.since))),
    };
    let context = || format!("cannot replay {source}");
    let mut trace = trace.with_context(context)?;
    ensure!(trace.rows > 0, "{}: it lists no jobs", context());
    flags.classes.check(&trace).with_context(context)?;
    drop(reading);
    let bench = flags.node.open()?;
    let loader = Loader { bench: &bench, flags: &flags.node };
    let (orderings, placements) = (
        flags.ordering.iter().map(|name| (name.trim(), Interface::Ordering)),
        flags.placement.iter().map(|name| (name.trim(), Interface::Placement)),
    );
    // Each policy is compiled once here, so that the runs find it in the cache.
    in_parallel(orderings.chain(placements), |(name, kind)| loader.load(name, kind).map(drop))?;

    let inventory = inventory(&bench).with_context(context)?;
    let workload =
        Workload::new(inventory, bench.queues(), &mut trace, &flags.shape, &flags.classes);
    if workload.jobs.is_empty() {
        let mut reasons = report::reasons(&trace.skipped);
        reasons.extend(trace.help.map(|help| format!("help: {help}")));
        let reasons = String::from_iter(reasons.iter().map(|it| format!("\n  {}", printable(it))));
        anyhow::bail!("{}: it has no task that can run{reasons}", context());
    }

    ensure!(
        !workload.checkpoints || workload.templates.iter().any(|it| it.preemptible),
        "{}: none of its tasks is preemptible, so --checkpoint would change nothing\n  help: name \
         a class with --preemptible",
        context()
    );

    let rings = Rings::of(&workload.inventory);
    let pairs = flags.ordering.iter().flat_map(|a| flags.placement.iter().map(move |b| (a, b)));
    let replayed = progress::percent("replaying", (runs * workload.jobs.len()) as u64);
    let runs = in_parallel(pairs, |(ordering, placement)| {
        let mut pair = loader.pair(ordering.trim(), placement.trim(), &workload)?;
        let history = simulation::replay(&workload, &mut pair, rings.as_ref(), &replayed);
        Ok(Metrics::of(&workload, &history.with_context(context)?, pair))
    })?;
    drop(replayed);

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
    let found = in_parallel(vendors.iter(), discover)?;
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

/// Lists the assumptions about the trace that could surprise the reader.
fn notes(trace: &Trace, workload: &Workload, shape: &WorkloadFlags) -> Vec<String> {
    let mut notes = trace.notes.clone();
    let mut count = |what: &str, applies: fn(&Job, &Template) -> bool| {
        let count = workload.jobs.iter().filter(|job| applies(job, workload.template(job))).count();
        notes.extend((count > 0).then(|| format!("{what}: {count}")));
    };
    count("tasks that book a share of a GPU", |_, it| it.lease.request.part.is_some());
    count("tasks that their time limit ends", |job, _| job.run_time() < job.runs);
    count("tasks that are preemptible", |_, it| it.preemptible);
    notes.extend(preemption_notes(workload));
    let mut caveats = BTreeMap::<&str, usize>::new();
    for Template { kind, jobs, .. } in &workload.templates {
        kind.caveats.iter().for_each(|caveat| *caveats.entry(caveat).or_default() += jobs);
    }
    notes.extend(caveats.iter().map(|(caveat, count)| format!("tasks {caveat}: {count}")));
    if shape.whole {
        notes.push("each share is rounded up to a whole GPU".into());
    }
    if shape.stretch != 1.0 {
        notes.push(format!("the times between arrivals are multiplied by {}", shape.stretch));
    }
    if gpus(&workload.inventory).len() > rings::MAX_GPUS {
        notes.push(format!("rings are not measured on more than {} GPUs", rings::MAX_GPUS));
    }
    notes.extend(trace.help.iter().map(|help| format!("to skip fewer rows, {help}")));
    notes
}

fn preemption_notes(workload: &Workload) -> Vec<String> {
    let priority = |it: &Template| workload.queues.get(&it.lease.terms.queue).priority;
    let preemptible = workload.templates.iter().filter(|it| it.preemptible);
    let Some(lowest) = preemptible.map(priority).min() else { return Vec::new() };
    let PreemptionRules { min_run_time, grace, .. } = workload.queues.preemption;
    let mut notes = vec![format!(
        "a preempted task has run for at least {}, keeps its GPUs for {} more, and later {}",
        span(min_run_time),
        span(grace),
        if workload.checkpoints { "resumes" } else { "starts over" }
    )];
    if workload.templates.iter().all(|it| priority(it) <= lowest) {
        notes.push("no task's queue outranks that of a preemptible task; see --priority".into());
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

/// Works on a few items at once, and begins no more after an error. The results keep their order.
fn in_parallel<T: Copy + Sync, R: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> anyhow::Result<R> + Sync,
) -> anyhow::Result<Vec<R>> {
    let (items, next) = (Vec::from_iter(items), AtomicUsize::new(0));
    let worker = || {
        let mut results = Vec::new();
        loop {
            let at = next.fetch_add(1, Ordering::Relaxed);
            let Some(&item) = items.get(at) else { return results };
            let result = work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed));
            results.push((at, result));
        }
    };
    let results = thread::scope(|scope| {
        let threads = [(); MAX_THREADS].map(|()| scope.spawn(worker));
        let join = |it: ScopedJoinHandle<'_, _>| it.join().unwrap_or_else(|p| resume_unwind(p));
        BTreeMap::from_iter(threads.into_iter().flat_map(join))
    });
    results.into_values().collect()
}
