//! The parts that an operator wants a card to have, like `3g.20gb,2x1g.5gb`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Card;
use crate::excerpt;

const WHOLE: &str = "whole";

/// How many parts of each profile. Without any, the card is whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout(pub(super) BTreeMap<String, u32>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0}; a layout is `whole`, or profiles with commas between them and perhaps a count, like \
     `3g.20gb,2x1g.5gb`"
)]
pub struct InvalidLayout(String);

/// Splits `2x1g.5gb` into its count and its profile.
fn counted(item: &str) -> Option<(&str, &str)> {
    let (count, name) = item.split_once(['x', '*', '×'])?;
    let count = count.trim_end();
    (!count.is_empty() && count.bytes().all(|b| b.is_ascii_digit()))
        .then_some((count, name.trim_start()))
}

/// Whether a layout could name a profile by this.
pub fn is_profile_name(name: &str) -> bool {
    let is_plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_.+".contains(&b);
    (1..=63).contains(&name.len())
        && name.bytes().all(is_plain)
        && name != WHOLE
        && counted(name).is_none()
}

impl Layout {
    pub fn is_whole(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, profile: &str) -> bool {
        self.0.contains_key(profile)
    }
}

impl Card {
    /// The parts that it has now.
    pub fn layout(&self) -> Layout {
        let mut counts = BTreeMap::new();
        for part in &self.parts {
            *counts.entry(part.site.profile.clone()).or_default() += 1;
        }
        Layout(counts)
    }
}

impl FromStr for Layout {
    type Err = InvalidLayout;

    fn from_str(text: &str) -> Result<Self, InvalidLayout> {
        let text = text.trim().to_ascii_lowercase();
        let mut counts = BTreeMap::<String, u32>::new();
        if text == WHOLE {
            return Ok(Self(counts));
        }
        for item in text.split(',').map(str::trim) {
            let (count, name) = counted(item).unwrap_or(("1", item));
            if !is_profile_name(name) {
                return Err(InvalidLayout(format!("{:?} is not a profile", excerpt(item, 64))));
            }
            match count.parse() {
                Ok(count @ 1..=Card::MOST_SLOTS) => {
                    *counts.entry(name.into()).or_default() += count
                }
                _ => {
                    let (item, most) = (excerpt(item, 64), Card::MOST_SLOTS);
                    return Err(InvalidLayout(format!("the count in {item:?} is not 1 to {most}")));
                }
            }
            if counts.values().sum::<u32>() > Card::MOST_SLOTS {
                return Err(InvalidLayout(format!("no card has over {} parts", Card::MOST_SLOTS)));
            }
        }
        Ok(Self(counts))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let item = |(name, &count): (&String, &u32)| match count {
            1 => name.clone(),
            _ => format!("{count}x{name}"),
        };
        if self.is_whole() {
            return f.write_str(WHOLE);
        }
        f.write_str(&Vec::from_iter(self.0.iter().rev().map(item)).join(","))
    }
}
