//! The rows of submitted jobs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hostler_core::{Exit, JobId, JobState, Lease, LeaseId, Request, Terms, User, WarningSignal};
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};

use super::leases::{id, key, millis};
use super::rows::RequestRow;
use super::{Cause, Error, Json, Store, Stored, stored_as_is};

/// What one `hostler submit` asked for. A single job has its submission's id, and the jobs of an
/// array have the ids that follow it.
#[derive(Clone, Debug, PartialEq)]
pub struct Submission {
    pub id: JobId,
    pub user: User,
    pub created: SystemTime,
    pub request: Request,
    pub plan: Plan,
}

/// The field names are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub name: String,
    /// Only for showing. The runner takes the command from the user's own files.
    pub command: Vec<String>,
    /// The pattern for the path of each job's output.
    pub output: String,
    pub queue: String,
    pub time: Option<Duration>,
    pub placement: Option<String>,
    pub preemptible: bool,
    pub signal: Option<WarningSignal>,
    /// Its user's groups when it was submitted, and whether that user was an admin.
    pub groups: Arc<[String]>,
    pub admin: bool,
    /// What the admission plugins changed then.
    pub admission: Vec<String>,
    pub runner: String,
    /// The runner's name for the submission.
    pub key: String,
    pub max_running: Option<u32>,
    pub retries: u32,
    /// The jobs and arrays that have yet to succeed.
    pub after: Vec<JobId>,
    /// The jobs and arrays that have yet to end.
    pub after_any: Vec<JobId>,
}

/// The field names are a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PlanRow {
    user: String,
    request: RequestRow,
    #[serde(flatten)]
    plan: Plan,
}

stored_as_is!(PlanRow);

impl Submission {
    /// The lease for one attempt of one of its jobs.
    pub fn lease(&self, job: &BatchJob, id: LeaseId, now: SystemTime) -> Lease {
        let terms = Terms {
            queue: self.plan.queue.clone(),
            time: self.plan.time,
            placement: self.plan.placement.clone(),
            name: Some(self.plan.name.clone()),
            job: Some(job.id),
            priority: job.priority,
            front: job.front,
            place: job.place,
            preemptible: self.plan.preemptible,
            preemptions: job.preemptions,
            signal: self.plan.signal,
            groups: self.plan.groups.clone(),
            admission: self.plan.admission.clone(),
            ..Terms::default()
        };
        Lease::new(id, self.user.clone(), self.request.clone(), terms, now)
    }
}

/// Its times are by the wall clock.
#[derive(Clone, Debug, PartialEq)]
pub struct BatchJob {
    pub id: JobId,
    pub submission: JobId,
    pub array_index: Option<u32>,
    /// `Running` from the moment at which its command may have started.
    pub state: JobState,
    /// Its current or last lease, or the id that its next lease is to have.
    pub lease: Option<LeaseId>,
    pub attempts: u32,
    /// How many of its attempts used up no retry, because a device failed.
    pub excused: u32,
    /// How many of its attempts were preempted. They use up no retry either.
    pub preemptions: u32,
    pub priority: i32,
    pub front: bool,
    /// The place in the queue that its last lease had, if it had traded places.
    pub place: Option<LeaseId>,
    /// Whether it is to end with its present lease.
    pub cancelled: bool,
    /// Its process, as its runner numbers it.
    pub pid: Option<u32>,
    /// How it, or its last attempt, ended. While it runs: what is cutting it short, to follow "it".
    pub reason: Option<String>,
    /// Why its command could not be started. This may quote the command, so it is private.
    pub error: Option<String>,
    pub exit: Option<Exit>,
    pub started: Option<SystemTime>,
    pub ended: Option<SystemTime>,
}

impl BatchJob {
    pub fn new(id: JobId, submission: JobId, array_index: Option<u32>, state: JobState) -> Self {
        Self {
            id,
            submission,
            array_index,
            state,
            lease: Some(id),
            attempts: 0,
            excused: 0,
            preemptions: 0,
            priority: 0,
            front: false,
            place: None,
            cancelled: false,
            pid: None,
            reason: None,
            error: None,
            exit: None,
            started: None,
            ended: None,
        }
    }
}

impl Store {
    /// `lines` is empty, or has a line for each job.
    pub fn add_submission(
        &self,
        submission: &Submission,
        jobs: &[BatchJob],
        lines: &[String],
    ) -> Result<(), Error> {
        self.write(|db| {
            write_submission(db, submission)?;
            let mut insert = db.prepare_cached(
                "INSERT INTO batch_jobs (id, submission, array_index, line, state, lease, priority)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?1, ?6)",
            )?;
            for (at, job) in jobs.iter().enumerate() {
                let (id, submission) = (key(job.id), key(job.submission));
                let (line, state) = (lines.get(at), job.state.word());
                insert.execute(params![
                    id,
                    submission,
                    job.array_index,
                    line,
                    state,
                    job.priority
                ])?;
            }
            Ok(())
        })
    }

    /// Stores that a submission no longer waits for a job or an array.
    pub fn drop_dependency(&self, submission: &Submission, ended: JobId) -> Result<(), Error> {
        let Plan { after, after_any, .. } = &submission.plan;
        let [after, after_any] = [after, after_any]
            .map(|ids| Vec::from_iter(ids.iter().copied().filter(|&id| id != ended)));
        self.execute(
            "UPDATE submissions SET plan = json_set(plan, '$.after', json(?2), '$.after_any', json(?3))
             WHERE id = ?1",
            params![key(submission.id), Json(&after), Json(&after_any)],
        )
    }

    pub fn close_submission(&self, id: JobId, now: SystemTime) -> Result<(), Error> {
        self.execute("UPDATE submissions SET closed = ?2 WHERE id = ?1", [key(id), millis(now)])
    }

    /// Writes all of them, or none.
    pub fn save_batch_jobs(&self, jobs: &[BatchJob]) -> Result<(), Error> {
        self.write(|db| {
            let mut update = db.prepare_cached(
                "UPDATE batch_jobs SET state = ?2, lease = ?3, attempts = ?4, excused = ?5,
                     cancelled = ?6, pid = ?7, reason = ?8, exit_code = ?9, signal = ?10,
                     started = ?11, ended = ?12, error = ?13, preemptions = ?14, priority = ?15,
                     front = ?16, place = ?17
                 WHERE id = ?1",
            )?;
            for job in jobs {
                update.execute(params![
                    key(job.id),
                    job.state.word(),
                    job.lease.map(key),
                    job.attempts,
                    job.excused,
                    job.cancelled,
                    job.pid,
                    job.reason,
                    job.exit.and_then(Exit::code),
                    job.exit.and_then(Exit::signal),
                    job.started.map(millis),
                    job.ended.map(millis),
                    job.error,
                    job.preemptions,
                    job.priority,
                    job.front,
                    job.place.map(key),
                ])?;
            }
            Ok(())
        })
    }

    pub(crate) fn update_submission(&self, submission: &Submission) -> Result<(), Error> {
        let (id, row) = (key(submission.id), plan_row(submission));
        self.execute("UPDATE submissions SET plan = ?2 WHERE id = ?1", params![id, Json(&row)])
    }

    pub fn open_submissions(&self) -> Result<Vec<Submission>, Error> {
        self.select("SELECT * FROM submissions WHERE closed IS NULL ORDER BY id", read_submission)
    }

    pub fn unfinished_batch_jobs(&self) -> Result<Vec<BatchJob>, Error> {
        self.select("SELECT * FROM batch_jobs WHERE ended IS NULL ORDER BY id", read_batch_job)
    }

    /// Takes the unused lease ids away from the jobs of earlier boots, because the
    /// [clock](crate::clock) tells this boot's leases by their ids.
    pub fn forget_old_lease_ids(&self) -> Result<(), Error> {
        let last = self.boot_clock()?.map_or(0, |clock| clock.last_earlier);
        self.execute(
            "UPDATE batch_jobs SET lease = NULL
             WHERE ended IS NULL AND state != 'running' AND lease <= ?1",
            [last],
        )
    }

    /// For a store that has gone back in time, and so cannot know which jobs have run since.
    pub fn hold_batch_jobs(&self, boot: &str) -> Result<(), Error> {
        let reason = "the store went back to an earlier state, so the job may have run already";
        self.execute(
            "UPDATE batch_jobs SET state = 'held', reason = ?1, lease = NULL
             WHERE ended IS NULL AND state != 'running'",
            [reason],
        )?;
        // A job that a reboot has ended would be retried, and that attempt may have run too.
        self.execute(
            "UPDATE batch_jobs SET cancelled = 1 WHERE state = 'running'
                 AND (?1 OR lease NOT IN (SELECT id FROM leases WHERE ended IS NULL))",
            [self.boot()?.as_deref() != Some(boot)],
        )
    }

    /// Drops some of the closed submissions whose jobs all ended before the oldest lease that is
    /// kept. Says whether there may be more.
    pub fn drop_old_submissions(&self) -> Result<bool, Error> {
        const JOBS_AT_ONCE: usize = 1000;
        let Some(until) = self.dropped_until()?.map(millis) else { return Ok(false) };
        self.write(|db| {
            let old = "SELECT id FROM submissions WHERE closed < ?1";
            let dropped = db.execute(
                &format!(
                    "DELETE FROM batch_jobs WHERE id IN
                     (SELECT id FROM batch_jobs WHERE submission IN ({old}) LIMIT {JOBS_AT_ONCE})"
                ),
                [until],
            )?;
            if dropped < JOBS_AT_ONCE {
                db.execute("DELETE FROM submissions WHERE closed < ?1", [until])?;
            }
            Ok(dropped == JOBS_AT_ONCE)
        })
    }
}

fn plan_row(Submission { user, request, plan, .. }: &Submission) -> PlanRow {
    PlanRow { user: user.name.clone(), request: request.to_row(), plan: plan.clone() }
}

fn write_submission(db: &Connection, submission: &Submission) -> Result<(), Cause> {
    let (Submission { id, user, created, .. }, row) = (submission, plan_row(submission));
    let sql = "INSERT INTO submissions VALUES (?1, ?2, ?3, ?4, NULL)";
    db.prepare_cached(sql)?.execute(params![key(*id), user.uid, millis(*created), Json(&row)])?;
    Ok(())
}

pub(super) fn read_submission(row: &Row<'_>) -> rusqlite::Result<Submission> {
    let Json(PlanRow { user, request, plan }) = row.get("plan")?;
    Ok(Submission {
        id: id(row.get("id")?),
        user: User { uid: row.get("uid")?, name: user },
        created: time(row.get("created")?),
        request: Stored::from_row(request),
        plan,
    })
}

pub(super) fn read_batch_job(row: &Row<'_>) -> rusqlite::Result<BatchJob> {
    let time = |column| row.get(column).map(|millis: Option<i64>| millis.map(time));
    Ok(BatchJob {
        id: id(row.get("id")?),
        submission: id(row.get("submission")?),
        array_index: row.get("array_index")?,
        state: JobState::from_word(row.get_ref("state")?.as_str()?).unwrap_or(JobState::Ended),
        lease: row.get::<_, Option<i64>>("lease")?.map(id),
        attempts: row.get("attempts")?,
        excused: row.get("excused")?,
        preemptions: row.get("preemptions")?,
        priority: row.get("priority")?,
        front: row.get("front")?,
        place: row.get::<_, Option<i64>>("place")?.map(id),
        cancelled: row.get("cancelled")?,
        pid: row.get("pid")?,
        reason: row.get("reason")?,
        error: row.get("error")?,
        exit: Exit::of(row.get("exit_code")?, row.get("signal")?),
        started: time("started")?,
        ended: time("ended")?,
    })
}

pub(super) fn time(millis: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis.unsigned_abs())
}
