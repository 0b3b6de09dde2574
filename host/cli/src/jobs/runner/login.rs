//! Keeps a runner alive past its user's logout, and brings it back after a reboot, under systemd.
//!
//! A process stays in its login's cgroup whatever it does, and logind may kill that cgroup at
//! logout. The user's own service manager outlives the login only if the user *lingers*.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use hostler_api::paths::DefaultPaths;
use hostler_engine::accounts::name_of;

use super::sandbox::is_limited;
use crate::atomic_write;
use crate::output::{note, warning};

/// With the value `no`, Hostler neither turns on lingering nor installs a unit.
const LINGER_VARIABLE: &str = "HOSTLER_LINGER";
/// With `Delegate`, a job that runs out of memory does not take the scope and the other jobs along.
const IN_SCOPE: &str = "systemd-run --user --scope --quiet --collect --property=Delegate=yes \
                        --description=Hostler-runner --";
/// How long systemd's word that the machine is not shutting down is relied on. Asking takes a
/// process, which would slow a sweep of short jobs.
const STATE_LIFETIME: Duration = Duration::from_millis(250);

/// The cgroups of a process, as far as they limit it.
#[derive(Debug, Hash, PartialEq)]
pub enum Place {
    /// Somewhere in its user's slice, with no limits but that slice's.
    UserSlice,
    /// A runner stays in these, since moving it could lift a limit.
    Cgroups(Vec<String>),
}

impl Place {
    pub fn of_this_process() -> Self {
        Self::of(&own_cgroups(), uid(), is_limited)
    }

    fn of(cgroups: &str, uid: u32, is_limited: impl Fn(&Path) -> bool) -> Self {
        let slice = PathBuf::from(format!("/user.slice/user-{uid}.slice"));
        let own = Path::new(systemd_cgroup(cgroups));
        // A runner's scope is below both of these, so their limits stay.
        let kept = [slice.join(format!("user@{uid}.service")), slice.clone()];
        let mut left = own.ancestors().take_while(|it| kept.iter().all(|kept| kept != it));
        if own.starts_with(&slice) && !left.any(is_limited) {
            return Self::UserSlice;
        }
        // A job's cgroup is below its caller's, and sets no limit of its own.
        let is_job = |name: &str| name.starts_with("hostler-") && name.ends_with(char::is_numeric);
        let outside_jobs = |mut line: &str| {
            while let Some((above, _)) = line.rsplit_once('/').filter(|(_, name)| is_job(name)) {
                line = above;
            }
            line.trim_end_matches('/').to_owned()
        };
        Self::Cgroups(cgroups.lines().map(outside_jobs).collect())
    }
}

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

/// The parts of systemd that a cgroup belongs to.
#[derive(Debug, PartialEq)]
struct Owners<'a> {
    /// The user who logged in. After `su`, the process belongs to another.
    uid: Option<u32>,
    is_in_manager: bool,
    /// The innermost service or scope.
    unit: &'a str,
}

impl<'a> Owners<'a> {
    fn of(cgroup: &'a str) -> Self {
        let uid = |name: &str| name.strip_prefix("user-")?.strip_suffix(".slice")?.parse().ok();
        let is_unit = |name: &&str| name.ends_with(".service") || name.ends_with(".scope");
        Self {
            uid: cgroup.split('/').find_map(uid),
            is_in_manager: cgroup.split('/').any(|name| name.starts_with("user@")),
            unit: cgroup.rsplit('/').find(is_unit).unwrap_or_default(),
        }
    }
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

/// Tells a runner not to start a job that the machine is about to end. A shutdown ends logins before
/// it ends runners, so devices become free while a runner is still there.
#[derive(Default)]
pub struct Shutdown {
    last_denied: Option<Instant>,
}

impl Shutdown {
    pub fn has_begun(&mut self) -> bool {
        if !has_systemd() || self.last_denied.is_some_and(|it| it.elapsed() < STATE_LIFETIME) {
            return false;
        }
        let state = ask("systemctl show --value --property=SystemState", &[]);
        let has_begun = state.is_some_and(|state| state.trim() == "stopping");
        self.last_denied = (!has_begun).then(Instant::now);
        has_begun
    }
}

/// Whether systemd is ending this process's unit, and so the jobs in it, as at a shutdown or logout.
pub fn is_being_stopped() -> bool {
    if !has_systemd() || Shutdown::default().has_begun() {
        return has_systemd();
    }
    let cgroups = own_cgroups();
    let Owners { is_in_manager, unit, .. } = Owners::of(systemd_cgroup(&cgroups));
    let manager = if is_in_manager { "--user" } else { "--system" };
    match ask("systemctl show --value --property=ActiveState", &[manager, "--", unit]) {
        Some(state) => state.trim() == "deactivating",
        // A user's manager stops answering when it is being stopped itself.
        None => is_in_manager,
    }
}

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").exists()
}

fn lingers(uid: u32) -> bool {
    linger_file(&name_of(uid)).exists()
}

/// logind escapes the name as C would, which matters for a name like `LAB\alice`.
fn linger_file(user: &str) -> PathBuf {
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

fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn own_cgroups() -> String {
    fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}

fn systemd_cgroup(cgroups: &str) -> &str {
    let path_after = |prefix| cgroups.lines().find_map(|line| Some(line.split_once(prefix)?.1));
    path_after(":name=systemd:").or_else(|| path_after("0::")).unwrap_or("/")
}

/// Returns a tool's output if it succeeds. Only `line` is split into words.
fn ask(line: &str, arguments: &[&str]) -> Option<String> {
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

/// Finds the folder for a user's own units in their manager's `UnitPath`. The manager has its own
/// `XDG_CONFIG_HOME`, which need not be the shell's.
fn unit_folder(unit_path: &str) -> Option<PathBuf> {
    let mut folders = shlex::split(unit_path)?.into_iter().map(PathBuf::from);
    Some(folders.find(|it| it.ends_with("systemd/user.control"))?.with_file_name("user"))
}

fn install_unit(unit_path: &str, program: &Path, socket: &Path) -> anyhow::Result<()> {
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
    fn runner_leaves_only_a_cgroup_of_its_own_user_that_has_no_limit() {
        let place =
            |path: &str| Place::of(&format!("0::{path}\n"), 7, |it| it.ends_with("small.scope"));
        let stays = |path: &str| Place::Cgroups(vec![format!("0::{path}")]);
        assert_eq!(place("/user.slice/user-7.slice/session-3.scope"), Place::UserSlice);
        for path in [
            "/user.slice/user-7.slice/user@7.service/app.slice/small.scope",
            "/user.slice/user-70.slice/session-3.scope",
            "/system.slice/jupyter-alice.service",
        ] {
            assert_eq!(place(path), stays(path));
            assert_eq!(
                place(&format!("{path}/hostler-0a1b2c3d-5/hostler-0a1b2c3d-6")),
                stays(path)
            );
        }
    }

    #[test]
    fn limit_on_the_users_manager_does_not_keep_a_runner_from_a_scope_below_it() {
        let terminal = "0::/user.slice/user-7.slice/user@7.service/app.slice/terminal.scope\n";
        assert_eq!(Place::of(terminal, 7, |it| it.ends_with("user@7.service")), Place::UserSlice);
    }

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

    #[test]
    fn files_are_where_systemd_looks_for_them() {
        assert!(linger_file(r"LAB\zoë").ends_with(r"linger/LAB\\zo\303\253"));
        let unit_path = "\"/a b/systemd/user.control\" /run/user/7/systemd/user.control /etc/x\n";
        assert_eq!(unit_folder(unit_path), Some("/a b/systemd/user".into()));
    }

    #[test]
    fn logind_kills_the_users_that_its_three_settings_name() {
        let killed = |properties| ["root", "alice", "bob"].map(|user| kills(properties, user));
        assert_eq!(killed("b false\nas 0\nas 0\n"), [false, false, false]);
        assert_eq!(killed("b true\nas 0\nas 0\n"), [false, true, true]);
        assert_eq!(killed("b true\nas 0\nas 1 \"bob\"\n"), [true, true, false]);
        assert_eq!(killed("b false\nas 1 \"bob\"\nas 0\n"), [false, false, true]);
    }
}
