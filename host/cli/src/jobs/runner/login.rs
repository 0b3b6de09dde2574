//! Keeps a runner alive past its user's logout, and brings it back after a reboot, under systemd.
//!
//! A process stays in its login's cgroup whatever it does, and logind may kill that cgroup at
//! logout. The user's own service manager outlives the login only if the user *lingers*.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hostler_engine::accounts::name_of;

use super::place::Place;
use super::systemd::{
    LINGER_VARIABLE, Owners, ask, has_systemd, lingers, own_cgroups, systemd_cgroup, uid,
};
use super::unit::install_unit;
use crate::output::{note, warning};

/// With `Delegate`, a job that runs out of memory does not take the scope and the other jobs along.
const IN_SCOPE: &str = "systemd-run --user --scope --quiet --collect --property=Delegate=yes \
                        --description=Hostler-runner --";

/// Returns the words that start a program in a scope of the user's manager, or none if a runner
/// should stay here. This may turn on lingering, and install the unit that starts runners at boot.
pub fn prepare(program: &Path, socket: &Path) -> Vec<OsString> {
    if !may_move() {
        return Vec::new();
    }
    let may_change = std::env::var_os(LINGER_VARIABLE).is_none_or(|it| it != "no");
    if may_change && !lingers(uid()) {
        turn_on_lingering();
    }
    // Without an answer, the user has no manager.
    let Some(unit_path) = ask("systemctl --user show --value --property=UnitPath", &[]) else {
        return Vec::new();
    };
    if may_change && let Err(error) = install_unit(&unit_path, program, socket) {
        warning(&format!("{error:#}, so after a reboot your jobs wait until `hostler runner`"));
    }
    // A terminal's own scope ends with its window, so a runner leaves that even without lingering.
    let is_in_manager = Owners::of(systemd_cgroup(&own_cgroups())).is_in_manager;
    if lingers(uid()) || is_in_manager {
        IN_SCOPE.split_whitespace().map(Into::into).collect()
    } else {
        Vec::new()
    }
}

fn turn_on_lingering() {
    let user = name_of(uid());
    if ask("loginctl --no-ask-password enable-linger --", &[&user]).is_some() {
        note(format!(
            "turned on lingering for {user}, so that submitted jobs outlive a logout and a reboot; \
             to do without, run `loginctl disable-linger` and set {LINGER_VARIABLE}=no"
        ));
    }
}

/// Whether a runner that is started from here would outlive a logout.
pub fn can_outlive_logout() -> bool {
    may_move() && lingers(uid())
}

fn may_move() -> bool {
    has_systemd() && Place::of_this_process() == Place::UserSlice
}

/// Says what will end this runner and its jobs early, if anything will, and what to do about it.
pub fn threat_to(runner: i32) -> Option<String> {
    let process = PathBuf::from(format!("/proc/{runner}"));
    // In a container, the daemon's number for the runner may be that of another process.
    if !has_systemd() || process.metadata().ok()?.uid() != uid() {
        return None;
    }
    let cgroups = fs::read_to_string(process.join("cgroup")).ok()?;
    let Owners { uid: owner, is_in_manager, unit } = Owners::of(systemd_cgroup(&cgroups));
    let session = unit.strip_prefix("session-").and_then(|it| it.strip_suffix(".scope"));
    let (owner, user) = (owner.unwrap_or(0), name_of(owner.unwrap_or(0)));
    let when = match session {
        _ if is_in_manager && !lingers(owner) => {
            format!("when {user} logs out, because lingering is off")
        }
        Some(session) if !is_in_manager && kills_at_logout(&user) => format!(
            "when {user} logs out of session {session}, because logind has KillUserProcesses=yes"
        ),
        _ if unit.ends_with(".service") && ends_its_processes(unit, is_in_manager) => {
            format!("if {unit} stops")
        }
        _ => return None,
    };
    let help = if !may_move() {
        "submit from a login of your own, as over ssh".into()
    } else if lingers(uid()) {
        "run `hostler runner`".into()
    } else {
        format!(
            "run `loginctl enable-linger {}`, or have an admin run it, and then `hostler runner`",
            name_of(uid())
        )
    };
    Some(format!("your jobs will be ended {when}\n  help: {help}"))
}

/// Some services, such as cron's, leave their processes running when they stop.
fn ends_its_processes(service: &str, is_users: bool) -> bool {
    let manager = if is_users { "--user" } else { "--system" };
    let mode = ask("systemctl show --value --property=KillMode", &[manager, "--", service]);
    mode.is_none_or(|mode| !matches!(mode.trim(), "process" | "none"))
}

fn kills_at_logout(user: &str) -> bool {
    let question = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 \
                    org.freedesktop.login1.Manager KillUserProcesses KillOnlyUsers KillExcludeUsers";
    ask(question, &[]).is_some_and(|it| kills(&it, user))
}

/// Follows logind's `manager_shall_kill`. `properties` has the three that it reads, from busctl.
fn kills(properties: &str, user: &str) -> bool {
    let lines = Vec::from_iter(properties.lines().filter_map(shlex::split));
    let [kill, only, excluded] = &lines[..] else { return false };
    let [only, excluded] = [only, excluded].map(|list| list.get(2..).unwrap_or_default());
    let lists = |users: &[String]| users.iter().any(|it| it == user);
    if lists(excluded) || excluded.is_empty() && user == "root" {
        false
    } else if !only.is_empty() {
        lists(only)
    } else {
        kill.last().is_some_and(|it| it == "true")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logind_kills_the_users_that_its_three_settings_name() {
        let killed = |properties| ["root", "alice", "bob"].map(|user| kills(properties, user));
        assert_eq!(killed("b false\nas 0\nas 0\n"), [false, false, false]);
        assert_eq!(killed("b true\nas 0\nas 0\n"), [false, true, true]);
        assert_eq!(killed("b true\nas 0\nas 1 \"bob\"\n"), [true, true, false]);
        assert_eq!(killed("b false\nas 1 \"bob\"\nas 0\n"), [false, false, true]);
    }
}
