//! `hostler usage`.

use std::time::{SystemTime, UNIX_EPOCH};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hostler_api::{Client, Usage, UsageBy, UsageFilter, UsageRow};
use hostler_core::duration::{self, InvalidDuration};
use hostler_core::printable;
use humantime::format_rfc3339_seconds as stamp;

use crate::output::{self, note, or_dash, table};

#[derive(Args)]
pub struct Flags {
    /// The start, as a time ago like 7d or a UTC date like 2030-01-31 [default: a week before the
    /// end]
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// The end, in the same forms; a date means the start of that day [default: now]
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// What to group the rows by
    #[arg(long, default_value = "user")]
    #[arg(value_parser = PossibleValuesParser::new(UsageBy::ALL.iter().map(|by| by.word()))
        .try_map(|word| UsageBy::from_word(&word).ok_or("unknown word")))]
    by: UsageBy,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

pub fn parse_time(text: &str) -> Result<SystemTime, String> {
    const EXPECTED: &str =
        "expected a time ago like 7d, or a date in UTC like 2030-01-31 or 2030-01-31T12:00:00";
    let text = text.trim();
    // Slurm's durations are not accepted here, because `12:00:00` could mean noon and `2030-01` a
    // month.
    if text.contains([':', '-']) {
        return humantime::parse_rfc3339_weak(text)
            .or_else(|_| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")))
            .or(Err(EXPECTED.into()));
    }
    match duration::parse(text) {
        Ok(ago) => Ok(SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH)),
        Err(InvalidDuration::Malformed) => Err(EXPECTED.into()),
        Err(why) => Err(why.to_string()),
    }
}

pub async fn usage(mut client: Client, flags: Flags) -> anyhow::Result<()> {
    let Flags { since, until, by, json, csv } = flags;
    let usage = client.usage(&UsageFilter { since, until, by }).await?;
    if json {
        return output::json(&usage);
    }
    if usage.simulated {
        note("this node is simulated");
    }
    if let Some(time) = usage.complete_since {
        note(format!("leases that ended by {} are no longer kept (history.keep)", stamp(time)));
    }
    output::print(&if csv { as_csv(&usage)? } else { as_table(&usage)? })
}

fn as_table(usage: &Usage) -> anyhow::Result<String> {
    let row = |row: &UsageRow| {
        let hours = |hours: f64| format!("{hours:.2}");
        let used = if row.measured_hours > 0.0 { row.used_hours } else { None };
        [
            row.label.clone().unwrap_or_else(|| row.name.clone()),
            row.resource.clone(),
            row.leases.to_string(),
            hours(row.held_hours),
            hours(row.measured_hours),
            or_dash(row.used_hours.map(hours)),
            or_dash(used.map(|used| format!("{:.0}%", 100.0 * used / row.measured_hours))),
        ]
    };
    let by = usage.by.word().to_uppercase();
    let heading = [&by, "RESOURCE", "LEASES", "HELD", "MEASURED", "USED", "USED/MEASURED"];
    let table = table(heading, usage.rows.iter().map(row))?;
    Ok(format!("Device-hours from {} to {}\n\n{table}", stamp(usage.since), stamp(usage.until)))
}

fn as_csv(usage: &Usage) -> anyhow::Result<String> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    let hours = ["held_hours", "measured_hours", "used_hours"];
    csv.write_record([usage.by.word(), "resource", "leases"].iter().chain(&hours))?;
    for row in &usage.rows {
        let hours = [Some(row.held_hours), Some(row.measured_hours), row.used_hours];
        let hours = hours.map(|hours| hours.map(|hours| format!("{hours:.6}")).unwrap_or_default());
        let about = [csv_cell(&row.name), csv_cell(&row.resource), row.leases.to_string()];
        csv.write_record(about.iter().chain(&hours))?;
    }
    Ok(String::from_utf8(csv.into_inner()?)?)
}

/// A spreadsheet runs a cell that starts like a formula, quoted or not.
fn csv_cell(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", printable(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_csv() {
        let row =
            |name: &str| UsageRow { name: name.into(), resource: "r".into(), ..Default::default() };
        let rows = ["=1+1", " @x", "a,\"b\"", "\tc\n\x1b[2J"].map(row).into();
        let (since, until) = (SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH);
        let usage =
            Usage { since, until, complete_since: None, by: UsageBy::User, rows, simulated: true };
        let csv = as_csv(&usage).unwrap();
        let names =
            Vec::from_iter(csv.lines().skip(1).map(|line| line.split_once(",r,").unwrap().0));
        assert_eq!(names, ["'=1+1", "' @x", r#""a,""b""""#, r"\tc\n\u{1b}[2J"]);
    }
}
