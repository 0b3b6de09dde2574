//! Runs the vendor programs that a plugin's manifest names.

use std::path::Path;
use std::time::Instant;

use hostler_linux::program::{self, Failure, NoOutput, Output, Programs};

use crate::config::{ProgramConfig, program_key};
use crate::hardware::Observation;
use crate::imports::State;
use crate::pattern::Filled;
use crate::text::sanitised;
use crate::wit::programs;

/// What to do about a program that a simulated node has no answers of.
pub(crate) const SIMULATE_IT: &str = "simulate a folder that has the program in its bin/ and add \
                                      --run-programs, or a recording of a node that has it";

impl programs::Host for State {
    fn run(
        &mut self,
        name: String,
        values: Vec<String>,
    ) -> wasmtime::Result<Result<programs::Output, programs::Error>> {
        self.count_call()?;
        let plugin = self.plugin.clone();
        let allowed =
            match (self.hardware.clone().zip(self.meter.deadline()), plugin.grant.runs(&name)) {
                (_, None) => Err("its manifest names no such program".into()),
                (None, _) => Err("a call that a request waits for can run nothing".into()),
                (Some(context), Some(pattern)) => {
                    pattern.fill(&values).map(|filled| (context, filled))
                }
            };
        let ((hardware, deadline), filled) = match allowed {
            Ok(allowed) => allowed,
            Err(why) => {
                let why = sanitised(&why);
                self.deny(|| format!("the program {}: {why}", sanitised(&name)));
                return Ok(Err(programs::Error::Denied(why)));
            }
        };
        let executable = filled.pattern.executable();
        let config = plugin.config.programs.get(executable).cloned().unwrap_or_default();
        let run = Run { key: program_key(&plugin.manifest, executable), filled, config, deadline };
        let answer = run.on(&hardware.programs).or_else(|error| match (&error, &hardware.tools) {
            (NoOutput::NotFound(_), Some(tools)) => tools(&run.filled.portable()).ok_or(error),
            _ => Err(error),
        });
        hardware
            .report(|| Observation::Program { command: run.filled.portable(), answer: &answer });
        // A program that was killed for being late fails the call, and the error names the limit.
        self.meter.check()?;
        Ok(match answer {
            Ok(Output { status, stdout, stderr }) => {
                Ok(programs::Output { status, stdout, stderr })
            }
            Err(NoOutput::NotFound(what)) => Err(programs::Error::NotFound(what)),
            Err(NoOutput::Failed(why)) => Err(programs::Error::Failed(why)),
        })
    }
}

struct Run<'a> {
    filled: Filled<'a>,
    config: ProgramConfig,
    /// The name of that table in the configuration.
    key: String,
    deadline: Instant,
}

impl Run<'_> {
    fn on(&self, programs: &Programs) -> Result<Output, NoOutput> {
        let pattern = self.filled.pattern;
        match programs {
            Programs::Installed => {
                let path = self.config.path.as_deref().unwrap_or(pattern.path().as_ref());
                self.execute(path, &format!("if it is elsewhere, set {}.path", self.key))
            }
            Programs::InFolder(folder) => {
                let help = "a simulated node runs only the programs in its own bin/";
                self.execute(&folder.join(pattern.executable()), help)
            }
            Programs::Disabled => Err(NoOutput::NotFound(format!(
                "bin/{} of the simulated node is not run; if you trust it, add --run-programs",
                pattern.executable()
            ))),
            Programs::Recorded(answers) => {
                let command = self.filled.portable();
                answers.get(&command).cloned().unwrap_or_else(|| {
                    let command = command.join(" ");
                    let what = format!("the simulated node has no `{command}`; {SIMULATE_IT}");
                    Err(NoOutput::NotFound(what))
                })
            }
        }
    }

    fn execute(&self, path: &Path, if_absent: &str) -> Result<Output, NoOutput> {
        let explain = |failure| match failure {
            Failure::NotFound => NoOutput::NotFound(format!("{}; {if_absent}", path.display())),
            failure => NoOutput::Failed(format!("cannot run {}: {failure}", path.display())),
        };
        // This comes first, so that a node without the vendor's software needs no folder setting.
        program::require_protected(path).map_err(explain)?;
        let arguments = self.filled.arguments(|folder, name| self.file(folder, name));
        let arguments = arguments.map_err(NoOutput::Failed)?;
        program::run(path, &arguments, &self.config.environment, self.deadline).map_err(explain)
    }

    /// The path of a file in one of the operator's folders. A link may not lead out of that.
    fn file(&self, folder: &str, name: &str) -> Result<String, String> {
        let Some(folder) = self.config.folders.get(folder) else {
            return Err(format!(
                "there is no folder for {name}; set {}.folders.{folder}",
                self.key
            ));
        };
        let path = folder.join(name);
        let unusable =
            |why: &dyn std::fmt::Display| format!("cannot use {}: {why}", path.display());
        program::require_protected(&path).map_err(|failure| unusable(&failure))?;
        let resolve = |path: &Path| path.canonicalize().map_err(|error| unusable(&error));
        if !resolve(&path)?.starts_with(resolve(folder)?) {
            return Err(unusable(&"it leads out of its folder"));
        }
        Ok(path.to_string_lossy().into_owned())
    }
}
