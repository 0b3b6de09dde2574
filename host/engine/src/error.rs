//! Why the daemon cannot start or follow its configuration, and failures that are not a caller's.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use hostler_core::{Code, Refusal};
use hostler_linux::Process;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{}{}: {problem}", path.display(), line.map(|n| format!(", line {n}")).unwrap_or_default())]
    Config { path: PathBuf, line: Option<usize>, problem: String },
    /// `path` is printable, and `owner` is the user who should own it.
    #[error(
        "others can write to {path}, so the daemon will not use it\n  \
         help: chown {owner} {path} && chmod go-w {path}"
    )]
    Unprotected { path: String, owner: u32 },
    /// The settings are well formed, but cannot be followed on this machine.
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Setting(#[from] InvalidSetting),
    #[error(transparent)]
    Store(#[from] crate::store::Error),
    #[error(transparent)]
    Kernel(#[from] hostler_linux::Error),
    #[error(transparent)]
    Simulation(#[from] hostler_sim::Error),
}

impl Error {
    pub fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.into(), cause }
    }
}

/// Logs a failure that is not the caller's fault, and turns it into a refusal.
pub fn failed(cause: impl Display) -> Refusal {
    let refusal = Refusal::new(Code::Failed, cause);
    tracing::error!("{refusal}");
    refusal
}

/// Like [`failed`], for work on a process. Nothing is logged if the process has simply ended.
pub fn failed_on(pid: Option<i32>, cause: impl Display) -> Refusal {
    match pid.map(Process::open) {
        Some(Ok(None)) => Refusal::new(Code::Failed, cause),
        _ => failed(cause),
    }
}

/// A setting that cannot be followed. The daemon finds its line in the file.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", key.join("."))]
pub struct InvalidSetting {
    pub key: Vec<String>,
    pub item: Option<String>,
    pub problem: String,
}

impl InvalidSetting {
    /// `key` is like `["queues", name, "users"]`. If the file lacks it, its table's line is given.
    pub fn at(key: &[&str], problem: impl Display) -> Self {
        let key = key.iter().map(|&name| name.into()).collect();
        Self { key, item: None, problem: problem.to_string() }
    }

    /// Narrows it to one item of a list, or one key of a table.
    pub fn item(self, item: &str) -> Self {
        Self { item: Some(item.into()), ..self }
    }
}

/// A setting that is accepted, but is probably a mistake. The daemon finds its file and line.
#[derive(Debug)]
pub struct SettingWarning {
    pub key: Vec<String>,
    /// One item of a list, or one key of a table.
    pub item: Option<String>,
    pub text: String,
}

impl SettingWarning {
    pub fn at(key: &[&str], item: Option<&str>, text: String) -> Self {
        Self {
            key: key.iter().map(|&name| name.into()).collect(),
            item: item.map(Into::into),
            text,
        }
    }
}

impl Display for SettingWarning {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}
