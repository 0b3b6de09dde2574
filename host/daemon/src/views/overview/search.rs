//! Finds waiters, however far back in the queue they are.

use std::collections::BTreeMap;

use hostler_api::{self as api, Refusal};
use hostler_core::{Inventory, JobId, JobState, Lease, LeaseId, LeaseState, Request, Selector};
use hostler_engine::Engine;
use hostler_engine::store::{JobOrigin, JobQuery};

use super::{MAX_LISTED, by_position, wants};
use crate::daemon::Daemon;
use crate::views::Report;

/// Each number in a search may be a job's id, and costs a read of the store.
const MAX_JOBS_LOOKED_UP: usize = 4;

/// With `hide_names`, hidden text is not searched, because a match would give it away.
pub fn waiters(
    daemon: &Daemon,
    search: &str,
    submissions: BTreeMap<JobId, JobId>,
    hide_names: bool,
) -> impl FnOnce() -> api::Waiters + use<> {
    let (report, search) = (Report::new(daemon, &daemon.engine.state()), search.to_lowercase());
    move || find(&report, &search, &submissions, hide_names)
}

fn find(
    report: &Report,
    search: &str,
    submissions: &BTreeMap<JobId, JobId>,
    hide_names: bool,
) -> api::Waiters {
    let inventory = report.ledger().inventory();
    let search = Search { words: search.split_whitespace().collect(), hide_names, inventory };
    let is_found = |lease: &&Lease| {
        let Lease { id, user, terms, request, .. } = lease;
        let workload = terms.workload.iter().flat_map(|it| it.names()).flatten();
        let names = workload.chain([user.name.as_str()]).chain(terms.name.as_deref());
        let has_id = |wanted| *id == wanted || terms.job == Some(wanted);
        lease.state() == LeaseState::Waiting && search.finds(has_id, names, &terms.queue, request)
    };
    let found = Vec::from_iter(report.ledger().leases().filter(is_found));
    let first = by_position(report.snapshot(), &found).into_iter().take(MAX_LISTED);
    let mut leases = Vec::from_iter(first.map(|(lease, place)| report.lease(lease, Some(place))));

    let mut backlog = report.backlog();
    backlog.retain(|it| {
        let names = [it.user.as_str(), &it.job_name].into_iter();
        let has_id = |id| id == it.id || submissions.get(&id) == Some(&it.id);
        search.finds(has_id, names, &it.queue, &it.request)
    });
    let matches = found.len() + backlog.len();
    backlog.truncate(MAX_LISTED);
    report.add_estimates(&mut leases, &mut backlog);
    api::Waiters { wants: wants(inventory, &leases, &backlog), leases, backlog, matches }
}

/// The submission of each job that a search names by its id, and that has yet to start.
pub async fn submissions_of(
    engine: &Engine,
    search: &str,
) -> Result<BTreeMap<JobId, JobId>, Refusal> {
    let ids =
        search.split_whitespace().filter_map(|word| word.parse::<i64>().ok()?.try_into().ok());
    let ids = Vec::from_iter(ids.map(LeaseId).take(MAX_JOBS_LOOKED_UP));
    if ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let read = engine.read_store(move |store| {
        let mut submissions = BTreeMap::new();
        for id in ids {
            let states = vec![JobState::Waiting, JobState::Held];
            let query = JobQuery { id: Some(id), states, limit: 1, ..JobQuery::default() };
            for job in store.find_jobs(&query, 0)? {
                if let JobOrigin::Batch { submission, .. } = job.origin {
                    submissions.insert(id, submission.id);
                }
            }
        }
        Ok(submissions)
    });
    read.await
}

struct Search<'a> {
    /// In lower case.
    words: Vec<&'a str>,
    hide_names: bool,
    inventory: &'a Inventory,
}

impl Search<'_> {
    fn finds<'t>(
        &self,
        has_id: impl Fn(LeaseId) -> bool,
        names: impl Iterator<Item = &'t str>,
        queue: &str,
        request: &Request,
    ) -> bool {
        let mut text = format!("{queue} ");
        if self.hide_names {
            let shown = Request { select: Selector::default(), ..request.clone() };
            text += &self.inventory.describe(&shown);
        } else {
            text.extend(names.flat_map(|name| [name, " "]));
            text += &self.inventory.describe(request);
        }
        let text = text.to_lowercase();
        let is_id = |word: &str| word.parse().is_ok_and(|id| has_id(LeaseId(id)));
        self.words.iter().all(|word| is_id(word) || text.contains(word))
    }
}
