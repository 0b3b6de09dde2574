//! The plugin on machines that are written here, and on real ones' trees.

#![allow(clippy::unwrap_used)]

mod discovery;
mod fuzzing;
mod health;
mod integrated;
mod kernel_log;
mod losses;
mod machine;
mod partitioning;
mod real;
mod reset;

use hostler_test_support::{captures, fuzz};
