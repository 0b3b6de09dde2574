//! Lengths of time as people write them, like `1h 30m` or Slurm's `1:30:00`. It suits
//! `#[serde(with)]` too.

use std::time::Duration;

use humantime::DurationError;
use serde::{Deserialize, Deserializer, de};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidDuration {
    #[error("M could be minutes or months; write {0}m or {0}months")]
    CapitalM(String),
    #[error("{0} needs a unit (Slurm would assume minutes); write {0}s, {0}m, {0}h or {0}d")]
    NoUnit(u64),
    #[error(
        "it could be hours and minutes or, as in Slurm, minutes and seconds; write {0}h{1}m or \
         {0}m{1}s"
    )]
    TwoFields(u64, u64),
    #[error("a time has to be finite; leave it out to get the default, or write it like 30d")]
    Unlimited,
    #[error("it is too long, or its fraction is too fine; write it like 90s, 1h30m or 2d")]
    OutOfRange,
    #[error("expected a time like 90s, 1h30m or 2d, or as in Slurm 1:30:00 or 2-00:00:00")]
    Malformed,
}

pub fn parse(text: &str) -> Result<Duration, InvalidDuration> {
    let text = text.trim();
    if ["unlimited", "infinite"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Err(InvalidDuration::Unlimited);
    }
    if text.contains([':', '-']) { with_colons(text) } else { with_units(text) }
}

/// The forms of `sbatch --time` that have only one reading. Slurm takes `1:30` for 90 seconds,
/// where most people mean 90 minutes.
fn with_colons(text: &str) -> Result<Duration, InvalidDuration> {
    let number = |field: &str| {
        if field.is_empty() || !field.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(InvalidDuration::Malformed);
        }
        field.parse::<u32>().map(u64::from).or(Err(InvalidDuration::OutOfRange))
    };
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let fields: Vec<u64> = clock.split(':').map(number).collect::<Result<_, _>>()?;
    match (days, &fields[..]) {
        (None, &[first, second]) => Err(InvalidDuration::TwoFields(first, second)),
        (_, [_, _, _, _, ..]) => Err(InvalidDuration::Malformed),
        _ => {
            let parts = fields.iter().zip([HOUR, MINUTE, 1]).map(|(count, unit)| count * unit);
            Ok(Duration::from_secs(days.unwrap_or(0) * DAY + parts.sum::<u64>()))
        }
    }
}

/// Each number is read with its unit and by itself. Given the whole text, humantime would read
/// `1 30m` as 130 minutes, and panic where the parts add up to exactly 2⁶⁴ seconds.
fn with_units(text: &str) -> Result<Duration, InvalidDuration> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let characters = Vec::from_iter(text.chars());
    let parts = characters.chunk_by(|a, b| !a.is_alphabetic() || b.is_alphabetic());
    let mut sum = None::<Duration>;
    for part in parts {
        let more = one_part(String::from_iter(part).trim())?;
        sum = Some(sum.unwrap_or_default().checked_add(more).ok_or(InvalidDuration::OutOfRange)?);
    }
    sum.ok_or(InvalidDuration::Malformed)
}

fn one_part(part: &str) -> Result<Duration, InvalidDuration> {
    let (number, unit) = part.split_at(part.find(char::is_alphabetic).unwrap_or(part.len()));
    let number = number.trim_end();
    if !number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return Err(InvalidDuration::Malformed);
    }
    if unit.is_empty() {
        return Err(number.parse().map_or(InvalidDuration::Malformed, InvalidDuration::NoUnit));
    }
    match humantime::parse_duration(&part.to_ascii_lowercase()) {
        // Either guess does harm: a limit of 30 months, or a history kept for 6 minutes.
        Ok(_) if unit == "M" => Err(InvalidDuration::CapitalM(number.into())),
        Ok(time) => Ok(time),
        Err(DurationError::NumberOverflow) => Err(InvalidDuration::OutOfRange),
        Err(_) => Err(InvalidDuration::Malformed),
    }
}

/// A field that [`deserialize`] can read: a duration, or an optional one.
pub trait Field: Sized {
    fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error>;
}

impl Field for Duration {
    fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_str(Text)
    }
}

impl Field for Option<Duration> {
    fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Given(#[serde(deserialize_with = "deserialize")] Duration);
        Ok(Option::deserialize(from)?.map(|Given(duration)| duration))
    }
}

struct Text;

impl de::Visitor<'_> for Text {
    type Value = Duration;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(r#"a time in quotes, like "90s", "1h30m" or "1:30:00""#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Duration, E> {
        parse(text).map_err(|why| E::custom(format_args!("cannot read {text:?}: {why}")))
    }
}

pub fn deserialize<'de, T: Field, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::read(from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::span;

    #[test]
    fn every_spelling_with_one_reading_is_read() {
        let ninety_minutes =
            ["90m", "1h30m", " 1 h 30 min ", "1.5H", "90MIN", "1:30:00", "0:90:00", "0-1:30"];
        for text in ninety_minutes {
            assert_eq!(parse(text), Ok(Duration::from_secs(90 * MINUTE)), "{text}");
        }
        for text in ["60h", "2days 12Hours", "2-12", "2-12:00", "2-12:00:00", "60:00:00"] {
            assert_eq!(parse(text), Ok(Duration::from_secs(60 * HOUR)), "{text}");
        }
        assert_eq!(parse("1-02:03:04"), parse("1d 2h 3m 4s"));
        assert_eq!(parse("0"), Ok(Duration::ZERO));
        assert_eq!(parse("30months").map(span).as_deref(), Ok("913d 4h"));
    }

    #[test]
    fn spelling_with_two_readings_is_refused_with_forms_that_work() {
        for (text, forms) in [
            ("30M", "30m or 30months"),
            ("1h 30 M", "30m or 30months"),
            ("1.5M", "1.5m or 1.5months"),
            ("90", "90s, 90m, 90h or 90d"),
            ("1h30", "30s, 30m, 30h or 30d"),
            ("1:30", "1h30m or 1m30s"),
        ] {
            assert!(parse(text).unwrap_err().to_string().ends_with(forms), "{text}");
            assert!(forms.replace(" or", ",").split(", ").all(|form| parse(form).is_ok()));
        }
    }

    #[test]
    fn what_is_no_time_is_refused() {
        assert_eq!(parse("UNLIMITED"), Err(InvalidDuration::Unlimited));
        let texts = ["", "h", "1 30m", "1,5h", "-5m", "+1:00:00", "1::1", "1:2:3:4", "2-", "1-2-3"];
        for text in texts.into_iter().chain(["5 parsecs", "1.5", "1h 30:00"]) {
            assert_eq!(parse(text), Err(InvalidDuration::Malformed), "{text}");
        }
    }

    #[test]
    fn parts_that_add_up_to_more_than_a_duration_holds_are_refused() {
        for text in [
            "18446744073709551615s 1000000000ns",
            "18446744073709551615s500ms500ms",
            "0.5s 18446744073709551615 sec 500000µs",
            "18446744073709551615-00:00:00",
        ] {
            assert_eq!(parse(text), Err(InvalidDuration::OutOfRange), "{text}");
        }
        assert_eq!(parse("1h 3600000000000ns"), Ok(Duration::from_secs(7200)));
    }
}
