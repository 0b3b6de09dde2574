//! How a runtime calls Hostler when a container starts and stops.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use hostler_api::Problem;
use hostler_engine::Engine;
use hostler_engine::files::require_protected_file;
use serde_json::{Value, json};

pub struct Hooks {
    /// This binary's path from before any upgrade, which is where the new one will be.
    program: PathBuf,
    /// The program and the socket, as a runtime on the host names them.
    on_host: [String; 2],
}

impl Hooks {
    pub fn new(engine: &Engine) -> Self {
        let (program, driver) = (own_path(), &engine.settings().driver);
        let on_host =
            [&program, &engine.paths.socket].map(|it| driver.on_host(it).to_string_lossy().into());
        Self { program, on_host }
    }

    /// Returns the start and stop hooks. `arguments` tell the start hook which devices to ask for.
    pub fn for_devices(&self, arguments: &[&str]) -> Vec<Value> {
        vec![
            self.call("createRuntime", &["hook", "create-runtime"], arguments),
            self.call("poststop", &["hook", "poststop"], &[]),
        ]
    }

    /// Returns the hook of this name that runs one of Hostler's commands against this daemon.
    pub fn call(&self, name: &str, command: &[&str], arguments: &[&str]) -> Value {
        let [program, socket] = &self.on_host;
        let args = [&["hostler"], command, &["--socket", socket], arguments].concat();
        json!({ "hookName": name, "path": program, "args": args })
    }

    /// Why the hook cannot be run, or not safely.
    pub fn problem(&self) -> Option<Problem> {
        const INSTALL: &str = "install it in /usr/local/bin, and restart the daemon";
        let (program, hook) = (&self.program, self.program.display());
        let is_closed =
            |path: &std::path::Path| path.metadata().is_ok_and(|it| it.mode() & 0o001 == 0);
        let (text, remedy) = if !program.exists() {
            let remedy = "put it back, or restart the daemon from where it is now";
            (format!("containers cannot start, since their hook {hook} has gone"), remedy)
        } else if require_protected_file(program).is_err() {
            (format!("containers run the hook {hook}, which others can replace"), INSTALL)
        } else if rustix::process::geteuid().is_root() && program.ancestors().any(is_closed) {
            (format!("containers of other users cannot run their hook {hook}"), INSTALL)
        } else {
            return None;
        };
        Some(Problem::of_containers(text, remedy))
    }
}

/// The file that this program was started from, even if an upgrade has replaced it since.
fn own_path() -> PathBuf {
    let path = std::env::current_exe().unwrap_or_default();
    let replaced = path.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
    replaced.map(PathBuf::from).unwrap_or(path)
}
