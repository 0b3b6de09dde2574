//! What admission adds to a lease: gathering the facts, the call, and applying its answer.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use hostler_core::{
    Applicant, ApplicationKind, Lease, LeaseId, Ledger, Queues, Request, Terms, User,
};
use hostler_sandbox::Admitter;

use crate::fixture::{Fixture, inventory};

const REQUESTS: usize = 20_000;
/// 23:00 in UTC.
const NIGHT: Duration = Duration::from_hours(23);

pub fn run() -> Result<()> {
    let fixture = Fixture::new()?;
    let mut ledger = Ledger::default();
    ledger.set_inventory(inventory(&fixture.gpus("hgx-h100")?));
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../examples/plugins/dist");
    println!("{:13} {:9} {:>9} {:>9}", "plugin", "answer", "median", "p99");
    let report = |name: &str, answer: &str, times: Vec<Duration>| {
        let (median, p99) = (times[REQUESTS / 2], times[REQUESTS * 99 / 100]);
        println!("{name:13} {answer:9} {median:9.1?} {p99:9.1?}");
    };
    report("(none)", "-", time(&ledger, &[], None, &lease("staff"), false)?);
    for (name, group, narrows) in [
        ("require-time", "staff", false),
        ("keep-gpu", "lab", false),
        ("keep-gpu", "staff", true),
        ("night-only", "staff", false),
        ("night-only", "students", true),
    ] {
        let plugin = fixture.file(&examples.join(name).with_extension("wasm"))?;
        let mut admitter = plugin.admitter().context("it is no admission plugin")?;
        admitter.warm()?;
        let times = time(&ledger, &[name.into()], Some(&mut admitter), &lease(group), narrows)?;
        report(name, if narrows { "narrows" } else { "accepts" }, times);
    }
    Ok(())
}

/// Returns the times, sorted.
fn time(
    ledger: &Ledger,
    plugins: &[String],
    mut admitter: Option<&mut Admitter>,
    draft: &Lease,
    narrows: bool,
) -> Result<Vec<Duration>> {
    let (applicant, now) = (Applicant::new(ApplicationKind::Job, false), draft.created);
    let mut times = Vec::new();
    for _ in 0..REQUESTS {
        let (mut lease, began) = (draft.clone(), Instant::now());
        ledger.judge(&mut lease, applicant, plugins, now, |_, application, lease| {
            let admitter = admitter.as_mut().ok_or("is not loaded")?;
            let facts = ledger.facts(admitter.wanted(), [lease], now);
            admitter.admit(application, facts).map_err(|error| error.to_string())
        })?;
        times.push(began.elapsed());
        ensure!((lease != *draft) == narrows, "the plugin did not answer as the table says");
    }
    times.sort_unstable();
    Ok(times)
}

/// Two GPUs for 12 hours, for a user of three groups.
fn lease(group: &str) -> Lease {
    let terms = Terms {
        queue: Queues::DEFAULT.into(),
        time: Some(Duration::from_hours(12)),
        name: Some("train.py".into()),
        groups: ["alice", group, "users"].map(String::from).into(),
        ..Terms::default()
    };
    let request = Request { resources: [("gpu".into(), 2)].into(), ..Request::default() };
    let user = User { uid: 1000, name: "alice".into() };
    Lease::new(LeaseId(1), user, request, terms, SystemTime::UNIX_EPOCH + NIGHT)
}
