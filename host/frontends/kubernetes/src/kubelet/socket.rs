//! The sockets in kubelet's folder.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tokio::net::UnixListener;
use tonic::transport::{self, Channel};

pub const PLUGINS: &str = "device-plugins";
pub const REGISTRATION: &str = "device-plugins/kubelet.sock";
pub const POD_RESOURCES: &str = "pod-resources/kubelet.sock";
pub const CHECKPOINT: &str = "device-plugins/kubelet_internal_checkpoint";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    cause: String,
}

impl Error {
    /// Keeps the innermost cause, since those around it say only "transport error".
    pub fn new(action: &'static str, path: &Path, cause: &dyn std::error::Error) -> Self {
        match cause.source() {
            Some(inner) => Self::new(action, path, inner),
            None => Self { action, path: path.into(), cause: cause.to_string() },
        }
    }
}

/// Tells a socket from an earlier one at the same path, and so one kubelet from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instance {
    inode: u64,
    /// An inode's number is used again at once.
    made: SystemTime,
}

impl Instance {
    pub fn at(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self { inode: metadata.ino(), made: metadata.modified()? })
    }
}

/// Replaces what an earlier daemon left.
pub fn bind(path: &Path) -> io::Result<UnixListener> {
    if path.exists() {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

pub fn incoming(
    listener: UnixListener,
) -> impl futures_util::Stream<Item = io::Result<tokio::net::UnixStream>> {
    futures_util::stream::poll_fn(move |context| {
        listener.poll_accept(context).map(|accepted| Some(accepted.map(|(stream, _)| stream)))
    })
}

/// Whether the kubelet with this folder has left a socket on which nobody listens.
pub fn is_stopped(folder: &Path) -> bool {
    // Connecting to a Unix socket fails at once or not at all.
    let connecting = tokio::net::UnixStream::connect(folder.join(POD_RESOURCES));
    let result = futures_util::FutureExt::now_or_never(connecting);
    matches!(result, Some(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Makes one call on a connection of its own, within a deadline.
pub async fn ask<T>(
    action: &'static str,
    path: &Path,
    call: impl AsyncFnOnce(Channel) -> tonic::Result<tonic::Response<T>>,
) -> Result<T, Error> {
    let channel =
        connect(path, CALL_TIMEOUT).await.map_err(|cause| Error::new(action, path, &cause))?;
    call(channel).await.map(tonic::Response::into_inner).map_err(|status| Error {
        action,
        path: path.into(),
        cause: status.message().into(),
    })
}

pub async fn connect(path: &Path, time_limit: Duration) -> Result<Channel, transport::Error> {
    let endpoint = transport::Endpoint::from_shared(format!("unix://{}", path.display()))?;
    endpoint.connect_timeout(time_limit).timeout(time_limit).connect().await
}
