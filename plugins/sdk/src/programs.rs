//! Runs a vendor's program that the manifest names and the operator has granted.

pub use crate::bindings::imports::hostler::plugin::programs::Output;
use crate::{Result, host};

/// `arguments` fill the blanks in the manifest's pattern for that program, in order. A program
/// that ran and failed is no error here.
pub fn run(name: &str, arguments: &[&str]) -> Result<Output> {
    let arguments: Vec<String> = arguments.iter().map(|&argument| argument.into()).collect();
    host::programs::run(name, &arguments)
}

/// What a program printed. If it failed, the error has its status and its last line.
pub fn text(name: &str, arguments: &[&str]) -> Result<String> {
    let Output { status, stdout, stderr } = run(name, arguments)?;
    if status == 0 {
        return Ok(String::from_utf8_lossy(&stdout).into_owned());
    }
    // Vendors' tools complain on either stream.
    let said = if stderr.trim_ascii().is_empty() { stdout } else { stderr };
    Err(match String::from_utf8_lossy(said.trim_ascii()).lines().last() {
        Some(line) => format!("{name} ended with status {status}: {line}"),
        None => format!("{name} ended with status {status}"),
    })
}
