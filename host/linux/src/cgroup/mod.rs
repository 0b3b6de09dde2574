//! Cgroups of either version, held by descriptor: a user may replace one under the same name.

pub(crate) mod controllers;

use std::ffi::{CString, OsStr};
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use controllers::ANNEX;
use procfs::process::MountInfo;
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, StatxFlags, fstat, mkdirat, openat, statx, unlinkat,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Process;
use crate::error::{Context, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Version {
    V1,
    V2,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V1 { "cgroup v1" } else { "cgroup v2" })
    }
}

/// The mounted tree that controls devices: the unified one, or v1's `devices`.
#[derive(Debug)]
pub(crate) struct Hierarchy {
    pub version: Version,
    pub mount: PathBuf,
    /// The cgroup that is mounted there, as `/proc/PID/cgroup` names it.
    pub root: PathBuf,
}

impl Hierarchy {
    pub fn find(version: Version) -> Result<Self> {
        let mounts = mount_table().context(|| "read the mount table".into())?;
        let mut mounts = mounts.into_iter().filter(|mount| match version {
            Version::V2 => mount.fs_type == "cgroup2",
            Version::V1 => mount.fs_type == "cgroup" && mount.super_options.contains_key("devices"),
        });
        let uncovered = |mount: &MountInfo| {
            statx(CWD, &mount.mount_point, AtFlags::empty(), StatxFlags::MNT_ID)
                .is_ok_and(|found| found.stx_mnt_id == mount.mnt_id as u64)
        };
        match mounts.find(uncovered) {
            Some(mount) => Ok(Self { version, mount: mount.mount_point, root: mount.root.into() }),
            None => Err(Error::new(format!("use {version}"), "it is not mounted")),
        }
    }

    /// The cgroup that a process is in, or was in until that was vacated.
    pub fn cgroup_of(&self, process: &Process) -> Result<Cgroup> {
        let pid = process.id().pid;
        let action = || format!("find the cgroup of process {pid}");
        let table = std::fs::read(format!("/proc/{pid}/cgroup")).context(action)?;
        let controller = if self.version == Version::V1 { "devices" } else { "" };
        let below = listed_below(&table, controller, &self.root);
        let outside = || Error::new(action(), "it is outside the cgroups that the daemon can see");
        match Cgroup::open_past_annex(&self.mount.join(below.ok_or_else(outside)?))? {
            Some(cgroup) if !process.has_ended() => Ok(cgroup),
            _ => Err(Error::new(action(), "it has ended")),
        }
    }
}

/// Each line is parsed separately, so that a user's oddly named mount cannot hide the others.
pub(crate) fn mount_table() -> io::Result<Vec<MountInfo>> {
    let table = std::fs::read("/proc/thread-self/mountinfo")?;
    let table = String::from_utf8_lossy(&table);
    Ok(table.lines().filter_map(|line| MountInfo::from_line(line).ok()).collect())
}

/// The paths of the cgroups directly below this one. Any that cannot be read are left out.
pub(crate) fn child_paths(cgroup: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

/// The cgroup that a `/proc/PID/cgroup` table names for `controller`, as a path below `root`.
pub(crate) fn listed_below<'a>(table: &'a [u8], controller: &str, root: &Path) -> Option<&'a Path> {
    let name = table.split(|&byte| byte == b'\n').find_map(|line| {
        let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
        let mut controllers = fields.next()?.split(|&byte| byte == b',');
        if controllers.any(|it| it == controller.as_bytes()) { fields.next() } else { None }
    })?;
    Path::new(OsStr::from_bytes(name)).strip_prefix(root).ok().filter(|below| descends(below))
}

/// The cgroup versions that could filter devices here.
pub fn mounted_versions() -> Vec<Version> {
    [Version::V2, Version::V1].into_iter().filter(|&it| Hierarchy::find(it).is_ok()).collect()
}

/// The ids of the cgroups, from the root down towards this one, that only root can take a
/// process out of. They end with the first that is delegated: inside it, its user moves freely.
pub(crate) fn inescapable_ancestors(cgroup: &Path) -> Vec<u64> {
    let mut ids = Vec::new();
    for path in Vec::from_iter(cgroup.ancestors()).into_iter().rev() {
        let (Ok(folder), Ok(procs)) = (path.metadata(), path.join("cgroup.procs").metadata())
        else {
            continue;
        };
        ids.push(folder.ino());
        if procs.uid() != 0 || procs.mode() & 0o022 != 0 {
            break;
        }
    }
    ids
}

/// Whether a path only goes down.
pub(crate) fn descends(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_)))
}

#[derive(Debug)]
pub(crate) struct Cgroup {
    folder: OwnedFd,
    /// Where it was when it was opened.
    pub path: PathBuf,
    /// The kernel never gives this to another cgroup in the same boot.
    pub id: u64,
}

impl Cgroup {
    /// `None` if there is none at that path.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        Self::open_at(CWD, path, path.components().collect())
    }

    /// For an annex, the cgroup that it is in. The annex may have been removed since a process was
    /// seen there, which happens when a shell starts a job just as its last one is cleared away.
    fn open_past_annex(path: &Path) -> Result<Option<Self>> {
        let found = Self::open(path)?;
        match path.parent() {
            Some(parent) if path.ends_with(ANNEX) && found.as_ref().is_none_or(Self::is_ours) => {
                Self::open(parent)
            }
            _ => Ok(found),
        }
    }

    fn open_at(base: BorrowedFd<'_>, name: &Path, path: PathBuf) -> Result<Option<Self>> {
        let action = || format!("open cgroup {}", path.display());
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = match openat(base, name, flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::NODEV) => return Ok(None),
            folder => folder.context(action)?,
        };
        let id = fstat(&folder).context(action)?.st_ino;
        Ok(Some(Self { folder, path, id }))
    }

    fn child(&self, name: &Path) -> Result<Option<Self>> {
        Self::open_at(self.as_fd(), name, self.path.join(name))
    }

    pub fn parent(&self) -> Result<Option<Self>> {
        Self::open_at(self.as_fd(), "..".as_ref(), self.path.parent().unwrap_or(&self.path).into())
    }

    /// Where its processes are, if it has been vacated.
    fn annex(&self) -> Result<Option<Self>> {
        Ok(self.child(ANNEX.as_ref())?.filter(Self::is_ours))
    }

    /// Whether the daemon made it. In a delegated tree a user can make one of any name.
    pub fn is_ours(&self) -> bool {
        fstat(self).is_ok_and(|stat| stat.st_uid == rustix::process::geteuid().as_raw())
    }

    pub fn create(&self, name: &str) -> Result<Self> {
        let action = || format!("create cgroup {}", self.path.join(name).display());
        match mkdirat(self, name, Mode::from_raw_mode(0o755)) {
            Err(Errno::AGAIN) => {
                let cause = "cgroup.max.depth or cgroup.max.descendants above it forbids that";
                return Err(Error::new(action(), cause));
            }
            made => made.context(action)?,
        }
        let child = self.child(name.as_ref())?.filter(Self::is_ours);
        let child = child.ok_or_else(|| Error::new(action(), "somebody replaced it"))?;
        // Programs read their own cgroup's limits, whatever the daemon's umask.
        rustix::fs::fchmod(&child, Mode::from_raw_mode(0o755)).context(action)?;
        Ok(child)
    }

    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        let opened = openat(self, file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        let written = opened.and_then(|file| rustix::io::write(file, text.as_bytes()));
        written
            .map(drop)
            .context(|| format!("write {text:?} to {}", self.path.join(file).display()))
    }

    /// Empty if the cgroup has been removed.
    pub fn read(&self, file: &str) -> Result<String> {
        let mut text = String::new();
        let opened = openat(self, file, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        let read =
            opened.map_err(io::Error::from).and_then(|fd| File::from(fd).read_to_string(&mut text));
        match read.context(|| format!("read {}", self.path.join(file).display())) {
            Err(error) if !error.is(Errno::NOENT) && !error.is(Errno::NODEV) => Err(error),
            _ => Ok(text),
        }
    }

    /// Takes several milliseconds: the kernel waits for every CPU.
    pub fn admit(&self, process: &Process) -> Result<()> {
        let pid = process.id().pid;
        let action = || format!("move process {pid} into cgroup {}", self.path.display());
        let _still = controllers::keep_still();
        let annex = self.annex()?;
        // The kernel takes a pid, so check at the last moment that it has not been reused.
        if process.has_ended() {
            return Err(Error::new(action(), "it has ended"));
        }
        match annex.as_ref().unwrap_or(self).write("cgroup.procs", &pid.to_string()) {
            Err(error) if error.is(Errno::OPNOTSUPP) => {
                Err(Error::new(action(), "the cgroup above it is threaded"))
            }
            moved => moved.map_err(|error| error.cause).context(action),
        }
    }

    fn children(&self) -> Result<Vec<CString>> {
        let mut names = Vec::new();
        let action = || format!("list cgroup {}", self.path.display());
        let entries = match Dir::read_from(self) {
            Err(Errno::NOENT | Errno::NODEV) => return Ok(names),
            entries => entries.context(action)?,
        };
        for entry in entries {
            let entry = entry.context(action)?;
            let name = entry.file_name();
            if entry.file_type() == FileType::Directory && name != c"." && name != c".." {
                names.push(name.to_owned());
            }
        }
        Ok(names)
    }

    /// Visits every cgroup below this one and then itself, each after those below it. It keeps
    /// its own stack, since a job chooses how deep they go.
    pub fn walk(&self, mut visit: impl FnMut(&Self) -> Result<()>) -> Result<()> {
        let mut top = self.children()?;
        let mut stack: Vec<(Self, Vec<CString>)> = Vec::new();
        loop {
            let (current, names) = stack.last_mut().map_or((self, &mut top), |(c, n)| (&*c, n));
            match names.pop() {
                Some(name) => {
                    if let Some(child) =
                        current.child(OsStr::from_bytes(name.as_bytes()).as_ref())?
                    {
                        let names = child.children()?;
                        stack.push((child, names));
                    }
                }
                None => {
                    visit(current)?;
                    if stack.pop().is_none() {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// The processes in it and below it.
    pub fn pids(&self) -> Result<Vec<i32>> {
        let mut pids = Vec::new();
        self.walk(|cgroup| {
            match cgroup.read("cgroup.procs") {
                // A threaded cgroup's processes are listed above it.
                Err(error) if error.is(Errno::OPNOTSUPP) => {}
                listed => pids.extend(listed?.lines().filter_map(|pid| pid.parse::<i32>().ok())),
            }
            Ok(())
        })?;
        Ok(pids)
    }

    pub fn is_populated(&self, version: Version) -> Result<bool> {
        Ok(match version {
            Version::V2 => self.read("cgroup.events")?.contains("populated 1"),
            Version::V1 => !self.pids()?.is_empty(),
        })
    }

    /// Removes it and those below it. False while a process is left: the kernel's refusal is the
    /// one test of emptiness that no fork can race.
    pub fn remove(&self, version: Version) -> Result<bool> {
        // The empty cgroups that a running job has made must stay.
        if self.is_populated(version)? {
            return Ok(false);
        }
        let parent = self.parent()?;
        match self.walk(Self::unlink) {
            Err(error) if error.is(Errno::BUSY) => return Ok(false),
            removed => removed?,
        }
        parent.iter().for_each(controllers::try_to_restore);
        Ok(true)
    }

    fn unlink(&self) -> Result<()> {
        let (Some(parent), Some(name)) = (self.parent()?, self.path.file_name()) else {
            return Ok(());
        };
        // Another cgroup of this name means that ours was removed, or on v1 renamed.
        if parent.child(name.as_ref())?.is_none_or(|named| named.id != self.id) {
            return Ok(());
        }
        match unlinkat(&parent, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOENT | Errno::NODEV) => Ok(()),
            removed => removed.context(|| format!("remove cgroup {}", self.path.display())),
        }
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn process_that_was_seen_in_an_annex_is_found_after_that_is_removed() {
        let scope = tempfile::tempdir().unwrap();
        let found = |name| Cgroup::open_past_annex(&scope.path().join(name)).unwrap();
        assert_eq!(found(ANNEX).unwrap().path, scope.path());
        assert!(found("hostler-0a1b2c3d-5").is_none());
    }
}
