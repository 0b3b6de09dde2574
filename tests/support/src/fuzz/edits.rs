//! Changes to an input that know of numbers, words and lines.

use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

/// The edges of each integer type, and what only some readers take for a number.
const NUMBERS: &str = "0 1 -1 +1 -0 255 256 65536 2147483648 -2147483649 4294967295 4294967296 \
    9223372036854775807 -9223372036854775808 18446744073709551615 18446744073709551616 \
    340282366920938463463374607431768211456 ffffffffffffffff 0x 0.0005 0.999 1e19 1e308 1e-320 \
    inf -inf nan NaN 1,000 ٣";

/// Characters of every width, those that change width with their case, those that steer a
/// terminal, the marks of our formats, and escapes that TOML and JSON undo.
const MARKS: &str = "é|€|𝟗|İ|ß|\u{a0}|\u{feff}|\u{202e}|\u{2028}|\0|\x1b[2J|\x7f|\u{9b}|\n|\r|\r\n|\t| \
    |\"|'|\\|\\x|\\u0000|\\u001b|\\n|,|;|:|=|.|..|/|/../|-|*|?|#|%|(|)|[|]|{|}";

#[derive(Clone, Debug)]
pub struct Edit {
    place: Place,
    change: Change,
}

#[derive(Clone, Debug)]
struct Place(Unit, Index);

/// Whole words and lines keep the syntax sound, so that a mutant gets past it.
#[derive(Clone, Copy, Debug)]
enum Unit {
    Bytes(usize),
    Digits,
    Word,
    Line,
}

#[derive(Clone, Debug)]
enum Change {
    Put(Vec<u8>),
    Repeat(usize),
    /// Replaces the part with one of the same kind from any example.
    Splice(Index, Index),
}

pub fn edit() -> impl Strategy<Value = Edit> {
    let unit = || {
        let whole = select(&[Unit::Digits, Unit::Word, Unit::Line][..]);
        prop_oneof![Just(Unit::Bytes(0)), (1..8usize).prop_map(Unit::Bytes), whole]
    };
    let one_of = |list: &'static str, gap: char| {
        select(Vec::from_iter(list.split(gap))).prop_map(|text| Change::Put(text.into()))
    };
    let edits = prop_oneof![
        3 => (Just(Unit::Digits), one_of(NUMBERS, ' ')),
        3 => (unit(), one_of(MARKS, '|')),
        1 => (unit(), vec(any::<u8>(), 1..4).prop_map(Change::Put)),
        1 => (prop_oneof![4 => unit(), 1 => Just(Unit::Bytes(usize::MAX))], Just(Change::Put(vec![]))),
        2 => (unit(), select(&[2, 3, 65, 130, 600, 5000][..]).prop_map(Change::Repeat)),
        2 => (unit(), any::<(Index, Index)>().prop_map(|(from, at)| Change::Splice(from, at))),
    ];
    (edits, any::<Index>()).prop_map(|((unit, change), at)| Edit { place: Place(unit, at), change })
}

impl Edit {
    pub fn apply(&self, bytes: &mut Vec<u8>, examples: &[&[u8]]) {
        const MOST_ADDED: usize = 8 << 10;
        let range = self.place.within(bytes);
        let new = match &self.change {
            Change::Put(new) => new.clone(),
            Change::Repeat(times) => {
                bytes[range.clone()].repeat(1 + (times - 1).min(MOST_ADDED / range.len().max(1)))
            }
            Change::Splice(from, at) => {
                let other = from.get(examples);
                other[Place(self.place.0, *at).within(other)].into()
            }
        };
        bytes.splice(range, new);
    }
}

impl Place {
    fn within(&self, bytes: &[u8]) -> Range<usize> {
        let Self(unit, at) = self;
        let belongs: fn(&u8) -> bool = match *unit {
            Unit::Bytes(count) => {
                let start = at.index(bytes.len() + 1);
                return start..start.saturating_add(count).min(bytes.len());
            }
            Unit::Digits => u8::is_ascii_digit,
            Unit::Word => u8::is_ascii_alphanumeric,
            Unit::Line => |&byte| byte != b'\n',
        };
        let (mut runs, mut start) = (Vec::new(), 0);
        for run in bytes.split(|byte| !belongs(byte)) {
            let end = start + run.len() + usize::from(matches!(unit, Unit::Line));
            runs.extend((!run.is_empty()).then_some(start..end.min(bytes.len())));
            start += run.len() + 1;
        }
        if runs.is_empty() { 0..bytes.len() } else { at.get(&runs).clone() }
    }
}
