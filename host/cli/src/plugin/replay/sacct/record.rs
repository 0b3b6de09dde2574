//! Turns one row of `sacct` into a task.

use std::time::{Duration, UNIX_EPOCH};

use super::super::number::Notation;
use super::super::sheet::{Row, Sheet};
use super::super::trace::{
    MAX_SECONDS, NEVER_RAN, NO_END, NO_GPU, NO_USER, Task, TaskKind, TaskQueue, whole_gpus,
};
use super::gres::{self, Resources};

// Of each list, the first column that has a value counts.
pub const IDS: [&str; 2] = ["JobID", "JobIDRaw"];
/// A job is eligible once its dependencies, holds and array limit let it start.
pub const ARRIVALS: [&str; 2] = ["Eligible", "Submit"];
pub const ELAPSED: [&str; 2] = ["Elapsed", "ElapsedRaw"];
pub const RESOURCES: [&str; 3] = ["AllocTRES", "AllocGRES", "ReqTRES"];
/// Each with its name in the report.
pub const USERS: [(&str, &str); 3] = [("User", "user"), ("UID", "uid"), ("Account", "account")];
pub const START: &str = "Start";
pub const END: &str = "End";
pub const STATE: &str = "State";
const PARTITION: &str = "Partition";
const QOS: &str = "QOS";
const LIMIT: &str = "Timelimit";
/// The second is the first at its default width.
const LIMIT_MINUTES: [&str; 2] = ["TimelimitRaw", "TimelimitR"];

pub const STEP: &str = "it is a step of a job";
pub const NOT_A_JOB: &str = "it has no job's id";
pub const CUT_ID: &str = "sacct cut its JobID short, so it may be a step";
pub const CUT_RESOURCES: &str = "sacct cut its list of resources short";
pub const PARTS: &str = "it asks for shards or MPS, whose share of a GPU is not recorded";
pub const INVALID: &str = "its Elapsed is INVALID";

#[derive(Debug, PartialEq)]
pub struct Record {
    pub task: Task,
    /// Tells this run from all others, also from those of the same job. `None` if the id is cut.
    pub key: Option<(String, Duration)>,
}

#[derive(Debug, PartialEq)]
pub enum Unusable {
    Skipped(&'static str),
    /// A column, and the end of a sentence about its value, after the word "which".
    Malformed(&'static str, String),
}

use Unusable::{Malformed, Skipped};

pub fn read(sheet: &Sheet<'_>, row: &Row<'_>) -> Result<Record, Unusable> {
    let id = job_id(sheet, row)?;
    // Every cell is read before the row is judged, so that shifted columns always show.
    let arrives = date(row, ARRIVALS[0])?.or(date(row, ARRIVALS[1])?);
    let (start, end) = (date(row, START)?, date(row, END)?);
    let elapsed = length(row, ELAPSED[0])?.or(count(row, ELAPSED[1], 1.0)?);
    let limit = limit(row)?;
    let resources = resources(row)?;
    let name = |column| row.name(column).map_err(|problem| Malformed(column, problem.into()));
    let user = USERS.iter().find(|(column, _)| sheet.has(column));
    let user = user.map(|(column, _)| name(column)).transpose()?.flatten();
    let queue = name(PARTITION)?;
    let class = row.cell(if sheet.has(QOS) { QOS } else { PARTITION });

    let state = row.cell(STATE).to_ascii_uppercase();
    // Before Slurm had `None`, a job that was cancelled in the queue had its end as its start.
    let took_no_time = elapsed.map_or(start.is_some() && start == end, |it| it.is_zero());
    if state == "PENDING"
        || sheet.has(START) && start.is_none()
        || took_no_time && row.cell(RESOURCES[0]).is_empty()
    {
        return Err(Skipped(NEVER_RAN));
    }
    let nodes = match resources {
        Resources { gpus: 0, is_cut: true, .. } => return Err(Skipped(CUT_RESOURCES)),
        Resources { gpus: 0, has_parts: true, .. } => return Err(Skipped(PARTS)),
        Resources { gpus: 0, .. } => return Err(Skipped(NO_GPU)),
        Resources { nodes: None, is_cut: true, .. } => return Err(Skipped(CUT_RESOURCES)),
        Resources { nodes, .. } => nodes.unwrap_or(1).max(1),
    };
    if matches!(&*state, "RUNNING" | "SUSPENDED") || sheet.has(END) && end.is_none() {
        return Err(Skipped(NO_END));
    }
    // `Elapsed` leaves out the time that a job was suspended, and ignores a change of the clocks.
    let runs = match (elapsed, start, end) {
        (Some(elapsed), ..) => elapsed,
        (None, Some(start), Some(end)) => {
            end.checked_sub(start).ok_or(Skipped("it ended before it started"))?
        }
        _ if row.cell(ELAPSED[0]) == "INVALID" => return Err(Skipped(INVALID)),
        _ => return Err(Skipped(NO_END)),
    };
    let arrives = arrives.ok_or(Skipped("it has no time of submission"))?;

    let caveats = [
        (nodes > 1, "that ran on several nodes, of which one node's part is replayed"),
        (resources.names_model, "whose GPU model is ignored"),
        (user.as_ref().is_some_and(|it| it.ends_with('+')), "whose user's name sacct cut short"),
    ];
    let kind = TaskKind {
        name: None,
        class: (!class.is_empty()).then(|| class.into()),
        preemptible: false,
        priority: 0,
        queue: queue.map(TaskQueue::IfConfigured),
        request: whole_gpus(resources.gpus.div_ceil(nodes)),
        caveats: caveats.into_iter().filter(|it| it.0).map(|it| it.1).collect(),
    };
    let task = Task {
        user: user.as_deref().unwrap_or(NO_USER).into(),
        kind: kind.into(),
        arrives,
        runs,
        limit: limit.filter(|limit| !limit.is_zero()),
    };
    let key = (format!("{} {id}", row.cell("Cluster")), start.unwrap_or(arrives));
    Ok(Record { task, key: (!id.ends_with('+')).then_some(key) })
}

/// A job's id is like `12`, `12_3` or `12+0`, and a step's has a point, like `12.batch`.
fn job_id<'a>(sheet: &Sheet<'_>, row: &'a Row<'_>) -> Result<&'a str, Unusable> {
    let ids = IDS.map(|column| row.cell(column));
    let whole = ids.into_iter().find(|id| !id.is_empty() && !id.ends_with('+'));
    let id = whole.unwrap_or(if ids[0].is_empty() { ids[1] } else { ids[0] });
    // A step has no user. That still shows where its point is cut off, or where a spreadsheet has
    // taken `12.0` for a number.
    let has_no_user = sheet.has(USERS[0].0) && row.cell(USERS[0].0).is_empty();
    if !id.starts_with(|it: char| it.is_ascii_digit()) {
        Err(Skipped(NOT_A_JOB))
    } else if id.contains('.') || has_no_user {
        Err(Skipped(STEP))
    } else if whole.is_none() && !sheet.has(USERS[0].0) {
        Err(Skipped(CUT_ID))
    } else {
        Ok(id)
    }
}

fn resources(row: &Row<'_>) -> Result<Resources, Unusable> {
    let mut lists = Vec::new();
    for column in RESOURCES {
        let problem = || Malformed(column, "is not a list like cpu=8,gres/gpu=2".into());
        lists.push(gres::parse(row.cell(column)).ok_or_else(problem)?);
    }
    let nodes = lists.iter().find_map(|list| list.nodes).or(row.cell("NNodes").parse().ok());
    let (is_cut, has_parts) =
        (lists.iter().any(|list| list.is_cut), lists.iter().any(|list| list.has_parts));
    let with_gpus = lists.into_iter().find(|list| list.gpus > 0);
    Ok(Resources { nodes, is_cut, has_parts, ..with_gpus.unwrap_or_default() })
}

/// The time since 1970. `SLURM_TIME_FORMAT=%s` prints it as a number.
fn date(row: &Row<'_>, column: &'static str) -> Result<Option<Duration>, Unusable> {
    let text = row.cell(column);
    if matches!(text, "" | "Unknown" | "None") {
        return Ok(None);
    }
    let written = || humantime::parse_rfc3339_weak(text).ok()?.duration_since(UNIX_EPOCH).ok();
    // A smaller number is a spreadsheet's count of days, or a date without its dashes.
    let seconds = text.parse().ok().filter(|&seconds| seconds >= 100_000_000);
    let time = seconds.map(Duration::from_secs).or_else(written);
    let problem = "is not a time like 2026-03-02T14:05:00; unset SLURM_TIME_FORMAT, and give the \
                   file as sacct wrote it";
    time.filter(is_in_range).map(Some).ok_or_else(|| Malformed(column, problem.into()))
}

fn limit(row: &Row<'_>) -> Result<Option<Duration>, Unusable> {
    let [minutes, cut_minutes] = LIMIT_MINUTES.map(|column| count(row, column, 60.0));
    Ok(length(row, LIMIT)?.or(minutes?).or(cut_minutes?))
}

/// Whether a length of time is a word, like `UNLIMITED`, that stands for none.
fn is_no_length(text: &str) -> bool {
    let words = ["", "UNLIMITED", "Partition_Limit", "Partition+", "INVALID"];
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

fn length(row: &Row<'_>, column: &'static str) -> Result<Option<Duration>, Unusable> {
    let text = row.cell(column);
    if is_no_length(text) {
        return Ok(None);
    }
    // A limit of ten days or more is cut like `14-00:00:+`. Its seconds are always 0.
    let text = text.strip_suffix(":+").or(text.strip_suffix(":00+")).unwrap_or(text);
    let time = hostler_core::duration::parse(text).ok().filter(is_in_range);
    let problem = || Malformed(column, "is not a length of time like 1-02:30:00".into());
    time.map(Some).ok_or_else(problem)
}

/// A length of time as a number, in units of so many seconds.
fn count(row: &Row<'_>, column: &'static str, unit: f64) -> Result<Option<Duration>, Unusable> {
    let text = row.cell(column);
    if is_no_length(text) {
        return Ok(None);
    }
    match Notation::default().number(text).map_err(|problem| Malformed(column, problem))? * unit {
        seconds if seconds > MAX_SECONDS => Err(Malformed(column, "is over 300 years".into())),
        seconds => Ok(Some(Duration::from_secs_f64(seconds))),
    }
}

fn is_in_range(time: &Duration) -> bool {
    time.as_secs_f64() <= MAX_SECONDS
}
