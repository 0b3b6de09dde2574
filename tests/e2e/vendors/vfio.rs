//! The `vfio` plugin, on the node of its scenarios. The VM suite runs it on the real driver.

use hostler_test_support::workspace;

use super::*;

const GPU: &str = "vfio-0000:01:00.0";
const TPU: &str = "vfio-0000:02:00.0";
const CHOICE: &str = "plugins.vfio.settings.devices = 'accelerators'";

fn unconfigured(rig: &mut Rig) -> &mut Rig {
    rig.simulate(workspace().join("plugins/vfio/tests/node").to_str().unwrap())
}

fn simulate(rig: &mut Rig) -> &mut Rig {
    unconfigured(rig).configure(CHOICE)
}

/// The functions that have been reset, in order.
fn resets(rig: &Rig) -> Vec<String> {
    let events = rig.hostler("events").succeeded().stdout.clone();
    let files = events.split(' ').filter_map(|word| word.strip_suffix("/reset"));
    files.filter_map(|folder| Some(folder.rsplit_once('/')?.1.into())).collect()
}

#[test]
fn scenarios_pass() {
    on(ANY, |rig| {
        let plugins = workspace().join("plugins");
        let test = format!(
            "plugin test '{0}/dist/vfio.wasm' --scenario '{0}'/vfio/tests/*.scenario",
            plugins.display()
        );
        rig.offline(&test, "").succeeded().printed(&["not-viable.scenario"]);
    });
}

/// It may be that of a virtual machine that is stopped.
#[test]
fn card_that_the_operator_has_not_chosen_is_not_listed() {
    on(ANY, |rig| {
        unconfigured(rig).start();
        assert_eq!(rig.device_ids(), [""; 0]);
        assert!(rig.status_text().contains("it leaves 0000:01:00.0 alone"));
    });
}

#[test]
fn job_gets_its_group_alone_and_every_function_is_reset_before_the_next() {
    on(ENFORCING, |rig| {
        simulate(rig).configure("sharing.allow = true").start();
        assert_eq!(rig.device_ids(), [GPU, TPU]);
        let job = rig.run("--resource vfio/10de-2230=1");
        assert_eq!(job.ask("echo $VFIO_GROUPS $VFIO_PCI_ADDRESSES"), "7 0000:01:00.0,0000:01:00.1");
        assert_eq!(job.opens(&rig.nodes()), [0]);
        assert_eq!(resets(rig), [""; 0]);

        // The next daemon owes the reset.
        rig.crash_and_restart();
        drop(job);
        let _next = rig.run(&format!("--device {GPU}"));
        assert_eq!(resets(rig), ["0000:01:00.0", "0000:01:00.1"]);
        rig.hostler(&format!("run --device {TPU} --share 0.5 -- true")).failed(125, "sharing");
    });
}

#[test]
fn rule_of_the_generic_plugin_keeps_its_group_and_nothing_resets_it() {
    on(ANY, |rig| {
        let rule = "{ path = '/dev/vfio/8', resource = 'a.org/tpu', class = 'tpu' }";
        simulate(rig).configure(&format!("plugins.generic.settings = {rule}")).start();
        let owners = rig.status().devices.into_iter().map(|it| (it.plugin, it.index));
        assert_eq!(Vec::from_iter(owners), [("generic".into(), 8), ("vfio".into(), 7)]);
        assert!(rig.plugins().iter().all(|plugin| plugin.error.is_none()));
        for _ in 0..2 {
            rig.hostler("run --resource tpu=1 -- true").succeeded();
        }
        assert_eq!(resets(rig), [""; 0]);
    });
}
