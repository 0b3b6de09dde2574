//! Reads one configuration file, and finds the mistakes that it has by itself.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use hostler_core::printable;
use hostler_engine::Error;
use hostler_sandbox::{MAX_NESTING, too_deep_at};
use toml::de::{DeTable, DeValue};

use super::keys::{self, Shape};
use super::outline::Outline;
use super::{Config, drop_ins};

const MAX_FILE_SIZE: u64 = 1 << 20;
/// Limits the total length of all values' full names. A long key counts for each value below it.
pub(super) const MAX_NAMES_SIZE: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    outline: OnceLock<Outline>,
}

impl Source {
    pub fn new(path: &Path, text: &str) -> Self {
        Self { path: path.into(), text: text.into(), outline: OnceLock::new() }
    }

    pub fn empty(path: &Path) -> Self {
        Self::new(path, "")
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_from(&File::open(path).map_err(Error::file("read", path))?, path)
    }

    /// Reads `file`, and calls it `path`. It refuses a pipe, which could block for ever.
    pub fn read_as(file: &Path, path: &Path) -> Result<Self, Error> {
        let opened = file.metadata().and_then(|found| match found.is_file() {
            true => File::open(file),
            false => Err(io::Error::other("it is not a regular file")),
        });
        Self::read_from(&opened.map_err(Error::file("read", path))?, path)
    }

    /// A missing file counts as an empty one.
    pub fn read_if_present(path: &Path) -> Result<Self, Error> {
        if path.exists() { Self::read(path) } else { Ok(Self::empty(path)) }
    }

    pub fn read_from(file: &File, path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes).map_err(Error::file("read", path))?;
        Self::from_bytes(path, &bytes)
    }

    pub fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() as u64 > MAX_FILE_SIZE {
            return Err(Self::empty(path).error(None, "a configuration may have at most 1 MiB"));
        }
        Ok(Self::new(path, &encoding_rs::UTF_8.decode(bytes).0))
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    pub(super) fn outline(&self) -> &Outline {
        self.outline.get_or_init(|| Outline::of(&self.text))
    }

    /// Parses the text, and checks its keys and the types of their values. `names_left` is what
    /// other files have left of [`MAX_NAMES_SIZE`].
    pub(super) fn document(&self, names_left: &mut usize) -> Result<DeTable<'_>, Error> {
        if let Some(at) = too_deep_at(&self.text) {
            let problem =
                format!("keys, tables and lists may be nested at most {MAX_NESTING} deep");
            return Err(self.error(Some(at..at), problem));
        }
        let document = DeTable::parse(&self.text).map_err(|error| self.bad_syntax(&error))?;
        let too_long = || self.error(None, "the full names of all values may have at most 8 MiB");
        *names_left =
            names_left.checked_sub(names_size(document.get_ref(), 0)).ok_or_else(too_long)?;
        if let Some((span, mut problem)) = first_unknown(document.get_ref(), &[]) {
            // Ignoring such a file could silently lose a pin whose table header was forgotten.
            if drop_ins::may_be_foreign(&self.path) && !has_known_key(document.get_ref()) {
                problem += "\n  help: if this conf.d is another program's, give hostler.toml \
                            another name or a folder of its own";
            }
            return Err(self.error(Some(span), problem));
        }
        serde_path_to_error::deserialize::<_, Config>(toml::Deserializer::from(document.clone()))
            .map_err(|error| self.error(error.inner().span(), describe(&error)))?;
        Ok(document.into_inner())
    }

    /// Text pasted from a web page has spaces and quotes that only look right.
    fn bad_syntax(&self, error: &toml::de::Error) -> Error {
        let before = error.span().and_then(|span| self.text.get(..span.start));
        let line = before.and_then(|before| self.text.lines().nth(before.matches('\n').count()));
        let odd =
            line.and_then(|line| line.split(['#', '\r']).next()?.chars().find(|c| !c.is_ascii()));
        let Some(odd) = odd.map(u32::from) else {
            return self.error(error.span(), error.message());
        };
        let help = format!("the line has U+{odd:04X}; outside quotes, only ASCII is allowed");
        self.error(error.span(), format!("{}\n  help: {help}", error.message()))
    }

    pub fn error(&self, span: Option<Range<usize>>, problem: impl Display) -> Error {
        let line_at = |at| self.text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
        self.error_on(span.map(|span| line_at(span.start)), problem)
    }

    pub fn error_on(&self, line: Option<usize>, problem: impl Display) -> Error {
        let problem =
            Vec::from_iter(without_urls(&problem.to_string()).split('\n').map(abridged)).join("\n");
        Error::Config { path: self.path.clone(), line, problem }
    }
}

pub(super) fn describe(error: &serde_path_to_error::Error<toml::de::Error>) -> String {
    let (key, mut message) = (error.path(), error.inner().message().to_owned());
    // Every user sees why a file was refused, and these settings may hold a token.
    if key.to_string().starts_with("notify.")
        && let Some((kind, rest)) = message.split_once(" \"")
        && let Some((_, expected)) = rest.rsplit_once("\",")
    {
        message = format!("{kind},{expected}");
    }
    printable(&format!("{key}: {message}")).into_owned()
}

/// Every user sees why a file was refused, and a webhook's URL is a secret even under the wrong key.
fn without_urls(message: &str) -> String {
    let mut parts = message.split("://");
    let mut shown = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let end = part.find(|c: char| c.is_whitespace() || "\"`".contains(c)).unwrap_or(part.len());
        shown.extend([if end == 0 { "://" } else { "://…" }, &part[end..]]);
    }
    shown
}

/// Cuts the middle from a long line. A message may quote much of the file, and states the problem
/// at one of its ends.
fn abridged(line: &str) -> String {
    const EACH_END: usize = 400;
    let line = printable(line);
    if line.len() <= 2 * EACH_END {
        return line.into_owned();
    }
    let (head, tail) = (EACH_END, line.len() - EACH_END);
    [&line[..line.floor_char_boundary(head)], &line[line.ceil_char_boundary(tail)..]].join("…")
}

/// `prefix` is the length of the table's own name.
fn names_size(table: &DeTable<'_>, prefix: usize) -> usize {
    fn of_value(value: &DeValue<'_>, name: usize) -> usize {
        match value {
            DeValue::Table(table) => name + names_size(table, name),
            DeValue::Array(items) => {
                items.iter().fold(name, |sum, it| sum + of_value(it.get_ref(), name + 2))
            }
            _ => name,
        }
    }
    let sizes =
        table.iter().map(|(key, it)| of_value(it.get_ref(), prefix + key.get_ref().len() + 1));
    sizes.sum()
}

fn has_known_key(document: &DeTable<'_>) -> bool {
    let Shape::Table(known) = keys::shape(&[]) else { return false };
    document.keys().any(|name| known.contains(&name.get_ref().as_ref()))
}

/// Finds the first key that is unknown or should be a table, and returns its span and a message.
fn first_unknown(table: &DeTable<'_>, path: &[&str]) -> Option<(Range<usize>, String)> {
    let known = match keys::shape(path) {
        Shape::Table(known) => Some(known),
        Shape::Map => None,
        Shape::Value => return None,
    };
    let mut entries = Vec::from_iter(table);
    entries.sort_by_key(|(name, _)| name.span().start);
    entries.into_iter().find_map(|(spanned, value)| {
        let name: &str = spanned.get_ref();
        let key = [path, &[name]].concat();
        let Some(known) = known.filter(|known| !known.contains(&name)) else {
            if let ["notify", _] = key[..]
                && !value.get_ref().is_table()
            {
                let problem = "notify: each target has a table with a name of your choice, like \
                               [notify.chat]";
                return Some((value.span(), problem.into()));
            }
            let wants_table = matches!(keys::shape(&key), Shape::Table(_));
            return match value.get_ref().as_table() {
                Some(table) => first_unknown(table, &key),
                None => wants_table.then(|| {
                    let key = printable(&key.join(".")).into_owned();
                    (value.span(), format!("{key}: it is one table, written as [{key}]"))
                }),
            };
        };
        let (key, suggestion) = (key.join("."), keys::suggestion(path, name, known));
        let problem =
            format!("unknown key {:.200}\n  help: {}", printable(&key), printable(&suggestion));
        Some((spanned.span(), problem))
    })
}
