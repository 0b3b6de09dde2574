//! What can be wrong with a configuration that parses.

use std::time::Duration;

use hostler_linux::Fence;

use super::{IsolationMode, Settings};
use crate::{Error, InvalidSetting, accounts};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

impl Settings {
    /// Checks whatever does not depend on the machine.
    pub fn check(&self) -> Result<(), InvalidSetting> {
        let least = Duration::from_millis(100);
        within(&["discovery", "interval"], self.discovery.interval, least, DAY)?;
        within(&["health", "interval"], self.health.interval, Duration::from_millis(10), DAY)?;
        within(&["leases", "enter-within"], self.leases.enter_within, least, DAY)?;
        within(&["leases", "kill-after"], self.leases.kill_after, Duration::ZERO, DAY)?;
        self.check_idle()?;
        within(&["history", "keep"], self.history.keep, Duration::from_secs(1), 36_525 * DAY)?;
        self.check_scheduling()?;
        self.check_pools()?;
        self.check_device_names()?;
        self.check_bandwidth()?;
        self.check_fence()
    }

    fn check_fence(&self) -> Result<(), InvalidSetting> {
        if let Some(name) = self.fence.cgroups.iter().find(|name| !Fence::is_valid_name(name)) {
            let problem = format!("{name:?} is not a cgroup below the root, like \"user.slice\"");
            return Err(InvalidSetting::at(&["fence", "cgroups"], problem).item(name));
        }
        if !self.fence.is_required() {
            return Ok(());
        }
        if self.fence.cgroups.is_empty() {
            let problem = "it is empty, so the fence would stop nobody";
            return Err(InvalidSetting::at(&["fence", "cgroups"], problem));
        }
        if matches!(self.isolation.mode, IsolationMode::CgroupV1 | IsolationMode::Advisory) {
            let problem =
                "cannot put up the fence: it needs cgroup v2, which isolation.mode rules out";
            return Err(InvalidSetting::at(&["fence", "mode"], problem));
        }
        Ok(())
    }

    /// Checks `discovery.root`, which applies only to real hardware. This may block.
    pub fn check_root(&self) -> Result<(), InvalidSetting> {
        let root = &self.discovery.root;
        let unusable =
            |cause| InvalidSetting::at(&["discovery", "root"], Error::file("use", root)(cause));
        std::fs::read_dir(root).map(drop).map_err(unusable)
    }

    /// Whether this machine knows the users and groups. This may block.
    pub fn check_accounts(&self) -> Result<(), InvalidSetting> {
        self.check_members()?;
        known_groups(&["admin-group"], self.admin_group.as_slice())?;
        self.check_idle_users()?;
        known_users(&["fence", "exempt-users"], &self.fence.exempt_users)
    }
}

pub fn within(
    key: &[&str],
    value: Duration,
    least: Duration,
    most: Duration,
) -> Result<(), InvalidSetting> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    let [least, most] = [least, most].map(hostler_core::span);
    Err(InvalidSetting::at(key, format!("it must be between {least} and {most}")))
}

pub fn known_users(key: &[&str], names: &[String]) -> Result<(), InvalidSetting> {
    known(key, names, "user", |name| accounts::uid_of(name).is_some())
}

pub(super) fn known_groups(key: &[&str], names: &[String]) -> Result<(), InvalidSetting> {
    known(key, names, "group", |name| matches!(nix::unistd::Group::from_name(name), Ok(Some(_))))
}

fn known(
    key: &[&str],
    names: &[String],
    kind: &str,
    exists: impl Fn(&str) -> bool,
) -> Result<(), InvalidSetting> {
    let Some(name) = names.iter().find(|name| !exists(name)) else { return Ok(()) };
    Err(InvalidSetting::at(key, format!("there is no {kind} {name:?}")).item(name))
}
