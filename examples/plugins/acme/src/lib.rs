//! The least that a vendor can write. `hostler demo` drops it into a running daemon.

use hostler_sdk::discovery::{Discovery, Findings};
use hostler_sdk::{Result, sysfs};

hostler_sdk::manifest!("name = 'acme'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_discovery!(Acme);

pub struct Acme;

impl Discovery for Acme {
    fn discover() -> Result<Findings> {
        let devices = sysfs::devices("acme", "acme", "example.com/acme", "npu", |_, _| {})?;
        Ok(Findings::new(devices, Vec::new()))
    }
}
