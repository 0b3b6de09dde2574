//! Draws the devices' periods as lines of signs, which need no colour.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::SystemTime;

use anstyle::{AnsiColor, Style};
use hostler_core::{LeaseId, printable};
use jiff::tz::TimeZone;
use textwrap::core::display_width;

use super::axis::Axis;
use super::periods::{Period, Track, Use};
use crate::output::counted;
use crate::screen::{BAD, BOLD, PLAIN, Screen, WARN, cut};

const MOST_ROWS: usize = 16;
const MOST_COLUMNS: usize = 120;
const GAP: usize = 2;

#[derive(Clone, Copy, PartialEq)]
struct Cell {
    what: Use,
    /// Unless several leases have the column.
    lease: Option<LeaseId>,
}

/// Devices with consecutive numbers, whose cells are the same.
struct Row<'a> {
    /// Their labels without the number.
    kind: &'a str,
    first: &'a str,
    last: &'a str,
    devices: usize,
    cells: Vec<Cell>,
}

fn look(what: Use) -> (char, Style, &'static str) {
    let booked = AnsiColor::Cyan.on_default();
    match what {
        Use::Free => ('.', PLAIN.dimmed(), "free"),
        Use::Unavailable => ('/', PLAIN.dimmed(), "not available"),
        Use::Preemptible => ('~', PLAIN, "preemptible"),
        Use::Kept => ('*', PLAIN, "kept for a waiter"),
        Use::HeldInPart => ('-', PLAIN, "shares held"),
        Use::Held => ('=', PLAIN, "held"),
        Use::Unlimited => ('>', PLAIN, "no time limit"),
        Use::Maintenance => ('X', WARN, "maintenance"),
        Use::BookedInPart => ('+', booked, "shares booked"),
        Use::Booked => ('#', booked, "booked"),
        Use::Contested => ('!', BAD, "a lease is in the way"),
    }
}

/// The chart begins with `period`, and is at least as long if the screen allows that.
pub fn draw(
    tracks: &[Track<'_>],
    period: Range<SystemTime>,
    zone: &TimeZone,
    screen: Screen,
) -> String {
    // The widest label that a row of several devices can get, like `gpu 10-15`.
    let widest = tracks.iter().map(|it| display_width(it.label) + 1 + number(it.label).len()).max();
    let Some(margin) = widest.map(|widest| widest.min(screen.width / 3)) else {
        return String::new();
    };
    let axis = Axis::covering(&period, (screen.width - margin - GAP).min(MOST_COLUMNS), zone);
    let columns = Vec::from_iter(axis.columns().map(|it| it.start.max(period.start)..it.end));
    let mut rows = merged(tracks, &columns, Use::Free);
    if rows.len() > MOST_ROWS {
        // Without the holders' ids, more devices look the same.
        rows = merged(tracks, &columns, Use::Maintenance);
    }
    let hidden = shorten(&mut rows);

    let title = screen.sentence(&format!("timeline: {}", axis.scale()));
    let mut lines = vec![title.trim_end().to_owned()];
    for heading in [axis.days(), axis.hours()].iter().filter(|it| !it.is_empty()) {
        lines.push(" ".repeat(margin + GAP) + &screen.paint(BOLD, heading.trim_end()));
    }
    for row in &rows {
        let label = row.label(margin);
        let padding = " ".repeat((margin + GAP).saturating_sub(display_width(&label)));
        lines.push(label + &padding + &row.bars(screen));
    }
    lines.extend((hidden > 0).then(|| format!("({})", counted(hidden, "more device"))));
    lines.extend(legend(&rows, screen));
    lines.join("\n") + "\n"
}

/// The digits with which a label ends.
fn number(label: &str) -> &str {
    &label[label.trim_end_matches(|it: char| it.is_ascii_digit()).len()..]
}

/// Only cells from `named` upwards keep their lease's id.
fn merged<'a>(tracks: &[Track<'a>], columns: &[Range<SystemTime>], named: Use) -> Vec<Row<'a>> {
    let mut rows = Vec::<Row<'_>>::new();
    for &Track { label, ref periods } in tracks {
        let cells = Vec::from_iter(columns.iter().map(|column| cell(periods, column, named)));
        let (kind, number) = label.split_at(label.len() - number(label).len());
        let follows = |last: &str| match (last.parse::<u32>(), number.parse::<u64>()) {
            (Ok(last), Ok(number)) => u64::from(last) + 1 == number,
            _ => false,
        };
        match rows.last_mut() {
            Some(row) if row.kind == kind && follows(row.last) && row.cells == cells => {
                (row.last, row.devices) = (number, row.devices + 1);
            }
            _ => rows.push(Row { kind, first: number, last: number, devices: 1, cells }),
        }
    }
    rows
}

/// A period fills every column that it touches, so even the shortest is seen.
fn cell(periods: &[Period], column: &Range<SystemTime>, named: Use) -> Cell {
    let touches = |it: &&Period| it.start < column.end && it.end.is_none_or(|it| it > column.start);
    let what = periods.iter().filter(touches).map(|it| it.what).max().unwrap_or(Use::Free);
    let shown = periods.iter().filter(touches).filter(|it| it.what == what);
    let leases = BTreeSet::from_iter(shown.map(|it| it.lease));
    let is_named = leases.len() == 1 && what >= named;
    Cell { what, lease: if is_named { leases.into_iter().next().flatten() } else { None } }
}

/// Leaves out rows beyond the limit, those with a booking last. Returns how many devices they had.
fn shorten(rows: &mut Vec<Row<'_>>) -> usize {
    let mut numbered = Vec::from_iter(rows.drain(..).enumerate());
    let is_booked = |cell: &Cell| cell.what > Use::Maintenance && cell.lease.is_some();
    numbered.sort_by_key(|(_, row)| row.cells.iter().position(is_booked).unwrap_or(usize::MAX));
    let hidden = numbered.split_off(numbered.len().min(MOST_ROWS));
    numbered.sort_by_key(|&(at, _)| at);
    rows.extend(numbered.into_iter().map(|(_, row)| row));
    hidden.iter().map(|(_, row)| row.devices).sum()
}

impl Row<'_> {
    /// A narrow screen cuts the kind, and keeps the numbers.
    fn label(&self, width: usize) -> String {
        let Self { first, last, .. } = self;
        let numbers = if self.devices == 1 { (*first).into() } else { format!("{first}-{last}") };
        let kind = cut(&printable(self.kind), width.saturating_sub(numbers.len()).max(1));
        cut(&(kind + &numbers), width)
    }

    /// Each bar begins with its lease's id, if that leaves room for its sign.
    fn bars(&self, screen: Screen) -> String {
        let bar = |cells: &[Cell]| {
            let (sign, style, _) = look(cells[0].what);
            let id = cells[0].lease.map(|id| id.to_string()).filter(|id| id.len() < cells.len());
            let id = id.unwrap_or_default();
            let signs = sign.to_string().repeat(cells.len() - id.len());
            screen.paint(style, &(id + &signs))
        };
        self.cells.chunk_by(|a, b| a == b).map(bar).collect()
    }
}

/// Explains the signs that the rows have. No line breaks within an explanation.
fn legend(rows: &[Row<'_>], screen: Screen) -> Vec<String> {
    let uses = BTreeSet::from_iter(rows.iter().flat_map(|row| &row.cells).map(|cell| cell.what));
    let mut lines = Vec::<(String, usize)>::new();
    for (sign, style, meaning) in uses.into_iter().map(look) {
        let text = format!("{} {meaning}", screen.paint(style, &sign.to_string()));
        let width = meaning.len() + 2;
        match lines.last_mut() {
            Some((line, used)) if *used + 3 + width <= screen.width => {
                *line += &format!("   {text}");
                *used += 3 + width;
            }
            _ => lines.push((text, width)),
        }
    }
    lines.into_iter().map(|(line, _)| line).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::axis::tests::{at, berlin};
    use super::*;

    fn after(minutes: u64) -> SystemTime {
        at("2026-12-31T14:00+01") + Duration::from_mins(minutes)
    }

    fn period(what: Use, lease: u64, start: u64, end: Option<u64>) -> Period {
        Period { what, lease: Some(LeaseId(lease)), start: after(start), end: end.map(after) }
    }

    fn drawn(labels: &[String], periods: impl Fn(usize) -> Vec<Period>, width: usize) -> String {
        let tracks = labels.iter().enumerate();
        let tracks =
            Vec::from_iter(tracks.map(|(at, label)| Track { label, periods: periods(at) }));
        draw(&tracks, after(20)..after(23 * 60), &berlin(), Screen::plain(width))
    }

    fn labels(kind: &str, count: usize) -> Vec<String> {
        (0..count).map(|at| format!("{kind}{at}")).collect()
    }

    #[test]
    fn equal_neighbours_share_a_row_and_a_booking_of_a_minute_is_seen() {
        let booking = period(Use::Booked, 12, 19 * 60, Some(23 * 60));
        let periods = |at| match at {
            0 | 1 => vec![period(Use::Held, 1, 0, Some(150)), booking],
            2 => vec![period(Use::Unlimited, 2, 0, None)],
            3 => {
                vec![period(Use::HeldInPart, 3, 0, Some(240)), period(Use::HeldInPart, 4, 0, None)]
            }
            5 => vec![period(Use::Booked, 7, 610, Some(611))],
            _ => Vec::new(),
        };
        let expected = "\
timeline: 1h a column, in CET
         Thu 31 Dec|Fri 1 Jan
             18    00    06    12    18
gpu 0-1  1==................12##........
gpu 2    2>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>
gpu 3    ----4--------------------------
gpu 4    ...............................
gpu 5    ..........#....................
gpu 6-7  ...............................
. free   - shares held   = held
> no time limit   # booked
";
        assert_eq!(drawn(&labels("gpu ", 8), periods, 40), expected);
    }

    #[test]
    fn booked_devices_stay_in_sight_among_64_that_all_differ() {
        let periods = |at: usize| {
            let held = period(Use::Held, 100 + at as u64, 0, Some(60 + 120 * (at as u64 % 2)));
            let booking = (at == 63).then(|| period(Use::Booked, 9, 600, Some(900)));
            [held].into_iter().chain(booking).collect()
        };
        let shown = drawn(&labels("gpu ", 64), periods, 80);
        assert!(shown.contains("\ngpu 63 ") && shown.contains("9###"), "{shown}");
        assert!(shown.contains("\n(48 more devices)\n"), "{shown}");

        let alike = |at: usize| vec![period(Use::Held, 100 + at as u64, 0, Some(60))];
        assert!(drawn(&labels("gpu ", 64), alike, 80).contains("\ngpu 0-63   ==..."));
    }

    #[test]
    fn no_line_is_wider_than_the_screen_and_the_numbers_of_devices_are_kept() {
        let periods = |_| vec![period(Use::Contested, 1, 60, None)];
        for width in 27..200 {
            let shown = drawn(&labels("幅\x1b.example.com/accelerator:", 12), periods, width);
            assert!(shown.lines().all(|line| display_width(line) <= width), "{shown}");
            assert!(shown.contains("0-11 ") && !shown.contains('\x1b'), "{shown}");
        }
    }
}
