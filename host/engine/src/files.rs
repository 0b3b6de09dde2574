//! Checks that a file is in trusted hands, and replaces files in one step.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use hostler_core::printable;
use tempfile::NamedTempFile;

use crate::Error;

/// Whether only root and the daemon's own user can write to it.
pub fn is_protected(found: &Metadata) -> bool {
    let me = rustix::process::geteuid();
    // An ordinary user's group is commonly that user alone.
    let others = if me.is_root() { 0o022 } else { 0o002 };
    [0, me.as_raw()].contains(&found.uid()) && found.mode() & others == 0
}

/// What the daemon loads or acts on must not be in anybody else's hands.
pub fn require_protected(path: &Path) -> Result<(), Error> {
    if !is_protected(&path.metadata().map_err(Error::file("look at", path))?) {
        let path = printable(&path.to_string_lossy()).into_owned();
        return Err(Error::Unprotected { path, owner: rustix::process::geteuid().as_raw() });
    }
    Ok(())
}

/// Requires that a file and its folder are protected, wherever links lead. Returns the real path.
pub fn require_protected_file(path: &Path) -> Result<PathBuf, Error> {
    let real = path.canonicalize().map_err(Error::file("read", path))?;
    // In a sticky folder of root's, like /tmp, only a file's owner can replace it.
    let sticky = |folder: &&Path| {
        folder.metadata().is_ok_and(|found| found.uid() == 0 && found.mode() & 0o1000 != 0)
    };
    require_protected(&real)?;
    real.parent().filter(|folder| !sticky(folder)).map(require_protected).transpose()?;
    Ok(real)
}

/// Returns the link to the files of a ConfigMap or a Secret, if `folder` is such a volume.
///
/// kubelet gives the volume itself the mode 777. It keeps the files in a protected folder, and
/// changes all of them at once by repointing this link.
pub fn volume_data(folder: &Path) -> Option<PathBuf> {
    let link = folder.join("..data");
    let found = link.symlink_metadata().ok()?;
    let is_trusted = [0, rustix::process::geteuid().as_raw()].contains(&found.uid());
    (found.is_symlink() && is_trusted).then_some(link)
}

/// Fails if the folder's parent is gone: whoever removes a whole tree does not want it made again.
pub fn require_folder_around(folder: &Path) -> Result<(), Error> {
    let around = folder.parent().unwrap_or(folder);
    around.metadata().map(drop).map_err(Error::file("find", around))
}

/// Replaces a file atomically, unless it has this content already.
pub fn replace_file(file: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    draft_for(file, content, mode)?.map_or(Ok(()), |draft| Ok(draft.persist(file).map(drop)?))
}

/// Writes a draft to replace a file with, unless the file has this content already. The draft's
/// name starts with a dot and has a random ending, so programs that read the folder ignore it.
pub fn draft_for(file: &Path, content: &[u8], mode: u32) -> io::Result<Option<NamedTempFile>> {
    if fs::read(file).is_ok_and(|old| old == content) {
        return Ok(None);
    }
    let name = format!(".{}.", file.file_name().unwrap_or_default().display());
    let mut draft = NamedTempFile::with_prefix_in(name, file.parent().unwrap_or(file))?;
    draft.write_all(content)?;
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(Some(draft))
}
