//! A table with named columns, wherever in its file a spreadsheet or a terminal has put it.

use std::cmp::Reverse;

use anyhow::{anyhow, ensure};
use csv::{Position, ReaderBuilder, StringRecord};

use super::fixed_width;

/// The heading must be within this many rows of the top.
const TITLE_ROWS: usize = 50;

#[derive(Clone, PartialEq)]
pub enum Layout {
    Delimited {
        delimiter: u8,
        quotes: bool,
    },
    /// The widths of the columns.
    Fixed(Vec<usize>),
}

pub struct Sheet<'a> {
    text: &'a str,
    pub layout: Layout,
    /// Where in the text the heading's row ends.
    body: usize,
    columns: Vec<String>,
}

pub struct Row<'a> {
    sheet: &'a Sheet<'a>,
    cells: StringRecord,
}

impl<'a> Sheet<'a> {
    /// The heading is the first row that has the most of the `known` columns.
    pub fn find(text: &'a str, known: &[&str]) -> Self {
        let delimited = b",;\t|".map(|delimiter| Layout::Delimited { delimiter, quotes: true });
        let lines = text.split(['\r', '\n']).filter(|line| !line.is_empty());
        let fixed = lines.take(TITLE_ROWS).find_map(fixed_width::widths).map(Layout::Fixed);
        let mut sheets = Vec::new();
        for layout in delimited.into_iter().chain(fixed) {
            let mut rows = records(text, 0, &layout).take(TITLE_ROWS + 1).peekable();
            while let Some(row) = rows.next() {
                let body = rows.peek().map_or(text.len(), offset);
                let columns = Vec::from_iter(row.iter().map(|it| String::from_iter(name(it))));
                sheets.push(Self { text, layout: layout.clone(), body, columns });
            }
        }
        let empty = Self { text, layout: Layout::Fixed(vec![]), body: text.len(), columns: vec![] };
        sheets.into_iter().min_by_key(|sheet| Reverse(sheet.count(known))).unwrap_or(empty)
    }

    /// How many of these columns it has.
    pub fn count(&self, columns: &[&str]) -> usize {
        columns.iter().filter(|column| self.has(column)).count()
    }

    pub fn has(&self, column: &str) -> bool {
        self.positions(column).next().is_some()
    }

    pub fn require_unique(&self, columns: &[&str]) -> anyhow::Result<()> {
        for column in columns {
            let count = self.positions(column).count();
            ensure!(count < 2, "it has {count} columns named {column}; remove all but one");
        }
        Ok(())
    }

    /// Whether the program that wrote the file put quotes in its heading.
    pub fn heading_has_quotes(&self) -> bool {
        self.text[..self.body].trim_end().lines().next_back().is_some_and(|it| it.contains('"'))
    }

    fn positions(&self, column: &str) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(move |&at| name(column).eq(self.columns[at].chars()))
    }

    /// The rows below the heading, except for empty rows and repeats of the heading.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let has_data = |cells: &StringRecord| {
            let is_heading = cells.iter().zip(&self.columns).all(|(a, b)| name(a).eq(b.chars()));
            !is_heading && !cells.iter().all(|cell| cell.trim().is_empty())
        };
        let rows = records(self.text, self.body, &self.layout).filter(has_data);
        rows.map(|cells| Row { sheet: self, cells })
    }
}

impl Row<'_> {
    /// Empty if there is no such column.
    pub fn cell(&self, column: &str) -> &str {
        let at = self.sheet.positions(column).next();
        at.and_then(|at| self.cells.get(at)).unwrap_or_default().trim()
    }

    /// A user's or a queue's name. The error completes a sentence after the word "which".
    pub fn name(&self, column: &str) -> Result<Option<String>, &'static str> {
        match self.cell(column) {
            "" => Ok(None),
            // Two different names could have been decoded to the same text.
            name if name.contains(char::REPLACEMENT_CHARACTER) => {
                Err("is not UTF-8; save the file as \"CSV UTF-8\"")
            }
            name if name.contains(['\r', '\n']) => Err("has several lines; close its quotes"),
            name => Ok(Some(name.into())),
        }
    }

    /// Whether it ends before the heading's last name.
    pub fn is_short(&self) -> bool {
        self.sheet.columns.iter().skip(self.cells.len()).any(|column| !column.is_empty())
    }

    /// How many more fields it has than the heading, empty or not.
    pub fn surplus(&self) -> usize {
        self.cells.len().saturating_sub(self.sheet.columns.len())
    }

    /// Refuses a row that has values beyond the heading's last field.
    pub fn require_fit(&self) -> anyhow::Result<()> {
        let width = self.sheet.columns.len();
        let Layout::Delimited { delimiter, .. } = self.sheet.layout else { return Ok(()) };
        ensure!(
            self.cells.iter().skip(width).all(|cell| cell.trim().is_empty()),
            "line {} has more than the heading's {width} fields; put quotes around a value that \
             has {:?} in it",
            self.line(),
            char::from(delimiter)
        );
        Ok(())
    }

    /// The row as it reads if all its surplus delimiters are part of this column's value.
    pub fn with_surplus_in(&self, column: &str) -> Option<Self> {
        let Layout::Delimited { delimiter, .. } = self.sheet.layout else { return None };
        let first = self.sheet.positions(column).next()?;
        let (cells, last) = (Vec::from_iter(&self.cells), first + self.surplus());
        let value = cells.get(first..=last)?.join(&char::from(delimiter).to_string());
        let mut cells =
            StringRecord::from([&cells[..first], &[value.as_str()], &cells[last + 1..]].concat());
        cells.set_position(self.cells.position().cloned());
        Some(Self { sheet: self.sheet, cells })
    }

    /// `problem` completes a sentence after the word "which".
    pub fn cell_error(&self, column: &str, problem: impl std::fmt::Display) -> anyhow::Error {
        let value = String::from_iter(self.cell(column).chars().take(40));
        anyhow!("line {}: {column} is {value:?}, which {problem}", self.line())
    }

    /// The CSV reader's own line number points to the end of the previous record.
    fn line(&self) -> usize {
        let text = self.sheet.text;
        let after = text.get(offset(&self.cells)..);
        let from_here = after.unwrap_or_default().trim_start_matches(['\r', '\n']);
        text[..text.len() - from_here.len()].replace("\r\n", "\n").split(['\r', '\n']).count()
    }
}

/// The records from the byte `from` on, each with its position in the whole text.
fn records<'a>(
    text: &'a str,
    from: usize,
    layout: &'a Layout,
) -> impl Iterator<Item = StringRecord> {
    let text = &text[from..];
    let records: Box<dyn Iterator<Item = (usize, StringRecord)>> = match *layout {
        Layout::Delimited { delimiter, quotes } => {
            let mut reader = ReaderBuilder::new();
            reader.has_headers(false).flexible(true).delimiter(delimiter).quoting(quotes);
            // A flexible reader fails only on I/O and on bad UTF-8, and a `str` has neither.
            let records = reader.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
            Box::new(records.map(|cells| (offset(&cells), cells)))
        }
        Layout::Fixed(ref widths) => {
            Box::new(fixed_width::rows(text, widths).map(|(at, cells)| (at, cells.into())))
        }
    };
    records.map(move |(at, mut cells)| {
        cells.set_position(Some(Position::new().set_byte((from + at) as u64).clone()));
        cells
    })
}

fn offset(cells: &StringRecord) -> usize {
    cells.position().map_or(0, |at| at.byte() as usize)
}

/// Normalises a heading, so that `Num GPU` is the same as `num_gpu`.
fn name(heading: &str) -> impl Iterator<Item = char> {
    let kept = heading.chars().filter(|&it| !it.is_whitespace() && !matches!(it, '_' | '-'));
    kept.map(|it| it.to_ascii_lowercase())
}
