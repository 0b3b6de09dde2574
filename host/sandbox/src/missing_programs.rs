//! Finds the vendor programs that a manifest names and the node cannot run. Nothing is run.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hostler_linux::program::{self, Failure, NoOutput, Programs};

use crate::config::program_key;
use crate::imports::SIMULATE_IT;
use crate::{Hardware, Manifest, Plugin, ProgramConfig};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MissingProgram {
    /// The executable's file name.
    pub program: String,
    pub problem: String,
    pub remedy: String,
}

impl Plugin {
    /// A plugin whose hardware is absent misses nothing. This may block on a network file system.
    pub fn missing_programs(&self, hardware: &Hardware) -> Vec<MissingProgram> {
        if self.manifest().capabilities.run.is_empty() || self.is_idle_on(hardware) {
            return Vec::new();
        }
        let mut missing =
            self.manifest().missing_programs(&self.config().programs, &hardware.programs);
        missing.retain(|it| !hardware.imitated.contains(&it.program.as_str()));
        missing
    }
}

impl Manifest {
    /// Each program is listed once, however many commands run it.
    pub fn missing_programs(
        &self,
        configs: &BTreeMap<String, ProgramConfig>,
        programs: &Programs,
    ) -> Vec<MissingProgram> {
        let mut missing = Vec::new();
        for pattern in self.capabilities.run.values() {
            let program = pattern.executable();
            let fault = match programs {
                Programs::Installed => {
                    let configured = configs.get(program).and_then(|it| it.path.as_deref());
                    let key = program_key(self, program);
                    let remedy = format!("install it, or if it is elsewhere, set {key}.path");
                    fault_of(configured.unwrap_or(pattern.path().as_ref()), remedy)
                }
                Programs::InFolder(folder) => {
                    let remedy = "put a stand-in for it into the simulated node's bin/";
                    fault_of(&folder.join(program), remedy.into())
                }
                Programs::Disabled => Some((
                    format!("bin/{program} of the simulated node is not run"),
                    "if you trust it, add --run-programs".into(),
                )),
                Programs::Recorded(answers) => {
                    let was_there = answers.iter().any(|(command, answer)| {
                        command.first().is_some_and(|name| name == program)
                            && !matches!(answer, Err(NoOutput::NotFound(_)))
                    });
                    let problem = format!("the simulated node has no program {program}");
                    (!was_there).then(|| (problem, SIMULATE_IT.into()))
                }
            };
            let Some((problem, remedy)) = fault else { continue };
            let found = MissingProgram { program: program.into(), problem, remedy };
            if !missing.contains(&found) {
                missing.push(found);
            }
        }
        missing
    }
}

/// Why the file cannot be run, and what to do about that.
fn fault_of(path: &Path, if_absent: String) -> Option<(String, String)> {
    let shown = path.display();
    let (why, remedy) = match program::require_protected(path) {
        Ok(()) if fs::metadata(path).is_ok_and(|it| it.permissions().mode() & 0o111 == 0) => {
            ("is not executable".into(), format!("run `chmod +x {shown}`"))
        }
        Ok(()) => return None,
        Err(Failure::NotFound) => ("is missing".into(), if_absent),
        Err(Failure::Unprotected(place)) => {
            let place = place.display();
            let remedy = format!("have root own {place}, and run `chmod go-w` on it");
            (format!("is not run as root, because others can write to {place}"), remedy)
        }
        Err(failure) => (format!("cannot be run: {failure}"), if_absent),
    };
    Some((format!("the program {shown} {why}"), remedy))
}
