//! Asks systemd and logind about this process and its user.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use hostler_engine::accounts::name_of;

/// With the value `no`, Hostler neither turns on lingering nor installs a unit.
pub const LINGER_VARIABLE: &str = "HOSTLER_LINGER";

/// The parts of systemd that a cgroup belongs to.
#[derive(Debug, PartialEq)]
pub struct Owners<'a> {
    /// The user who logged in. After `su`, the process belongs to another.
    pub uid: Option<u32>,
    pub is_in_manager: bool,
    /// The innermost service or scope.
    pub unit: &'a str,
}

impl<'a> Owners<'a> {
    pub fn of(cgroup: &'a str) -> Self {
        let uid = |name: &str| name.strip_prefix("user-")?.strip_suffix(".slice")?.parse().ok();
        let is_unit = |name: &&str| name.ends_with(".service") || name.ends_with(".scope");
        Self {
            uid: cgroup.split('/').find_map(uid),
            is_in_manager: cgroup.split('/').any(|name| name.starts_with("user@")),
            unit: cgroup.rsplit('/').find(is_unit).unwrap_or_default(),
        }
    }
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").exists()
}

pub fn lingers(uid: u32) -> bool {
    linger_file(&name_of(uid)).exists()
}

/// logind escapes the name as C would, which matters for a name like `LAB\alice`.
pub fn linger_file(user: &str) -> PathBuf {
    let escaped = |byte: u8| match byte {
        b'\\' | b'"' | b'\'' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    Path::new("/var/lib/systemd/linger").join(String::from_iter(user.bytes().map(escaped)))
}

/// `su` and cron leave out the variable through which systemd's tools find the user's manager.
pub fn runtime_folder() -> (&'static str, String) {
    ("XDG_RUNTIME_DIR", format!("/run/user/{}", uid()))
}

pub fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub fn own_cgroups() -> String {
    fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}

pub fn systemd_cgroup(cgroups: &str) -> &str {
    let path_after = |prefix| cgroups.lines().find_map(|line| Some(line.split_once(prefix)?.1));
    path_after(":name=systemd:").or_else(|| path_after("0::")).unwrap_or("/")
}

/// Returns a tool's output if it succeeds. Only `line` is split into words.
pub fn ask(line: &str, arguments: &[&str]) -> Option<String> {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next()?);
    command.args(words).args(arguments).envs([runtime_folder()]).stdin(Stdio::null());
    let mut output = command.output().ok()?;
    // When systemd stops a scope, it signals new processes too, until it finds no more of them.
    for pause in [20, 100, 500].map(Duration::from_millis) {
        if output.status.code().is_none() {
            std::thread::sleep(pause);
            output = command.output().ok()?;
        }
    }
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroup_names_who_logged_in_and_the_innermost_unit() {
        for (cgroup, uid, is_in_manager, unit) in [
            ("/user.slice/user-7.slice/session-3.scope", Some(7), false, "session-3.scope"),
            ("/user.slice/user-7.slice/user@7.service/a.slice/b.scope", Some(7), true, "b.scope"),
            ("/system.slice/jupyter.service/payload", None, false, "jupyter.service"),
            ("/", None, false, ""),
        ] {
            assert_eq!(Owners::of(cgroup), Owners { uid, is_in_manager, unit });
        }
    }
}
