//! Finds the drop-in files, which add to the main configuration file.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hostler_engine::Error;
use hostler_engine::files::{require_protected, require_protected_file, volume_data};
use hostler_engine::stamp::Stamp;
use rustix::io::Errno;

use super::Source;

pub const MAIN_FILE: &str = "hostler.toml";
const FOLDER: &str = "conf.d";
/// The folder is listed three times a second, so the files that do not count are limited too.
const MAX_ENTRIES: usize = 4096;

pub struct DropIn {
    /// The path that the operator knows.
    pub path: PathBuf,
    /// The path to read, which differs in a Kubernetes volume.
    pub content: PathBuf,
}

impl DropIn {
    /// Whoever can write to the folder can remove a pin, so it counts even if the file is a link.
    pub fn require_protected(&self) -> Result<(), Error> {
        self.content.parent().map(require_protected).transpose()?;
        require_protected_file(&self.content).map(drop)
    }

    pub fn read(&self) -> Result<Source, Error> {
        Source::read_as(&self.content, &self.path)
    }
}

/// Returns the folder of a main file's drop-ins, whether or not that folder exists.
///
/// Many programs have a `conf.d`, so it counts only in a folder that is evidently Hostler's.
pub fn folder_of(main: &Path) -> Option<PathBuf> {
    let main = std::path::absolute(main).ok()?;
    let around = main.parent()?;
    let is_ours = around.ends_with("hostler") || (main.ends_with(MAIN_FILE) && !is_shared(around));
    is_ours.then(|| around.join(FOLDER))
}

/// Whether a file is in a `conf.d` that Hostler may share with another program.
pub fn may_be_foreign(file: &Path) -> bool {
    let folder = file.parent().filter(|folder| folder.ends_with(FOLDER));
    folder.and_then(Path::parent).is_some_and(|around| !around.ends_with("hostler"))
}

/// Whether it is `/`, a folder like `/etc` or `~/.config`, or a sticky folder like `/tmp`.
fn is_shared(folder: &Path) -> bool {
    let real = folder.canonicalize().unwrap_or_else(|_| folder.into());
    real.file_name().is_none_or(|name| name == "etc" || name == ".config")
        || real.metadata().is_ok_and(|found| found.mode() & 0o1000 != 0)
}

/// The temporary files and backups of editors and package managers are hidden or end differently.
pub fn counts(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    name.ends_with(b".toml") && !name.starts_with(b".")
}

/// Lists the drop-in files in the order of their names.
pub fn list(folder: &Path) -> Result<Vec<DropIn>, Error> {
    let is_absent =
        |cause: &io::Error| matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    // Unlike opening the folder, this needs no descriptor. A link that leads nowhere is an error,
    // because it may stand for a volume that is not mounted.
    match folder.metadata() {
        Ok(found) if !found.is_dir() => return Ok(Vec::new()),
        Err(cause) if is_absent(&cause) && !folder.is_symlink() => return Ok(Vec::new()),
        _ => {}
    }
    let listed = volume_data(folder).unwrap_or_else(|| folder.into());
    let mut files = Vec::new();
    for (seen, entry) in listed.read_dir().map_err(Error::file("list", folder))?.enumerate() {
        if seen == MAX_ENTRIES {
            let problem = format!("the folder may have at most {MAX_ENTRIES} entries");
            return Err(Source::empty(folder).error(None, problem));
        }
        let name = entry.map_err(Error::file("list", folder))?.file_name();
        if counts(&name) {
            files.push(DropIn { path: folder.join(&name), content: listed.join(&name) });
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}

/// Returns a stamp of the main file and its drop-ins, or `None` during a shortage of descriptors or
/// memory, which says nothing about the files.
pub fn stamp(main: &Path) -> Option<Stamp> {
    let is_shortage = |cause: &io::Error| {
        matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
    };
    let files = match folder_of(main).as_deref().map_or(Ok(Vec::new()), list) {
        Err(Error::File { cause, .. }) if is_shortage(&cause) => return None,
        files => files.map_err(|error| error.to_string()),
    };
    // The folder's own stamp would also change with each file that does not count.
    let stamps = files.map(|files| {
        let folder = files.first().and_then(|file| file.content.parent()?.metadata().ok());
        let stamps = Vec::from_iter(files.into_iter().map(|it| (it.path, Stamp::of(&it.content))));
        (folder.map(|found| (found.uid(), found.mode())), stamps)
    });
    Some(Stamp::combined(&(Stamp::of(main), stamps)))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let name = |file: &DropIn| file.path.strip_prefix(folder).unwrap().display().to_string();
        list(folder).unwrap().iter().map(name).collect()
    }

    #[test]
    fn only_a_folder_that_is_hostlers_has_drop_ins() {
        for main in ["/etc/hostler/hostler.toml", "/etc/hostler/lab.toml", "/no/such/hostler.toml"]
        {
            assert_eq!(folder_of(main.as_ref()), Some(Path::new(main).with_file_name("conf.d")));
        }
        for main in [
            "/hostler.toml",
            "/etc/hostler.toml",
            "/usr/../etc/hostler.toml",
            "/opt/site/etc/hostler.toml",
            "/home/ann/.config/hostler.toml",
            "/srv/site/gpus.toml",
            "/dev/null",
        ] {
            assert_eq!(folder_of(main.as_ref()), None, "{main}");
        }
        let folder = tempfile::tempdir().unwrap();
        assert!(folder_of(&folder.path().join(MAIN_FILE)).is_some());
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
        assert_eq!(folder_of(&folder.path().join(MAIN_FILE)), None);
    }

    #[test]
    fn files_of_editors_and_package_managers_neither_count_nor_change_the_stamp() {
        let top = tempfile::tempdir().unwrap();
        let (main, folder) = (top.path().join(MAIN_FILE), top.path().join(FOLDER));
        let at_first = stamp(&main);
        fs::create_dir_all(folder.join("old")).unwrap();
        for name in "a.toml~ #a.toml# .a.toml .a.toml.swp a.toml.dpkg-new a.toml.dpkg-old \
                     a.toml.rpmsave a.toml.rpmnew a.toml;5f3a1b2c a.conf README old/a.toml"
            .split(' ')
        {
            fs::write(folder.join(name), "oops").unwrap();
        }
        symlink("ann@lab.1234", folder.join(".#a.toml")).unwrap();
        assert!(names(&folder).is_empty());
        assert_eq!(stamp(&main), at_first);

        for name in ["b.toml", "a.toml"] {
            let before = stamp(&main);
            fs::write(folder.join(name), "").unwrap();
            assert_ne!(stamp(&main), before);
        }
        assert_eq!(names(&folder), ["a.toml", "b.toml"]);
    }

    #[test]
    fn missing_folder_is_empty_but_a_link_to_nothing_is_an_error() {
        let top = tempfile::tempdir().unwrap();
        let folder = top.path().join(FOLDER);
        assert!(names(&folder).is_empty());
        symlink("volume", &folder).unwrap();
        assert!(list(&folder).is_err_and(|error| error.to_string().starts_with("cannot list")));
        fs::write(top.path().join("volume"), "").unwrap();
        assert!(names(&folder).is_empty());
    }

    #[test]
    fn folder_with_too_many_entries_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let add = |n: usize| fs::write(folder.path().join(n.to_string()), "").unwrap();
        (0..MAX_ENTRIES).for_each(add);
        assert!(names(folder.path()).is_empty());
        add(MAX_ENTRIES);
        assert!(list(folder.path()).is_err_and(|it| it.to_string().ends_with("4096 entries")));
    }
}
