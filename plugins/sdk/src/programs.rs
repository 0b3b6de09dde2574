//! Runs a vendor's program that the manifest names and the operator has granted.

use std::fmt;

pub use crate::bindings::imports::hostler::plugin::programs::{Error as Cause, Output};
use crate::host;

/// Why a program gave no output. It turns into a plugin's error with `?`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Error {
    /// As the manifest has it.
    pub name: String,
    pub cause: Cause,
}

impl Error {
    pub fn new(name: &str, cause: Cause) -> Self {
        Self { name: name.into(), cause }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::NotFound(what) => write!(f, "not found: {what}"),
            Cause::Denied(why) => write!(f, "denied the program {}: {why}", self.name),
            Cause::Failed(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for Error {}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}

/// `arguments` fill the blanks in the manifest's pattern for that program, in order. A program
/// that ran and failed is no error here.
pub fn run(name: &str, arguments: &[&str]) -> Result<Output, Error> {
    let arguments: Vec<String> = arguments.iter().map(|&argument| argument.into()).collect();
    host::programs::run(name, &arguments).map_err(|cause| Error::new(name, cause))
}

/// What a program printed. If it failed, the error has its status and its last line.
pub fn text(name: &str, arguments: &[&str]) -> Result<String, Error> {
    let Output { status, stdout, stderr } = run(name, arguments)?;
    if status == 0 {
        return Ok(String::from_utf8_lossy(&stdout).into_owned());
    }
    // Vendors' tools complain on either stream.
    let said = if stderr.trim_ascii().is_empty() { stdout } else { stderr };
    let why = match String::from_utf8_lossy(said.trim_ascii()).lines().last() {
        Some(line) => format!("{name} ended with status {status}: {line}"),
        None => format!("{name} ended with status {status}"),
    };
    Err(Error::new(name, Cause::Failed(why)))
}
