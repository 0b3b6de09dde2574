//! Why the daemon cannot start, and why it refuses a request.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use hostler_api::{Code, Refusal};
use hostler_core::printable;
use hostler_linux::Process;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{}{}: {problem}", path.display(), line.map(|n| format!(", line {n}")).unwrap_or_default())]
    Config { path: PathBuf, line: Option<usize>, problem: String },
    /// The settings are well formed, but cannot be followed on this machine.
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Store(#[from] crate::store::Error),
    #[error(transparent)]
    Kernel(#[from] hostler_linux::Error),
    #[error(transparent)]
    Simulation(#[from] hostler_sim::Error),
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.into(), cause }
    }
}

pub(crate) fn refuse(code: Code, why: impl Display) -> Refusal {
    Refusal { code, error: printable(&why.to_string()).into_owned() }
}

/// For what is not the caller's doing, so the operator hears of it too.
pub(crate) fn failed(cause: impl Display) -> Refusal {
    let refusal = refuse(Code::Failed, cause);
    tracing::error!("{refusal}");
    refusal
}

/// The same for work on a process, unless that has ended meanwhile, as any process may.
pub(crate) fn failed_on(pid: Option<i32>, cause: impl Display) -> Refusal {
    match pid.map(Process::open) {
        Some(Ok(None)) => refuse(Code::Failed, cause),
        _ => failed(cause),
    }
}
