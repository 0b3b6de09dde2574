//! Tells a runner that systemd is ending it, or is about to.

use std::time::{Duration, Instant};

use super::systemd::{Owners, ask, has_systemd, own_cgroups, systemd_cgroup};

/// How long systemd's word that the machine is not shutting down is relied on. Asking takes a
/// process, which would slow a sweep of short jobs.
const STATE_LIFETIME: Duration = Duration::from_millis(250);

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
