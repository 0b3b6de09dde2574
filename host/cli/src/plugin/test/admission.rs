//! Checks a plugin's `admission` interface, with made-up requests.

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{
    Amount, Application, ApplicationKind, Decision, DeviceId, Facts, Inventory, LocalTime,
    Narrowing, Portion, Request, Requester, and_list, short_list, span,
};
use hostler_daemon::Workbench;
use hostler_sandbox::{Admitter, Plugin};

use super::placement::some_devices;
use super::report::{Admission, Report, Verdict};

const HELP: &str = "answer every request, and give a reason when you refuse or narrow one; after \
                    an error the daemon refuses the request";

/// A request in words, and as the plugin gets it.
type Case = (String, Application);

pub fn test(plugin: &Plugin, bench: &Workbench, report: &mut Report) -> anyhow::Result<()> {
    let Some(mut admitter) = plugin.admitter() else { return Ok(()) };
    let inventory = some_devices(bench)?;
    let usual = usual(&inventory);
    let mut shown = Vec::new();
    let verdict = run_cases(&mut admitter, &inventory, everyday(&usual), &mut shown);
    report.check("it judges everyday requests", verdict);
    report.admissions = shown;

    let mut check = |name, inventory, cases| {
        report.check(name, run_cases(&mut admitter, inventory, cases, &mut Vec::new()));
    };
    check("it judges every kind of request, at every hour", &inventory, every_kind(&usual));
    check("it judges unusual requests", &inventory, unusual(&usual, &inventory));
    let empty = Arc::default();
    check("it judges on a node that has lost its devices", &empty, everyday(&usual));
    Ok(())
}

/// Stops at the first wrong answer.
fn run_cases(
    admitter: &mut Admitter,
    inventory: &Arc<Inventory>,
    cases: Vec<Case>,
    shown: &mut Vec<Admission>,
) -> Verdict {
    for (request, application) in cases {
        let (requesters, now) = (vec![application.requester.clone()], application.starts);
        let facts = Facts { requesters, now, ..Facts::sample(inventory, 0) };
        match admitter.admit(&application, facts) {
            Ok(decision) => shown.push(Admission { request, decision: words(decision, inventory) }),
            Err(error) => return Verdict::of_call(&format!("asked about {request}"), &error, HELP),
        }
    }
    Verdict::Passed
}

fn words(decision: Decision, inventory: &Inventory) -> String {
    let Narrowing { reason, queue, time, only, except } = match decision {
        Decision::Accept => return "accepted".into(),
        Decision::Refuse(reason) => return format!("refused ({reason})"),
        Decision::Narrow(narrowing) => narrowing,
    };
    let labels = |ids: Vec<DeviceId>| short_list(ids.iter().map(|id| inventory.label_of(id)), 8);
    let limits = [
        queue.map(|queue| format!("queue {queue}")),
        time.map(|time| format!("{} at most", span(time))),
        only.map(|ids| format!("only [{}]", labels(Vec::from_iter(ids)))),
        (!except.is_empty()).then(|| format!("all but {}", labels(Vec::from_iter(except)))),
    ];
    match and_list(limits.into_iter().flatten()) {
        none if none.is_empty() => "accepted".into(),
        limits => format!("narrowed to {limits} ({reason})"),
    }
}

/// The request of the sample facts, for one device.
fn usual(inventory: &Arc<Inventory>) -> Application {
    let Facts { mut requesters, now, .. } = Facts::sample(inventory, 1);
    let class = inventory.devices().first().map_or("gpu", |device| &device.class);
    let request = Request { resources: [(class.into(), 1)].into(), ..Request::default() };
    Application::new(requesters.remove(0), request, now)
}

fn changed(usual: &Application, about: &str, change: impl FnOnce(&mut Application)) -> Case {
    let mut application = usual.clone();
    change(&mut application);
    (about.into(), application)
}

fn everyday(usual: &Application) -> Vec<Case> {
    vec![
        changed(usual, "alice of group lab, for 2h, at noon", |_| {}),
        changed(usual, "the same at 23:00", |it| it.starts = LocalTime::sample(23)),
        changed(usual, "the same without a time limit", |it| it.requester.time = None),
        changed(usual, "bob of no group, for 48h, at noon", |it| {
            it.requester = Requester::named("bob");
            it.requester.user.uid += 1;
            it.requester.time = Some(Duration::from_hours(48));
        }),
    ]
}

fn every_kind(usual: &Application) -> Vec<Case> {
    // The hours wander through the week.
    let hours = || (0..24).map(|hour| hour + 24 * (hour % 7));
    let all = ApplicationKind::ALL.iter().flat_map(|&kind| hours().map(move |hour| (kind, hour)));
    let case = |(kind, hour): (ApplicationKind, u64)| {
        let about = format!("alice's {kind} at {:02}:00", hour % 24);
        changed(usual, &about, |it| (it.kind, it.starts) = (kind, LocalTime::sample(hour)))
    };
    all.map(case).collect()
}

fn unusual(usual: &Application, inventory: &Inventory) -> Vec<Case> {
    let first = inventory.devices().iter().take(1).map(|device| device.id.clone());
    vec![
        changed(usual, "a request for no device", |it| it.request.resources.clear()),
        changed(usual, "a device that is named", |it| {
            it.request = Request { devices: first.collect(), ..Request::default() };
        }),
        changed(usual, "a share", |it| it.request.part = Some(Portion::Share(Amount(250)))),
        changed(usual, "an array of 1000 jobs", |it| {
            (it.kind, it.jobs) = (ApplicationKind::Submission, 1000);
        }),
        changed(usual, "an admin's request", |it| it.admin = true),
        changed(usual, "a user of 500 groups", |it| {
            it.requester.groups = (0..500).map(|at| format!("group-{at:03}")).collect();
        }),
        changed(usual, "an option that it does not know", |it| {
            it.requester.options.insert("made-up".into(), String::new());
        }),
        changed(usual, "a request that has no device left", |it| {
            it.ruled_out = (0..inventory.devices().len()).collect();
        }),
    ]
}
