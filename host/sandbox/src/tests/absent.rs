//! What a bundled plugin costs on a node without its hardware.

use std::process::Command;

use rustix::mm::{MprotectFlags, mprotect};

use super::*;

const IS_CHILD: &str = "HOSTLER_TEST_PROTECTS_CODE";
/// The largest page that a kernel for x86-64 or ARM64 uses.
const PAGE: usize = 64 << 10;

#[test]
fn outline_says_what_the_whole_component_says() {
    let facts = |it: &Source| {
        let (digest, version) = (it.digest().to_owned(), it.wit_version().to_owned());
        (it.manifest().clone(), it.exports().to_vec(), digest, version, it.bytes().len())
    };
    for (_, bytes) in BUNDLED {
        assert_eq!(facts(&Source::bundled(bytes).unwrap()), facts(&dropped_in(bytes).unwrap()));
    }
}

#[test]
fn vendors_function_on_the_bus_wakes_its_plugin() {
    let manifest = "name = 'a'\nversion = '1'\nhardware = ['pci:1da3']";
    let (plugin, machine) =
        (load(dropped_in(&with_manifest(manifest)).unwrap(), ""), Machine::new());
    assert!(plugin.is_idle_on(&machine.real()));
    machine.file("sys/bus/pci/devices/0000:00:00.0/vendor", "0x8086\n");
    assert!(plugin.is_idle_on(&machine.real()));
    machine.file("sys/bus/pci/devices/0000:3b:00.0/vendor", "0x1da3\n");
    assert!(!plugin.is_idle_on(&machine.real()));
}

/// Any read of the code ends the process, so the test runs itself again in one of its own.
#[test]
#[allow(unsafe_code)]
fn code_of_a_plugin_without_hardware_is_never_read() {
    if std::env::var_os(IS_CHILD).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut child = Command::new(std::env::current_exe().unwrap());
        let ran = child.args(["--exact", &name]).env(IS_CHILD, "1").output().unwrap();
        let said = String::from_utf8_lossy(&ran.stdout);
        assert!(ran.status.success() && said.contains(" 1 passed"), "{}: {said}", ran.status);
        return;
    }
    let is_vendor = |bytes: &&[u8]| !dropped_in(bytes).unwrap().manifest().hardware.is_empty();
    let vendors = Vec::from_iter(BUNDLED.iter().map(|(_, bytes)| *bytes).filter(is_vendor));
    assert!(vendors.len() > 5);
    let machine = Machine::new();
    let sandbox = Sandbox::new(&machine.path("cache"), Compiler::InProcess).unwrap();
    for bytes in vendors {
        let rest = bytes.get(bytes.as_ptr().align_offset(PAGE)..).unwrap_or_default();
        let (start, length) = (rest.as_ptr().cast_mut().cast(), rest.len() / PAGE * PAGE);
        if length > 0 {
            // SAFETY: these pages hold only this plugin, and a read of them ends the process.
            unsafe { mprotect(start, length, MprotectFlags::empty()) }.unwrap();
        }
        let plugin = sandbox.load(Source::bundled(bytes).unwrap(), &Default::default()).unwrap();
        let _unused = (plugin.environment(), plugin.health_checker(machine.real()));
        if let Some(mut discoverer) = plugin.discoverer(machine.real()) {
            assert_eq!(discoverer.discover().unwrap(), Findings::default());
        }
    }
}
