//! Writes to the daemon's log, within a budget.

use std::fmt::Display;

pub use crate::bindings::imports::hostler::plugin::log::Level;
use crate::host;

pub fn write(level: Level, message: &str) {
    host::log::write(level, message);
}

pub fn debug(message: impl Display) {
    write(Level::Debug, &message.to_string());
}

pub fn info(message: impl Display) {
    write(Level::Info, &message.to_string());
}

pub fn warn(message: impl Display) {
    write(Level::Warn, &message.to_string());
}

pub fn error(message: impl Display) {
    write(Level::Error, &message.to_string());
}
