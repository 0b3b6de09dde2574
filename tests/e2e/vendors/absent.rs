//! A vendor whose hardware is absent. The sandbox's tests show that its code is not even read.

use std::process::Command;

use hostler_sandbox::{Interface, Source, bundled};
use hostler_test_support::workspace;

use super::*;

/// Of the vendors that name their hardware, those that have been called, and those with a thread.
fn awake(rig: &Rig) -> [Vec<String>; 2] {
    let mut vendors = rig.plugins();
    vendors.retain(|plugin| {
        let source = Source::bundled(bundled(&plugin.name).unwrap()).unwrap();
        !source.manifest().hardware.is_empty() && source.exports().contains(&Interface::Discovery)
    });
    assert!(vendors.len() > 5);
    let tasks = fs::read_dir(format!("/proc/{}/task", rig.daemon_pid())).unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    let names = Vec::from_iter(names.map(|name| name.trim().to_owned()));
    let called = vendors.iter().filter(|it| it.calls.iter().any(|calls| calls.count > 0));
    let with_thread = vendors.iter().filter(|it| names.contains(&it.name));
    [called.map(|it| it.name.clone()).collect(), with_thread.map(|it| it.name.clone()).collect()]
}

#[test]
fn vendor_gets_no_call_and_no_thread_until_its_hardware_appears() {
    on(ANY, |rig| {
        // A module that is loaded makes its class, even if it has no device.
        fs::create_dir_all(rig.path("root/sys/class/vfio")).unwrap();
        rig.put("root/dev/kmsg", "", 0o644);
        rig.flags.clear();
        rig.configure("discovery.root = 'root'\ndiscovery.interval = '1s'");
        rig.configure("nvml.library = 'lib/absent.so'");
        rig.start();
        assert_eq!(awake(rig), [[""; 0]; 2]);

        let tree = workspace().join("plugins/vfio/tests/node/sys");
        Ran::of(Command::new("cp").arg("--archive").arg(tree).arg(rig.path("root"))).succeeded();
        // One of the cards is NVIDIA's.
        until("their plugins alone are awake", || awake(rig) == [["nvidia", "vfio"]; 2]);
    });
}
