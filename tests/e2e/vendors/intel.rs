//! The `intel` plugin, on the node of its scenarios.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hostler_core::LeaseState;
use hostler_test_support::workspace;

use super::nodes;
use crate::rig::*;

fn tests() -> PathBuf {
    workspace().join("plugins/intel/tests")
}

/// Copies the node's `sys/` into the folder `root`.
pub fn copy_node(rig: &Rig) {
    fs::create_dir_all(rig.path("root")).unwrap();
    let mut copy = Command::new("cp");
    Ran::of(copy.arg("-R").arg(tests().join("node/sys")).arg(rig.path("root"))).succeeded();
}

#[test]
fn scenarios_pass() {
    on(ANY, |rig| {
        let (component, tests) = (workspace().join("plugins/dist/intel.wasm"), tests());
        let (component, tests) = (component.display(), tests.display());
        rig.offline(&format!("plugin test '{component}' --scenario '{tests}'/*.scenario"), "")
            .succeeded();
    });
}

#[test]
fn plugin_conforms_although_it_refuses_to_reset_the_desktops_gpu() {
    on(ANY, |rig| {
        copy_node(rig);
        let component = workspace().join("plugins/dist/intel.wasm");
        let test = format!("plugin test '{}' --grant --simulate root", component.display());
        rig.offline(&test, "").succeeded().printed(&["it refuses to reset igpu 5"]);
    });
}

#[test]
fn refused_reset_shows_with_the_faulty_device_and_is_no_error_of_the_plugin() {
    on(ANY, |rig| {
        rig.simulate(tests().join("node").to_str().unwrap()).start();
        rig.hostler("reset igpu:5").failed(1, "plugin intel refuses: a desktop may be using it");
        rig.hostler("sim log 'xe 0000:21:00.0: [drm] device wedged, needs recovery'").succeeded();
        rig.until("the plan is known", |status| status.devices[3].reset_refusal.is_some());
        let why = "cannot reset gpu 2: plugin intel refuses: a reset would remove its virtual";
        let doctor = Vec::from_iter(rig.hostler("doctor").stdout.split_whitespace()).join(" ");
        assert!(doctor.contains(why) && doctor.contains("its reset is refused"), "{doctor}");
        assert!(rig.plugins().iter().all(|plugin| plugin.error.is_none()), "{:#?}", rig.plugins());
    });
}

#[test]
fn job_opens_its_own_function_and_the_desktops_gpu_but_no_other() {
    on(ENFORCING, |rig| {
        rig.simulate(tests().join("node").to_str().unwrap()).start();
        let job = rig.run("--device 0000:21:00.1");
        let names = ["renderD132", "card4", "renderD128", "renderD131", "renderD133", "renderD129"];
        assert_eq!(job.opens(&nodes(rig, names)), [0, 1, 2]);
        assert_eq!(job.ask("echo $ZE_AFFINITY_MASK"), "0");
    });
}

#[test]
fn virtual_functions_that_appear_under_a_lease_wait_for_its_end() {
    on(ANY, |rig| {
        copy_node(rig);
        let bus = rig.path("root/sys/bus/pci/devices");
        let virtual_functions = ["0000:21:00.1", "0000:21:00.2"];
        virtual_functions.iter().for_each(|it| fs::rename(bus.join(it), rig.path(it)).unwrap());
        fs::write(bus.join("0000:21:00.0/sriov_numvfs"), "0").unwrap();
        let mut whole = rig.simulate("root").start().run("--device 0000:21:00.0");
        assert_eq!(whole.ask("echo $ZE_AFFINITY_MASK"), "2");

        virtual_functions.iter().for_each(|it| fs::rename(rig.path(it), bus.join(it)).unwrap());
        fs::write(bus.join("0000:21:00.0/sriov_numvfs"), "2").unwrap();
        rig.crash_and_restart();
        rig.until("they are found", |status| status.devices.len() == 6);
        let part = rig.submit("--device 0000:21:00.2");
        assert_eq!(rig.lease_of(&part).state, LeaseState::Waiting);
        whole.kill();
        part.started();
    });
}
