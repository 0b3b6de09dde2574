//! Reads and shows times in the user's own time zone.

use std::time::SystemTime;

use hostler_core::duration;
use jiff::civil::{Date, DateTime, Time, Weekday};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{Timestamp, ZonedDateTime};

const EXPECTED: &str =
    r#"expected a time like "tomorrow 09:00", "mon 14:30", "2027-01-05 09:00" or "in 2h""#;
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// Like `Fri 2027-01-01 09:00 CET`, which [`parse`] reads back.
pub fn show(time: SystemTime) -> String {
    hostler_core::local_time(time, &TimeZone::system())
}

pub fn parse(text: &str) -> Result<SystemTime, String> {
    let zone = match TimeZone::try_system() {
        Ok(zone) => zone,
        Err(_) => match std::env::var("TZ") {
            Ok(name) => return Err(format!("TZ is {name:?}, which is no time zone known here")),
            // As in the C library.
            Err(_) => TimeZone::UTC,
        },
    };
    let time = parse_from(text, &Timestamp::now().to_zoned_datetime(zone))?;
    time.max(Timestamp::UNIX_EPOCH).try_into().map_err(|_| "that is too far ahead".into())
}

/// The parts of a time, in any order.
#[derive(Default)]
struct Words<'a> {
    date: Option<Date>,
    weekday: Option<Weekday>,
    time: Option<Time>,
    zone: Option<&'a str>,
}

fn parse_from(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let lower = text.trim().to_lowercase();
    if let Some(delay) = ["in ", "now+", "+"].iter().find_map(|it| lower.strip_prefix(it)) {
        let delay = duration::parse(delay.trim()).map_err(|why| why.to_string())?;
        // A whole second reads better, wherever the time is shown.
        let next_second = Timestamp::from_second(now.timestamp().as_second() + 1);
        return next_second
            .and_then(|it| it.checked_add(delay))
            .map_err(|_| "that is too far ahead".into());
    }
    if let Ok(exact) = text.trim().parse::<Timestamp>() {
        return Ok(exact);
    }
    let joined =
        text.replace(" am", "am").replace(" pm", "pm").replace(" AM", "am").replace(" PM", "pm");
    let Words { date, weekday, time, zone } = Words::read(&joined, now.date())?;
    let time = time.ok_or_else(|| format!("it has no time of day; {EXPECTED}"))?;
    let fixed = zone.and_then(fixed_zone);
    if let Some(name) = zone.filter(|it| fixed.is_none() && it.contains('/')) {
        return Err(format!("{name:?} is no time zone known here"));
    }
    let now = now.with_time_zone(fixed.clone().unwrap_or_else(|| now.time_zone().clone()));
    let date = match (date, weekday) {
        (Some(date), Some(weekday)) if date.weekday() != weekday => {
            return Err(format!("{date} is a {}", date.strftime("%A")));
        }
        (Some(date), _) => date,
        (None, weekday) => {
            let mut days = now.date().series(jiff::Span::new().days(1));
            let is_it = |day: &Date| {
                weekday.is_none_or(|it| day.weekday() == it)
                    && day.to_datetime(time) > now.datetime()
            };
            days.find(is_it).ok_or(EXPECTED)?
        }
    };
    resolve(date.to_datetime(time), now.time_zone(), zone.filter(|_| fixed.is_none()))
}

impl<'a> Words<'a> {
    fn read(text: &'a str, today: Date) -> Result<Self, String> {
        let mut words = Self::default();
        for word in text.split([' ', ',', '\t', '\u{a0}', '\u{202f}']).filter(|it| !it.is_empty()) {
            let lower = word.to_lowercase();
            let weekday = WEEKDAYS.iter().position(|it| lower.len() >= 3 && it.starts_with(&lower));
            let is_twice = if matches!(&*lower, "at" | "on") {
                false
            } else if lower == "today" {
                words.date.replace(today).is_some()
            } else if lower == "tomorrow" {
                words.date.replace(today.tomorrow().map_err(|it| it.to_string())?).is_some()
            } else if let Some(weekday) = weekday {
                words.weekday.replace(Weekday::Monday.wrapping_add(weekday as i64)).is_some()
            } else if let Ok(both) =
                DateTime::strptime("%Ft%R", &lower).or_else(|_| DateTime::strptime("%Ft%T", &lower))
            {
                words.date.replace(both.date()).is_some()
                    | words.time.replace(both.time()).is_some()
            } else if let Ok(date) =
                Date::strptime("%F", word).or_else(|_| Date::strptime("%Y/%m/%d", word))
                && date.year() > 1000
            {
                words.date.replace(date).is_some()
            } else if let Some(time) = time_of_day(&lower) {
                words.time.replace(time).is_some()
            } else if word.starts_with(|it: char| it.is_ascii_digit()) {
                return Err(format!(
                    "{word:?} is neither a date like 2027-01-05 nor a time of day like 09:00 or 9pm"
                ));
            } else {
                words.time.is_none() || words.zone.replace(word).is_some()
            };
            if is_twice {
                return Err(format!("{word:?} makes no sense there; {EXPECTED}"));
            }
        }
        Ok(words)
    }
}

fn time_of_day(word: &str) -> Option<Time> {
    let formats = ["%R", "%T", "%I%P", "%I:%M%P"];
    let noon = (word == "noon").then(|| Time::constant(12, 0, 0, 0));
    noon.or_else(|| formats.iter().find_map(|format| Time::strptime(format, word).ok()))
}

/// UTC, an offset like `+01:00`, or a name like `Europe/Berlin`.
fn fixed_zone(word: &str) -> Option<TimeZone> {
    if ["utc", "z"].contains(&&*word.to_lowercase()) {
        return Some(TimeZone::UTC);
    }
    let offset = || {
        jiff::fmt::strtime::parse("%:::z", word)
            .or_else(|_| jiff::fmt::strtime::parse("%z", word))
            .ok()?
            .offset()
    };
    if word.contains('/') { TimeZone::get(word).ok() } else { offset().map(TimeZone::fixed) }
}

/// The instant at which a zone's clocks show `time`. An `abbreviation` like CET must be the one that
/// the zone has then, and so tells apart the two times that a clock change makes equal.
fn resolve(
    time: DateTime,
    zone: &TimeZone,
    abbreviation: Option<&str>,
) -> Result<Timestamp, String> {
    let (shown, name) = (time.strftime("%F %R"), zone.iana_name().unwrap_or("your time zone"));
    let offsets: Vec<Offset> = match zone.to_ambiguous_timestamp(time).offset() {
        AmbiguousOffset::Unambiguous { offset } => vec![offset],
        AmbiguousOffset::Fold { before, after } => vec![before, after],
        AmbiguousOffset::Gap { .. } => {
            return Err(format!(
                "{shown} does not exist in {name}, because the clocks go forward then"
            ));
        }
    };
    let instants = offsets.iter().filter_map(|offset| offset.to_timestamp(time).ok());
    let instants = Vec::from_iter(instants.map(|it| it.to_zoned_datetime(zone.clone())));
    let is_meant = |it: &&ZonedDateTime| {
        abbreviation.is_none_or(|word| it.strftime("%Z").to_string().eq_ignore_ascii_case(word))
    };
    let written = |format| {
        Vec::from_iter(instants.iter().map(|it| it.strftime(format).to_string())).join(" or ")
    };
    match (&Vec::from_iter(instants.iter().filter(is_meant))[..], abbreviation) {
        ([only], _) => Ok(only.timestamp()),
        ([], Some(word)) => Err(format!(
            "{name} has {} at that time, not {word:?}; for another zone, write its offset or its name, \
             like +01:00 or Europe/Berlin",
            written("%Z")
        )),
        ([], None) => Err("that is too far ahead".into()),
        _ => Err(format!(
            "{shown} happens twice in {name}, because the clocks go back then; write {}",
            written("\"%F %R %:z\"")
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On Thursday 2026-12-31 at 12:00, in central Europe.
    fn read(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now =
            "2026-12-31T11:00:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(zone.clone());
        parse_from(text, &now).map(|time| hostler_core::local_time(time.try_into().unwrap(), &zone))
    }

    #[test]
    fn every_way_to_write_tomorrow_at_nine_gives_the_same_time() {
        for text in [
            "tomorrow 09:00",
            " Tomorrow at 9:00 ",
            "9am tomorrow",
            "tomorrow, 9 AM",
            "09:00",
            "fri 9:00am",
            "Friday 09:00:00",
            "2027-01-01 09:00",
            "2027/01/01 09:00",
            "2027-01-01T09:00",
            "2027-01-01T08:00:00Z",
            "2027-01-01 08:00 UTC",
            "2027-01-01 10:00 +02:00",
            "2027-01-01 10:00 +02",
            "Fri 2027-01-01 09:00 CET",
            "in 20h 59m 59s",
        ] {
            assert_eq!(read(text).as_deref(), Ok("Fri 2027-01-01 09:00 CET"), "{text}");
        }
    }

    #[test]
    fn time_without_a_date_is_the_next_such_time() {
        assert_eq!(read("5pm").unwrap(), "Thu 2026-12-31 17:00 CET");
        assert_eq!(read("thu 11:00").unwrap(), "Thu 2027-01-07 11:00 CET");
    }

    #[test]
    fn time_that_a_clock_change_skips_or_repeats_is_refused_with_the_cause() {
        assert!(read("2027-03-28 02:30").unwrap_err().ends_with("the clocks go forward then"));
        let twice = read("2027-10-31 02:30").unwrap_err();
        assert!(twice.ends_with(
            r#"go back then; write "2027-10-31 02:30 +02:00" or "2027-10-31 02:30 +01:00""#
        ));
        assert_eq!(read("2027-10-31 02:30 +02:00").unwrap(), "Sun 2027-10-31 02:30 CEST");
        assert_eq!(read("2027-10-31 02:30 cet").unwrap(), "Sun 2027-10-31 02:30 CET");
    }

    #[test]
    fn unknown_zone_is_named() {
        let error = read("09:00 Europe/Nowhere").unwrap_err();
        assert_eq!(error, r#""Europe/Nowhere" is no time zone known here"#);
    }

    #[test]
    fn time_that_could_mean_two_things_is_refused() {
        for text in [
            "",
            "tomorrow",
            "tomorrow 9",
            "01/02/2027 09:00",
            "01-02-27 09:00",
            "mon 2027-01-01 09:00",
            "next mon 09:00",
            "09:00 10:00",
            "2027-07-01 09:00 CET",
            "09:00 EST",
            "25:00",
            "2027-02-30 09:00",
            "in 5",
            "9.00",
        ] {
            assert!(read(text).is_err(), "{text}: {:?}", read(text));
        }
    }

    #[test]
    fn fuzzing_gives_times_that_read_back_as_they_are_shown() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = Timestamp::from_second(1_798_714_800).unwrap().to_zoned_datetime(zone.clone());
        let examples = [
            "tomorrow 09:00",
            "Mon at 2:30 pm UTC",
            "2027-10-31 02:30 CEST",
            "2027/01/05, noon +05:30",
            "2027-01-05T09:00:00Z",
            "in 2h",
        ];
        hostler_test_support::fuzz::run(&examples, |mutant| {
            let Ok(time) = parse_from(&mutant.text(), &now) else { return false };
            let Ok(system_time) = SystemTime::try_from(time.max(Timestamp::UNIX_EPOCH)) else {
                return false;
            };
            let shown = hostler_core::local_time(system_time, &zone);
            // The daemon refuses the past, and what is more than a year ahead.
            if (0..400 * 86_400).contains(&(time.as_second() - now.timestamp().as_second())) {
                let again = parse_from(&shown, &now).unwrap();
                assert_eq!(again.as_second() / 60, time.as_second() / 60, "{shown}");
            }
            true
        });
    }
}
