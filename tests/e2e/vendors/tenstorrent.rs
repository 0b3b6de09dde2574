//! The `tenstorrent` plugin, in the real sandbox.

use std::fs;
use std::process::Command;

use hostler_api::Health;
use hostler_test_support::workspace;

use crate::rig::*;

fn on_node(rig: &mut Rig) -> &mut Rig {
    rig.simulate(workspace().join("plugins/tenstorrent/tests/node").to_str().unwrap())
}

#[test]
fn scenarios_pass() {
    on(ANY, |rig| {
        let plugins = workspace().join("plugins");
        let test = format!(
            "plugin test '{0}/dist/tenstorrent.wasm' --scenario '{0}'/tenstorrent/tests/*.scenario",
            plugins.display()
        );
        rig.offline(&test, "").succeeded().printed(&["ok "]);
    });
}

#[test]
fn job_opens_only_its_own_chips_and_is_told_their_addresses() {
    on(ENFORCING, |rig| {
        on_node(rig).start();
        let job = rig.run("--resource tenstorrent.com/blackhole=2");
        assert_eq!(job.opens(&rig.nodes()), [1, 2]);
        assert_eq!(job.ask("echo $TT_VISIBLE_DEVICES"), "0000:41:00.0,0000:42:00.0");
        assert_eq!(rig.run("--gpus 0").ask("echo \"[${TT_VISIBLE_DEVICES-unset}]\""), "[]");
    });
}

#[test]
fn reset_brings_a_hung_chip_back() {
    on(ANY, |rig| {
        on_node(rig).start();
        let line = "tenstorrent 0000:01:00.0: Device is unresponsive, cannot reset.";
        rig.hostler(&format!("sim log '{line}'")).succeeded();
        rig.until("it is out of use", |status| status.devices[0].health == Health::Unhealthy);
        rig.hostler("reset 0").succeeded();
        assert_eq!(rig.status().devices[0].health, Health::Healthy);
        assert_eq!(rig.hostler("events").stdout.matches("the ioctl 0xfa06").count(), 3);
    });
}

#[test]
fn container_gets_the_huge_pages() {
    on(ANY, |rig| {
        rig.put("driver/dev/hugepages-1G/file", "", 0o644);
        on_node(rig).configure("containers.spec-dir = 'cdi'\ndriver.root = 'driver'").start();
        until("a spec has the mount", || {
            let specs = fs::read_dir(rig.path("cdi")).into_iter().flatten().flatten();
            let mut specs = specs.filter_map(|spec| fs::read_to_string(spec.path()).ok());
            specs.any(|spec| spec.contains(r#""containerPath": "/dev/hugepages-1G""#))
        });
    });
}

#[test]
fn heartbeat_goes_on_in_a_replay_only_if_it_was_going_in_the_capture() {
    on(ANY, |rig| {
        let tree = workspace().join("plugins/tenstorrent/tests/node");
        Ran::of(Command::new("cp").arg("--archive").arg(tree).arg(rig.path("node"))).succeeded();
        let file = |chip| format!("/sys/class/tenstorrent/tenstorrent!{chip}/tt_heartbeat");
        for chip in [0, 1] {
            rig.put(&format!("node{}", file(chip)), "100\n", 0o644);
        }
        rig.offline("capture hung.json --simulate node", "").succeeded();

        // A replay stands in for the chip whose firmware runs.
        let text = fs::read_to_string(rig.path("hung.json")).unwrap();
        let mut node: serde_json::Value = serde_json::from_str(&text).unwrap();
        let mut paths = node["files"].as_object().unwrap().keys();
        let first = paths.find(|path| path.ends_with("!0/tt_heartbeat")).unwrap().clone();
        node["heartbeats"] = serde_json::json!([first]);
        rig.put("live.json", node.to_string(), 0o644);
        rig.offline("capture replay.json --simulate live.json", "").succeeded();

        let scenario = format!(
            "node replay.json\nwait 40s\nexpect device 0 healthy\nexpect device 1 unhealthy\n\
             write {} 7\nwait 15s\nexpect device 0 unhealthy --reason heartbeat\n",
            file(0)
        );
        rig.put("replay.scenario", scenario, 0o644);
        let plugin = workspace().join("plugins/dist/tenstorrent.wasm");
        let test = format!("plugin test '{}' --scenario replay.scenario", plugin.display());
        rig.offline(&test, "").succeeded();
    });
}

/// The daemon is not simulating here, so it checks the real numbers of the nodes and their links.
#[test]
fn lease_follows_a_chip_that_its_jobs_own_reset_has_renumbered() {
    on(NEW_V2, |rig| {
        let plug = |rig: &Rig, number: u32, bus: u8| {
            let entry = format!("devices/pci0000:00/0000:{bus:02x}:00.0/tenstorrent!{number}");
            rig.put(&format!("root/sys/{entry}/../device"), "0x401e\n", 0o644);
            for file in ["tt_serial", "tt_asic_id"] {
                rig.put(&format!("root/sys/{entry}/{file}"), format!("{bus:016X}\n"), 0o644);
            }
            rig.put_link("link", &format!("../../{entry}"));
            let name = format!("root/sys/class/tenstorrent/tenstorrent!{number}");
            fs::rename(rig.path("link"), rig.path(&name)).unwrap();
        };
        rig.put("root/dev/tenstorrent/by-id/.keep", "", 0o644);
        rig.put("root/sys/class/tenstorrent/.keep", "", 0o644);
        let nodes = [0, 1].map(|number| rig.path(&format!("root/dev/tenstorrent/{number}")));
        for (number, bus) in [(0, 1), (1, 2)] {
            make_node(&nodes[number as usize], 63, 210 + number);
            let address = format!("0000:{bus:02x}:00.0");
            let folder = format!("../../../devices/pci0000:00/{address}");
            rig.put_link(&format!("root/sys/bus/pci/devices/{address}"), &folder);
            plug(rig, number, bus);
        }
        rig.put_link("root/dev/tenstorrent/by-id/wormhole-0000000000000001", "../0");
        rig.flags.clear();
        rig.configure("discovery.root = 'root'\ndiscovery.interval = '1s'").start();
        let status = rig.until("both are found", |status| status.devices.len() == 2);
        assert_eq!(status.devices[0].nodes.len(), 2, "it has its link too");
        let job = rig.run("--device TT-0000000000000001");
        assert_eq!(job.opens(&nodes), [0]);

        plug(rig, 1, 1);
        plug(rig, 0, 2);
        until("the job has the other node", || job.opens(&nodes) == [1]);
    });
}
