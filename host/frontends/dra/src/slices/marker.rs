//! A file that exists for as long as the cluster may have slices of this node, and says where. With
//! it, a daemon that starts without DRA knows that it must first withdraw them.

use std::path::{Path, PathBuf};
use std::{fs, io};

use hostler_engine::files::replace_file;
use hostler_engine::runtime::off_thread;

use crate::api::{Endpoint, Error};

pub struct Marker(pub PathBuf);

impl Marker {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("resource-slices.json"))
    }

    pub async fn read(&self) -> Result<Option<Endpoint>, Error> {
        let read = |file: &Path| match fs::read(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            content => Ok(Some(serde_json::from_slice(&content?)?)),
        };
        self.access("read", read).await
    }

    pub async fn write(&self, endpoint: Endpoint) -> Result<(), Error> {
        self.access("write", move |file| replace_file(file, &serde_json::to_vec(&endpoint)?, 0o600))
            .await
    }

    pub async fn remove(&self) -> Result<(), Error> {
        self.access("remove", |file| fs::remove_file(file)).await
    }

    async fn access<T: Send + 'static>(
        &self,
        verb: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let file = self.0.clone();
        let result = off_thread(move || work(&file)).await;
        result.map_err(|why| Error::Setup(format!("cannot {verb} {}: {why}", self.0.display())))
    }
}
