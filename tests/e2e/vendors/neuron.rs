//! The `neuron` plugin, in the real sandbox.

use std::process::Command;

use hostler_api::Health;
use hostler_test_support::workspace;
use serde_json::json;

use super::{indexes, placed};
use crate::rig::*;

const TOLD: &str = "echo ${NEURON_RT_VISIBLE_CORES-unset} ${NEURON_LOGICAL_NC_CONFIG-unset}";

/// Sixteen Trainium2 devices in a torus. As with the real driver, only root may read three files.
fn on_torus(rig: &mut Rig) -> &mut Rig {
    for index in 0..16 {
        let folder = format!("devices/virtual/neuron_device/neuron{index}");
        let beside = |step| index / 4 * 4 + (index + step) % 4;
        let neighbours = [(index + 12) % 16, beside(3), (index + 4) % 16, beside(1)];
        for (file, text, mode) in [
            ("connected_devices", neighbours.map(|it: u32| it.to_string()).join(", "), 0o400),
            ("core_count", "8".into(), 0o400),
            ("reset", "1\n".into(), 0o600),
            ("dev", format!("240:{index}\n"), 0o444),
            ("info/serial_number", format!("{:016x}\n", 0xa00 + index), 0o644),
            ("info/architecture/device_name", "Trainium2\n".into(), 0o644),
            ("info/architecture/instance_type", "Trn2\n".into(), 0o644),
        ] {
            rig.put(&format!("root/sys/{folder}/{file}"), text, mode);
        }
        let entry = format!("root/sys/class/neuron_device/neuron{index}");
        rig.put_link(&entry, &format!("../../{folder}"));
    }
    let root = rig.path("root");
    rig.simulate(root.to_str().unwrap()).start();
    rig.until("all are healthy", |status| {
        status.devices.len() == 16 && status.devices.iter().all(|it| it.health == Health::Healthy)
    });
    rig
}

#[test]
fn scenarios_pass() {
    on(ANY, |rig| {
        let plugins = workspace().join("plugins");
        let test = format!(
            "plugin test '{0}/dist/neuron.wasm' --scenario '{0}'/neuron/tests/*.scenario",
            plugins.display()
        );
        rig.offline(&test, "").succeeded().printed(&["ok "]);
    });
}

#[test]
fn isolated_job_opens_only_its_own_devices_and_needs_no_numbers() {
    on(ENFORCING, |rig| {
        let job = on_torus(rig).run("--device 4,5");
        assert_eq!(job.opens(&rig.nodes()), [4, 5]);
        assert_eq!(job.ask(TOLD), "unset unset");
    });
}

/// The runtime looks for devices in this way, and the plugin leaves the numbering to it.
#[test]
fn denied_node_does_not_seem_to_exist_under_cgroup_v2() {
    const SOURCE: &str = r#"#include <stdio.h>
        #include <unistd.h>
        int main(int count, char **paths) {
            for (int at = 1; at < count; at++) putchar(access(paths[at], F_OK) ? '-' : '+');
            puts("");
        }"#;
    for (kernels, found) in [(V2, "-+-"), (&[Kernel::V1], "+++")] {
        on(kernels, |rig| {
            let (source, program) = (rig.put("exists.c", SOURCE, 0o644), rig.path("exists"));
            Ran::of(Command::new("cc").arg(source).arg("-o").arg(&program)).succeeded();
            let job = on_torus(rig).run("--device 1");
            let words = [&[program], &rig.nodes()[..3]].concat();
            let words = Vec::from_iter(words.iter().map(|path| path.display().to_string()));
            assert_eq!(job.ask(&words.join(" ")), found);
        });
    }
}

#[test]
fn advisory_job_is_told_its_logical_cores() {
    on(ANY, |rig| {
        assert_eq!(on_torus(rig).run("--device 4,5").ask(TOLD), "16-23 2");
        assert_eq!(rig.run("--device 1 --option lnc=1").ask(TOLD), "8-15 1");
        rig.hostler("run --device 0 --option lnc=4 -- true").failed(125, "lnc must be 1 or 2");
    });
}

#[test]
fn job_gets_a_whole_row_of_the_torus_and_never_a_set_with_a_gap() {
    on(ANY, |rig| {
        let devices = on_torus(rig).status().devices;
        let row = indexes(&placed(rig, json!({ "accelerator": 4 }), &devices[1..11]));
        assert_eq!(row, [4, 5, 6, 7]);
        // These four form a ring too.
        let place = "place --resource accelerator=4 --among 0,1,4,5";
        rig.hostler(place).failed(1, "with consecutive indexes");
        rig.hostler(&format!("{place} --connected-by neuronlink")).succeeded();
    });
}
