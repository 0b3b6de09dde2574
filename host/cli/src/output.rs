//! Writing for people. Text from plugins and other users passes through here, and stays text.

use std::fmt::Display;
use std::io::{self, Write};

use hostler_core::printable;
use serde::Serialize;
use tabwriter::TabWriter;

/// Prints a result. A reader that has seen enough, like `head`, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    print_more(text).map(drop)
}

/// The same, and says whether anybody still reads.
pub fn print_more(text: &str) -> anyhow::Result<bool> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// A message of Hostler's own. It goes to stderr, since stdout may be a job's.
pub fn note(message: impl Display) {
    to_stderr("hostler", &printable(&message.to_string()));
}

pub fn warning(text: &str) {
    to_stderr("warning", &paragraph(text));
}

pub fn error(error: &anyhow::Error) {
    to_stderr("error", &paragraph(&format!("{error:#}")));
}

/// For Hostler's own text that has lines, such as a `help:` below an error.
pub fn paragraph(text: &str) -> String {
    Vec::from_iter(text.lines().map(printable)).join("\n")
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

fn to_stderr(prefix: &str, text: &str) {
    // In one write, so that jobs which share a terminal do not mix their lines. A job whose
    // stderr is closed still runs.
    let _ = io::stderr().write_all(format!("{prefix}: {text}\n").as_bytes());
}

/// Aligned columns under a heading.
pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<String> {
    let mut table = TabWriter::new(Vec::new());
    writeln!(table, "{}", heading.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", row.each_ref().map(|cell| printable(cell)).join("\t"))?;
    }
    let text = String::from_utf8(table.into_inner()?)?;
    Ok(text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
}
