//! Tells whether a runner may leave its submitter's cgroup.

use std::path::{Path, PathBuf};

use super::sandbox::is_limited;
use super::systemd::{own_cgroups, systemd_cgroup, uid};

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
}
