//! Keeps a runner alive past its user's logout, and brings it back after a reboot, under systemd.
//!
//! A process stays in its login's cgroup whatever it does, and logind may kill that cgroup at
//! logout. The user's own service manager outlives the login only if the user *lingers*.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;
use hostler_api::paths::DefaultPaths;

use crate::atomic_write;
use crate::output::{note, warning};

/// With the value `no`, Hostler neither turns on lingering nor installs a unit.
const LINGER_VARIABLE: &str = "HOSTLER_LINGER";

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
        let is_limited = |cgroup: &Path| {
            let folder =
                Path::new("/sys/fs/cgroup").join(cgroup.strip_prefix("/").unwrap_or(cgroup));
            let limits = ["memory.max", "memory.high", "cpu.max"]
                .map(|it| fs::read_to_string(folder.join(it)));
            limits.iter().flatten().any(|limit| !limit.starts_with("max"))
        };
        Self::of(&own_cgroups(), uid(), is_limited)
    }

    fn of(cgroups: &str, uid: u32, is_limited: impl Fn(&Path) -> bool) -> Self {
        let slice = PathBuf::from(format!("/user.slice/user-{uid}.slice"));
        let own = Path::new(systemd_cgroup(cgroups));
        if own.starts_with(&slice) && !own.ancestors().take_while(|it| *it != slice).any(is_limited)
        {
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

/// How a new runner is to be started.
pub struct Start {
    /// The program and the arguments that go before the runner's own.
    pub prefix: Vec<String>,
    /// Says what will end the runner and its jobs early, and what to do about it.
    pub warning: Option<String>,
}

/// This may turn on lingering, and install the unit that starts the user's runners at boot.
pub fn prepare(socket: &Path) -> Start {
    let (user, cgroups) = (hostler_engine::accounts::name_of(uid()), own_cgroups());
    let cgroup = systemd_cgroup(&cgroups);
    if !Path::new("/run/systemd/system").exists() {
        return Start { prefix: Vec::new(), warning: None };
    }
    let may_move = Place::of_this_process() == Place::UserSlice;
    if may_move && std::env::var_os(LINGER_VARIABLE).is_none_or(|it| it != "no") {
        if !lingers() && ask("loginctl", &["--no-ask-password", "enable-linger", &user]).is_some() {
            note(format!(
                "turned on lingering for {user}, so that submitted jobs outlive a logout and a \
                 reboot; `loginctl disable-linger` turns it off"
            ));
        }
        if let Err(error) = install_unit(socket) {
            warning(&format!("{error:#}, so after a reboot your jobs wait until `hostler runner`"));
        }
    }
    let is_in_manager = cgroup.contains("/user@");
    // A terminal's own scope ends with its window, so a runner leaves that even without lingering.
    let moves = may_move
        && (lingers() || is_in_manager)
        && ask("systemctl", &["--user", "show", "--property=Version"]).is_some();
    // With `Delegate`, a job that runs out of memory does not take the scope and the other jobs along.
    let scope = "systemd-run --user --scope --quiet --collect --property=Delegate=yes \
                 --description=Hostler-runner --";
    let prefix =
        if moves { scope.split_whitespace().map(Into::into).collect() } else { Vec::new() };
    let linger =
        format!("have an admin run `loginctl enable-linger {user}`, and then run `hostler runner`");
    let warning = if is_in_manager && !lingers() {
        Some(format!("your jobs will be ended when you log out\n  help: {linger}"))
    } else if !moves && cgroup.contains("/session-") && kills_at_logout(&user) {
        let help = if may_move { &linger } else { "submit from a login of your own" };
        Some(format!(
            "your jobs will be ended when you log out, because logind has KillUserProcesses=yes\n  \
             help: {help}"
        ))
    } else if let Some(unit) =
        cgroup.rsplit('/').next().filter(|it| !moves && it.ends_with(".service"))
    {
        Some(format!(
            "your jobs will be ended if {unit} stops\n  help: submit from a login, as over ssh"
        ))
    } else {
        None
    };
    Start { prefix, warning }
}

pub fn lingers() -> bool {
    Path::new("/var/lib/systemd/linger").join(hostler_engine::accounts::name_of(uid())).exists()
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

/// Returns a tool's output if it succeeds.
fn ask(program: &str, arguments: &[&str]) -> Option<String> {
    let mut command = Command::new(program);
    let output =
        command.args(arguments).envs([runtime_folder()]).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn kills_at_logout(user: &str) -> bool {
    let question = "get-property org.freedesktop.login1 /org/freedesktop/login1 \
                    org.freedesktop.login1.Manager KillUserProcesses KillOnlyUsers KillExcludeUsers";
    ask("busctl", &Vec::from_iter(question.split_whitespace())).is_some_and(|it| kills(&it, user))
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

fn install_unit(socket: &Path) -> anyhow::Result<()> {
    let DefaultPaths { config, state, .. } = DefaultPaths::user();
    let [config, state] = [config, state].map(|own| own.parent().unwrap_or(&own).to_owned());
    let program = std::env::current_exe()?;
    let mut hasher = DefaultHasher::new();
    (socket, &state).hash(&mut hasher);
    let name = format!("hostler-runner-{:08x}.service", hasher.finish() as u32);
    let text = unit(&program, socket, &state).context("a path is not plain text")?;
    let folder = config.join("systemd/user");
    atomic_write::replace(&folder.join(&name), text.as_bytes())?;
    let wanted = folder.join("default.target.wants");
    fs::create_dir_all(&wanted).with_context(|| format!("cannot make {}", wanted.display()))?;
    if !wanted.join(&name).is_symlink() {
        std::os::unix::fs::symlink(format!("../{name}"), wanted.join(&name))?;
    }
    Ok(())
}

fn unit(program: &Path, socket: &Path, state: &Path) -> Option<String> {
    let text = |path: &Path| {
        Some(path.to_str().filter(|it| !it.contains(char::is_control))?.replace('%', "%%"))
    };
    let quoted = |path: &Path| Some(text(path)?.replace('\\', r"\\").replace('"', "\\\""));
    Some(format!(
        "# `hostler submit` wrote this. It starts the runners of jobs that were waiting at a reboot.\n\
         [Unit]\n\
         Description=Start the runners of submitted Hostler jobs\n\
         ConditionFileIsExecutable={}\n\
         StartLimitIntervalSec=1h\n\
         StartLimitBurst=60\n\n\
         [Service]\n\
         Type=exec\n\
         Environment=\"XDG_STATE_HOME={}\" \"HOSTLER_SOCKET={}\"\n\
         ExecStart=\"{}\" runner\n\
         # The daemon may not be up yet.\n\
         Restart=on-failure\n\
         RestartSec=10s\n",
        text(program)?,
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
    fn logind_kills_the_users_that_its_three_settings_name() {
        let killed = |properties| ["root", "alice", "bob"].map(|user| kills(properties, user));
        assert_eq!(killed("b false\nas 0\nas 0\n"), [false, false, false]);
        assert_eq!(killed("b true\nas 0\nas 0\n"), [false, true, true]);
        assert_eq!(killed("b true\nas 0\nas 1 \"bob\"\n"), [true, true, false]);
        assert_eq!(killed("b false\nas 1 \"bob\"\nas 0\n"), [false, false, true]);
    }
}
