//! Dropping plugins in, upgrading and removing them, while jobs run.

mod commands;
mod drop_ins;
mod notifications;
mod renaming;
mod rollback;
mod shortage;
mod signatures;
mod trust;
mod upgrades;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use hostler_api::{Plugin, PluginState};
use hostler_core::LeaseState;
use rustix::process::Signal;

use crate::rig::*;

const NEEDS_NODES: &str = "capabilities.nodes = ['/dev/acme*']";

/// Gives the plugin `acme` two boards.
fn with_boards(rig: &mut Rig, nodes: bool) -> &mut Rig {
    let board = |n| {
        let node = if nodes { format!(", node = '/dev/acme{n}'") } else { String::new() };
        format!("{{ id = 'acme-{n}', resource = 'acme.com/fpga', class = 'fpga'{node} }}")
    };
    rig.configure(&format!(
        "plugins.acme.settings = {{ discover = 'devices', devices = [{}, {}] }}",
        board(0),
        board(1)
    ))
}

fn acme(version: &str) -> Vec<u8> {
    unruly_as("acme", version, "")
}

/// What the daemon makes of a file as it is now.
#[track_caller]
fn judged(rig: &Rig, file: &str) -> Plugin {
    let path = rig.path("plugins").join(file);
    until("the file is judged", || {
        rig.plugins().into_iter().find(|plugin| plugin.is_file(&path) && !plugin.pending)
    })
}

#[track_caller]
fn runs(rig: &Rig, version: &str) -> Option<String> {
    let plugin = judged(rig, "acme.wasm");
    assert_eq!(
        (plugin.state, plugin.version.as_deref()),
        (PluginState::Active, Some(version)),
        "{plugin:?}"
    );
    plugin.error
}

#[track_caller]
fn refused(rig: &Rig, file: &str, cause: &str) {
    let plugin = judged(rig, file);
    assert!(
        plugin.state == PluginState::Refused && plugin.error.as_ref().unwrap().contains(cause),
        "{plugin:?}"
    );
}

#[test]
fn plugin_comes_is_upgraded_and_goes_without_disturbing_a_lease() {
    on(ENFORCING, |rig| {
        let bystander = with_boards(rig, true)
            .configure("plugins.acme.grant = ['nodes']")
            .start()
            .run("--gpus 1");
        rig.add_plugin("acme.wasm", &unruly_as("acme", "1", NEEDS_NODES));
        rig.until("its boards are there", |status| status.devices.len() == 10);
        let (boards, job) = (rig.nodes().split_off(8), rig.run("--device fpga:1"));
        assert_eq!((job.opens(&boards), bystander.opens(&boards)), (vec![1], vec![]));

        rig.add_plugin("acme.wasm", &unruly_as("acme", "2", NEEDS_NODES));
        assert_eq!(runs(rig, "2"), None);
        rig.hostler("run --resource fpga=2 --no-wait -- true").failed(75, "held by lease 2");

        fs::remove_file(rig.path("plugins/acme.wasm")).unwrap();
        rig.until("its boards are gone", |status| status.devices.len() == 8);
        rig.crash_and_restart();
        assert!(rig.status_text().contains("acme is not loaded; its devices stay denied"));
        assert_eq!(rig.lease_of(&job).state, LeaseState::Active);
        assert_eq!((job.opens(&boards), rig.run("--gpus 0").opens(&boards)), (vec![1], vec![]));
    });
}

#[test]
fn folder_whose_files_are_swapped_by_a_link_is_followed() {
    on(ANY, |rig| {
        let folder = rig.add_plugin("README", b"").start().path("plugins");
        symlink("..data/acme.wasm", folder.join("acme.wasm")).unwrap();
        refused(rig, "acme.wasm", "No such file");
        for version in ["1", "2"] {
            fs::create_dir(folder.join(format!("..{version}"))).unwrap();
            rig.add_plugin(&format!("..{version}/acme.wasm"), &acme(version));
            symlink(format!("..{version}"), folder.join("..data_tmp")).unwrap();
            fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
            assert_eq!(runs(rig, version), None);
        }
    });
}

#[test]
fn kubernetes_volume_is_read_although_kubelet_lets_everybody_write_to_its_top() {
    on(ANY, |rig| {
        let folder = rig.add_plugin("stray.wasm", &unruly_as("stray", "1", "")).path("plugins");
        let publish = |rig: &Rig, version: &str| {
            rig.put(&format!("plugins/..{version}/acme.wasm"), acme(version), 0o644);
            symlink(format!("..{version}"), folder.join("..data_tmp")).unwrap();
            fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
            fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        };
        publish(rig, "1");
        symlink("..data/acme.wasm", folder.join("acme.wasm")).unwrap();
        assert_eq!(runs(rig.start(), "1"), None);
        publish(rig, "2");
        assert_eq!(runs(rig, "2"), None);
        assert!(rig.plugins().iter().all(|it| !it.is_file(&folder.join("stray.wasm"))));
    });
}

#[test]
fn junk_is_listed_with_its_error_or_passed_over() {
    on(ANY, |rig| {
        for leftover in
            [".acme.wasm.swp", "acme.wasm~", "#acme.wasm#", ".#acme.wasm", "acme.wasm.dpkg-new"]
        {
            rig.add_plugin(leftover, &acme("1"));
        }
        let junk = [
            ("empty.wasm", vec![], "not a WebAssembly component"),
            ("half.wasm", UNRULY[..UNRULY.len() / 2].to_vec(), "only part of one"),
            ("core.wasm", wat::parse_str("(module)").unwrap(), "a core WebAssembly module"),
            (
                "future.wasm",
                replaced(UNRULY, "@1.1.0", "@2.0.0"),
                "hostler:plugin 2.0.0, and this daemon has 1.1.0",
            ),
            ("nvidia.wasm", unruly_as("nvidia", "1", ""), "replace-bundled = true"),
        ];
        rig.start();
        for (file, bytes, cause) in &junk {
            refused(rig.add_plugin(file, bytes), file, cause);
        }
        fs::create_dir(rig.path("plugins/folder.wasm")).unwrap();
        refused(rig, "folder.wasm", "not a regular file");
        assert_eq!(
            rig.plugins().iter().filter(|plugin| plugin.file.is_some()).count(),
            junk.len() + 1
        );
        rig.hostler("run --gpus 8 -- true").succeeded();
    });
}

#[test]
fn second_file_of_one_name_runs_once_the_first_is_gone() {
    on(ANY, |rig| {
        rig.add_plugin("old.wasm", &acme("1")).start().add_plugin("acme.wasm", &acme("2"));
        refused(rig, "acme.wasm", "old.wasm already runs as acme");
        fs::remove_file(rig.path("plugins/old.wasm")).unwrap();
        until("it takes over", || {
            rig.plugins().into_iter().find(|p| p.version.as_deref() == Some("2"))
        });
    });
}

#[test]
fn device_that_two_plugins_claim_is_reported_and_offered_once() {
    on(ANY, |rig| {
        let pci = rig.start().status().devices[3].pci.clone().unwrap();
        let copy =
            format!("{{ id = 'copy', resource = 'acme.com/gpu', class = 'gpu', pci = '{pci}' }}");
        rig.configure(&format!(
            "plugins.acme.settings = {{ discover = 'devices', devices = [{copy}] }}"
        ));
        rig.save_config().add_plugin("acme.wasm", &acme("1"));
        let report = "acme: copy is left out: gpu 3 of plugin nvidia has the same PCI address";
        assert_eq!(
            rig.until("it is reported", |s| s.notes.iter().any(|note| note == report))
                .devices
                .len(),
            8
        );
    });
}
