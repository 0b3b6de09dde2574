//! Reads what Slurm's `sacct` prints. `docs/plugin-authors/replay.md` describes the columns.

mod gres;
mod record;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use anyhow::ensure;
use hostler_core::and_list;
use record::{
    ARRIVALS, CUT_ID, CUT_RESOURCES, ELAPSED, END, IDS, NOT_A_JOB, RESOURCES, Record, START, STATE,
    USERS, Unusable,
};

use super::sheet::{Layout, Row, Sheet};
use super::trace::{NO_GPU, Trace};

/// `sacct` prints local times without their zone, which would jump when the clocks change.
pub const COMMAND: &str = "TZ=UTC sacct -a -X -D -P -S now-30days -o \
    JobID,User,Partition,Submit,Eligible,Start,End,Elapsed,Timelimit,State,AllocTRES";

/// The columns by which an export's heading is recognised.
pub const TYPICAL: [&str; 8] =
    ["JobID", "JobIDRaw", "Submit", "Elapsed", "AllocTRES", "ReqTRES", "AllocGRES", "AllocCPUS"];

/// The columns whose values may hold any character.
const FREE_TEXT: [&str; 11] = [
    "JobName",
    "Constraints",
    "WorkDir",
    "SubmitLine",
    "Comment",
    "AdminComment",
    "SystemComment",
    "Extra",
    "StdIn",
    "StdOut",
    "StdErr",
];

const SHORT: &str = "its line has fewer fields than the heading";
const AMBIGUOUS: &str = "a value has the delimiter in it, so its columns cannot be told apart";
const REPEATED: &str = "it repeats an earlier row";

pub fn parse(mut sheet: Sheet<'_>) -> anyhow::Result<Trace> {
    let help = format!("export the jobs with `{COMMAND}`");
    let missing = missing_columns(&sheet);
    ensure!(missing.is_empty(), "its heading lacks {}\n  help: {help}", and_list(missing));
    // `sacct` quotes nothing, so a quote in a job's name is part of the name.
    let as_printed = Layout::Delimited { delimiter: b'|', quotes: false };
    if matches!(sheet.layout, Layout::Delimited { delimiter: b'|', .. })
        && !sheet.heading_has_quotes()
    {
        sheet.layout = as_printed.clone();
    }

    let users_from = USERS.into_iter().find(|(column, _)| sheet.has(column));
    let mut trace = Trace { users_from: users_from.map(|(_, it)| it), ..Default::default() };
    let mut seen = HashSet::new();
    for row in sheet.rows() {
        // A spreadsheet may drop a row's last cells if they are empty, but `sacct` never does.
        let record = if sheet.layout == as_printed && row.is_short() {
            Err(Unusable::Skipped(SHORT))
        } else {
            read(&sheet, &row)
        };
        match record {
            Ok(Record { key: Some(key), .. }) if !seen.insert(key.clone()) => {
                trace.add(Err(REPEATED))?;
            }
            Ok(record) => trace.add(Ok(record.task))?,
            Err(Unusable::Skipped(why)) => trace.add(Err(why))?,
            Err(Unusable::Malformed(column, problem)) => {
                return Err(row.cell_error(column, format!("{problem}\n  help: {help}")));
            }
        }
    }

    match trace.users_from {
        Some("account") => {
            trace.notes.push("there is no User column, so each account is a user".into())
        }
        None => trace.notes.push("there is no User column, so all tasks are one user's".into()),
        Some(_) => {}
    }
    if !sheet.has(END) && !sheet.has(STATE) {
        let note = "there is no End or State column, so a job that still ran counts as ended";
        trace.notes.push(note.into());
    }
    let skipped_for = |why: &str| trace.skipped.contains_key(why);
    if [CUT_ID, CUT_RESOURCES, SHORT, AMBIGUOUS].into_iter().any(skipped_for) {
        trace.help = Some(help);
    } else if trace.tasks.is_empty() && skipped_for(NO_GPU) {
        trace.help = Some("Slurm records GPUs only if AccountingStorageTRES has gres/gpu".into());
    }
    Ok(trace)
}

/// Names the usual column for each thing that no column gives.
fn missing_columns(sheet: &Sheet<'_>) -> Vec<&'static str> {
    let needs = [
        (IDS[0], sheet.count(&IDS) > 0),
        (ARRIVALS[1], sheet.count(&ARRIVALS) > 0),
        (ELAPSED[0], sheet.count(&ELAPSED) > 0 || sheet.count(&[START, END]) == 2),
        (RESOURCES[0], sheet.count(&RESOURCES) > 0),
    ];
    needs.into_iter().filter(|(_, is_met)| !is_met).map(|(column, _)| column).collect()
}

/// A row with too many fields has the delimiter in a value. It is used if all the ways to read it
/// that make sense agree.
fn read(sheet: &Sheet<'_>, row: &Row<'_>) -> Result<Record, Unusable> {
    if row.surplus() == 0 {
        return record::read(sheet, row);
    }
    // A list of resources has commas of its own, which matters after `--delimiter=,`.
    let has_commas = matches!(sheet.layout, Layout::Delimited { delimiter: b',', .. });
    let lists: &[&str] = if has_commas { &RESOURCES } else { &[] };
    let rows =
        Vec::from_iter(FREE_TEXT.iter().chain(lists).filter_map(|it| row.with_surplus_in(it)));
    let mut readings = rows.iter().map(|row| record::read(sheet, row)).filter(|reading| {
        !matches!(reading, Err(Unusable::Malformed(..) | Unusable::Skipped(NOT_A_JOB)))
    });
    match readings.next() {
        Some(first) if readings.all(|other| other == first) => first,
        _ => Err(Unusable::Skipped(AMBIGUOUS)),
    }
}
