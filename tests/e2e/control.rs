//! Plugins that write to their devices and make ioctls on them, and the bundled plugins' resets.

mod resets;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use hostler_core::DeviceNumber;
use hostler_linux::control::{Action, Controller, Failure};
use rustix::fs::{CWD, FileType, Mode, major, minor, mknodat};
use rustix::io::Errno;

use crate::rig::*;

const MEDDLER: &[u8] = include_bytes!("../plugins/dist/meddler.wasm");
pub const CARD: &str = "root/sys/devices/pci0000:00/0000:01:00.0";
const GRANT: &str = "plugins.meddler.grant = ['nodes', 'write', 'ioctl']";

/// Puts a card without a node under `root/`, and installs its plugin.
pub fn add_card(rig: &mut Rig) -> &mut Rig {
    let function = "devices/pci0000:00/0000:01:00.0";
    rig.put(&format!("{CARD}/class"), "0x120000\n", 0o644);
    rig.put(&format!("{CARD}/reset"), "", 0o644);
    rig.put(&format!("{CARD}/meddler/meddler0/wipe"), "", 0o644);
    rig.put_link("root/sys/bus/pci/devices/0000:01:00.0", &format!("../../../{function}"));
    rig.put_link("root/sys/class/meddler/meddler0", &format!("../../{function}/meddler/meddler0"));
    rig.add_plugin("meddler.wasm", MEDDLER)
}

/// The daemon is not simulating, so its workers make the writes, to the files under `root/`.
pub fn start_on_the_tree(rig: &mut Rig) {
    rig.flags.clear();
    rig.configure("discovery.root = 'root'").configure(GRANT).start();
    rig.until("the card is found", |status| status.devices.len() == 1);
}

pub fn run_with(rig: &Rig, orders: &str) -> Ran {
    Ran::of(
        &mut rig.shell(None, &format!("hostler run --device card0 --option 'do={orders}' -- true")),
    )
}

#[test]
fn write_reaches_sysfs_and_the_operator_sees_it_as_an_event() {
    on(ANY, |rig| {
        start_on_the_tree(add_card(rig));
        run_with(rig, "write card0 reset 1").succeeded();
        assert_eq!(fs::read_to_string(rig.path(CARD).join("reset")).unwrap(), "1\n");
        rig.hostler("events").succeeded().printed(&[
            "card 0 gets a write of \"1\" to /sys/devices/pci0000:00/0000:01:00.0/reset in the \
             step `prepare` of plugin meddler",
        ]);
        run_with(rig, "write card1 reset 1").failed(125, "that device is not one of this step's");
    });
}

#[test]
fn write_on_a_simulated_node_changes_only_the_simulation() {
    on(ANY, |rig| {
        let root = add_card(rig).path("root");
        rig.simulate(root.to_str().unwrap()).configure(GRANT).start();
        rig.until("the card is found", |status| status.devices.len() == 1);
        run_with(rig, "write card0 reset 1").succeeded();
        assert_eq!(fs::read_to_string(rig.path(CARD).join("reset")).unwrap(), "");
        rig.hostler("events").succeeded().printed(&["card 0 gets a write of \"1\""]);
    });
}

#[test]
fn write_that_hangs_fails_its_step_while_the_daemon_goes_on_answering() {
    on(ANY, |rig| {
        let reset = add_card(rig).path(CARD).join("reset");
        // Opening a pipe waits for a reader.
        fs::remove_file(&reset).unwrap();
        mknodat(CWD, &reset, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
        start_on_the_tree(rig.configure("plugins.meddler.limits.step-ms = 3000"));
        std::thread::scope(|scope| {
            let script = "hostler run --device card0 --option 'do=write card0 reset 1' -- true";
            let mut command = rig.shell(None, script);
            let job = scope.spawn(move || Ran::of(&mut command));
            rig.logged("begins a write");
            assert_eq!(rig.status().devices.len(), 1);
            job.join().unwrap().failed(125, "it did not answer within 3s");
        });
        rig.hostler("events").succeeded().printed(&["the driver had not answered at the deadline"]);
    });
}

#[test]
fn inspect_says_what_a_plugin_would_change() {
    on(ANY, |rig| {
        rig.put("meddler.wasm", MEDDLER, 0o644);
        rig.hostler("plugin inspect meddler.wasm").succeeded().printed(&[
            "to write to reset in a device's PCI folder, during a step",
            "to take a device from its driver, during a step",
            "to make, as root, the ioctl 0xc0046d01 on /dev/meddler*, during a step",
        ]);
    });
}

/// `RNDGETENTCNT` only reads a number, and any user may ask for it.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn confined_worker_makes_a_real_ioctl_and_returns_the_drivers_answer() {
    let hostler = env!("CARGO_BIN_EXE_hostler").into();
    let controller = Controller::new(hostler, vec!["control-worker".into()], "/nowhere".into());
    let ioctl = |node: &str, numbered_like: &str| {
        let found = fs::metadata(numbered_like).unwrap().rdev();
        let device = Some(DeviceNumber { major: major(found), minor: minor(found) });
        let action = Action::Ioctl {
            node: node.into(),
            device,
            number: 0x8004_5200,
            argument: vec![0xff; 4],
        };
        controller.act("random", &action, Instant::now() + Duration::from_secs(60))
    };
    let bits = ioctl("/dev/urandom", "/dev/urandom").unwrap();
    assert!((0..=4096).contains(&i32::from_ne_bytes(bits.try_into().unwrap())));
    let refused = |errno: Errno| Err(Failure::Refused(errno.raw_os_error()));
    assert_eq!(ioctl("/dev/null", "/dev/null"), refused(Errno::NOTTY));
    assert_eq!(ioctl("/dev/urandom", "/dev/null"), refused(Errno::NODEV), "it is another device");
}
