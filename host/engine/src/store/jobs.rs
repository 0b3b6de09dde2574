//! Finds jobs, live and past: those that were submitted, and those that are one lease.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::SystemTime;

use hostler_core::{JobId, JobState, Lease, LeaseId, LeaseKind, moved};
use rusqlite::{Connection, OptionalExtension, named_params};

use super::batch::{BatchJob, Submission, read_batch_job, read_submission, time};
use super::leases::{SELECT, key, millis, read_lease};
use super::{Cause, Error, Store};
use crate::clock;

/// Its times are by the wall clock.
#[derive(Clone, Debug, Default)]
pub struct JobQuery {
    /// A job, or an array.
    pub id: Option<JobId>,
    pub array_index: Option<u32>,
    /// A name or a uid.
    pub user: Option<String>,
    pub name: Option<String>,
    /// Empty for every state.
    pub states: Vec<JobState>,
    /// Leaves out the jobs that had ended by then.
    pub since: Option<SystemTime>,
    /// Leaves out the jobs that were made after then.
    pub until: Option<SystemTime>,
    /// The most jobs that have ended, and also the most that have not.
    pub limit: usize,
}

/// Its times are by the wall clock.
pub struct FoundJob {
    pub id: JobId,
    pub state: JobState,
    pub created: SystemTime,
    pub started: Option<SystemTime>,
    pub ended: Option<SystemTime>,
    pub origin: JobOrigin,
    /// Its current or last lease.
    pub lease: Option<Box<Lease>>,
    pub utilisation: Option<f64>,
    pub peak_memory: Option<u64>,
}

pub enum JobOrigin {
    Lease,
    Batch { submission: Arc<Submission>, job: BatchJob, line: Option<String> },
}

impl Store {
    /// Returns the jobs in the order of their ids. If there are too many, it keeps the oldest that
    /// have not ended, and those that ended last. The wall clock is `stepped` milliseconds ahead of
    /// the clock of this boot's leases.
    pub fn find_jobs(&self, query: &JobQuery, stepped: i64) -> Result<Vec<FoundJob>, Error> {
        let clock = self.boot_clock()?.unwrap_or_default();
        let step = |id: LeaseId| if clock.dates(key(id)) { stepped } else { 0 };
        self.attempt("read", |db| {
            // One snapshot, so that a job which ends meanwhile is found exactly once.
            let _snapshot = db.unchecked_transaction()?;
            let mut all = Vec::new();
            for is_over in [false, true] {
                let mut found = lease_jobs(db, query, is_over, stepped, step)?;
                found.extend(batch_jobs(db, query, is_over)?);
                found.sort_by_key(|job| (Reverse(job.ended), job.id));
                found.truncate(query.limit);
                all.append(&mut found);
            }
            all.sort_by_key(|job| job.id);
            all.iter_mut().try_for_each(|job| add_use(db, job))?;
            Ok(all)
        })
    }

    /// When a lease closed, by the wall clock.
    pub fn lease_end(&self, id: LeaseId) -> Result<Option<SystemTime>, Error> {
        self.attempt("read", |db| {
            let mut select = db.prepare_cached("SELECT ended FROM leases WHERE id = ?1")?;
            let ended: Option<Option<i64>> =
                select.query_row([key(id)], |row| row.get(0)).optional()?;
            Ok(ended.flatten().map(time).map(clock::shown))
        })
    }

    /// Whether there is a job or an array with this id.
    pub fn has_job(&self, id: JobId) -> Result<bool, Error> {
        self.attempt("read", |db| {
            let sql = "SELECT 1 FROM batch_jobs WHERE id = ?1 OR submission = ?1";
            Ok(db.prepare_cached(sql)?.exists([key(id)])? || lease_job_state(db, id)?.is_some())
        })
    }

    /// The state of this job if it has ended without succeeding, or else the index and the state of
    /// a job of this array that has.
    pub fn first_failure(&self, job: JobId) -> Result<Option<(Option<u32>, JobState)>, Error> {
        self.attempt("read", |db| {
            let failed =
                "SELECT * FROM batch_jobs WHERE ended IS NOT NULL AND state != 'succeeded'";
            let sql =
                format!("{failed} AND id = ?1 UNION ALL {failed} AND submission = ?1 LIMIT 1");
            if let Some(it) =
                db.prepare_cached(&sql)?.query_row([key(job)], read_batch_job).optional()?
            {
                return Ok(Some((it.array_index.filter(|_| it.id != job), it.state)));
            }
            let state = lease_job_state(db, job)?;
            Ok(state.filter(|&it| it.is_over() && it != JobState::Succeeded).map(|it| (None, it)))
        })
    }

    /// How many jobs of an array are in each state, or the state of one job. It is empty if there
    /// is no such job.
    pub fn job_states(&self, id: JobId) -> Result<Vec<(JobState, u32)>, Error> {
        self.attempt("read", |db| {
            let mut count = db.prepare_cached(
                "SELECT state, count(*) FROM batch_jobs WHERE id = ?1 OR submission = ?1 GROUP BY 1",
            )?;
            let states = count.query_map([key(id)], |row| {
                let state = JobState::from_word(row.get_ref(0)?.as_str()?);
                Ok((state.unwrap_or(JobState::Ended), row.get(1)?))
            })?;
            let states: Vec<_> = states.collect::<Result<_, _>>()?;
            if !states.is_empty() {
                return Ok(states);
            }
            Ok(lease_job_state(db, id)?.into_iter().map(|state| (state, 1)).collect())
        })
    }
}

fn lease_job_state(db: &Connection, id: JobId) -> Result<Option<JobState>, Cause> {
    let query = JobQuery { id: Some(id), limit: 1, ..JobQuery::default() };
    // In this order, a job that ends between the two reads is found.
    let [live, over] = [false, true].map(|is_over| lease_jobs(db, &query, is_over, 0, |_| 0));
    Ok(over?.into_iter().chain(live?).next().map(|job| job.state))
}

impl JobQuery {
    fn wants(&self, state: JobState) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    /// The end of a statement that takes `:since`. Each form can use an index.
    fn ending(&self, is_over: bool) -> &'static str {
        match (is_over, self.id) {
            (false, _) => "ended IS NULL AND :since IS NOT NULL ORDER BY 1",
            (true, None) => "ended >= :since ORDER BY ended DESC",
            (true, Some(_)) => "+ended >= :since ORDER BY +ended DESC",
        }
    }
}

fn lease_jobs(
    db: &Connection,
    query: &JobQuery,
    is_over: bool,
    stepped: i64,
    step: impl Fn(LeaseId) -> i64,
) -> Result<Vec<FoundJob>, Cause> {
    let which = if query.id.is_some() { "id = :id" } else { ":id IS NULL" };
    let mut select = db.prepare_cached(&format!(
        "{SELECT} WHERE {which} AND :index IS NULL AND terms ->> 'job' IS NULL
             AND (:user IS NULL OR :user IN (user, CAST(uid AS TEXT)))
             AND (:name IS NULL OR :name = terms ->> 'name') AND {}",
        query.ending(is_over)
    ))?;
    let mut rows = select.query(named_params! {
        ":id": query.id.map(key), ":index": query.array_index, ":user": query.user,
        ":name": query.name, ":since": query.since.map_or(0, millis) - stepped.max(0),
    })?;
    let mut found = Vec::new();
    while found.len() < query.limit
        && let Some(row) = rows.next()?
    {
        let lease = read_lease(row)?;
        let shown = |time| moved(time, step(lease.id));
        let ended = row.get::<_, Option<i64>>("ended")?.map(time).map(shown);
        let (state, created) = (JobState::of(&lease, is_over), shown(lease.created));
        let in_period = ended.zip(query.since).is_none_or(|(ended, since)| ended >= since)
            && query.until.is_none_or(|until| created <= until);
        if matches!(lease.kind, LeaseKind::Job { .. }) && query.wants(state) && in_period {
            let grant = lease.grant.as_ref().filter(|_| lease.was_usable());
            found.push(FoundJob {
                id: lease.id,
                state,
                created,
                started: grant.map(|grant| shown(grant.time)),
                ended,
                origin: JobOrigin::Lease,
                lease: Some(lease.into()),
                utilisation: None,
                peak_memory: None,
            });
        }
    }
    Ok(found)
}

fn batch_jobs(db: &Connection, query: &JobQuery, is_over: bool) -> Result<Vec<FoundJob>, Cause> {
    let which =
        if query.id.is_some() { "(job.id = :id OR submission = :id)" } else { ":id IS NULL" };
    let mut select = db.prepare_cached(&format!(
        "SELECT job.* FROM batch_jobs AS job CROSS JOIN submissions ON submissions.id = submission
         WHERE {which} AND (:index IS NULL OR array_index = :index) AND created <= :until
             AND (:user IS NULL OR :user = CAST(uid AS TEXT) OR :user = plan ->> 'user')
             AND (:name IS NULL OR :name = plan ->> 'name') AND {}",
        query.ending(is_over)
    ))?;
    let mut rows = select.query(named_params! {
        ":id": query.id.map(key), ":index": query.array_index, ":user": query.user,
        ":name": query.name, ":since": query.since.map_or(0, millis),
        ":until": query.until.map_or(i64::MAX, millis),
    })?;
    let mut submission_by_id = db.prepare_cached("SELECT * FROM submissions WHERE id = ?1")?;
    let mut lease_by_id = db.prepare_cached(&format!("{SELECT} WHERE id = ?1"))?;
    let (mut found, mut submissions) = (Vec::new(), BTreeMap::<JobId, Arc<Submission>>::new());
    while found.len() < query.limit
        && let Some(row) = rows.next()?
    {
        let job = read_batch_job(row)?;
        if !query.wants(job.state) {
            continue;
        }
        let submission = match submissions.entry(job.submission) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let read = submission_by_id.query_row([key(job.submission)], read_submission)?;
                new.insert(Arc::new(read)).clone()
            }
        };
        let lease = lease_by_id.query_row([job.lease.map(key)], read_lease).optional()?;
        found.push(FoundJob {
            id: job.id,
            state: job.state,
            created: submission.created,
            started: job.started,
            ended: job.ended,
            lease: lease.filter(|lease| lease.terms.job == Some(job.id)).map(Box::new),
            origin: JobOrigin::Batch { submission, job, line: row.get("line")? },
            utilisation: None,
            peak_memory: None,
        });
    }
    Ok(found)
}

fn add_use(db: &Connection, job: &mut FoundJob) -> Result<(), Cause> {
    let Some(lease) = job.lease.as_ref().filter(|lease| lease.grant.is_some()) else {
        return Ok(());
    };
    let mut select = db.prepare_cached(
        "SELECT sum(used) / nullif(sum(measured), 0), max(peak_memory) FROM uses WHERE lease = ?1",
    )?;
    let (utilisation, peak): (_, Option<i64>) =
        select.query_row([key(lease.id)], |row| Ok((row.get(0)?, row.get(1)?)))?;
    (job.utilisation, job.peak_memory) = (utilisation, peak.map(i64::unsigned_abs));
    Ok(())
}
