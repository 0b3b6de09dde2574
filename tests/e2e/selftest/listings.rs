//! The vendors whose tool prints one list of cards, each on the node of its plugin's scenarios.

use hostler_test_support::workspace;
use serde_json::json;

use super::*;

const UNDER_LEASE: [&str; 4] = ["lease", "others-denied", "denied-to-others", "return"];

/// Copies the plugin's sysfs tree, and makes a driverless node for each entry that has one.
fn install(rig: &mut Rig, plugin: &str) {
    let tree = workspace().join(format!("plugins/{plugin}/tests/node/sys"));
    let root = bare(rig).path("root");
    Ran::of(Command::new("cp").arg("--archive").arg(tree).arg(&root)).succeeded();
    let list = |folder: PathBuf| fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let entries = Vec::from_iter(list(root.join("sys/class")).flat_map(list));
    for (minor, entry) in (7200..).zip(entries) {
        let [class, name] = [entry.parent().unwrap(), &entry]
            .map(|path| path.file_name().unwrap().to_str().unwrap());
        let node = match class {
            "drm" => format!("dri/{name}"),
            "accel" | "vfio" => format!("{class}/{name}"),
            _ => name.replace('!', "/"),
        };
        add_node(rig, &format!("{class}/{name}"), &node, minor);
    }
}

fn add_node(rig: &Rig, entry: &str, node: &str, minor: u32) {
    rig.put(&format!("root/sys/class/{entry}/uevent"), format!("DEVNAME={node}\n"), 0o644);
    rig.put_link(&format!("root/sys/dev/char/63:{minor}"), &format!("../../class/{entry}"));
    let path = rig.path("root/dev").join(node);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    make_node(&path, 63, minor);
}

/// Gives a function a node that its plugin does not know of.
fn plant_node(rig: &Rig, address: &str) {
    add_node(rig, "drm/card90", "dri/card90", 7190);
    rig.put_link(
        "root/sys/class/drm/card90/device",
        &format!("../../../bus/pci/devices/{address}"),
    );
}

/// A tool that prints this when it is given these arguments.
fn tool(rig: &Rig, name: &str, arguments: &str, printed: impl ToString) {
    let answer = rig.put("answer", printed.to_string(), 0o644);
    let script = format!("#!/bin/sh\n[ \"$*\" = '{arguments}' ] && cat '{}'\n", answer.display());
    rig.put(name, script, 0o755);
}

#[track_caller]
fn assert_passes(rig: &mut Rig, plugin: &str, checks: &[&str]) {
    let report = selftest(rig, "", "");
    for check in checks.iter().chain(&UNDER_LEASE).chain(&["discovery", "all-nodes"]) {
        report.has(&format!("{plugin} {check}"), "passed", "");
    }
    report.fails(&[]).has("capture", "passed", "");
}

#[test]
fn intel_gpus_are_compared_with_xpu_smi() {
    on(NEW_V2, |rig| {
        let xpu_smi = |rig: &Rig, gpus: &[(&str, u32)]| {
            let gpu = |(address, card): &(&str, u32)| {
                let node = format!("/dev/dri/card{card}");
                json!({ "pci_bdf_address": format!("0000:{address}"), "drm_device": node })
            };
            let list = json!({ "device_list": Vec::from_iter(gpus.iter().map(gpu)) });
            tool(rig, "xpu-smi", "discovery -j", format!("{list:#}"));
        };
        install(rig, "intel");
        let [first, rest @ ..] = [("03:00.0", 1), ("0b:00.0", 2), ("21:00.1", 4), ("21:00.2", 5)];
        xpu_smi(rig, &[&[first], &rest[..]].concat());
        assert_passes(rig, "intel", &[]);

        plant_node(rig, "0000:03:00.0");
        xpu_smi(rig, &[("03:00.0", 7), ("5e:00.0", 8), rest[1], rest[2]]);
        selftest(rig, "", "")
            .fails(&[
                ("intel discovery", "is card1 in Hostler and card7 in xpu-smi"),
                ("intel all-nodes", "dri/card90"),
            ])
            .has("intel discovery", "failed", "xpu-smi lists 0000:5e:00.0, and Hostler does not")
            .has("intel discovery", "failed", "offers gpu 1, and xpu-smi does not list it");
    });
}

#[test]
fn gaudi_cards_are_compared_with_hl_smi() {
    on(NEW_V2, |rig| {
        let hl_smi = |rig: &Rig, second: &str| {
            let arguments = "-Q index,module_id,bus_id,temperature.aip -f csv,noheader";
            tool(rig, "hl-smi", arguments, format!("0, 5, 0000:19:00.0, 35 C\n{second}\n"));
        };
        install(rig, "gaudi");
        hl_smi(rig, "1, 4, 0000:9b:00.0, 34 C");
        assert_passes(rig, "gaudi", &["readings"]);

        plant_node(rig, "0000:9b:00.0");
        hl_smi(rig, "1, 6, 0000:9b:00.0, 80 C");
        selftest(rig, "", "").fails(&[
            ("gaudi discovery", "module id of accelerator 1 is 4 in Hostler and 6 in hl-smi"),
            ("gaudi readings", "is 34 in Hostler and 80 in hl-smi"),
            ("gaudi all-nodes", "dri/card90"),
        ]);
    });
}

#[test]
fn tenstorrent_chips_are_compared_with_tt_smi() {
    on(NEW_V2, |rig| {
        let tt_smi = |rig: &Rig, kind: &str, celsius: &str| {
            let board =
                |bus, kind| json!({ "bus_id": format!("0000:{bus}:00.0"), "board_type": kind });
            let chips = json!([
                { "board_info": board("01", kind), "telemetry": { "asic_temperature": celsius } },
                { "board_info": board("41", "p300a") },
                { "board_info": board("42", "p300a") },
            ]);
            tool(rig, "tt-smi", "-s --snapshot_no_tty", json!({ "device_info": chips }));
        };
        install(rig, "tenstorrent");
        tt_smi(rig, "p150a", "44.9");
        assert_passes(rig, "tenstorrent", &["readings"]);

        plant_node(rig, "0000:41:00.0");
        tt_smi(rig, "p100a", "70.0");
        selftest(rig, "", "").fails(&[
            ("tenstorrent discovery", "is p150a in Hostler and p100a in tt-smi"),
            ("tenstorrent readings", "is 46 in Hostler and 70 in tt-smi"),
            ("tenstorrent all-nodes", "dri/card90"),
        ]);
    });
}

#[test]
fn neuron_devices_are_compared_with_neuron_ls() {
    on(NEW_V2, |rig| {
        let neuron_ls = |rig: &Rig, cores: u32, last_peer: u32| {
            let device = |index: u32| {
                let peer = if index == 5 { last_peer } else { index + 1 };
                json!({
                    "neuron_device": index,
                    "connected_to": [peer],
                    "nc_count": cores,
                    "memory_size": 32_u64 << 30,
                })
            };
            tool(rig, "neuron-ls", "--json-output", Value::from_iter((0..6).map(device)));
        };
        install(rig, "neuron");
        neuron_ls(rig, 2, 4);
        assert_passes(rig, "neuron", &["topology"]);

        add_node(rig, "neuron_device/spare", "neuron-spare", 7190);
        neuron_ls(rig, 4, 0);
        selftest(rig, "", "").fails(&[
            ("neuron discovery", "is 2 in Hostler and 4 in neuron-ls"),
            ("neuron topology", "accelerator 0 and accelerator 5 is absent in Hostler"),
            ("neuron all-nodes", "neuron-spare"),
        ]);
    });
}

/// Each function is its address, its product, its driver and its IOMMU group.
fn lspci(rig: &Rig, functions: &[(&str, &str, &str, u32)]) {
    let record = |(address, product, driver, group): &(&str, &str, &str, u32)| {
        let (vendor, device) = product.split_once(':').unwrap();
        format!(
            "Slot:\t0000:{address}\nVendor:\t{vendor}\nDevice:\t{device}\nDriver:\t{driver}\n\
             IOMMUGroup:\t{group}\n\n"
        )
    };
    tool(rig, "lspci", "-D -n -vmm -k", String::from_iter(functions.iter().map(record)));
}

#[test]
fn cards_of_the_accel_class_are_compared_with_lspci() {
    on(NEW_V2, |rig| {
        let (disk, card) =
            (("05:00.0", "144d:a80a", "nvme", 1), ("41:00.0", "17cb:a100", "qaic", 2));
        install(rig, "accel");
        lspci(rig, &[disk, card, ("42:00.0", "17cb:a100", "qaic", 3)]);
        assert_passes(rig, "accel", &[]);

        plant_node(rig, "0000:41:00.0");
        lspci(rig, &[disk, card, ("42:00.0", "17cb:a080", "qaic", 3)]);
        selftest(rig, "", "").fails(&[
            ("accel discovery", "is 17cb:a100 in Hostler and 17cb:a080 in lspci"),
            ("accel all-nodes", "dri/card90"),
        ]);
    });
}

#[test]
fn vfio_groups_are_compared_with_lspci_and_never_leased() {
    on(NEW_V2, |rig| {
        let [gpu, audio, tpu] = [
            ("01:00.0", "10de:2230", "vfio-pci", 7),
            ("01:00.1", "10de:1aef", "vfio-pci", 7),
            ("02:00.0", "1ae0:0063", "vfio-pci", 8),
        ];
        install(rig, "vfio");
        rig.configure("plugins.vfio.settings.devices = 'accelerators'");
        lspci(rig, &[gpu, audio, tpu, ("03:00.0", "8086:1592", "vfio-pci", 9)]);
        selftest(rig, "", "")
            .fails(&[])
            .has("vfio discovery", "passed", "8 values of 2 devices")
            .has("vfio all-nodes", "passed", "is denied 2 nodes")
            .has("vfio lease", "skipped", "may prepare or clean up")
            .has("capture", "passed", "");

        plant_node(rig, "0000:01:00.1");
        lspci(rig, &[gpu, audio, ("01:00.2", "10de:1ad6", "vfio-pci", 7), tpu]);
        selftest(rig, "", "").fails(&[
            ("vfio discovery", "and 0000:01:00.0,0000:01:00.1,0000:01:00.2 in lspci"),
            ("vfio all-nodes", "dri/card90"),
        ]);
    });
}

#[test]
fn recording_has_no_serial_number_of_theirs_and_keeps_their_log_lines() {
    const SECRETS: [&str; 5] = [
        "7F3A91C2D45E8B06",
        "0000040131924057",
        "2c5be0917ad3f468",
        "0b71e4c9a2d6f3058",
        "ip-10-4-77-19",
    ];
    on(NEW_V2, |rig| {
        let [asic, board, serial, instance, host] = SECRETS;
        install(rig, "tenstorrent");
        let tree = workspace().join("plugins/neuron/tests/node/sys");
        Ran::of(Command::new("cp").arg("--archive").arg(tree).arg(rig.path("root"))).succeeded();
        for (file, text) in [
            ("tenstorrent/tenstorrent!0/tt_asic_id", asic),
            ("tenstorrent/tenstorrent!0/tt_serial", board),
            ("neuron_device/neuron0/info/serial_number", serial),
        ] {
            rig.put(&format!("root/sys/class/{file}"), format!("{text}\n"), 0o644);
        }
        rig.put_link(&format!("root/dev/tenstorrent/by-id/blackhole-{asic}"), "../0");
        let log = format!(
            "3,1,10,-;NEURON_HW_ERR=DMA_ERROR instance-id=i-{instance} hostname={host} nd-id=0 \
             serial-num={serial}\n"
        );
        rig.put("root/dev/kmsg", log, 0o644);
        let ran = rig.offline("capture node.json", "").succeeded();
        assert!(!ran.stdout.contains("warning"), "{ran:#?}");
        let text = fs::read_to_string(rig.path("node.json")).unwrap();
        assert!(text.contains("NEURON_HW_ERR=DMA_ERROR") && text.contains("by-id/blackhole-"));
        for secret in SECRETS {
            assert!(!text.to_lowercase().contains(&secret.to_lowercase()), "{secret} is in {text}");
        }
    });
}
