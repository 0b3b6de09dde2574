//! Chooses the kernel's log lines that are about the captured devices.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use hostler_linux::kernel_log::{Reader, Record};

/// More than the kernel's largest buffer holds, so that a log that never pauses still ends.
const MOST_READ: usize = 1 << 20;
/// The latest are kept.
const MOST_KEPT: usize = 2000;

/// `addresses` are PCI addresses as sysfs writes them.
pub fn relevant(log: &Path, addresses: &[&str], drivers: &[String]) -> io::Result<Vec<Record>> {
    let mut reader = Reader::open(log)?;
    let all = std::iter::from_fn(|| reader.read().transpose()).take(MOST_READ);
    let mut records = all.collect::<io::Result<Vec<_>>>()?;
    records.retain(Record::is_from_kernel);

    // Drivers often leave out the function.
    let slots = BTreeSet::from_iter(addresses.iter().filter_map(|pci| pci.split('.').next()));
    let names_a_device = |record: &Record| {
        let text = record.text.to_ascii_lowercase();
        slots.iter().any(|slot| text.contains(slot))
    };
    // A driver may sign its lines with something other than its name.
    let signed = records.iter().filter(|record| names_a_device(record)).filter_map(signature);
    let signatures = BTreeSet::from_iter(signed.map(String::from));
    records.retain(|record| {
        let mut words = record.text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        names_a_device(record)
            || signature(record).is_some_and(|signature| signatures.contains(signature))
            || words.any(|word| drivers.iter().any(|driver| driver == word))
    });
    Ok(records.split_off(records.len().saturating_sub(MOST_KEPT)))
}

/// The first word, if it is like `ACME:`.
fn signature(record: &Record) -> Option<&str> {
    record.text.split(' ').next()?.strip_suffix(':')
}
