//! Podman, as root and rootless, and Docker: their containers take leases and give them back.

mod engine;
mod jobs;
mod leases;
mod node;

use anyhow::Result;

use super::checks::{Checks, same};
use super::debian;
use engine::{Engine, Kind};
use node::Node;
pub use node::{DOCKER, DOCKER_PACKAGES, DRIVER_VERSION, dockerd, install_driver};

const NEEDS: [(&str, &str); 3] =
    [("/usr/bin/cc", "gcc"), ("/usr/sbin/useradd", "passwd"), ("/usr/sbin/ip", "iproute2")];

const ENGINES: [(&str, Kind); 4] = [
    ("podman", Kind::Podman),
    ("rootless podman", Kind::Rootless),
    ("rootless podman with crun and no cgroups", Kind::RootlessWithoutCgroups),
    ("Docker", Kind::Docker),
];

type Group = fn(&Engine<'_>, &mut Checks) -> Result<()>;

const GROUPS: [(&str, Group); 5] = [
    ("a container's life", leases::lifecycle),
    ("refusals", leases::refusals),
    ("deaths around a container", leases::deaths),
    ("a job's container", jobs::in_a_job),
    ("a reservation's container", jobs::on_a_reservation),
];

pub fn run() -> Result<()> {
    super::require(&[debian::NEEDS, &NEEDS].concat())?;
    let hostler = crate::hostler()?;
    let mut checks = Checks::default();
    checks.group("the node", |checks| {
        let node = Node::start(&hostler)?;
        node.start_docker().inspect_err(|_| eprintln!("{}", node.guest.log()))?;
        for (name, kind) in ENGINES {
            let engine = Engine { node: &node, kind };
            engine.ask(&format!("load --input {}", node.archive))?;
            for (title, group) in GROUPS {
                let title = format!("{name}: {title}");
                checks.logged_group(&title, || node.guest.log(), |checks| group(&engine, checks));
                engine.remove_all()?;
            }
        }
        println!("# what is left");
        checks.check("no lease's cgroup or pin is left", || {
            let left = "find /sys/fs/cgroup /sys/fs/bpf -name 'hostler-*' ! -name '*-fence-*'";
            same("left", node.sh(left)?, "")
        });
        Ok(())
    });
    checks.finish()
}
