//! Divides the coming time into columns that begin at round local times.

use std::iter::successors;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use hostler_core::span;
use jiff::civil::Time;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

const HOUR: u64 = 60;
/// The minutes that a column can stand for. Each divides a day.
const STEPS: [u64; 7] = [15, 30, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR];
/// The least distance between two numbered hours, in columns.
const HOURS_APART: u64 = 4;

pub struct Axis {
    /// In minutes.
    step: u64,
    /// When each column begins, and when the last one ends.
    edges: Vec<ZonedDateTime>,
}

impl Axis {
    /// The finest axis of so many columns that covers the period, or else the coarsest.
    pub fn covering(period: &Range<SystemTime>, columns: usize, zone: &TimeZone) -> Self {
        let start = Timestamp::try_from(period.start).unwrap_or_default();
        let start = start.to_zoned_datetime(zone.clone());
        let mut axis = Self::new(&start, STEPS[0], columns);
        for &step in &STEPS[1..] {
            if axis.edges.last().is_some_and(|last| instant(last) < period.end) {
                axis = Self::new(&start, step, columns);
            }
        }
        axis
    }

    fn new(start: &ZonedDateTime, step: u64, columns: usize) -> Self {
        let (zone, length) = (start.time_zone(), Duration::from_mins(step));
        let past = Duration::from_mins(minute_of_day(start) % step)
            + Duration::new(start.second() as u64, start.subsec_nanosecond() as u32);
        let edges: Vec<ZonedDateTime> = if step <= HOUR {
            // An hour that the clocks repeat gets its columns twice, and a skipped one gets none.
            let first = start.timestamp().checked_sub(past).ok();
            let times = successors(first, |time| time.checked_add(length).ok());
            times.map(|time| time.to_zoned_datetime(zone.clone())).take(columns + 1).collect()
        } else {
            // The column with a clock change is longer or shorter, so the later ones stay round.
            let first = start.datetime().checked_sub(past).ok();
            let times = successors(first, |time| time.checked_add(length).ok());
            let times = times.filter_map(|time| time.to_zoned_datetime(zone.clone()).ok());
            times.take(columns + 1).collect()
        };
        Self { step, edges }
    }

    pub fn columns(&self) -> impl Iterator<Item = Range<SystemTime>> {
        self.edges.windows(2).map(|pair| instant(&pair[0])..instant(&pair[1]))
    }

    fn starts(&self) -> &[ZonedDateTime] {
        self.edges.split_last().map_or(&[], |(_, starts)| starts)
    }

    /// Like `1h a column, in CET`. It names the next zone too, if the clocks change.
    pub fn scale(&self) -> String {
        let mut text = format!("{} a column", span(Duration::from_mins(self.step)));
        let Some(first) = self.edges.first() else { return text };
        text += &first.strftime(", in %Z").to_string();
        if let Some(changed) = self.starts().iter().find(|it| it.offset() != first.offset()) {
            text += &changed.strftime(", and from %a %R in %Z").to_string();
        }
        text
    }

    /// A bar at the first column of each day, with as much of its name as fits.
    pub fn days(&self) -> String {
        let name = |day: &[ZonedDateTime]| {
            let (first, width) = (&day[0], day.len());
            let is_whole = first.time() == Time::midnight() || *first != self.edges[0];
            let bar = if is_whole { "|" } else { "" };
            let names = ["%a %-d %b", "%a %-d", "%a"].map(|it| first.strftime(it).to_string());
            let mut names = names.iter().map(String::as_str).chain([&names[2][..1]]);
            let name = names.find(|it| bar.len() + it.len() <= width).unwrap_or_default();
            format!("{:width$}", format!("{bar}{name}"))
        };
        self.starts().chunk_by(|a, b| a.date() == b.date()).map(name).collect()
    }

    /// Round hours, each beginning at its column. It is blank if only midnight would fit.
    pub fn hours(&self) -> String {
        let mut line = String::new();
        let fits = |every: &u64| *every >= HOURS_APART * self.step;
        let Some(every) = STEPS[2..].iter().copied().find(fits) else { return line };
        for (at, start) in self.starts().iter().enumerate() {
            let has_room = (at == 0 || line.len() < at) && at + 2 <= self.starts().len();
            if minute_of_day(start).is_multiple_of(every) && has_room {
                line = format!("{line:at$}{:02}", start.hour());
            }
        }
        line
    }
}

fn minute_of_day(time: &ZonedDateTime) -> u64 {
    time.hour() as u64 * HOUR + time.minute() as u64
}

fn instant(time: &ZonedDateTime) -> SystemTime {
    let seconds = time.timestamp().as_second().try_into().unwrap_or_default();
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn berlin() -> TimeZone {
        TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
    }

    pub fn at(time: &str) -> SystemTime {
        time.parse::<Timestamp>().unwrap().try_into().unwrap()
    }

    fn axis(from: &str, to: &str, columns: usize) -> Axis {
        Axis::covering(&(at(from)..at(to)), columns, &berlin())
    }

    #[test]
    fn columns_are_as_short_as_the_period_allows_and_begin_at_round_times() {
        let axis = axis("2026-12-31T14:20:07+01", "2027-01-01T13:00+01", 30);
        assert_eq!(axis.scale(), "1h a column, in CET");
        assert_eq!(axis.days(), "Thu 31 Dec|Fri 1 Jan          ");
        assert_eq!(axis.hours(), "    18    00    06    12    18");
        assert_eq!(axis.columns().next().unwrap().start, at("2026-12-31T14:00+01"));
    }

    #[test]
    fn day_of_a_clock_change_has_an_hour_more_or_less() {
        let autumn = axis("2027-10-31T00:00+02", "2027-11-01T02:00+01", 29);
        assert_eq!(autumn.scale(), "1h a column, in CEST, and from Sun 02:00 in CET");
        assert_eq!(autumn.days(), "|Sun 31 Oct              |Mon");
        assert_eq!(autumn.hours(), "00     06    12    18    00");
        let spring = axis("2027-03-28T00:00+01", "2027-03-29T02:00+02", 27);
        assert_eq!(spring.days(), "|Sun 28 Mar            |Mon");
    }

    #[test]
    fn long_columns_stay_round_after_a_clock_change() {
        let axis = axis("2027-03-27T13:00+01", "2027-03-30T00:00+02", 12);
        assert_eq!(axis.days(), "S |Sun|Mon|T");
        let sunday = axis.columns().nth(2).unwrap();
        assert_eq!(sunday, at("2027-03-28T00:00+01")..at("2027-03-28T06:00+02"));
    }

    #[test]
    fn columns_follow_each_other_and_begin_by_now_whenever_that_is() {
        let half_hour = TimeZone::posix("<+1030>-10:30<+11>-11,M10.1.0,M4.1.0").unwrap();
        let changes = [
            (berlin(), "2027-03-27T12:00Z"),
            (berlin(), "2027-10-30T12:00Z"),
            (half_hour, "2027-04-03T06:00Z"),
        ];
        for (zone, eve) in changes {
            for (minutes, step) in (0..1440).step_by(25).flat_map(|it| STEPS.map(|s| (it, s))) {
                let now = at(eve) + Duration::from_mins(minutes);
                let start = Timestamp::try_from(now).unwrap().to_zoned_datetime(zone.clone());
                let columns = Vec::from_iter(Axis::new(&start, step, 20).columns());
                assert!(columns[0].contains(&now), "{start} by {step}");
                assert!(columns.len() == 20 && columns.iter().all(|it| !it.is_empty()));
            }
        }
    }
}
