//! A node's `sys/` and `proc/`, held in memory until they are written.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, FsWord, Mode, PROC_SUPER_MAGIC, mknodat, statfs};

use crate::Error;

const TOPS: [&str; 2] = ["sys", "proc"];
const SYSFS_MAGIC: FsWord = 0x6265_6572;
pub const MOST_ENTRIES: usize = 200_000;
const MOST_BYTES: u64 = 64 << 20;

type Folder = BTreeMap<OsString, Entry>;

pub enum Entry {
    Folder(Folder),
    File(Vec<u8>),
    Link(PathBuf),
    /// A file whose contents are unknown. It is made as a socket, which is listed but never opens.
    Unreadable,
}

/// The contents of each of the [`TOPS`].
pub struct Tree([Folder; 2]);

/// What a capture may still add.
struct Allowance {
    entries: usize,
    bytes: u64,
}

impl Tree {
    pub fn new() -> Self {
        Self(Default::default())
    }

    /// Adds a file that holds `text` and a newline.
    pub fn file(&mut self, path: impl AsRef<str>, text: impl Into<String>) {
        self.insert(path.as_ref(), Entry::File((text.into() + "\n").into()));
    }

    pub fn link(&mut self, path: impl AsRef<str>, target: impl Into<PathBuf>) {
        self.insert(path.as_ref(), Entry::Link(target.into()));
    }

    /// `path` is one of ours, never one from outside.
    fn insert(&mut self, path: &str, entry: Entry) {
        if let Err(why) = self.add(path, entry) {
            unreachable!("{path} {why}");
        }
    }

    /// Adds an entry at a path that has no `..`, and the folders above it. Gives how many entries
    /// are new, or what is wrong with the path.
    pub fn add(&mut self, path: &str, entry: Entry) -> Result<usize, &'static str> {
        let outside = "is not under /sys or /proc";
        let names: Vec<_> = path.split('/').collect();
        let [top, folders @ .., name] = &names[..] else { return Err(outside) };
        let mut folder = &mut self.0[TOPS.iter().position(|known| known == top).ok_or(outside)?];
        let mut new = 1;
        for name in folders {
            let made = || {
                new += 1;
                Entry::Folder(Folder::new())
            };
            folder = match folder.entry(name.into()).or_insert_with(made) {
                Entry::Folder(folder) => folder,
                _ => return Err("is below a file or a link"),
            };
        }
        folder.insert(name.into(), entry).map_or(Ok(new), |_| Err("is there twice"))
    }

    /// Reads a capture. It is copied rather than used in place, so that a simulation never changes
    /// it.
    pub fn read(capture: &Path) -> Result<Self, Error> {
        let mut tree = Self::new();
        let mut left = Allowance { entries: MOST_ENTRIES, bytes: MOST_BYTES };
        for (top, folder) in TOPS.iter().zip(&mut tree.0) {
            let path = capture.join(top);
            if path.is_dir() {
                *folder = read_folder(&path, &mut left)?;
            }
        }
        Ok(tree)
    }

    /// Makes `sys/` and `proc/` under `root` equal to this tree. What is already right is left
    /// alone, which makes a restart several times quicker.
    pub fn write(&self, root: &Path) -> Result<(), Error> {
        for (top, folder) in TOPS.iter().zip(&self.0) {
            let path = root.join(top);
            match fs::symlink_metadata(&path) {
                Ok(found) if found.is_dir() => update(&path, folder)?,
                Ok(_) => {
                    fs::remove_file(&path).map_err(Error::io("remove", &path))?;
                    create_folder(&path, folder)?;
                }
                Err(_) => create_folder(&path, folder)?,
            }
        }
        Ok(())
    }
}

fn list(path: &Path) -> Result<Vec<DirEntry>, Error> {
    fs::read_dir(path).and_then(Iterator::collect).map_err(Error::io("list", path))
}

fn read_folder(path: &Path, left: &mut Allowance) -> Result<Folder, Error> {
    // Reading every file of a live kernel has side effects, and some reads never end.
    if statfs(path).is_ok_and(|found| [SYSFS_MAGIC, PROC_SUPER_MAGIC].contains(&found.f_type)) {
        return Err(Error::unusable(path, "it is this machine's own; give a folder with a copy"));
    }
    let mut folder = Folder::new();
    for found in list(path)? {
        let path = found.path();
        let unreadable = Error::io("read", &path);
        let too_big = || {
            let limits = format!("{MOST_ENTRIES} entries or {} MiB", MOST_BYTES >> 20);
            Error::unusable(&path, format!("it takes the tree past {limits}"))
        };
        left.entries = left.entries.checked_sub(1).ok_or_else(too_big)?;
        let kind = found.file_type().map_err(&unreadable)?;
        let entry = if kind.is_dir() {
            Entry::Folder(read_folder(&path, left)?)
        } else if kind.is_symlink() {
            Entry::Link(fs::read_link(&path).map_err(&unreadable)?)
        } else if kind.is_file() {
            let bytes = read_up_to(&path, left.bytes + 1).map_err(&unreadable)?;
            left.bytes = left.bytes.checked_sub(bytes.len() as u64).ok_or_else(too_big)?;
            Entry::File(bytes)
        } else {
            continue;
        };
        folder.insert(found.file_name(), entry);
    }
    Ok(folder)
}

pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Follows no link, since an earlier tree may have been somebody's capture.
fn update(path: &Path, wanted: &Folder) -> Result<(), Error> {
    let mut missing: BTreeMap<_, _> = wanted.iter().collect();
    for found in list(path)? {
        let (name, path) = (found.file_name(), found.path());
        let kind = found.file_type().map_err(Error::io("read", &path))?;
        let is_right = match wanted.get(&name) {
            Some(Entry::Folder(folder)) if kind.is_dir() => update(&path, folder).map(|()| true)?,
            Some(Entry::File(bytes)) if kind.is_file() => {
                read_up_to(&path, bytes.len() as u64 + 1).is_ok_and(|found| found == *bytes)
            }
            Some(Entry::Link(target)) => fs::read_link(&path).is_ok_and(|found| found == *target),
            Some(Entry::Unreadable) => kind.is_socket(),
            _ => false,
        };
        if is_right {
            missing.remove(&name);
        } else {
            let removed =
                if kind.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.map_err(Error::io("remove", &path))?;
        }
    }
    missing.into_iter().try_for_each(|(name, entry)| create(&path.join(name), entry))
}

fn create(path: &Path, entry: &Entry) -> Result<(), Error> {
    match entry {
        Entry::Folder(folder) => create_folder(path, folder),
        Entry::File(bytes) => fs::write(path, bytes).map_err(Error::io("write", path)),
        Entry::Link(target) => symlink(target, path).map_err(Error::io("create", path)),
        Entry::Unreadable => mknodat(CWD, path, FileType::Socket, Mode::RUSR, 0)
            .map_err(|errno| Error::io("create", path)(errno.into())),
    }
}

fn create_folder(path: &Path, folder: &Folder) -> Result<(), Error> {
    fs::create_dir(path).map_err(Error::io("create", path))?;
    folder.iter().try_for_each(|(name, entry)| create(&path.join(name), entry))
}
