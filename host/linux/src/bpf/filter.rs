//! One store's set of grants, and the attaching, pinning and detaching of its programs.

use std::collections::BTreeSet;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hostler_core::DeviceNumber;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::access::AccessMap;
use super::code::Instruction;
use super::key::{AUDIT, EXEMPT, GUARDED, Key, MARK, OWNER};
use super::sys::{self, Map, Name, Program};
use super::{inherited, program};
use crate::cgroup::Cgroup;
use crate::error::{Context, Result};

const BPFFS: &str = "/sys/fs/bpf";
const BPFFS_MAGIC: u32 = 0xcafe_4a11;
const CAPACITY: u32 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Lease,
    Fence,
}

impl Role {
    fn word(self) -> &'static str {
        match self {
            Self::Lease => "lease",
            Self::Fence => "fence",
        }
    }

    /// The name of this role's program for the store with this token.
    fn name(self, token: &str) -> Name {
        sys::name(&format!("{}_{token}", self.word()))
    }
}

#[derive(Debug)]
pub(crate) struct Filter {
    token: String,
    /// Its values are unused.
    pub(super) set: Map<1>,
    pub access: AccessMap,
    /// What is in the set, so that a change costs only its difference.
    keys: Mutex<BTreeSet<Key>>,
    /// Whether new programs go on through pinned links, which no other owner can detach.
    pins: bool,
}

impl Filter {
    pub fn open(token: &str, pins: bool) -> Result<Self> {
        // Before Linux 5.11, the full capacity of all of root's maps counts against this limit. If
        // it cannot be raised, the maps may fit all the same.
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
        let name = sys::name(&format!("hostler{token}"));
        let action = || "open the device filter's map".to_owned();
        let set = Map::open(&name, CAPACITY).context(action)?;
        let keys = Mutex::new(set.keys().context(action)?.into_iter().collect());
        let bpffs = rustix::fs::statfs(BPFFS).is_ok_and(|fs| fs.f_type as u32 == BPFFS_MAGIC);
        let pins = pins && bpffs && rustix::fs::access(BPFFS, rustix::fs::Access::WRITE_OK).is_ok();
        Ok(Self { token: token.to_owned(), set, access: AccessMap::open(token)?, keys, pins })
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn pins(&self) -> bool {
        self.pins
    }

    /// Whether a cgroup has the fence or would take it. Nothing changes for its processes.
    pub fn try_cgroup(&self, cgroup: &Cgroup) -> Result<()> {
        let attempt = || -> io::Result<()> {
            if Program::attached(cgroup, &self.name(Role::Fence))?.is_empty() {
                inherited::require_none_displaced(cgroup)?;
                Program::load(&sys::name("hostler_trial"), &program::allow_all())?.hold(cgroup)?;
            }
            Ok(())
        };
        attempt().context(|| attaching(cgroup))
    }

    pub fn guard(&self, nodes: &BTreeSet<DeviceNumber>) -> Result<()> {
        self.allow(GUARDED, nodes)
    }

    pub fn exempt(&self, uids: &BTreeSet<u32>) -> Result<()> {
        self.allow(EXEMPT, &uids.iter().map(|&minor| DeviceNumber { major: 0, minor }).collect())
    }

    /// Switches the fence between only recording, and denying as well.
    pub fn audit(&self, audit: bool) -> Result<()> {
        self.allow(AUDIT, &audit.then_some(MARK).into_iter().collect())
    }

    /// Makes these the only guarded nodes that the processes of a job's cgroup may open.
    pub fn grant(&self, cgroup: u64, nodes: &BTreeSet<DeviceNumber>) -> Result<()> {
        self.replace(cgroup..=cgroup, &keys_of(cgroup, nodes.iter().chain([&MARK])).collect())
    }

    /// Whether a job's cgroup may open any guarded node.
    pub fn grants_any(&self, cgroup: u64) -> bool {
        let marks = BTreeSet::from_iter(keys_of(cgroup, [&MARK]));
        self.keys().range(span(cgroup..=cgroup)).any(|key| !marks.contains(key))
    }

    fn allow(&self, holder: u64, nodes: &BTreeSet<DeviceNumber>) -> Result<()> {
        self.replace(holder..=holder, &keys_of(holder, nodes).collect())
    }

    /// Makes these the only keys of these holders.
    fn replace(&self, holders: RangeInclusive<u64>, wanted: &BTreeSet<Key>) -> Result<()> {
        let mut keys = self.keys();
        let present: BTreeSet<Key> = keys.range(span(holders)).copied().collect();
        let action = || "update the device filter's map".to_owned();
        // In this order, a node that passes from one user to another is never open to both.
        for key in present.difference(wanted) {
            self.set.remove(key).context(action)?;
            keys.remove(key);
        }
        for key in wanted.difference(&present) {
            self.set.put(key, &[1]).context(action)?;
            keys.insert(*key);
        }
        Ok(())
    }

    /// Makes sure that a lease's cgroup has its program.
    pub fn confine(&self, cgroup: &Cgroup) -> Result<()> {
        self.attach(Role::Lease, cgroup, &program::lease(self.set.raw_fd(), cgroup.id))
    }

    pub(super) fn attach(&self, role: Role, cgroup: &Cgroup, code: &[Instruction]) -> Result<()> {
        let attach = || match Program::attached(cgroup, &self.name(role))?[..] {
            [] => self.load_and_attach(role, cgroup, code),
            _ => Ok(()),
        };
        attach().context(|| attaching(cgroup))
    }

    pub(super) fn load_and_attach(
        &self,
        role: Role,
        cgroup: &Cgroup,
        code: &[Instruction],
    ) -> io::Result<()> {
        let program = Program::load(&self.name(role), code)?;
        match role {
            Role::Lease => inherited::keep(cgroup)?,
            Role::Fence => inherited::require_none_displaced(cgroup)?,
        }
        if self.pins {
            self.unpin(role, cgroup.id)?;
            program.link(cgroup, &self.pin(role, cgroup.id))
        } else {
            program.attach(cgroup)
        }
    }

    /// Attaches a lease's program to a container's cgroup. A program from an earlier lease is
    /// ignored, because a link disappears only a moment after its pin.
    pub fn attach_to_borrowed(&self, cgroup: &Cgroup) -> Result<()> {
        self.load_and_attach(Role::Lease, cgroup, &program::lease(self.set.raw_fd(), cgroup.id))
            .context(|| attaching(cgroup))
    }

    /// Leaves nothing of ours on a borrowed cgroup, which may have been removed already.
    pub fn detach_from_borrowed(&self, cgroup: &Cgroup) -> Result<()> {
        self.forget(cgroup.id)?;
        let programs = Program::attached(cgroup, &self.name(Role::Lease));
        match programs.and_then(|all| all.iter().try_for_each(|it| it.detach(cgroup))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            detached => {
                detached.context(|| format!("detach from cgroup {}", cgroup.path.display()))
            }
        }
    }

    /// Drops what is left of a lease's cgroup that has been removed.
    pub fn forget(&self, cgroup: u64) -> Result<()> {
        self.allow(cgroup, &BTreeSet::new())?;
        self.unpin(Role::Lease, cgroup).context(|| format!("unpin a link in {BPFFS}"))
    }

    /// Drops the grants of all cgroups but these.
    pub fn retain_grants(&self, live: &BTreeSet<u64>) -> Result<()> {
        let mut holders: BTreeSet<u64> = self.keys().iter().map(|key| key.holder).collect();
        holders.retain(|holder| (GUARDED + 1..OWNER).contains(holder) && !live.contains(holder));
        holders.into_iter().try_for_each(|holder| self.allow(holder, &BTreeSet::new()))
    }

    /// Removes the pins of all cgroups but these. A pin outlasts its cgroup.
    pub fn retain_pins(&self, role: Role, live: &BTreeSet<u64>) -> Result<()> {
        let prefix = self.pin_prefix(role);
        for entry in std::fs::read_dir(BPFFS).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let cgroup = name.to_str().and_then(|name| name.strip_prefix(&prefix)?.parse().ok());
            if let Some(cgroup) = cgroup.filter(|cgroup| !live.contains(cgroup)) {
                self.unpin(role, cgroup)
                    .context(|| format!("remove {}", entry.path().display()))?;
            }
        }
        Ok(())
    }

    pub(super) fn unpin(&self, role: Role, cgroup: u64) -> io::Result<()> {
        let pin = self.pin(role, cgroup);
        if pin.exists() { std::fs::remove_file(pin) } else { Ok(()) }
    }

    pub(super) fn name(&self, role: Role) -> Name {
        role.name(&self.token)
    }

    fn pin_prefix(&self, role: Role) -> String {
        format!("hostler-{}-{}-", self.token, role.word())
    }

    fn pin(&self, role: Role, cgroup: u64) -> PathBuf {
        Path::new(BPFFS).join(format!("{}{cgroup}", self.pin_prefix(role)))
    }

    fn keys(&self) -> MutexGuard<'_, BTreeSet<Key>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn attaching(cgroup: &Cgroup) -> String {
    format!("attach a device program to cgroup {}", cgroup.path.display())
}

/// Replaces the list of nodes that a pod's cgroup is denied. The program ends with the cgroup.
pub(crate) fn deny(cgroup: &Cgroup, nodes: &BTreeSet<DeviceNumber>) -> Result<()> {
    let name = sys::name("hostler_pod");
    let replace = || {
        let earlier = Program::attached(cgroup, &name)?;
        Program::load(&name, &program::deny(nodes))?.attach(cgroup)?;
        earlier.iter().try_for_each(|program| program.detach(cgroup))
    };
    replace().context(|| attaching(cgroup))
}

/// Replaces the list of nodes that a cgroup and all below it are denied, beside whatever filters
/// their owner attaches. An empty list leaves nothing behind.
pub(crate) fn deny_beside(cgroup: &Cgroup, nodes: &BTreeSet<DeviceNumber>) -> Result<()> {
    let name = sys::name("hostler_others");
    let replace = || {
        let earlier = Program::attached(cgroup, &name)?;
        if !nodes.is_empty() {
            if earlier.is_empty() {
                inherited::require_none_displaced(cgroup)?;
            }
            Program::load(&name, &program::deny(nodes))?.attach(cgroup)?;
        }
        earlier.iter().try_for_each(|program| program.detach(cgroup))
    };
    replace().context(|| attaching(cgroup))
}

/// Every key that these holders could have.
fn span(holders: RangeInclusive<u64>) -> RangeInclusive<Key> {
    let first = Key { holder: *holders.start(), major: 0, minor: 0 };
    first..=Key { holder: *holders.end(), major: u32::MAX, minor: u32::MAX }
}

fn keys_of<'a>(
    holder: u64,
    nodes: impl IntoIterator<Item = &'a DeviceNumber>,
) -> impl Iterator<Item = Key> {
    nodes.into_iter().map(move |node| Key::of(holder, *node))
}

/// Whether the cgroup still exists, and has a lease's program from the store with this token.
pub(crate) fn confines(cgroup: &Cgroup, token: &str) -> bool {
    Program::attached(cgroup, &Role::Lease.name(token)).is_ok_and(|programs| !programs.is_empty())
}

/// Returns a function that removes from a cgroup the fences whose token starts with `token`, and says
/// whether there were any. The pins are listed once, however many cgroups it is called for.
pub(crate) fn fence_lifter(token: &str) -> impl Fn(&Cgroup) -> Result<bool> {
    let role = Role::Fence.word();
    let (name, start, middle) =
        (format!("{role}_{token}"), format!("hostler-{token}"), format!("-{role}-"));
    let pin = |entry: std::fs::DirEntry| {
        let file = entry.file_name();
        let cgroup: u64 =
            file.to_str()?.strip_prefix(&start)?.split_once(&middle)?.1.parse().ok()?;
        Some((cgroup, entry.path()))
    };
    let pins =
        Vec::from_iter(std::fs::read_dir(BPFFS).into_iter().flatten().flatten().filter_map(pin));
    move |cgroup| {
        let lift = || -> io::Result<bool> {
            let fences = Program::attached(cgroup, name.as_bytes())?;
            fences.iter().try_for_each(|fence| fence.detach(cgroup))?;
            let mut own = pins.iter().filter(|(id, pin)| *id == cgroup.id && pin.exists());
            own.try_for_each(|(_, pin)| std::fs::remove_file(pin))?;
            Ok(!fences.is_empty())
        };
        lift().context(|| format!("lift the fence from cgroup {}", cgroup.path.display()))
    }
}
