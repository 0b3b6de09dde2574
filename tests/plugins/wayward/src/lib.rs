//! A policy of every kind that reports its context, and misbehaves on request.
//!
//! `admit` follows the words in the option `admit`, or else in the setting of that name. `place` and
//! `order` give their context as their reason.

use std::hint::black_box;
use std::time::Duration;

use hostler_sdk::admission::{self, Admission, Decision, Narrowing};
use hostler_sdk::context::{self, Requester};
use hostler_sdk::ordering::{Ordering, Situation, Turn};
use hostler_sdk::placement::{self, Choice, Placement};
use hostler_sdk::{Attributes, Result, Topology, files, settings};

hostler_sdk::manifest!("name = 'wayward'\nversion = '1.0.0'\noptions = ['admit', 'user']");
hostler_sdk::export_admission!(Wayward);
hostler_sdk::export_placement!(Wayward);
hostler_sdk::export_ordering!(Wayward);

#[derive(Default)]
pub struct Wayward {
    /// How many facts it could see while it was sent the topology.
    seen_early: usize,
}

impl Admission for Wayward {
    fn admit(request: &admission::Request) -> Result<Decision> {
        let (settings, mut narrowing) = (settings::all(), Narrowing::because("it was asked to"));
        let words = settings.text(&request.kind).or(request.requester.options.text("admit"));
        let ids = |list: &str| {
            let id = |at: &str| Some(context::devices().get(at.parse::<usize>().ok()?)?.id.clone());
            Vec::from_iter(list.split('+').map(|at| id(at).unwrap_or(at.into())))
        };
        let Some(words) = words.or(settings.text("admit")) else { return Ok(Decision::Accept) };
        for word in words.split('/') {
            match word.split_once(':').unwrap_or((word, "")) {
                ("queue", name) => narrowing.queue = Some(name.into()),
                ("ms", time) => narrowing.time_limit_ms = time.parse().ok(),
                ("only", list) => narrowing.only = Some(ids(list)),
                ("except", list) => narrowing.except = ids(list),
                ("many", _) => narrowing.except = (0..5000).map(|at| format!("d{at}")).collect(),
                ("refuse", reason) => return Ok(Decision::Refuse(reason.into())),
                ("shout", _) => return Ok(Decision::Refuse("\x1b[2J\n".repeat(10_000))),
                ("huge", _) => return Ok(Decision::Refuse("x".repeat(16 << 20))),
                ("tell", _) => return Ok(Decision::Refuse(application(request))),
                ("fail", _) => return Err("asked to fail".into()),
                ("panic", _) => panic!("asked to panic"),
                ("sleep", _) => std::thread::sleep(Duration::from_secs(10)),
                ("read", _) => drop(files::list("/sys/class").map_err(|it| it.to_string())?),
                ("spin", _) => loop {
                    black_box(());
                },
                ("pester", _) => loop {
                    black_box(context::now());
                },
                _ => {}
            }
        }
        Ok(Decision::Narrow(narrowing))
    }
}

impl Placement for Wayward {
    fn new(_: Topology) -> Self {
        Self { seen_early: context::requesters().len() + context::holdings().len() }
    }

    fn place(&mut self, request: &placement::Request) -> Result<Choice> {
        let reason =
            format!("{} {} early={}", who(&context::requester()?), node(), self.seen_early);
        Ok(Choice { devices: request.lowest(|it| it.device), reason })
    }
}

impl Ordering for Wayward {
    /// Goes by the jobs' names.
    fn order(situation: &Situation) -> Result<Vec<Turn>> {
        let mut all = Vec::from_iter((0..).zip(context::requesters()));
        if all.len() != situation.waiters.len() {
            return Err("the requesters do not match the waiters".into());
        }
        all.sort_by_key(|(_, requester)| requester.job_name.clone());
        let node = node();
        let turn = |(waiter, it)| Turn { waiter, reason: format!("{} {node}", who(&it)) };
        Ok(all.into_iter().map(turn).collect())
    }
}

fn application(request: &admission::Request) -> String {
    let admission::Request { kind, admin, starts, wants, ruled_out, attributes, .. } = request;
    let wants = String::from_iter(wants.iter().map(|it| format!("{}:{}", it.resource, it.count)));
    format!(
        "kind={kind} admin={admin} starts={} wants={wants} devices={} ruled-out={ruled_out:?} \
         jobs={} {} {}",
        starts.unix_seconds,
        request.devices.len(),
        attributes.integer("jobs").unwrap_or(1),
        who(&request.requester),
        node()
    )
}

fn who(
    Requester { user, groups, queue, job_name, time_limit_ms, options, .. }: &Requester,
) -> String {
    format!(
        "user={user} groups={} queue={queue} name={} ms={} options={}",
        groups.join("+"),
        job_name.as_deref().unwrap_or("-"),
        time_limit_ms.unwrap_or(0),
        options.len()
    )
}

fn node() -> String {
    let held = context::holdings().into_iter().take(4);
    let held = Vec::from_iter(held.map(|it| format!("{}@{}", it.user, it.device)));
    let readings = context::readings("temperature").into_iter().flatten().count();
    let (now, devices) = (context::now(), context::devices().len());
    format!("held={} readings={readings}/{devices} hour={}", held.join("+"), now.hour)
}
