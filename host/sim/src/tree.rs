//! A node's `sys/` and `proc/`, held in memory until they are written.

mod copy;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirEntry, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::Error;
use crate::stand_in::set_mode;

const TOPS: [&str; 2] = ["sys", "proc"];
pub const MOST_ENTRIES: usize = 200_000;

type Folder = BTreeMap<OsString, Entry>;

pub enum Entry {
    Folder(Folder),
    File(Vec<u8>),
    Link(PathBuf),
    /// A file whose contents are unknown. It is made as a socket, which is listed but never opens.
    Unreadable,
}

#[derive(Default)]
pub struct Tree {
    /// The contents of each of the [`TOPS`].
    tops: [Folder; 2],
    /// The files and folders that only their owner may read, like `sys/class/acme/key`.
    private: BTreeSet<PathBuf>,
}

impl Tree {
    /// Adds a file that holds `text` and a newline.
    pub fn file(&mut self, path: impl AsRef<str>, text: impl Into<String>) {
        self.insert(path.as_ref(), Entry::File((text.into() + "\n").into()));
    }

    pub fn link(&mut self, path: impl AsRef<str>, target: impl Into<PathBuf>) {
        self.insert(path.as_ref(), Entry::Link(target.into()));
    }

    /// `path` must come from this crate, because an invalid one panics.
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
        let mut folder =
            &mut self.tops[TOPS.iter().position(|known| known == top).ok_or(outside)?];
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

    /// Makes `sys/` and `proc/` under `root` equal to this tree. What is already right is left
    /// alone, which makes a restart several times quicker.
    pub fn write(&self, root: &Path) -> Result<(), Error> {
        for (top, folder) in TOPS.iter().zip(&self.tops) {
            let path = root.join(top);
            match fs::symlink_metadata(&path) {
                Ok(found) if found.is_dir() => update(&path, folder)?,
                Ok(_) => {
                    fs::remove_file(&path).map_err(Error::io("remove", &path))?;
                    create_folder(&path, folder)?;
                }
                Err(_) => create_folder(&path, folder)?,
            }
            self.set_modes(root, top.as_ref(), Some(folder))?;
        }
        Ok(())
    }

    /// Does the same for one folder that this tree has and that exists, and touches nothing else.
    pub fn write_folder(&self, root: &Path, path: &str) -> Result<(), Error> {
        let mut names = path.split('/');
        let top = names.next().and_then(|top| TOPS.iter().position(|known| *known == top));
        let folder = top.and_then(|top| {
            names.try_fold(&self.tops[top], |folder, name| match folder.get(OsStr::new(name)) {
                Some(Entry::Folder(inner)) => Some(inner),
                _ => None,
            })
        });
        let folder = folder.unwrap_or_else(|| unreachable!("{path} is no folder"));
        update(&root.join(path), folder)?;
        self.set_modes(root, path.as_ref(), Some(folder))
    }

    /// Everything is created private, and gets its final mode here. These modes decide what plugins
    /// may read, so they must not depend on the umask.
    fn set_modes(&self, root: &Path, name: &Path, folder: Option<&Folder>) -> Result<(), Error> {
        for (child, entry) in folder.into_iter().flatten() {
            match entry {
                Entry::Folder(inner) => self.set_modes(root, &name.join(child), Some(inner))?,
                Entry::Link(_) => {}
                Entry::File(_) | Entry::Unreadable => {
                    self.set_modes(root, &name.join(child), None)?
                }
            }
        }
        let public = if folder.is_some() { 0o755 } else { 0o644 };
        let mode = if self.private.contains(name) { public & 0o700 } else { public };
        let path = root.join(name);
        set_mode(&path, mode).map_err(Error::io("write", &path))
    }
}

fn list(path: &Path) -> Result<Vec<DirEntry>, Error> {
    fs::read_dir(path).and_then(Iterator::collect).map_err(Error::io("list", path))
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
        Entry::File(bytes) => {
            let file = File::options().write(true).create_new(true).mode(0o600).open(path);
            file.and_then(|mut file| file.write_all(bytes)).map_err(Error::io("write", path))
        }
        Entry::Link(target) => symlink(target, path).map_err(Error::io("create", path)),
        Entry::Unreadable => mknodat(CWD, path, FileType::Socket, Mode::RUSR, 0)
            .map_err(|errno| Error::io("create", path)(errno.into())),
    }
}

fn create_folder(path: &Path, folder: &Folder) -> Result<(), Error> {
    fs::DirBuilder::new().mode(0o700).create(path).map_err(Error::io("create", path))?;
    folder.iter().try_for_each(|(name, entry)| create(&path.join(name), entry))
}
