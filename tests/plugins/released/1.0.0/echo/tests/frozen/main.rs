//! What the first release gave to plugins' authors is all still there.

#![allow(clippy::unwrap_used)]

mod sdk;
mod wit;
