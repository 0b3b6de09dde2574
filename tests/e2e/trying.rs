//! `hostler plugin inspect` and `hostler plugin test`.

use hostler_sandbox::BUNDLED;
use serde_json::json;

use crate::rig::*;

const BOARDS: &str = "plugin test boards.wasm --simulate root --grant";

fn put_bundled(rig: &Rig) {
    BUNDLED.iter().for_each(|(name, bytes)| drop(rig.put(&format!("{name}.wasm"), bytes, 0o644)));
}

#[test]
fn inspect_shows_what_a_plugin_is_and_what_needs_a_grant() {
    on(ANY, |rig| {
        put_bundled(rig.add_boards(&[]));
        let sum = rig.digest("boards.wasm");
        rig.hostler("plugin inspect boards.wasm").succeeded().printed(&[
            "boards 0.1.0: Finds made-up boards\n",
            "exports discovery and ordering\n",
            "built for hostler:plugin@1.1.0\n",
            &format!("sha256 {sum}\n"),
            "needs a grant to run, as the daemon's user, /opt/hostler-test/bin/boardctl diagnose\n",
        ]);
        rig.hostler("plugin inspect topology.wasm").printed(&["needs a grant nothing\n"]);
        let nvidia = rig.hostler("plugin inspect nvidia.wasm --json").json();
        assert_eq!(
            json!([nvidia["exports"], nvidia["wit_version"], nvidia["needs_grant"]]),
            json!([
                ["discovery", "health", "recovery", "partitioning"],
                "1.1.0",
                [
                    "nvml",
                    "mig",
                    "nodes:/dev/nvidia*",
                    "nodes:/dev/nvidia-caps/nvidia-cap*",
                    "nodes:/dev/nvidia-caps-imex-channels/channel0",
                    "variables:CUDA_DEVICE_ORDER",
                    "variables:CUDA_MPS_PIPE_DIRECTORY",
                    "variables:TRITON_LIBCUDA_PATH",
                    "mounts:/run/nvidia-persistenced",
                    "mounts:/run/nvidia-fabricmanager",
                    "mounts:/etc/OpenCL/vendors/nvidia.icd",
                    "driver-files:libcuda*",
                    "driver-files:libnv*",
                    "driver-files:nvidia-*",
                    "driver-files:nvidia/*",
                    "kernel-log:SXid (PCI:",
                    "kernel-log:NVRM: loading NVIDIA",
                    "run:/usr/bin/nvidia-smi -i {gpu} -pm {mode}",
                    "run:/usr/bin/nvidia-smi --gpu-reset -i {gpu}",
                    "run:/usr/bin/nvidia-smi --gpu-reset"
                ]
            ])
        );
        rig.put("junk.wasm", "junk", 0o644);
        rig.hostler("plugin inspect junk.wasm").failed(1, "cannot use junk.wasm: it is not a Web");
        rig.hostler("plugin inspect none.wasm").failed(1, "cannot read none.wasm");
    });
}

#[test]
fn sound_vendor_passes_and_its_devices_log_and_times_are_shown() {
    on(ANY, |rig| {
        rig.add_boards(&["A1", "B2"]).offline(BOARDS, "").succeeded().printed(&[
            "boards 0.1.0 on the simulated node root\n",
            "fpga 1 board-b2 example.com/board B-1 0000:31:00.0 1 board1\n",
            "links: 1 cable\n",
            "all 2, isolated: BOARD_VISIBLE_DEVICES=0,1\n",
            "info there are 2 boards\n",
            "\ndiscover 3 ",
            "ok ids are stable\n",
            "ok links are consistent\n",
            "ok it ranks everyday queues\n",
        ]);
    });
}

#[test]
fn vendor_that_finds_nothing_is_not_said_to_have_valid_devices() {
    on(ANY, |rig| {
        let ran = rig.add_boards(&[]).offline(BOARDS, "").succeeded();
        assert!(!ran.printed(&["not tried devices: it found none"]).stdout.contains("ids are"));
    });
}

#[test]
fn each_mistake_of_a_vendor_fails_its_check_and_says_what_to_fix() {
    on(ANY, |rig| {
        rig.add_boards(&["A1", "B2"]).put("unruly.wasm", UNRULY, 0o644);
        for (mistake, check, problem) in [
            (
                "counter",
                "ids are stable",
                "on a second call it no longer lists board-a1-0 as fpga 0",
            ),
            ("both-ways", "links are consistent", "fpga 0 and fpga 1 have a second cable link"),
            ("needs-one", "environments are valid", "for no device: a job has a board"),
        ] {
            let ran =
                rig.offline(BOARDS, &format!("plugins.boards.settings.mistake = '{mistake}'"));
            let ran = ran.printed(&[&format!("FAILED {check}: {problem}"), "help: "]);
            ran.failed(1, &format!("boards does not conform: it failed \"{check}\"\n"));
        }
        for (settings, failure) in [
            ("discover = 'panic'", "discover answers: it failed: it crashed: "),
            (
                "discover = 'devices', devices = [{ id = 'a' }, { id = 'a' }]",
                "ids are unique and devices valid: unruly 1: its id \"a\" is taken",
            ),
            (
                "discover = 'devices', devices = [{ id = 'a', link = 9 }]",
                "links are consistent: its link \"wire\" from 0 to 9 is invalid",
            ),
            (
                "discover = 'read', path = '/sys/kernel/x'",
                "it stays within its grant: it was denied the path /sys/kernel/x",
            ),
            (
                "environment = 'escape'",
                "environments are valid: for no device: it set the variable",
            ),
            (
                "place = 'unoffered'",
                "it places on an idle node: asked for 2 of [4, 5]: it chose device 7",
            ),
        ] {
            let settings = format!("plugins.unruly.settings = {{ {settings} }}");
            let ran = rig.offline("plugin test unruly.wasm --simulate mixed", &settings);
            ran.printed(&[&format!("FAILED {failure}")]).failed(1, "unruly does not conform");
        }
    });
}

#[test]
fn bundled_plugins_conform() {
    on(ANY, |rig| {
        put_bundled(rig);
        let test = "plugin test nvidia.wasm --simulate hgx-h100 --json";
        rig.offline(test, "").failed(1, "help: or try it with --grant");
        let report = rig.offline(&format!("{test} --grant"), "").succeeded().json();
        assert_eq!(report["devices"].as_array().unwrap().len(), 8);
        // Only the steps that would change a device are left untried.
        let checks = report["checks"].as_array().unwrap().iter();
        let others = checks.filter(|it| it["result"] != "passed").map(|it| &it["name"]);
        assert_eq!(Vec::from_iter(others), ["reset", "create and remove"]);
        rig.offline("plugin test topology.wasm --simulate dgx2-v100", "").succeeded().printed(&[
            "Placements on this node's devices\n",
            "ok it meets several demands, on a changed node\n",
        ]);
    });
}

#[test]
fn policy_is_tried_on_a_built_in_node_when_the_machine_has_no_devices() {
    on(ANY, |rig| {
        put_bundled(rig.use_fake_nvml().tell_nvml("init-error 9"));
        rig.offline("plugin test topology.wasm", "").succeeded().printed(&[
            "on this machine\n",
            "Placements on the built-in node dgx1-v100",
            "ok it takes required devices\n",
        ]);
    });
}

#[test]
fn bundled_ordering_policies_conform_and_their_ranking_is_shown() {
    on(ANY, |rig| {
        put_bundled(rig);
        rig.hostler("plugin inspect fair-share.wasm").printed(&["exports ordering\n"]);
        rig.offline("plugin test fair-share.wasm --simulate mixed", "").succeeded().printed(&[
            "Ranking for three users on 8 GPUs\n",
            "waiter 3: carol holds 0, and has waited 5 min for 4 (carol has had nothing lately, the \
             least of those waiting)\n",
            "ok it ranks queues on unusual nodes\n",
            "ok it ranks a full queue\n",
        ]);
        let order = |name: &str, config: &str| {
            let command = format!("plugin test {name}.wasm --simulate mixed --json");
            let report = rig.offline(&command, config).succeeded().json();
            let turns = report["ranking"]["turns"].as_array().unwrap();
            Vec::from_iter(turns.iter().map(|turn| turn["waiter"].as_u64().unwrap()))
        };
        assert_eq!(order("fifo", ""), [0, 1, 2, 3, 4]);
        assert_eq!(order("fair-share", ""), [3, 2, 4, 0, 1]);
        let weighted = "plugins.fair-share.settings.weights.alice = 10";
        assert_eq!(order("fair-share", weighted), [3, 0, 1, 2, 4]);
    });
}

#[test]
fn wrong_ranking_fails_with_the_queue_that_it_was_asked_about() {
    on(ANY, |rig| {
        rig.put("unruly.wasm", UNRULY, 0o644);
        let first = "everyday queues: asked about three users on 8 GPUs (5 waiters)";
        for (word, problem) in [
            ("unshown", format!("{first}: it ranked waiter 5, which it was not shown\n")),
            ("panic", format!("{first}: it crashed")),
            (
                "crowd",
                "a full queue: asked about 16 users' bursts (256 waiters): it ranked waiter 0 twice"
                    .into(),
            ),
        ] {
            let config = format!("plugins.unruly.settings.order = '{word}'");
            rig.offline("plugin test unruly.wasm --simulate dgx1-v100", &config)
                .printed(&[&format!("FAILED it ranks {problem}")])
                .failed(1, "does not conform");
        }
    });
}

#[test]
fn another_user_tests_a_plugin_beside_a_running_daemon() {
    if !has_root() {
        return;
    }
    on(ANY, |rig| {
        let job = rig.add_boards(&["A1"]).start().run("--gpus 1");
        let (lease, nodes) = (rig.lease_of(&job), rig.nodes());
        rig.hostler_as(ALICE, &format!("{BOARDS} --config hostler.toml")).succeeded();
        rig.hostler(&format!("{BOARDS} --config hostler.toml")).succeeded();
        assert_eq!((rig.lease_of(&job).devices, rig.nodes()), (lease.devices, nodes));
    });
}

#[test]
fn node_is_claimed_by_any_name_that_the_kernel_gives_its_entry() {
    on(ANY, |rig| {
        let function = "root/sys/bus/pci/devices/0000:3b:00.0";
        for entry in ["tenstorrent/tenstorrent!0", "deep/a!b!c", "accel/accel0", "sub/d!e"] {
            rig.put(&format!("{function}/{entry}/dev"), "240:0\n", 0o644);
        }
        rig.put("unruly.wasm", UNRULY, 0o644);
        let claim = |node: &str| {
            let device = format!("{{ id = 'own', pci = '0000:3b:00.0', node = '/dev/{node}' }}");
            let settings = format!("{{ discover = 'devices', devices = [{device}] }}");
            let config = format!("plugins.unruly.settings = {settings}");
            rig.offline("plugin test unruly.wasm --simulate root --json", &config).json()["checks"]
                [0]
            .take()
        };
        for node in ["tenstorrent/0", "a/b/c", "accel/accel0", "class/d/e"] {
            assert_eq!(claim(node)["result"], "passed", "{node}");
        }
        assert!(claim("other/0")["problem"].to_string().contains("sysfs does not tie it"));
    });
}
