//! Changes a device during a step, in the ways that the manifest names and the operator has granted.
//!
//! ```toml
//! [capabilities.write]
//! reset = "{pci}/reset"
//!
//! [capabilities.ioctl]
//! wipe = { node = "/dev/acme*", number = 0xc0046101, size = 4 }
//! ```

use std::fmt;

use crate::Device;
#[cfg(target_arch = "wasm32")]
use crate::bindings::control::hostler::plugin::control as host;
pub use crate::bindings::control::hostler::plugin::control::Error as Cause;
#[cfg(not(target_arch = "wasm32"))]
use crate::fake::control as host;

/// Why an action was not carried out. It turns into a plugin's error with `?`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Error {
    /// As the manifest has it.
    pub name: String,
    /// The device's label.
    pub device: String,
    pub cause: Cause,
}

impl Error {
    fn new(device: &Device, name: &str, cause: Cause) -> Self {
        Self { name: name.into(), device: device.label(), cause }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, device, cause } = self;
        match cause {
            Cause::NotFound => write!(f, "{device} has no attribute or node for `{name}`"),
            Cause::Denied(why) => write!(f, "denied `{name}` on {device}: {why}"),
            Cause::Failed((_, why)) => write!(f, "`{name}` failed on {device}: {why}"),
        }
    }
}

impl std::error::Error for Error {}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}

/// Writes to the attribute that has this name in the manifest.
pub fn write(device: &Device, name: &str, value: &str) -> Result<(), Error> {
    host::write(&device.id, name, value).map_err(|cause| Error::new(device, name, cause))
}

/// As [`write()`], but it is no error if the attribute is missing. For example, a device whose
/// earlier reset was cut short has no driver to unbind.
pub fn write_if_present(device: &Device, name: &str, value: &str) -> Result<(), Error> {
    match write(device, name, value) {
        Err(Error { cause: Cause::NotFound, .. }) => Ok(()),
        outcome => outcome,
    }
}

/// Makes the ioctl that has this name in the manifest, and returns the argument as the driver has
/// left it.
pub fn ioctl(device: &Device, name: &str, argument: &[u8]) -> Result<Vec<u8>, Error> {
    host::ioctl(&device.id, name, argument).map_err(|cause| Error::new(device, name, cause))
}
