//! A path under `/dev` with wildcards in its last name.

use std::fmt;

use hostler_sdk::Result;

use crate::FOLDERS;

pub struct Pattern {
    pub folder: String,
    name: Vec<Piece>,
    text: String,
}

enum Piece {
    /// `*`
    Any,
    /// One character within any of these ranges: itself, `?` or `[0-3a]`.
    One(Vec<(u8, u8)>),
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self> {
        let refuse = |why: &str| Err(format!("its path {text:?} {why}"));
        let Some((folder, name)) = text.rsplit_once('/').filter(|_| text.starts_with("/dev/"))
        else {
            return refuse("is not under /dev");
        };
        if !FOLDERS.contains(&folder) {
            return refuse(&format!(
                "is not directly in one of {}; let udev make a link in /dev, and name that",
                FOLDERS.join(", ")
            ));
        }
        if folder == "/dev" && name.starts_with(['*', '?', '[']) {
            return refuse("could match anything in /dev; begin the name with letters");
        }
        match pieces(name.as_bytes()).filter(|_| is_name(name)) {
            Some(name) => Ok(Self { folder: folder.into(), name, text: text.into() }),
            None => refuse("does not end in a name like acme*, acme? or acme[0-3]"),
        }
    }

    /// `name` is that of something in the pattern's folder.
    pub fn matches(&self, name: &str) -> bool {
        // Whether the pieces so far match each beginning of the name.
        let mut reached = Vec::from_iter((0..=name.len()).map(|length| length == 0));
        for piece in &self.name {
            match piece {
                Piece::Any => (0..name.len()).for_each(|at| reached[at + 1] |= reached[at]),
                Piece::One(ranges) => {
                    for (at, byte) in name.bytes().enumerate().rev() {
                        let fits = ranges.iter().any(|&(low, high)| (low..=high).contains(&byte));
                        reached[at + 1] = reached[at] && fits;
                    }
                    reached[0] = false;
                }
            }
        }
        reached[name.len()] && is_name(name)
    }
}

/// The host takes no other in a node's path.
fn is_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= 200
        && name.bytes().all(|b| b.is_ascii_graphic())
}

fn pieces(mut rest: &[u8]) -> Option<Vec<Piece>> {
    let mut pieces = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        pieces.push(match byte {
            b'*' => Piece::Any,
            b'?' => Piece::One(vec![(u8::MIN, u8::MAX)]),
            b'[' => {
                let end = rest.iter().position(|&byte| byte == b']')?;
                let set = ranges(&rest[..end])?;
                rest = &rest[end + 1..];
                Piece::One(set)
            }
            _ => Piece::One(vec![(byte, byte)]),
        });
    }
    Some(pieces)
}

fn ranges(mut set: &[u8]) -> Option<Vec<(u8, u8)>> {
    let mut ranges = Vec::new();
    loop {
        let (range, rest) = match set {
            [] => return Some(ranges).filter(|ranges| !ranges.is_empty()),
            // Taken as a member, a shell's negation would select the very opposite.
            [b'!' | b'^', ..] => return None,
            [low, b'-', high, rest @ ..] => ((*low, *high), rest),
            [only, rest @ ..] => ((*only, *only), rest),
        };
        ranges.push(range);
        set = rest;
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
