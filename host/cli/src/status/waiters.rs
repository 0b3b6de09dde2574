//! The queue's part of `hostler status`. Equal waiters share one line.

use std::collections::BTreeMap;
use std::time::SystemTime;

use hostler_api::{Backlog, Lease, Status};
use hostler_core::{LeaseId, LeaseState, Request};

use crate::describe::{self, since};
use crate::output::{some_of, truncated};

const LINES_SHOWN: usize = 20;
const SUBMISSIONS_NAMED: usize = 3;

/// What the jobs of one line have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind<'a> {
    user: &'a str,
    name: Option<&'a str>,
    request: &'a Request,
    queue: &'a str,
    within: Option<LeaseId>,
    stopped: bool,
    has_preempted: bool,
}

#[derive(Default)]
struct Jobs<'a> {
    /// By position.
    leases: Vec<&'a Lease>,
    backlog: Vec<&'a Backlog>,
}

/// How many jobs wait, and how many are held.
pub fn counts(status: &Status) -> (usize, usize) {
    let all = Jobs { leases: waiting(status).collect(), backlog: status.backlog.iter().collect() };
    (all.count() - all.held(), all.held())
}

fn waiting(status: &Status) -> impl Iterator<Item = &Lease> {
    status.leases.iter().filter(|lease| lease.state == LeaseState::Waiting)
}

pub fn lines(status: &Status) -> Vec<String> {
    let mut leases = Vec::from_iter(waiting(status));
    leases.sort_by_key(|lease| lease.position);
    let mut kinds = BTreeMap::<Kind<'_>, Jobs<'_>>::new();
    for lease in leases {
        let Lease { user, job_name, request, queue, within, stopped, .. } = lease;
        let name = job_name.as_deref();
        let kind = Kind {
            user,
            name,
            request,
            queue,
            within: *within,
            stopped: *stopped,
            has_preempted: !lease.promised.is_empty(),
        };
        kinds.entry(kind).or_default().leases.push(lease);
    }
    for backlog in status.backlog.iter().filter(|it| it.waiting + it.held > 0) {
        let Backlog { user, job_name, request, queue, .. } = backlog;
        let kind = Kind {
            user,
            name: Some(job_name),
            request,
            queue,
            within: None,
            stopped: false,
            has_preempted: false,
        };
        kinds.entry(kind).or_default().backlog.push(backlog);
    }
    let mut all = Vec::from_iter(kinds);
    all.sort_by_key(|(_, jobs)| match jobs.leases.first() {
        Some(first) => (first.position, Some(first.id)),
        None => (Some(usize::MAX), jobs.backlog.first().map(|first| first.id)),
    });
    let left_out: usize = all.iter().skip(LINES_SHOWN).map(|(_, jobs)| jobs.count()).sum();
    let lists = if status.backlog.is_empty() { "leases" } else { "jobs --all" };
    let summary = |_| format!("{left_out} more are waiting; `hostler {lists}` lists them");
    truncated(all.iter().map(|(kind, jobs)| jobs.line(status, kind)), LINES_SHOWN, summary)
}

impl Jobs<'_> {
    fn count(&self) -> usize {
        let unleased = self.backlog.iter().map(|it| it.waiting as usize).sum::<usize>();
        self.leases.len() + unleased + self.held()
    }

    fn held(&self) -> usize {
        self.backlog.iter().map(|it| it.held as usize).sum()
    }

    fn line(&self, status: &Status, kind: &Kind<'_>) -> String {
        let (subject, what) = (self.subject(kind), self.what(status, kind));
        let Some(first) = self.leases.first() else {
            let waits = self.backlog.iter().find(|it| it.waiting > 0);
            let reason = waits.map(|it| format!(": {}", it.reason)).unwrap_or_default();
            let start = waits.and_then(|it| it.estimated_start).map(describe::when);
            let start = start.map(|when| format!("; the next should start {when}"));
            return format!("{subject} {what}{reason}{}", start.unwrap_or_default());
        };
        let position = first.position.map(|at| format!("{at}. ")).unwrap_or_default();
        let mut line = format!("{position}{subject} {what}: {}", first.reason);
        line.extend(self.estimate(first).map(|estimate| format!("; {estimate}")));
        line
    }

    fn subject(&self, kind: &Kind<'_>) -> String {
        let names = [kind.user].into_iter().chain(kind.name).map(String::from);
        let who = Vec::from_iter(names.chain(self.common_terms())).join(", ");
        let ids = || some_of(self.backlog.iter().map(|it| it.id.to_string()), SUBMISSIONS_NAMED);
        match (self.leases.first(), self.count()) {
            (Some(first), 1) => format!("lease {} ({who})", first.id),
            (Some(first), count) => format!("lease {} and {} more ({who})", first.id, count - 1),
            (None, 1) => format!("job {} ({who})", ids()),
            (None, count) => format!("{count} jobs ({who}), submitted as {},", ids()),
        }
    }

    /// The terms of jobs without a lease are not known here.
    fn common_terms(&self) -> Vec<String> {
        let terms = |it: &&Lease| (it.preemptible, it.priority, it.front);
        let mut all = self.leases.iter().map(terms);
        match all.next() {
            Some(first) if self.count() == self.leases.len() && all.all(|it| it == first) => {
                describe::terms(first.0, first.1, first.2)
            }
            _ => Vec::new(),
        }
    }

    fn what(&self, status: &Status, kind: &Kind<'_>) -> String {
        let request = describe::request(status, kind.request);
        let created = self.leases.iter().map(|it| it.created);
        let oldest = created.chain(self.backlog.iter().map(|it| it.created)).min();
        let waited = since(oldest.unwrap_or_else(SystemTime::now));
        match (self.count(), self.held()) {
            (1, 0) => format!("has waited {waited} for {request}"),
            (1, _) => format!("is held, and asks for {request}"),
            (_, 0) => format!("have waited up to {waited} for {request} each"),
            (all, held) if all == held => format!("are held, and ask for {request} each"),
            (_, held) => format!("have waited up to {waited} for {request} each ({held} held)"),
        }
    }

    fn estimate(&self, first: &Lease) -> Option<String> {
        let starts = self.leases.iter().map(|lease| lease.estimated_start);
        match first.estimated_start {
            // The reason has said as much.
            None if first.stopped || first.stranded => None,
            Some(start) if self.count() > 1 => {
                let mut text = format!("the first should start {}", describe::when(start));
                // A job without a lease may start later than any of these.
                let all: Option<Vec<_>> =
                    if self.backlog.is_empty() { starts.collect() } else { None };
                let last = all.into_iter().flatten().max();
                text.extend(last.map(|last| format!(", and the last {}", describe::when(last))));
                Some(text)
            }
            _ => describe::estimate(first.estimated_start, first.no_estimate.as_deref()),
        }
    }
}
