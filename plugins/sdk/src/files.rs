//! Reads descriptions of hardware under `/sys` and `/proc`, within the plugin's grant.

use std::fmt;
use std::str::FromStr;

use crate::Fields;
pub use crate::bindings::imports::hostler::plugin::files::{DeviceNumber, Error as Cause};
use crate::host::files as host;

/// Names its path, and turns into a plugin's error with `?`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Error {
    pub path: String,
    pub cause: Cause,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match &self.cause {
            Cause::NotFound => "it does not exist",
            Cause::Denied => "it is outside the plugin's grant",
            Cause::Failed(reason) => reason,
        };
        write!(f, "cannot read {}: {cause}", self.path)
    }
}

impl std::error::Error for Error {}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}

fn at(path: &str) -> impl FnOnce(Cause) -> Error {
    |cause| Error { path: path.into(), cause }
}

pub fn bytes(path: &str) -> Result<Vec<u8>, Error> {
    host::read(path).map_err(at(path))
}

/// A file's text, without the white space around it.
pub fn text(path: &str) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(bytes(path)?.trim_ascii()).into_owned())
}

/// A file that holds one value, such as a decimal number.
pub fn parse<T: FromStr>(path: &str) -> Result<T, Error> {
    let text = text(path)?;
    text.parse().map_err(|_| unexpected(path, &text))
}

/// A file that holds one hexadecimal number, with or without `0x`.
pub fn hex(path: &str) -> Result<u64, Error> {
    let text = text(path)?;
    let digits = text.strip_prefix("0x").unwrap_or(&text);
    u64::from_str_radix(digits, 16).map_err(|_| unexpected(path, &text))
}

/// A file with one key and its value on each line. See [`Fields::new`] for `separator`.
pub fn fields(path: &str, separator: char) -> Result<Fields, Error> {
    Ok(Fields::new(&text(path)?, separator))
}

fn unexpected(path: &str, text: &str) -> Error {
    at(path)(Cause::Failed(format!("it holds \"{text}\"")))
}

/// The names in a folder, sorted. A missing folder is empty: that is how absent hardware looks.
pub fn list(path: &str) -> Result<Vec<String>, Error> {
    match host::list(path) {
        Err(Cause::NotFound) => Ok(Vec::new()),
        listed => listed.map_err(at(path)),
    }
}

/// The number and the path of everything in a folder that is named `prefix` and a number, in the
/// order of those numbers. `prefix` may be empty.
pub fn numbered(folder: &str, prefix: &str) -> Result<Vec<(u32, String)>, Error> {
    let numbered = |name: &String| {
        Some((name.strip_prefix(prefix)?.parse().ok()?, format!("{folder}/{name}")))
    };
    let mut found: Vec<_> = list(folder)?.iter().filter_map(numbered).collect();
    found.sort_unstable();
    Ok(found)
}

/// The path with every link in it followed.
pub fn resolve(path: &str) -> Result<String, Error> {
    host::resolve(path).map_err(at(path))
}

/// The numbers of a character device under `/dev`. It is not opened.
pub fn stat(path: &str) -> Result<DeviceNumber, Error> {
    host::stat(path).map_err(at(path))
}
