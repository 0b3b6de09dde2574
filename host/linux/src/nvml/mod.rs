//! NVIDIA's management library, kept at arm's length in a worker process.

mod snapshot;

pub use snapshot::{Failure, Gpu, GpuProcess, Instance, NvLink, Peer, Snapshot, Unavailable};
