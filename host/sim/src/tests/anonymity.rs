//! What a recording must not give away, and what it must keep.

use hostler_core::{Device, Value};
use hostler_linux::nvml::Failure;
use serde_json::json;

use crate::Replaced;
use crate::recording::{Bytes, Nvml, Outcome, Recording, Run};

/// What files with these names and texts hold afterwards, on a host named `orion.lab.example`.
fn files<const N: usize>(files: [(&str, &str); N], devices: &[Device]) -> ([String; N], Replaced) {
    let mut recording = Recording::default();
    let path = |name| format!("/sys/class/acme/{name}");
    recording.files = files.iter().map(|(name, text)| (path(name), Some(bytes(text)))).collect();
    let replaced = recording.anonymise(devices, "orion.lab.example");
    let text = |name| String::from_utf8(recording.files[&path(name)].clone().unwrap().0).unwrap();
    (files.each_ref().map(|(name, _)| text(name)), replaced)
}

fn bytes(text: &str) -> Bytes {
    Bytes(text.into())
}

fn device(id: &str, model: &str) -> Device {
    let device = json!({
        "id": id, "index": 0, "resource": "example.com/card", "class": "card", "model": model,
        "nodes": [], "absent_nodes": [], "attributes": {}, "steps": hostler_core::Steps::default(),
    });
    serde_json::from_value(device).unwrap()
}

#[test]
fn a_serial_number_gets_one_alias_in_every_spelling() {
    let ([guid, gid, bare, hex, decimal], replaced) = files(
        [
            ("node_guid", "0002:c903:00a1:b2c3"),
            ("gids/0", "fe80:0000:0000:0000:0002:c903:00a1:b2c3"),
            ("info", "port 0x0002C90300A1B2C3 is up"),
            ("unique_id", "f1e2d3c4b5a69788"),
            ("properties", "simd_count 416\nunique_id 17429726349691885448\n"),
        ],
        &[],
    );
    assert!(guid.len() == 19 && guid != "0002:c903:00a1:b2c3" && hex != "f1e2d3c4b5a69788");
    assert_eq!(gid, format!("fe80:0000:0000:0000:{guid}"));
    assert_eq!(bare, format!("port 0x{} is up", guid.replace(':', "").to_uppercase()));
    let number = u64::from_str_radix(&hex, 16).unwrap();
    assert_eq!(decimal, format!("simd_count 416\nunique_id {number}\n"));
    assert_eq!(replaced, Replaced { serials: 2, too_short: 0 });
}

#[test]
fn serial_numbers_are_found_by_their_label_heading_or_shape() {
    for text in [
        "Serial Number   : 1324021090876",
        r#"{"board_serial": "1324021090876"}"#,
        "<serial>1324021090876</serial>",
        "S/N=1324021090876",
        "index, name, serial\n0, Acme X1, 1324021090876",
        "| Card | Serial No |\n| 0    | 1324021090876 |",
        "card GPU-90876b52-93ad-4e61-8f20-5d4a6b3c9e17",
    ] {
        let ([after], _) = files([("report", text)], &[]);
        assert!(!after.contains("90876") && after.len() == text.len(), "{after}");
    }
}

#[test]
fn aliases_are_unique_and_sort_as_the_serial_numbers_did() {
    let before = Vec::from_iter((1..=200).map(|n| format!("ACME-{n:04}")));
    let ([after], _) = files([("serial", &before.join("\n"))], &[]);
    let after = Vec::from_iter(after.lines().map(String::from));
    assert!(after.len() == 200 && after.is_sorted_by(|a, b| a < b));
    assert!(after.iter().all(|alias| alias.starts_with("ACME-") && !before.contains(alias)));
}

#[test]
fn what_an_id_was_built_from_is_replaced_and_a_model_or_address_is_not() {
    let devices = [device("acme-x100pro-qx4817k2", "X100Pro"), device("acme-0000:3b:00.0", "")];
    let named = [("tag", "QX4817K2"), ("product", "X100Pro"), ("slot", "0000:3b:00.0")];
    let ([tag, product, slot], _) = files(named, &devices);
    assert!(tag.len() == 8 && tag != "QX4817K2");
    assert_eq!([product, slot], ["X100Pro", "0000:3b:00.0"]);
}

#[test]
fn values_that_only_look_like_serial_numbers_stay() {
    let kept = [
        ("a/serial", "Unknown"),
        ("b/serial", "0000000000000000"),
        ("c/serial", "7"),
        ("info", "GPU UUID: GPU-????\nSerial: N/A\nserial 0000:00:16.3: ttyS0"),
        ("size", "9132402109087600"),
    ];
    let [a, b, c, d, e] = kept;
    let ([after @ .., _], replaced) = files([a, b, c, d, e, ("d/serial", "1324021090876")], &[]);
    assert_eq!(after, kept.map(|(_, text)| text));
    assert_eq!(replaced, Replaced { serials: 1, too_short: 1 });
}

#[test]
fn the_host_is_not_named_unless_the_hardware_has_its_name() {
    let ([after], _) = files([("node_desc", "orion.lab.example, orion mlx5_0, orions")], &[]);
    assert_eq!(after, "host, host mlx5_0, orions");
    let ([after], _) = files([("node_desc", "orion 9")], &[device("a", "orion 9")]);
    assert_eq!(after, "orion 9");
}

#[test]
fn arguments_and_failures_name_neither_the_host_nor_a_card() {
    let said =
        |n: u32| format!("on orion.lab.example, card 90876b5{n}-93ad-4e61-8f20-5d4a6b3c9e17");
    let mut snapshot = (*super::named("mixed").nvml.unwrap()).clone();
    snapshot.failures.push(Failure { index: 0, reason: said(0) });
    snapshot.driver_version = "1.0-orion".into();
    snapshot.gpus[0].attributes.insert("note".into(), Value::Text("in ORION".into()));
    for nvml in [Nvml::Snapshot(snapshot), Nvml::Failed(said(1))] {
        let mut recording = Recording::default();
        let command = ["acme-smi", "--node=orion", "serial", "board0", &said(2)].map(String::from);
        recording.programs.push(Run { command: command.into(), outcome: Outcome::Failed(said(3)) });
        recording.nvml = nvml;

        recording.anonymise(&[], "orion.lab.example");
        let text = recording.to_text().unwrap().to_lowercase();
        assert!(!text.contains("orion") && !text.contains("5d4a6b3c9e17"), "{text}");
        let command = &recording.programs[0].command;
        assert_eq!(command[..4], ["acme-smi", "--node=host", "serial", "board0"]);
    }
}

#[test]
fn processes_are_not_named_in_the_log_or_by_a_program() {
    let logged = [
        ("Xid: 31, pid=2512, name=train me, Ch 8", "Xid: 31, pid=2512, name=process, Ch 8"),
        ("79, pid='<unknown>', name=<unknown>, off", "79, pid='<unknown>', name=<unknown>, off"),
        (
            "Process information: process Xorg pid 71 thread Xorg:cs0 pid 72",
            "Process information: process process pid 71 thread process pid 72",
        ),
        ("HANG: ecode 9:1, in blender [4211]", "HANG: ecode 9:1, in process [4211]"),
    ];
    let mut recording = Recording::default();
    recording.kernel_log = logged.map(|(before, _)| format!("4,1,2,-;{before}")).into();
    let (pid, me) = (std::process::id(), std::env::current_exe().unwrap());
    let printed = |name: &str| Outcome::Ended {
        status: 0,
        stdout: bytes(&format!("| GPU[0] | {pid} | {name} | 80MiB |")),
        stderr: Bytes(vec![0xff]),
    };
    recording.programs.push(Run { command: vec![], outcome: printed(me.to_str().unwrap()) });

    recording.anonymise(&[], "orion");
    assert_eq!(recording.kernel_log, logged.map(|(_, after)| format!("4,1,2,-;{after}")));
    assert_eq!(recording.programs[0].outcome, printed("process"));
}
