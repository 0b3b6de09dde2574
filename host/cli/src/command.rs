//! A job's command: checking it, giving it its variables, and the exit code if it cannot run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{Command, ExitCode};

use hostler_core::shortened_command;

pub type Environment = BTreeMap<String, Option<String>>;

/// The command line as `hostler jobs` shows it.
pub fn shown_command(command: &[OsString]) -> Vec<String> {
    shortened_command(command.iter().map(|word| word.to_string_lossy()))
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {cause}", program.display())]
pub struct CannotRun {
    pub program: OsString,
    pub cause: io::Error,
}

/// Refuses a variable or a whole command line in place of a program. Either may hold a secret, which
/// would otherwise become the job's public name.
pub fn require_one_word(program: &OsString) -> Result<(), CannotRun> {
    let text = program.to_string_lossy();
    let is_assignment = text.split_once('=').is_some_and(|(name, _)| !name.contains('/'));
    let has_space = text.contains(char::is_whitespace);
    if !is_assignment && !has_space || Path::new(program).is_file() || which::which(program).is_ok()
    {
        return Ok(());
    }
    let why = if has_space {
        "there is no such program; leave out the quotes, or write `-- sh -c 'COMMAND'`"
    } else {
        "to set a variable, write `-- env NAME=VALUE PROGRAM`"
    };
    Err(CannotRun { program: program.clone(), cause: io::Error::new(io::ErrorKind::NotFound, why) })
}

/// Checks only the names that are looked up on the `PATH`. A file that is named by its path may be
/// built while the job waits.
pub fn require_program(program: &OsString) -> Result<(), CannotRun> {
    let searched =
        !program.as_encoded_bytes().contains(&b'/') && std::env::var_os("PATH").is_some();
    if searched && which::which(program).is_err() {
        let cause = io::Error::new(io::ErrorKind::NotFound, "it is not on the PATH");
        return Err(CannotRun { program: program.clone(), cause });
    }
    Ok(())
}

/// A value of `None` removes the variable.
pub fn set_variables(command: &mut Command, variables: Environment) {
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// These are the exit codes of `env` and `timeout`.
pub fn exit_code(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref::<CannotRun>() {
        Some(failure) if failure.cause.kind() == io::ErrorKind::NotFound => 127,
        Some(_) => 126,
        None => 125,
    })
}
