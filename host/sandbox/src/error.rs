//! What can go wrong with a plugin. Text that came from one is escaped before it gets here.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use hostler_core::{BadChoice, BadRanking, and_list};
use rustix::io::Errno;
use rustix::process::Signal;

use crate::LimitExceeded;
use crate::wit::VERSION;

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error(
        "other users can write to the compile cache {0}, and it holds code that the daemon runs\n  \
         help: delete it, and the daemon makes a new one"
    )]
    OpenCache(PathBuf),
    #[error("cannot start the WebAssembly engine: {0}")]
    Engine(String),
    #[error("cannot start the thread that times plugins: {0}")]
    Ticker(io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path} is larger than the {limit_mib} MiB that a plugin may be")]
    TooLarge { path: PathBuf, limit_mib: u64 },
    #[error("it is a core WebAssembly module, not a component; build it for wasm32-wasip2")]
    CoreModule,
    #[error(
        "it is a core WebAssembly module, not a component, and it imports {import}\n  help: {help}"
    )]
    CoreImport { import: String, help: &'static str },
    #[error("it imports {import}, which Hostler does not provide\n  help: {help}")]
    ForeignImport { import: String, help: &'static str },
    #[error("it is not a WebAssembly component, or only part of one: {0}")]
    Malformed(String),
    #[error(
        "it has no manifest; embed one with the SDK's `manifest!` macro, or `hostler plugin embed`"
    )]
    NoManifest,
    #[error("its manifest is invalid: {0}")]
    Manifest(String),
    #[error("it exports none of the interfaces of hostler:plugin, such as discovery or placement")]
    NoExports,
    #[error(
        "it was built for hostler:plugin {built_for}, and this daemon has {VERSION}; \
         rebuild it with this daemon's SDK"
    )]
    Incompatible { built_for: String },
    #[error(
        "plugin {name} asks {}, which it has not been granted\n  \
         help: add to hostler.toml:\n    [plugins.{name}]\n    grant = {grant:?}",
        describe_requests(missing)
    )]
    NotGranted {
        name: String,
        missing: Vec<String>,
        /// The operator's list with what is missing added.
        grant: Vec<String>,
    },
    #[error(
        "[plugins.{name}] grants {entry:?}, which is no capability; use \"nvml\", \"judge\", or one of read, \
         nodes, variables, mounts, driver-files, kernel-log, vpd, run, write and ioctl, alone or like \"nodes:/dev/acme*\""
    )]
    UnknownGrant { name: String, entry: String },
    #[error("cannot follow [{key}]: {problem}")]
    ProgramConfig { key: String, problem: String },
    #[error("cannot compile it: {0}")]
    Compile(CompileError),
    #[error("it does not fit this daemon's interfaces (hostler:plugin {VERSION}): {0}")]
    Link(String),
}

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    /// In the compiler's words.
    #[error("{0}")]
    Rejected(String),
    #[error("cannot run the compiler {program}: {cause}")]
    Spawn { program: PathBuf, cause: io::Error },
    #[error("cannot exchange data with the compiler: {0}")]
    Io(io::Error),
    #[error("the compiler was stopped after {0:?}")]
    TimedOut(Duration),
    #[error(
        "it takes over {0} s of CPU time; if it needs longer, raise its limits.compile-seconds"
    )]
    TooSlow(u32),
    #[error("the compiler died ({0}); if it needs more memory, raise its limits.compile-mib")]
    Died(ExitStatus),
    #[error("the compiler's output does not load: {0}")]
    Unusable(String),
    #[error("the daemon starts this process itself, and is not its parent")]
    Orphaned,
}

impl CompileError {
    fn is_transient(&self) -> bool {
        match self {
            Self::Spawn { .. } | Self::Io(_) | Self::TimedOut(_) | Self::Unusable(_) => true,
            // The kernel kills it when the machine is short of memory. Its own limit aborts it.
            Self::Died(status) => status.signal() == Some(Signal::KILL.as_raw()),
            Self::Rejected(_) | Self::TooSlow(_) | Self::Orphaned => false,
        }
    }
}

// `#[from]` would make the cause a source too, and it would then be printed twice.
impl From<io::Error> for CompileError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl LoadError {
    /// Whether the machine is at fault and not the file, so that the same load may work later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreadable { cause, .. } => is_transient(cause),
            Self::Compile(error) => error.is_transient(),
            _ => false,
        }
    }
}

/// Whether an error is about the machine and not the file, like a lack of descriptors or memory.
pub fn is_transient(error: &io::Error) -> bool {
    let about_the_file =
        [Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::NAMETOOLONG, Errno::ACCESS, Errno::NXIO];
    error.kind() == io::ErrorKind::OutOfMemory
        || Errno::from_io_error(error).is_some_and(|errno| !about_the_file.contains(&errno))
}

/// Completes "it asks …".
fn describe_requests(requests: &[String]) -> String {
    let commands = and_list(requests.iter().filter_map(|request| request.strip_prefix("run:")));
    let others = and_list(requests.iter().filter(|request| !request.starts_with("run:")));
    let lists = [("for", others), ("to run", commands)].into_iter();
    and_list(lists.filter(|(_, list)| !list.is_empty()).map(|(to, list)| format!("{to} {list}")))
}

/// A call that gave no usable answer.
#[derive(Debug, thiserror::Error)]
#[error("plugin {plugin} failed in {function}: {fault}")]
pub struct CallError {
    pub plugin: String,
    pub function: &'static str,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The plugin returned this error. It still works, so this never leads to quarantine.
    #[error("{0}")]
    Reported(String),
    #[error("it crashed: {0}")]
    Crashed(String),
    #[error(transparent)]
    Limit(#[from] LimitExceeded),
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error("it keeps failing, and is tried again in {} s; last time {last}", left.as_secs() + 1)]
    Quarantined { left: Duration, last: String },
    #[error("it cannot be loaded: {0}")]
    Unloadable(String),
    #[error("the daemon cannot make a timer for it: {0}")]
    Timer(io::Error),
    /// The plugin is not at fault, so this never leads to quarantine.
    #[error("the daemon could not read the hardware for it: {0}")]
    Shortage(io::Error),
}

/// An answer that exceeds the grant, or is not valid for the call.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it returned {count} {what}, and the limit is {limit}")]
    TooMany { what: &'static str, count: usize, limit: usize },
    #[error(
        "it claimed {path}, but {why}; such a node must be in its manifest's `nodes`, and granted"
    )]
    Node { path: String, why: String },
    #[error("it claimed {0}, which is not a plain path under /dev")]
    NodePath(String),
    #[error(
        "it set the variable {0}; a name that is not like *_VISIBLE_* must be in its manifest's \
         `variables`, and granted"
    )]
    Variable(String),
    #[error("it set the variable {0}, which no plugin may set")]
    ReservedVariable(String),
    #[error("it gave the variable {name} the value \"{value}\", which is not plain")]
    Value { name: String, value: String },
    #[error("it asked to mount {0}; a mount must be in its manifest's `mounts`, and granted")]
    Mount(String),
    #[error(
        "it asked for the driver file {0}; that must be a plain name in its manifest's \
         `driver-files`, and granted"
    )]
    DriverFile(String),
    #[error("it named the process {0}, which cannot exist")]
    Process(u32),
    #[error("it named the companion {0}, which is not among the other devices that it was shown")]
    Companion(String),
    #[error("it gave {0}")]
    Decision(String),
    #[error("its description of the card is invalid: {0}")]
    Card(String),
    #[error(transparent)]
    Choice(#[from] BadChoice),
    #[error(transparent)]
    Ranking(#[from] BadRanking),
}
