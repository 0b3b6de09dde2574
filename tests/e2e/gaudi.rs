//! The `gaudi` and `accel` plugins, and how they give way to what an operator had before them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hostler_api::Health;
use hostler_test_support::workspace;
use rustix::process::Signal;

use crate::rig::*;

const IDS: [&str; 2] = ["habana.ai-gaudi-0000:19:00.0", "habana.ai-gaudi-0000:9b:00.0"];
const RULE: &str =
    "plugins.generic.settings = { path = '/dev/accel/accel0', resource = 'site.example/hpu' }";

fn tests_of(plugin: &str) -> PathBuf {
    workspace().join("plugins").join(plugin).join("tests")
}

fn on_node_of<'a>(rig: &'a mut Rig, plugin: &str) -> &'a mut Rig {
    rig.simulate(tests_of(plugin).join("node").to_str().unwrap())
}

#[test]
fn scenarios_pass() {
    on(ANY, |rig| {
        for plugin in ["gaudi", "accel"] {
            let component = workspace().join(format!("plugins/dist/{plugin}.wasm"));
            let (component, tests) = (component.display(), tests_of(plugin));
            let test =
                format!("plugin test '{component}' --scenario '{}'/*.scenario", tests.display());
            rig.offline(&test, "").succeeded().printed(&["ok "]);
        }
    });
}

#[test]
fn job_opens_both_nodes_of_its_own_card_and_none_of_the_other() {
    on(ENFORCING, |rig| {
        on_node_of(rig, "gaudi").start();
        let status = rig.until("both cards are found", |status| status.devices.len() == 2);
        assert_eq!(rig.device_ids(), IDS);
        let nodes = status.devices.into_iter().flat_map(|device| device.nodes);
        let nodes = Vec::from_iter(nodes.map(|node| node.path));
        let job = rig.run("--device 1");
        assert_eq!(job.opens(&nodes), [2, 3]);
        assert_eq!(job.ask("echo $HABANA_VISIBLE_DEVICES $HABANA_VISIBLE_MODULES"), "1 4");
    });
}

#[test]
fn reset_waits_for_the_driver_and_brings_the_card_back() {
    on(ANY, |rig| {
        on_node_of(rig, "gaudi").start();
        let card = "/sys/class/accel/accel0/device";
        let write =
            |change: &str| drop(rig.hostler(&format!("sim write {card}/{change}")).succeeded());
        write("status 'In reset'");
        rig.until("it is out of use", |it| it.devices[0].health == Health::Unhealthy);
        std::thread::scope(|scope| {
            let reset = scope.spawn(|| rig.hostler("reset 0"));
            let file = rig.path(&format!("state/sim{card}/hard_reset"));
            until("the plugin has written", || fs::read_to_string(&file).unwrap().trim() == "1");
            write("hard_reset_cnt 1");
            write("status Operational");
            reset.join().unwrap().succeeded();
        });
        rig.until("it is back", |status| status.devices[0].health == Health::Healthy);
    });
}

#[test]
fn plain_card_is_leased_and_the_integrated_npu_is_not_managed() {
    on(ENFORCING, |rig| {
        on_node_of(rig, "accel").start();
        assert_eq!(rig.device_ids(), ["accel-qaic-0000:41:00.0", "accel-qaic-0000:42:00.0"]);
        let job = rig.run("--resource accel/qaic=1");
        assert_eq!(job.opens(&rig.nodes()), [0]);
        assert_eq!(job.ask("echo $ACCEL_DEVICE_NODES"), "/dev/accel/accel1");
    });
}

#[test]
fn plugin_is_never_called_if_its_discovery_is_skipped_or_its_class_is_empty() {
    let calls = |rig: &Rig, name: &str| {
        rig.plugins().into_iter().find(|plugin| plugin.name == name).unwrap().calls.len()
    };
    on(ANY, |rig| {
        on_node_of(rig, "gaudi").configure("plugins.gaudi.skip-discovery = true").start();
        assert!(rig.device_ids().is_empty());
        assert!(calls(rig, "gaudi") == 0 && calls(rig, "accel") > 0);
    });
    on(ANY, |rig| {
        fs::create_dir_all(rig.path("root/sys/class/accel")).unwrap();
        rig.simulate("root").start();
        assert_eq!([calls(rig, "gaudi"), calls(rig, "accel")], [0, 0]);
    });
}

#[test]
fn generic_rule_keeps_its_cards_until_the_operator_removes_it() {
    on(ENFORCING, |rig| {
        on_node_of(rig, "gaudi").configure(RULE).start();
        let own = ["site.example-hpu-0000:19:00.0"];
        assert_eq!(rig.device_ids(), own);
        assert!(rig.plugins().iter().all(|plugin| plugin.error.is_none()), "{:#?}", rig.plugins());
        rig.until_noted(&format!("habana.ai/gaudi to generic, and so no plugin lists {}", IDS[1]));
        rig.hostler("drain 0").succeeded();
        rig.stop(Signal::TERM);
        rig.reboot().start();
        assert_eq!(rig.device_ids(), own);
        assert!(!rig.hostler("events").succeeded().stdout.contains("since its plugin has changed"));

        rig.reconfigure(RULE, "").save_config();
        until("the bundled plugin has the cards", || rig.device_ids() == IDS);
        let devices = rig.status().devices;
        assert!(devices[0].drain.is_some() && devices[1].drain.is_none());
    });
}

#[test]
fn bundled_plugin_lists_nothing_after_a_boot_until_the_operators_plugin_has_answered() {
    on(ENFORCING, |rig| {
        on_node_of(rig, "gaudi").start().stop(Signal::TERM);
        let slow = "plugins.unruly = { settings.discover = 'sleep', limits.wall-ms = 5000 }";
        rig.configure(slow).add_unruly().reboot().launch();
        let status = rig.until_noted("gaudi: its devices are listed after those of unruly");
        assert!(status.devices.is_empty());
        until("its failure ends the wait", || rig.device_ids() == IDS);
    });
}

#[test]
fn job_opens_the_network_ports_of_its_own_card_only() {
    on(ENFORCING, |rig| {
        fs::create_dir_all(rig.path("root")).unwrap();
        let (mut copy, tree) = (Command::new("cp"), tests_of("gaudi").join("node/sys"));
        Ran::of(copy.arg("-R").arg(tree).arg(rig.path("root"))).succeeded();
        for (n, bus) in ["19", "9b"].into_iter().enumerate() {
            let function = format!("devices/pci0000:{bus}/0000:{bus}:00.0");
            let (port, verbs) = (format!("hbl_{n}"), format!("uverbs{n}"));
            for (class, name) in [("infiniband", &port), ("infiniband_verbs", &verbs)] {
                let entry = format!("{function}/{class}/{name}");
                rig.put_link(&format!("root/sys/{entry}/device"), "../..");
                rig.put_link(&format!("root/sys/class/{class}/{name}"), &format!("../../{entry}"));
            }
            let entry = format!("root/sys/{function}/infiniband_verbs/{verbs}");
            rig.put(&format!("{entry}/ibdev"), port, 0o644);
            rig.put(&format!("{entry}/uevent"), format!("DEVNAME=infiniband/{verbs}\n"), 0o644);
        }
        assert_eq!(rig.simulate("root").start().device_ids(), IDS);
        let nodes = rig.status().devices.into_iter().flat_map(|device| device.nodes);
        let is_verbs = |path: &PathBuf| path.to_str().unwrap().contains("uverbs");
        let verbs = Vec::from_iter(nodes.map(|node| node.path).filter(is_verbs));
        assert_eq!((verbs.len(), rig.run("--device 1").opens(&verbs)), (2, vec![1]));
    });
}

#[test]
fn operators_plugin_keeps_the_name_of_a_plugin_that_was_bundled_later() {
    on(ANY, |rig| {
        on_node_of(rig, "gaudi").add_plugin("gaudi.wasm", &unruly_as("gaudi", "7", "")).start();
        let listed = until("it is loaded", || {
            rig.plugins()
                .into_iter()
                .find(|it| it.name == "gaudi" && it.file.is_some() && it.version.is_some())
        });
        assert_eq!((listed.version.as_deref(), listed.error), (Some("7"), None));
        assert!(!rig.hostler("events").succeeded().stdout.contains(IDS[0]));
        assert!(rig.device_ids().is_empty());
    });
}
