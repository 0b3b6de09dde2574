//! The plugin on machines that are written here, with the files of both of the driver's layouts.

#![allow(clippy::unwrap_used)]

mod discovery;
mod health;
mod machine;
mod reset;
