//! Finds a driver's files in the folder that it is installed in, as if that folder were `/`.

use std::collections::HashMap;
use std::env::consts::ARCH;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use crate::sources::Sources;

/// The number of symbolic links that the kernel follows in one path.
pub(crate) const MOST_LINKS: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileKind {
    Library,
    Program,
    Firmware,
}

/// It caches what it has found. To keep one, ask [`is_current`](Self::is_current) before each use.
pub struct DriverRoot {
    root: PathBuf,
    /// The folders that exist, in the order in which they are searched.
    folders: HashMap<FileKind, Vec<PathBuf>>,
    found: HashMap<(FileKind, String), Option<PathBuf>>,
    /// The folders and files on which those two depend.
    sources: Sources,
}

impl DriverRoot {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            folders: HashMap::new(),
            found: HashMap::new(),
            sources: Sources::default(),
        }
    }

    /// Whether a new search would certainly find the same files.
    pub fn is_current(&self) -> bool {
        self.sources.are_unchanged()
    }

    /// Where a path leads now, if anything is there. The answer has no link in it below the root.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        Walk { root: &self.root, sources: None }.resolve(path)
    }

    /// Finds and resolves a file of this name, in the places where distributions keep its kind.
    pub fn find(&mut self, kind: FileKind, name: &str) -> Option<PathBuf> {
        let Self { root, folders, found, sources } = self;
        let search = || {
            let mut walk = Walk { root, sources: Some(sources) };
            let folders = folders.entry(kind).or_insert_with(|| walk.folders_of(kind));
            folders.iter().find_map(|folder| {
                let file = walk.follow(folder.clone(), name.as_ref(), &mut 0)?;
                walk.note(&file);
                (kind == FileKind::Firmware || walk.is_native(&file)).then_some(file)
            })
        };
        found.entry((kind, name.into())).or_insert_with(search).clone()
    }
}

struct Walk<'a> {
    root: &'a Path,
    /// `None` if the result is not kept.
    sources: Option<&'a mut Sources>,
}

impl Walk<'_> {
    fn note(&mut self, path: &Path) {
        if let Some(sources) = &mut self.sources {
            sources.note(path);
        }
    }

    /// The value of a read that succeeded.
    fn checked<T>(&mut self, read: io::Result<T>) -> Option<T> {
        if let (Err(error), Some(sources)) = (&read, &mut self.sources) {
            sources.note_failure(error);
        }
        read.ok()
    }

    fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        self.follow(self.root.into(), path, &mut 0)
    }

    /// Resolves a file or a folder whose content is about to be read.
    fn resolve_to_read(&mut self, path: &Path) -> Option<PathBuf> {
        self.resolve(path).inspect(|found| self.note(found))
    }

    /// Walks from `at`. The kernel would take an absolute link out of the root, and `openat2`,
    /// which would not, is filtered out by some service managers and container runtimes.
    fn follow(&mut self, mut at: PathBuf, path: &Path, links: &mut u32) -> Option<PathBuf> {
        for part in path.components() {
            match part {
                Component::RootDir => at = self.root.into(),
                Component::ParentDir if at != self.root => _ = at.pop(),
                Component::Normal(name) => {
                    self.note(&at);
                    at.push(name);
                    if self.checked(fs::symlink_metadata(&at))?.is_symlink() {
                        *links += 1;
                        if *links > MOST_LINKS {
                            return None;
                        }
                        let target = self.checked(fs::read_link(&at))?;
                        at.pop();
                        at = self.follow(at, &target, links)?;
                    }
                }
                _ => {}
            }
        }
        Some(at)
    }

    fn folders_of(&mut self, kind: FileKind) -> Vec<PathBuf> {
        let listed = |folders: &str| Vec::from_iter(folders.split(' ').map(PathBuf::from));
        let places = match kind {
            FileKind::Library => {
                let debian = listed(&format!("/usr/lib/{ARCH}-linux-gnu /lib/{ARCH}-linux-gnu"));
                [debian, listed("/usr/lib64 /lib64 /usr/lib /lib"), self.loader_folders()].concat()
            }
            FileKind::Program => {
                listed("/usr/bin /usr/sbin /bin /sbin /usr/local/bin /usr/local/sbin")
            }
            FileKind::Firmware => {
                let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
                let below = [&format!("updates/{kernel}"), "updates", &kernel, ""];
                let usual = below.map(|folder| Path::new("/lib/firmware").join(folder));
                [usual.into(), listed("/usr/lib/firmware /firmware")].concat()
            }
        };
        let mut folders = Vec::new();
        for folder in places.iter().filter_map(|place| self.resolve(place)) {
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
        folders
    }

    /// The folders that packages have added to the loader's.
    fn loader_folders(&mut self) -> Vec<PathBuf> {
        let additions = Path::new("/etc/ld.so.conf.d");
        let entries = self.resolve_to_read(additions).and_then(|it| self.checked(fs::read_dir(it)));
        let entries = entries.into_iter().flatten().filter_map(|entry| self.checked(entry));
        let mut files = Vec::from_iter(entries.map(|entry| additions.join(entry.file_name())));
        files.retain(|file| file.extension().is_some_and(|end| end == "conf"));
        files.sort();
        files.push("/etc/ld.so.conf".into());
        let mut folders = Vec::new();
        for file in &files {
            let Some(file) = self.resolve_to_read(file) else { continue };
            let Some(bytes) = self.checked(fs::read(file)) else { continue };
            let text = String::from_utf8_lossy(&bytes);
            let lines = text.lines().filter_map(|line| line.split('#').next()).map(str::trim);
            folders.extend(lines.filter(|line| line.starts_with('/')).map(PathBuf::from));
        }
        folders
    }

    /// Whether it is a file, and not another machine's: drivers install 32-bit libraries too.
    fn is_native(&mut self, file: &Path) -> bool {
        static OWN: LazyLock<Option<[u8; 4]>> =
            LazyLock::new(|| machine("/proc/self/exe".as_ref()).ok().flatten());
        file.is_file()
            && self.checked(machine(file)).flatten().zip(*OWN).is_none_or(|(its, own)| its == own)
    }
}

/// An ELF file's class, byte order and machine.
fn machine(file: &Path) -> io::Result<Option<[u8; 4]>> {
    let mut head = Vec::new();
    File::open(file)?.take(20).read_to_end(&mut head)?;
    let is_elf = head.len() == 20 && head.starts_with(b"\x7fELF");
    Ok(is_elf.then(|| [head[4], head[5], head[18], head[19]]))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::time::Duration;

    use super::*;

    /// Each entry is `FILE=TEXT` or `LINK>TARGET`.
    fn installed(entries: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for entry in entries {
            let (name, rest) = entry.split_once(['=', '>']).unwrap();
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if entry.contains('>') { symlink(rest, path) } else { fs::write(path, rest) }.unwrap();
        }
        root
    }

    fn library(root: &tempfile::TempDir, name: &str) -> Option<String> {
        let found = DriverRoot::new(root.path()).find(FileKind::Library, name)?;
        Some(found.strip_prefix(root.path()).unwrap().display().to_string())
    }

    #[test]
    fn links_are_followed_inside_the_root_and_never_out_of_it() {
        let root = installed(&[
            "usr/lib64/liba.so.1>/etc/alternatives/a",
            "etc/alternatives/a>../../../../opt/a/liba.so.1.2",
            "opt/a/liba.so.1.2=",
            "usr/lib64/libout.so>/proc/self/exe",
            "usr/lib64/libloop.so>libloop.so",
        ]);
        assert_eq!(library(&root, "liba.so.1").unwrap(), "opt/a/liba.so.1.2");
        assert_eq!([library(&root, "libout.so"), library(&root, "libloop.so")], [None, None]);
    }

    #[test]
    fn search_stays_current_until_anything_changes_that_it_depends_on() {
        type Change = fn(&Path) -> io::Result<()>;
        let changes: [(&str, Change); 7] = [
            ("removed", |root| fs::remove_file(root.join("opt/a/liba.so.1.2"))),
            ("overwritten", |root| fs::write(root.join("opt/a/liba.so.1.2"), "new")),
            ("hidden", |root| fs::write(root.join("usr/lib64/liba.so.1"), "")),
            ("a new folder", |root| fs::create_dir(root.join("lib64"))),
            ("the loader's folders", |root| fs::write(root.join("etc/ld.so.conf.d/a.conf"), "/b")),
            ("relinked", |root| {
                fs::remove_file(root.join("etc/alternatives/a"))?;
                symlink("/opt/b", root.join("etc/alternatives/a"))
            }),
            ("another root", |root| fs::remove_dir_all(root).and_then(|()| fs::create_dir(root))),
        ];
        for (name, change) in changes {
            let root = installed(&[
                "usr/lib64/libb.so=",
                "usr/lib/liba.so.1>/etc/alternatives/a",
                "etc/alternatives/a>/opt/a/liba.so.1.2",
                "etc/ld.so.conf.d/a.conf=/a",
                "opt/a/liba.so.1.2=old",
                "opt/other/file=",
            ]);
            let search = || {
                let mut search = DriverRoot::new(root.path());
                search.find(FileKind::Library, "liba.so.1").unwrap();
                search
            };
            let pause = |_: &DriverRoot| std::thread::sleep(Duration::from_millis(10));
            let mut searches = std::iter::repeat_with(search).inspect(pause).take(3000);
            let search = searches.find(DriverRoot::is_current).unwrap();
            fs::write(root.path().join("opt/other/file"), "unrelated").unwrap();
            assert!(search.is_current(), "{name}");
            change(root.path()).unwrap();
            assert!(!search.is_current(), "{name}");
        }
    }

    #[test]
    fn comment_in_latin_1_hides_no_folder_of_the_loader() {
        let root = installed(&["etc/ld.so.conf=", "opt/liba.so="]);
        fs::write(root.path().join("etc/ld.so.conf"), b"# caf\xe9\n/opt\n").unwrap();
        assert_eq!(library(&root, "liba.so").unwrap(), "opt/liba.so");
    }

    #[test]
    fn library_for_another_machine_is_passed_over_for_one_in_a_folder_of_the_loader() {
        let root = installed(&[
            "usr/lib/liba.so.1=\x7fELF\x01\x01..............",
            "etc/ld.so.conf.d/a.conf=# Acme\n /opt/a/lib  # its own\n",
            "opt/a/lib/liba.so.1=",
        ]);
        assert_eq!(library(&root, "liba.so.1").unwrap(), "opt/a/lib/liba.so.1");
    }
}
