//! Lengths of time as people write them, like `1h 30m`. It suits `#[serde(with)]` too.

use std::time::Duration;

use humantime::DurationError;
use serde::{Deserialize, Deserializer, de};

/// humantime panics where the parts add up to exactly 2⁶⁴ seconds, though on no part alone.
pub fn parse(text: &str) -> Result<Duration, DurationError> {
    let characters = Vec::from_iter(text.chars());
    let parts = characters.chunk_by(|a, b| !a.is_alphabetic() || b.is_alphabetic());
    let mut parts = parts.filter_map(|it| humantime::parse_duration(&String::from_iter(it)).ok());
    parts.try_fold(Duration::ZERO, Duration::checked_add).ok_or(DurationError::NumberOverflow)?;
    humantime::parse_duration(text)
}

/// A duration, or perhaps none.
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
        f.write_str("a duration")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Duration, E> {
        parse(text).map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

pub fn deserialize<'de, T: Field, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::read(from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_that_add_up_to_more_than_a_duration_holds_are_refused() {
        for text in [
            "18446744073709551615s 1000000000ns",
            "18446744073709551615s500ms500ms",
            "0.5s 18 446 744 073 709 551 615 sec 500000µs",
        ] {
            assert_eq!(parse(text), Err(DurationError::NumberOverflow), "{text}");
        }
        assert_eq!(parse("1h 3600000000000ns"), Ok(Duration::from_secs(7200)));
    }
}
