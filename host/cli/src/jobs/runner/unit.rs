//! The unit of a user's service manager that starts their runners at boot.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Context;
use hostler_api::paths::DefaultPaths;
use hostler_engine::accounts::name_of;

use super::systemd::{LINGER_VARIABLE, linger_file, uid};
use crate::atomic_write;

pub fn install_unit(unit_path: &str, program: &Path, socket: &Path) -> anyhow::Result<()> {
    let folder = unit_folder(unit_path).context("systemd names no folder for your units")?;
    let state = DefaultPaths::user().state;
    let state = state.parent().unwrap_or(&state);
    let mut hasher = DefaultHasher::new();
    (socket, state).hash(&mut hasher);
    let name = format!("hostler-runner-{:08x}.service", hasher.finish() as u32);
    let text = unit(program, socket, state, &linger_file(&name_of(uid())));
    let text = text.context("a path is not plain text")?;
    let (file, wanted) = (folder.join(&name), folder.join("default.target.wants"));
    if wanted.join(&name).is_symlink() && fs::read_to_string(&file).is_ok_and(|it| it == text) {
        return Ok(());
    }
    atomic_write::replace(&file, text.as_bytes())?;
    let enable = || {
        fs::create_dir_all(&wanted)?;
        match std::os::unix::fs::symlink(format!("../{name}"), wanted.join(&name)) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        // These folders may all be new, and must outlast a power cut as the jobs do.
        let mut folders = wanted.ancestors().take(5).flat_map(File::open);
        folders.try_for_each(|folder| folder.sync_all())
    };
    enable().with_context(|| format!("cannot enable {}", file.display()))
}

/// Finds the folder for a user's own units in their manager's `UnitPath`. The manager has its own
/// `XDG_CONFIG_HOME`, which need not be the shell's.
fn unit_folder(unit_path: &str) -> Option<PathBuf> {
    let mut folders = shlex::split(unit_path)?.into_iter().map(PathBuf::from);
    Some(folders.find(|it| it.ends_with("systemd/user.control"))?.with_file_name("user"))
}

fn unit(program: &Path, socket: &Path, state: &Path, linger_file: &Path) -> Option<String> {
    let text = |path: &Path| {
        Some(path.to_str().filter(|it| !it.contains(char::is_control))?.replace('%', "%%"))
    };
    let quoted = |path: &Path| Some(text(path)?.replace('\\', r"\\").replace('"', "\\\""));
    Some(format!(
        "# `hostler submit` wrote this. It starts the runners of jobs that were waiting at a reboot.\n\
         [Unit]\n\
         Description=Start the runners of submitted Hostler jobs\n\
         ConditionFileIsExecutable={}\n\
         # Without lingering, a runner that is started from here would end at the next logout.\n\
         ConditionPathExists={}\n\
         StartLimitIntervalSec=1h\n\
         StartLimitBurst=60\n\n\
         [Service]\n\
         Type=exec\n\
         Environment=\"XDG_STATE_HOME={}\" \"HOSTLER_SOCKET={}\" {LINGER_VARIABLE}=no\n\
         ExecStart=\"{}\" runner\n\
         # A runner that could not get a scope of its own must outlive that command.\n\
         KillMode=process\n\
         # The daemon may not be up yet.\n\
         Restart=on-failure\n\
         RestartSec=10s\n",
        text(program)?,
        text(linger_file)?,
        quoted(state)?,
        quoted(socket)?,
        quoted(program)?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_where_systemd_looks_for_them() {
        assert!(linger_file(r"LAB\zoë").ends_with(r"linger/LAB\\zo\303\253"));
        let unit_path = "\"/a b/systemd/user.control\" /run/user/7/systemd/user.control /etc/x\n";
        assert_eq!(unit_folder(unit_path), Some("/a b/systemd/user".into()));
    }
}
