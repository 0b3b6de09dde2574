//! Finds ways to reach a device without a lease. Sockets are only inspected, never connected to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use hostler_api::{FenceMode, Lease, Status};
use hostler_core::{Isolation, and_list};
use hostler_linux::{ProcessLocation, describe, variable_of};
use nix::unistd::{Group, User};
use rustix::fs::getxattr;

use super::Findings;
use super::Level::Warning;
use crate::output::some_of;

/// Whoever can write to one of these sockets can start a process as root, outside their own cgroup.
const ENGINES: [(&str, &str); 8] = [
    ("Docker", "/run/docker.sock"),
    ("containerd", "/run/containerd/containerd.sock"),
    ("CRI-O", "/run/crio/crio.sock"),
    ("Podman", "/run/podman/podman.sock"),
    ("libvirt", "/run/libvirt/libvirt-sock"),
    ("LXD", "/var/lib/lxd/unix.socket"),
    ("LXD", "/var/snap/lxd/common/lxd/unix.socket"),
    ("Incus", "/var/lib/incus/unix.socket"),
];
/// Processes are matched by the first 15 bytes of their names, which is all that the kernel keeps.
const JOB_SCHEDULERS: [&str; 3] = ["cron", "crond", "atd"];
const OTHER_MANAGERS: [(&str, &str); 2] =
    [("slurmd", "Slurm"), ("nvidia-device-p", "NVIDIA's device plugin")];
const MPS: &str = "nvidia-cuda-mps";
const EVERYBODY: &str = "everybody";
const NAMES_SHOWN: usize = 5;

pub fn check(findings: &mut Findings, status: Option<&Status>) {
    let before = findings.0.len();
    for (engine, socket) in ENGINES {
        // libvirt leaves its socket open to everybody when polkit controls the access.
        let guarded = |who: &String| engine == "libvirt" && who == EVERYBODY;
        if let Some(who) = writers(socket.as_ref()).filter(|who| !guarded(who)) {
            let text =
                format!("{who} can use {engine}'s socket {socket}, and through it any device");
            let remedy = "restrict the socket to root, and give users a rootless engine";
            findings.add(Warning, "bypass", text, remedy);
        }
    }
    let processes = hostler_linux::locate_processes();
    let mut owners = status.iter().flat_map(|it| &it.devices).filter_map(|device| device.owner);
    let serves_slurm = owners.any(|owner| owner == hostler_api::FrontEnd::Slurm);
    for (name, manager) in OTHER_MANAGERS {
        if name == "slurmd" && serves_slurm {
            continue;
        }
        if let Some(process) = processes.iter().find(|it| it.name == name && it.human_uid.is_none())
        {
            let text =
                format!("{manager} runs here (pid {}), and lets others use devices", process.pid);
            let remedy = match name {
                "slurmd" => "give it its devices with [slurm], or list them in devices.exclude",
                _ => "stop it, or list its devices in devices.exclude",
            };
            findings.add(Warning, "bypass", text, remedy);
        }
    }
    mps_daemons(findings, status.map_or(&[], |status| &status.leases), &processes);
    if let Some(status) = status.filter(|status| status.fence.mode != FenceMode::Off) {
        unfenced(findings, status, &processes);
    }
    if findings.0.len() == before {
        findings.ok("bypass", "none was found, except for users who can become root");
    }
}

/// An MPS daemon that a lease has started serves only that lease. Any other may serve anybody.
fn mps_daemons(findings: &mut Findings, leases: &[Lease], processes: &[ProcessLocation]) {
    let mut named = BTreeSet::new();
    for process in processes.iter().filter(|it| it.name == MPS) {
        let uid = describe(process.pid).uid;
        let inherited = variable_of(process.pid, "HOSTLER_LEASE");
        let owns_it = |lease: &Lease| {
            // Only root and its own user can read a process's variables.
            let is_job = |it: &&ProcessLocation| Some(it.pid) == lease.pid;
            let job = processes.iter().find(is_job).filter(|it| it.cgroup.file_name().is_some());
            let in_job = (lease.isolation != Isolation::Advisory || !lease.unguarded.is_empty())
                && job.is_some_and(|job| process.cgroup.starts_with(&job.cgroup));
            uid == Some(lease.uid) && (in_job || inherited == Some(lease.id.to_string()))
        };
        // The MPS daemon's servers have the same name, so each user is reported only once.
        if let Some(uid) = uid
            && !leases.iter().any(owns_it)
            && named.insert(uid)
        {
            let text = format!(
                "NVIDIA's MPS daemon runs here without a lease (pid {}, {}), and lets others use \
                 devices",
                process.pid,
                name_of(uid)
            );
            let remedy = "start it inside `hostler run`, or list its devices in devices.exclude";
            findings.add(Warning, "bypass", text, remedy);
        }
    }
}

/// Names who other than root may write to a socket.
fn writers(socket: &Path) -> Option<String> {
    let found = socket.metadata().ok().filter(|found| found.file_type().is_socket())?;
    let is_root_only = |it: Metadata| {
        it.uid() == 0 && it.mode() & 0o001 == 0 && (it.gid() == 0 || it.mode() & 0o010 == 0)
    };
    let real = socket.canonicalize().ok()?;
    if real.ancestors().skip(1).filter_map(|folder| folder.metadata().ok()).any(is_root_only) {
        return None;
    }
    if found.mode() & 0o002 != 0 {
        return Some(EVERYBODY.into());
    }
    let mut who = Vec::from_iter((found.uid() != 0).then(|| name_of(found.uid())));
    if found.mode() & 0o020 != 0 && found.gid() != 0 {
        let group = Group::from_gid(found.gid().into()).ok().flatten();
        who.push(match group {
            // The group file omits members from a directory service, and users whose primary group
            // this is.
            Some(Group { name, mem, .. }) if mem.is_empty() => {
                format!("any member of group {name}")
            }
            Some(Group { name, mem, .. }) => {
                format!("group {name} ({})", some_of(mem, NAMES_SHOWN))
            }
            None => format!("group {}", found.gid()),
        });
    }
    if getxattr(socket, "system.posix_acl_access", &mut [0u8; 0]).is_ok() {
        who.push("those in its ACL".into());
    }
    Some(and_list(who)).filter(|who| !who.is_empty())
}

fn unfenced(findings: &mut Findings, status: &Status, processes: &[ProcessLocation]) {
    // Under a stricter mode, a cgroup that only protects leased devices counts as not fenced.
    let is_strict = status.fence.mode != FenceMode::Leased;
    let fenced = status.fence.cgroups.iter();
    let fenced = fenced.filter(|it| it.error.is_none() && !(is_strict && it.only_leased));
    let fenced = Vec::from_iter(fenced.map(|fenced| fenced.cgroup.trim_start_matches('/')));
    // Processes are grouped by their top-level cgroup, which is what an operator would fence.
    let mut outside: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for process in
        processes.iter().filter(|it| !fenced.iter().any(|name| it.cgroup.starts_with(name)))
    {
        let name = process.name.as_str();
        let scheduler = JOB_SCHEDULERS.contains(&name).then(|| format!("the jobs of {name}"));
        if let Some(who) = process.human_uid.map(name_of).or(scheduler) {
            let top = process.cgroup.iter().next().unwrap_or_default();
            outside.entry(top.to_string_lossy().into()).or_default().insert(who);
        }
    }
    for (cgroup, who) in outside {
        let place = if cgroup.is_empty() { "the root cgroup" } else { &cgroup };
        let remedy = match cgroup.as_str() {
            "" => "start them in a fenced cgroup, as systemd does for logins".into(),
            name if !is_strict => format!("remove fence.cgroups, or add \"{name}\" to it"),
            name => format!("add \"{name}\", or the part of it where they run, to fence.cgroups"),
        };
        let text = format!("{place} is not fenced, and is used by {}", some_of(who, NAMES_SHOWN));
        findings.add(Warning, "bypass", text, remedy);
    }
}

fn name_of(uid: u32) -> String {
    let user = User::from_uid(uid.into()).ok().flatten();
    user.map_or_else(|| format!("user {uid}"), |user| user.name)
}
