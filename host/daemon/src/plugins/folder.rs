//! What is in the plugin folder.
//!
//! The folder is polled. Notifications would miss a link that is repointed above or below it,
//! which is how Kubernetes and most deployment tools swap files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hostler_sandbox::Source;

use crate::Error;
use crate::premises::{require_protected, require_protected_file};

/// Changes whenever a file's content, owner or mode does, or a link to it leads elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp([i128; 5]);

impl Stamp {
    /// `None` if nothing is there.
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        let (changed, size) = ((file.ctime(), file.ctime_nsec()), file.size());
        Some(Self([
            file.dev().into(),
            file.ino().into(),
            size.into(),
            changed.0.into(),
            changed.1.into(),
        ]))
    }
}

/// The plugins' files. Editors' leftovers are hidden or end otherwise, and are passed over.
pub fn list(folder: &Path) -> Result<BTreeMap<OsString, Option<Stamp>>, Error> {
    let entries = match std::fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        entries => entries.map_err(Error::file("list", folder))?,
    };
    require_protected(folder)?;
    let mut files = BTreeMap::new();
    for entry in entries {
        let entry = entry.map_err(Error::file("list", folder))?;
        let name = entry.file_name();
        if name.as_encoded_bytes().ends_with(b".wasm") && !name.as_encoded_bytes().starts_with(b".")
        {
            files.insert(name, Stamp::of(&entry.path()));
        }
    }
    Ok(files)
}

/// Reads a plugin that nobody but its operator could have put there, wherever a link leads.
pub(super) fn read(file: &Path) -> Result<Source, String> {
    let real = require_protected_file(file).map_err(|error| error.to_string())?;
    Source::read(&real).map_err(|error| error.to_string())
}
