//! Reads a CSV file in the format of Alibaba's trace. `docs/plugin-authors/replay.md` describes the
//! columns.

use std::time::Duration;

use anyhow::ensure;
use hostler_core::{Amount, Portion, Request, WHOLE, and_list};

use super::number::Notation;
use super::sheet::{Row, Sheet};
use super::trace::{
    MAX_SECONDS, NEVER_RAN, NO_END, NO_GPU, NO_USER, Task, TaskKind, TaskQueue, Trace, whole_gpus,
};

const GPUS: &str = "num_gpu";
const SHARE: &str = "gpu_milli";
const CREATED: &str = "creation_time";
const STARTED: &str = "scheduled_time";
const ENDED: &str = "deletion_time";
const LIMIT: &str = "time_limit";
const QUEUE: &str = "queue";
const CLASS: &str = "qos";
const MODEL: &str = "gpu_spec";
/// The users' names come from the first of these columns that the trace has.
const USERS: [&str; 2] = ["user", CLASS];

pub const REQUIRED: [&str; 5] = [GPUS, SHARE, CREATED, STARTED, ENDED];
const MAX_GPUS: u32 = 1_000_000;

pub fn parse(sheet: &Sheet<'_>) -> anyhow::Result<Trace> {
    let missing = Vec::from_iter(REQUIRED.into_iter().filter(|column| !sheet.has(column)));
    ensure!(
        missing.is_empty(),
        "its heading lacks {}\n  help: a trace is a CSV file with the columns {}",
        and_list(missing),
        and_list(REQUIRED)
    );
    sheet.require_unique(&[&REQUIRED[..], &USERS, &[QUEUE, LIMIT]].concat())?;
    let mut notation = Notation::default();
    for row in sheet.rows() {
        row.require_fit()?;
        REQUIRED.iter().chain([&LIMIT]).for_each(|column| notation.learn(row.cell(column)));
    }
    let users_from = USERS.into_iter().find(|column| sheet.has(column));
    let mut trace = Trace { users_from, ..Default::default() };
    trace.notes.extend(match users_from {
        Some("user") => None,
        Some(column) => Some(format!("there is no user column, so each {column} is a user")),
        None => Some("there is no user or qos column, so all tasks are one user's".into()),
    });
    for row in sheet.rows() {
        trace.add((Fields { row, notation: &notation }).task(users_from)?)?;
    }
    Ok(trace)
}

struct Fields<'a> {
    row: Row<'a>,
    notation: &'a Notation,
}

impl Fields<'_> {
    /// The inner error says why a sound row cannot be replayed.
    fn task(&self, users_from: Option<&str>) -> anyhow::Result<Result<Task, &'static str>> {
        let gpus = self.count(GPUS, 0, MAX_GPUS)?;
        let arrives = self.time(CREATED)?.ok_or_else(|| self.missing(CREATED))?;
        if gpus == 0 {
            return Ok(Err(NO_GPU));
        }
        let share = self.count(SHARE, 1, WHOLE)?;
        let Some(started) = self.time(STARTED)? else {
            return Ok(Err(NEVER_RAN));
        };
        let Some(ended) = self.time(ENDED)? else {
            return Ok(Err(NO_END));
        };
        let backwards = || self.row.cell_error(ENDED, format!("is before its {STARTED}"));
        let user = users_from.map(|column| self.name(column)).transpose()?.flatten();
        let kind = TaskKind {
            name: None,
            queue: self.name(QUEUE)?.map(TaskQueue::Required),
            class: self.text(CLASS).map(String::from),
            preemptible: false,
            priority: 0,
            request: Request {
                part: (share < WHOLE).then_some(Portion::Share(Amount(share.into()))),
                ..whole_gpus(gpus)
            },
            caveats: Vec::from_iter(self.text(MODEL).and(Some("whose gpu_spec is ignored"))),
        };
        Ok(Ok(Task {
            user: user.as_deref().unwrap_or(NO_USER).into(),
            kind: kind.into(),
            arrives,
            runs: ended.checked_sub(started).ok_or_else(backwards)?,
            limit: self.time(LIMIT)?.filter(|limit| !limit.is_zero()),
        }))
    }

    fn text(&self, column: &str) -> Option<&str> {
        // What R, pandas, databases and spreadsheets write for no value.
        let none = ["", "-", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"];
        Some(self.row.cell(column)).filter(|text| !none.contains(text))
    }

    fn name(&self, column: &str) -> anyhow::Result<Option<String>> {
        self.row.name(column).map_err(|problem| self.row.cell_error(column, problem))
    }

    fn number(&self, column: &str) -> anyhow::Result<Option<f64>> {
        let number = self.text(column).map(|text| self.notation.number(text));
        number.transpose().map_err(|problem| self.row.cell_error(column, problem))
    }

    fn count(&self, column: &str, least: u32, most: u32) -> anyhow::Result<u32> {
        let number = self.number(column)?.ok_or_else(|| self.missing(column))?;
        if number.fract() != 0.0 || !(least.into()..=most.into()).contains(&number) {
            let problem = format!("is not a whole number from {least} to {most}");
            return Err(self.row.cell_error(column, problem));
        }
        Ok(number as u32)
    }

    fn time(&self, column: &str) -> anyhow::Result<Option<Duration>> {
        match self.number(column)? {
            Some(seconds) if seconds > MAX_SECONDS => {
                Err(self.row.cell_error(column, "is more than 300 years; give times in seconds"))
            }
            seconds => Ok(seconds.map(Duration::from_secs_f64)),
        }
    }

    fn missing(&self, column: &str) -> anyhow::Error {
        self.row.cell_error(column, "is no value; fill it in, or remove the row if it is no task")
    }
}
