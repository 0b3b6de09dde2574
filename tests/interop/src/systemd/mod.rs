//! Hostler under a real systemd: nothing that systemd or a user does changes what a job can open.

mod boot;
mod node;
pub mod package;
mod service;
mod units;
mod users;

use anyhow::Result;

use super::checks::{Checks, eventually, same};
pub use boot::NEEDS;
use node::Node;

type Group = fn(&Node, &mut Checks) -> Result<()>;

const GROUPS: [(&str, Group); 7] = [
    ("jobs in a service and a scope", units::cgroup_rewrites),
    ("units with a device policy", units::device_policies),
    ("stopping a job's unit", units::handover),
    ("a user's job, without the fence", users::unfenced),
    ("a user's job, with the fence", users::fenced),
    ("a user replaces a lease's cgroup", users::replaced),
    ("what is left", leftovers),
];

pub fn run() -> Result<()> {
    super::require(NEEDS)?;
    let hostler = crate::hostler()?;
    let mut checks = Checks::default();
    checks.group("the Debian package", |checks| package::debian(&hostler, checks));
    for (pinned, links) in [(true, "pinned links"), (false, "no pinned links")] {
        checks.group(&format!("{links}: boot"), |checks| {
            let guest = boot::boot(&hostler)?;
            boot::install_unit(&guest)?;
            let node = Node::start(guest, pinned)?;
            checks.check("the unit starts a daemon that enforces", || {
                same("isolation", &node.hostler(&["status"])?["isolation"], "confined")
            });
            for (title, group) in GROUPS {
                let (title, log) = (format!("{links}: {title}"), || boot::journal(&node.guest));
                checks.logged_group(&title, log, |checks| group(&node, checks));
                node.stop_jobs()?;
            }
            Ok(())
        });
    }
    checks.finish()
}

fn leftovers(node: &Node, checks: &mut Checks) -> Result<()> {
    checks.check("no lease is left", || eventually(|| same("leases", node.leases()?.len(), 0)));
    checks.check("no lease cgroup is left", || {
        same("cgroups", node.guest.run(&["find", "/sys/fs/cgroup", "-name", "hostler-*"])?, "")
    });
    checks.check("no lease's pin is left", || same("pins", node.pins("-lease-")?, 0));
    checks.check("with the fence off, no pin is left at all", || {
        node.configure(false)?;
        same("pins", node.pins("hostler")?, 0)
    });
    checks.check("with a bad configuration, systemctl restart fails", || {
        node.guest.write(node::CONFIG, "no-such-key = true\n")?;
        same("restarted", node.systemctl(&["restart", "hostler"]).is_ok(), false)?;
        eventually(|| node.guest.sh("journalctl --unit=hostler | grep no-such-key").map(drop))?;
        node.configure(false)
    });
    Ok(())
}
