//! Finds the processes that have a device open. An open descriptor outlives any grant.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hostler_core::DeviceNode;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Statx, StatxFlags, open, statx};
use rustix::io::Errno;

use crate::description::{describe, flags_of, parent_of};
use crate::error::{Context, Result};
use crate::run_time::{self, Births};

/// Below this, a uid is a system account's.
pub const FIRST_PERSON: u32 = 1000;
/// A vendor's program is often a script that starts the real one.
const WORKER_DEPTH: usize = 8;

/// What an open file is, by whatever path it was opened.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Identity {
    Device(u32, u32),
    /// The stand-in of an unprivileged simulation.
    File(u32, u32, u64),
}

impl Identity {
    pub fn of_node(node: &DeviceNode) -> Option<Self> {
        match node.number {
            Some(number) => Some(Self::Device(number.major, number.minor)),
            None => statx(CWD, &node.path, AtFlags::empty(), StatxFlags::BASIC_STATS)
                .ok()
                .map(|stat| Self::of(&stat)),
        }
    }

    pub fn of_nodes(nodes: &[DeviceNode]) -> BTreeSet<Self> {
        nodes.iter().filter_map(Self::of_node).collect()
    }

    pub fn is_device(&self) -> bool {
        matches!(self, Self::Device(..))
    }

    fn of(stat: &Statx) -> Self {
        match FileType::from_raw_mode(stat.stx_mode.into()) {
            FileType::CharacterDevice => Self::Device(stat.stx_rdev_major, stat.stx_rdev_minor),
            _ => Self::File(stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino),
        }
    }
}

/// For each set of nodes, the processes that have one open. It looks at every descriptor of the
/// machine that the daemon may see, and misses a process that has only a mapping left.
pub fn find(sets: &[Vec<DeviceNode>]) -> Result<Vec<BTreeSet<i32>>> {
    let births = Births::watch();
    let mut holders = find_among(sets, run_time::pids()?)?;
    add_newborn(&mut holders, sets, births)?;
    Ok(holders)
}

/// Adds the holders that have begun during a search.
pub(crate) fn add_newborn(
    holders: &mut [BTreeSet<i32>],
    sets: &[Vec<DeviceNode>],
    births: Births,
) -> Result<()> {
    for (known, newborn) in holders.iter_mut().zip(find_among(sets, births.processes()?)?) {
        known.extend(newborn);
    }
    Ok(())
}

/// Like [`find`], but looks only at these processes.
pub fn find_among(
    sets: &[Vec<DeviceNode>],
    pids: impl IntoIterator<Item = i32>,
) -> Result<Vec<BTreeSet<i32>>> {
    let wanted = Vec::from_iter(sets.iter().map(|nodes| Identity::of_nodes(nodes)));
    let mut holders = vec![BTreeSet::new(); sets.len()];
    for pid in pids {
        let descriptors = Descriptors::of(pid)?;
        for (wanted, holders) in wanted.iter().zip(&mut holders) {
            if descriptors.give_access_to(wanted) {
                holders.insert(pid);
            }
        }
    }
    Ok(holders)
}

/// A process's open files.
pub(crate) struct Descriptors {
    /// The folder in `/proc` that shows them.
    pub task: PathBuf,
    pub files: Vec<(String, Identity)>,
    /// The daemon may not look at the process's files.
    pub is_hidden: bool,
    /// An error that may pass has kept some files from being read.
    pub is_partial: bool,
}

impl Descriptors {
    pub fn of(pid: i32) -> Result<Self> {
        let folder = Path::new("/proc").join(pid.to_string());
        let mut found = Self::of_task(folder.clone())?;
        // Once its first thread has ended, a process's descriptors show only under the others.
        if found.files.is_empty() && has_other_threads(&folder) {
            let tasks = std::fs::read_dir(folder.join("task")).into_iter().flatten().flatten();
            for task in tasks.filter(|task| Some(&*task.file_name()) != folder.file_name()) {
                found = Self::of_task(task.path())?;
                if found.is_hidden || !found.files.is_empty() {
                    break;
                }
            }
        }
        Ok(found)
    }

    pub fn give_access_to(&self, wanted: &BTreeSet<Identity>) -> bool {
        self.files.iter().any(|(fd, file)| wanted.contains(file) && gives_access(&self.task, fd))
    }

    fn of_task(task: PathBuf) -> Result<Self> {
        let path = task.join("fd");
        let action = || format!("list {}", path.display());
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let (mut files, mut was_refused, mut is_partial) = (Vec::new(), false, false);
        let folder = match open(&path, flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::SRCH) => {
                return Ok(Self { task, files, is_hidden: false, is_partial });
            }
            Err(Errno::ACCESS | Errno::PERM) => {
                return Ok(Self { task, files, is_hidden: true, is_partial });
            }
            folder => folder.context(action)?,
        };
        let mut entries = Dir::new(folder).context(action)?;
        while let Some(entry) = entries.read() {
            let Ok(entry) = entry else {
                is_partial = true;
                break;
            };
            let Some(fd) = entry.file_name().to_str().ok().filter(|it| !it.starts_with('.')) else {
                continue;
            };
            // The file's server is not asked, because it may be a dead NFS mount or a user's FUSE.
            let fields = StatxFlags::TYPE | StatxFlags::INO;
            match statx(entries.fd().context(action)?, fd, AtFlags::STATX_DONT_SYNC, fields) {
                Ok(stat) => files.push((fd.to_owned(), Identity::of(&stat))),
                Err(Errno::ACCESS | Errno::PERM) => was_refused = true,
                Err(_) => is_partial = true,
            }
        }
        Ok(Self { task, is_hidden: was_refused && files.is_empty(), files, is_partial })
    }
}

/// This is cheaper than listing the threads, and a large machine has thousands of kernel threads.
fn has_other_threads(process: &Path) -> bool {
    // Each thread is a link, beside the two that every folder has.
    process.join("task").metadata().is_ok_and(|tasks| tasks.nlink() > 3)
}

/// Anybody can get an `O_PATH` descriptor past the filter. It gives no access, and must not let
/// them keep a device out of use.
fn gives_access(task: &Path, fd: &str) -> bool {
    flags_of(task, fd).is_some_and(|flags| !flags.contains(OFlags::PATH))
}

/// Whether a process is the daemon, one of its workers, or a system account running one of these
/// programs. It goes by the executable, since a process chooses its own name.
pub fn is_trusted(pid: i32, services: &[String]) -> bool {
    let Ok(process) = procfs::process::Process::new(pid) else { return false };
    let (daemon, uid) = (std::process::id() as i32, describe(pid).uid);
    // As a container's first process, the daemon is also the parent of everybody's orphans.
    let mut ancestors =
        std::iter::successors(parent_of(pid), |&pid| parent_of(pid)).take(WORKER_DEPTH);
    let worker = uid == describe(daemon).uid && ancestors.any(|ancestor| ancestor == daemon);
    let program = process.exe().unwrap_or_default();
    let program = program.file_name().unwrap_or_default().to_string_lossy();
    let service = services.iter().any(|name| name == program.trim_end_matches(" (deleted)"));
    pid == daemon || worker || (service && uid.is_some_and(|uid| uid < FIRST_PERSON))
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::process::Command;

    use hostler_core::Scope;

    use super::*;

    fn stand_in(path: &Path) -> [Vec<DeviceNode>; 1] {
        std::fs::write(path, "").unwrap();
        let (path, claim) = (path.into(), path.into());
        [vec![DeviceNode { path, claim, scope: Scope::Exclusive, number: None }]]
    }

    #[test]
    fn process_whose_first_thread_has_ended_is_still_a_holder() {
        const SOURCE: &str = "#include <pthread.h>\n#include <unistd.h>
            void *rest(void *none) { sleep(60); return none; }
            int main() { pthread_t it; pthread_create(&it, 0, rest, 0); pthread_exit(0); }";
        let folder = tempfile::tempdir().unwrap();
        let [source, program, node] = ["it.c", "it", "node"].map(|it| folder.path().join(it));
        std::fs::write(&source, SOURCE).unwrap();
        let compiled =
            Command::new("cc").args(["-pthread", "-o"]).args([&program, &source]).status();
        assert!(compiled.unwrap().success());
        let nodes = stand_in(&node);
        let mut holder = Command::new(program).stdin(File::open(node).unwrap()).spawn().unwrap();
        let pid = holder.id().cast_signed();
        while procfs::process::Process::new(pid).unwrap().stat().unwrap().state != 'Z' {
            std::thread::yield_now();
        }
        let found = find_among(&nodes, [pid]).unwrap();
        holder.kill().and(holder.wait()).unwrap();
        assert_eq!(found, [BTreeSet::from([pid])]);
    }

    #[test]
    fn holder_that_begins_during_a_search_is_added() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("node");
        let (nodes, births) = (stand_in(&path), Births::watch());
        let input = File::open(&path).unwrap();
        let mut holder = Command::new("sleep").arg("60").stdin(input).spawn().unwrap();
        let mut found = [BTreeSet::new()];
        add_newborn(&mut found, &nodes, births).unwrap();
        holder.kill().and(holder.wait()).unwrap();
        assert!(found[0].contains(&holder.id().cast_signed()));
    }

    #[test]
    fn only_a_descriptor_that_gives_access_makes_a_holder() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("node");
        let nodes = stand_in(&path);
        let holds = || find(&nodes).unwrap()[0].contains(&(std::process::id() as i32));

        let _handle = open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
        assert!(!holds());
        let _file = File::open(&path).unwrap();
        assert!(holds());
    }
}
