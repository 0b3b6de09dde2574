//! Publishes Kubernetes' devices as ResourceSlices.
//!
//! A `snapshot` of the node becomes `offers`. `damping` steadies how each device stands, `pools`
//! lays the offers out in the form that the cluster's `features` allow, and a `session` writes
//! whatever differs from what the API server has `stored`.

mod attributes;
mod cards;
mod damping;
mod features;
mod marker;
mod offer;
mod offers;
mod pace;
mod pools;
mod publisher;
mod report;
mod session;
mod snapshot;
mod stored;

pub use publisher::Publisher;
