//! Chooses the kernel's log lines that the captured devices' drivers or the PCI core wrote.
//!
//! Lines are chosen by how they start. Other lines, like an audit record or the kernel's command
//! line, may name a device too, but they hold private text.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use hostler_linux::kernel_log::{Reader, Record};
use hostler_sim::DRIVER_LOG_TAGS;

/// This is more than the kernel's largest buffer holds. It ends the reading of a log that never
/// pauses.
const MAX_LINES_READ: usize = 1 << 20;
/// The latest lines are the ones that are kept.
const MAX_LINES_KEPT: usize = 2000;
/// The driver of the ports above the devices, which reports their links' errors.
const PORT_DRIVER: &str = "pcieport";
/// The kernel puts these before the names of people's programs and files.
const PRIVATE_TAGS: [&str; 2] = ["audit:", "traps:"];

pub struct LogFilter<'a> {
    /// PCI addresses as sysfs writes them.
    pub addresses: &'a [&'a str],
    pub drivers: &'a [String],
    /// Whether a plugin asks for a line, whichever device that names.
    pub is_asked_for: &'a dyn Fn(&str) -> bool,
}

impl LogFilter<'_> {
    pub fn read(&self, log: &Path) -> io::Result<Vec<Record>> {
        let mut reader = Reader::open(log)?;
        let all = std::iter::from_fn(|| reader.read().transpose()).take(MAX_LINES_READ);
        let mut records = all.collect::<io::Result<Vec<_>>>()?;
        records.retain(Record::is_from_kernel);
        let tags = self.tags(records.iter().map(|record| record.text.as_str()));
        records.retain(|record| self.covers(&record.text, &tags));
        Ok(records.split_off(records.len().saturating_sub(MAX_LINES_KEPT)))
    }

    /// Finds the tags with which drivers start their lines, which need not be their names. A tag is
    /// recognised by a line that names a device, often without its PCI function.
    fn tags<'a>(&self, lines: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
        let slots =
            BTreeSet::from_iter(self.addresses.iter().filter_map(|it| it.split('.').next()));
        let names_a_device = |line: &&str| {
            let line = line.to_ascii_lowercase();
            slots.iter().any(|slot| line.contains(slot))
        };
        lines.filter(names_a_device).filter_map(tag_of).map(String::from).collect()
    }

    fn covers(&self, line: &str, tags: &BTreeSet<String>) -> bool {
        let mut words = line.split(' ');
        let (first, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        // The kernel puts `DRIVER ADDRESS:` before a message about a function.
        if let Some(slot) = slot_in(second) {
            return self.addresses.iter().any(|pci| pci.split('.').next() == Some(slot))
                || first == PORT_DRIVER
                || self.drivers.iter().any(|driver| driver == first)
                || (self.is_asked_for)(line);
        }
        // A driver's parts add to its name, as in `acme-switch0:`.
        let is_from_driver = |driver: &String| {
            let name = first.to_ascii_lowercase();
            name.strip_prefix(driver).is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
        };
        let is_wanted = |tag| {
            tags.contains(tag)
                || self.drivers.iter().any(is_from_driver)
                || (self.is_asked_for)(line)
        };
        tag_of(line).is_some_and(is_wanted)
            || (is_structured(line) && (self.is_asked_for)(line))
            || DRIVER_LOG_TAGS.iter().any(|tag| first.starts_with(tag))
    }
}

/// The first word, if it is like `ACME:`. A crash is logged as `acme-smi[71]: segfault`.
fn tag_of(line: &str) -> Option<&str> {
    let is_tag =
        |word: &&str| word.ends_with(':') && !word.contains('[') && !PRIVATE_TAGS.contains(word);
    line.split(' ').next().filter(is_tag)
}

/// Whether a line starts like `accel accel0:` or, perhaps after a time, like `ACME_ERROR=7`.
fn is_structured(line: &str) -> bool {
    let is_name = |word: &str| word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    let is_time = |word: &&str| word.bytes().all(|b| b.is_ascii_digit() || b"-+:.TZ".contains(&b));
    let mut words = line.split(' ').skip_while(is_time);
    let (first, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    match first.split_once('=') {
        Some((key, _)) => is_name(key) && !key.contains(char::is_lowercase),
        None => is_name(first) && second.strip_suffix(':').is_some_and(is_name),
    }
}

/// The part before the function, if a word is like `0000:3b:00.0:`.
fn slot_in(word: &str) -> Option<&str> {
    let (slot, function) = word.strip_suffix(':')?.split_once('.')?;
    let numbers = Vec::from_iter(slot.split(':').chain([function]));
    let is_address = numbers.iter().all(|number| u32::from_str_radix(number, 16).is_ok());
    (numbers.len() == 4 && is_address).then_some(slot)
}

#[cfg(test)]
mod tests {
    fn is_relevant(line: &str) -> bool {
        let is_asked_for = &|line: &str| line.contains("giving up");
        let (addresses, drivers) = (&["0000:3b:00.0"], &["acme".into()]);
        let filter = super::LogFilter { addresses, drivers, is_asked_for };
        filter.covers(line, &filter.tags([line, "ZETA: card 0000:3B:00 is ready"].into_iter()))
    }

    #[test]
    fn lines_of_the_driver_and_the_pci_core_are_kept() {
        for line in [
            "acme 0000:3b:00.0: ring timeout",
            "pci 0000:3b:00.1: enabling device",
            "pcieport 0000:3a:00.0: AER: device recovery failed",
            "pci 0000:3a:01.0: not ready 65535ms after bus reset; giving up",
            "acme: module loaded",
            "ACME: firmware 7",
            "acme-switch0: fatal",
            "OMEGA: card 0000:3b:00.0 has stopped",
            "ZETA: the fan has stopped",
            "watchdog: giving up",
            "accel accel0: giving up",
            "2027-01-04T09:30:00Z ZETA_ERROR=7 giving up",
            "[drm:acme_job_timedout [acme]] *ERROR* ring gfx timeout",
        ] {
            assert!(is_relevant(line), "{line}");
        }
    }

    #[test]
    fn lines_that_only_mention_a_device_or_its_driver_are_not() {
        for line in [
            "Kernel command line: root=/dev/sda1 acme.modeset=1 password=hunter2",
            "audit: type=1400 apparmor=\"DENIED\" name=\"/sys/bus/pci/devices/0000:3b:00.0/config\"",
            "Modules linked in: acme",
            "acme-thesis[4211]: segfault at 0 ip 5 in thesis",
            "acme invoked oom-killer: order=0",
            "thesis[4211]: segfault at 0 ip 5 in giving up",
            "traps: giving up[4211] general protection fault",
            "giving up[4211]: segfault at 0",
            "IN=eth0 OUT= SRC=192.0.2.7",
            "acmeister: hello",
            "nvme 0000:5e:00.0: another device",
        ] {
            assert!(!is_relevant(line), "{line}");
        }
    }
}
