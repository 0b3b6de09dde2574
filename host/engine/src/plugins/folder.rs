//! Lists and reads the files in the plugin folder.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use hostler_sandbox::{Source, is_transient};

use super::validator::Rejection;
use crate::Error;
use crate::files::{require_protected, require_protected_file, volume_data};
use crate::stamp::Stamp;

/// The folder whose files count. In a Kubernetes volume, only the inner folder is protected.
fn content_of(folder: &Path) -> PathBuf {
    volume_data(folder).filter(|_| require_protected(folder).is_err()).unwrap_or(folder.into())
}

/// Lists the plugin files. It skips editors' temporary files, which are hidden or end differently.
pub fn list(folder: &Path) -> Result<BTreeMap<OsString, Option<Stamp>>, Error> {
    let folder = &content_of(folder);
    let entries = match std::fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        entries => entries.map_err(Error::file("list", folder))?,
    };
    require_protected(folder)?;
    let mut files = BTreeMap::new();
    for entry in entries {
        let entry = entry.map_err(Error::file("list", folder))?;
        let name = entry.file_name();
        let bytes = name.as_encoded_bytes();
        if bytes.ends_with(b".wasm") && !bytes.starts_with(b".") {
            files.insert(name, Stamp::of(&entry.path()));
        }
    }
    Ok(files)
}

/// Reads a plugin, provided that only the operator could have written the file or a link's target.
pub(super) fn read(folder: &Path, file: &OsStr) -> Result<Source, Rejection> {
    let real =
        require_protected_file(&content_of(folder).join(file)).map_err(|error| Rejection {
            transient: matches!(&error, Error::File { cause, .. } if is_transient(cause)),
            reason: error.to_string(),
        })?;
    Ok(Source::read(&real)?)
}
