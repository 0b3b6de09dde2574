//! What each device was last prepared with, so that a plugin need not prepare it again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use hostler_core::{DeviceId, Options};
use hostler_sandbox::Plugin;
use sha2::{Digest, Sha256};

use crate::runtime::off_thread;
use crate::store::{self, Store};

/// The SHA-256 of each file.
pub type Digests = BTreeMap<PathBuf, Vec<u8>>;

pub(crate) const FACT: &str = "prepared";

#[derive(Clone)]
pub struct Preparations {
    pub options: BTreeMap<DeviceId, Options>,
    /// The files that each device was prepared from. A plugin cannot read the operator's folders,
    /// so it would not notice that one was replaced. After a restart they count as changed.
    pub files: BTreeMap<DeviceId, Digests>,
}

impl Preparations {
    pub fn restore(store: &Store) -> Result<Self, store::Error> {
        Ok(Self { options: store.json_fact(FACT)?, files: BTreeMap::new() })
    }

    /// Removes and returns the record of how a device was prepared.
    pub fn take(
        &mut self,
        device: &DeviceId,
        store: &Store,
    ) -> Result<(Options, Digests), store::Error> {
        let (options, files) = (self.options.remove(device), self.files.remove(device));
        store.set_json_fact(FACT, &self.options)?;
        Ok((options.unwrap_or_default(), files.unwrap_or_default()))
    }

    pub fn set(
        &mut self,
        devices: &[DeviceId],
        options: &Options,
        files: &Digests,
        store: &Store,
    ) -> Result<(), store::Error> {
        for id in devices {
            if options.is_empty() {
                self.options.remove(id);
            } else {
                self.options.insert(id.clone(), options.clone());
            }
            self.files.insert(id.clone(), files.clone());
        }
        store.set_json_fact(FACT, &self.options)
    }
}

/// Hashes the files in a plugin's folders that the options' values name, with or without an
/// extension. Returns `None` if one cannot be read.
pub async fn digests(plugin: Option<&Plugin>, options: &Options) -> Option<Digests> {
    let programs = plugin?.config().programs.values();
    let folders = Vec::from_iter(programs.flat_map(|program| program.folders.values().cloned()));
    if folders.is_empty() || options.is_empty() {
        return Some(Digests::new());
    }
    let names = Vec::from_iter(options.values().cloned());
    off_thread(move || read(&folders, &names).ok()).await
}

fn read(folders: &[PathBuf], names: &[String]) -> io::Result<Digests> {
    let mut digests = Digests::new();
    for folder in folders {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let is_named =
                |name: &String| [path.file_name(), path.file_stem()].contains(&Some(name.as_ref()));
            if names.iter().any(is_named) && path.is_file() {
                let mut digest = Sha256::new();
                io::copy(&mut File::open(&path)?, &mut digest)?;
                digests.insert(path, digest.finalize().to_vec());
            }
        }
    }
    Ok(digests)
}
