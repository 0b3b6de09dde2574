//! Dropping plugins in, upgrading and removing them, while jobs run.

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

fn digest(rig: &Rig, file: &str) -> String {
    Ran::of(&mut rig.shell(None, &format!("sha256sum {file}"))).stdout[..64].into()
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
        assert!(rig.shown().contains("acme is not loaded; its devices stay denied"));
        assert_eq!(rig.lease_of(&job).state, LeaseState::Active);
        assert_eq!((job.opens(&boards), rig.run("--gpus 0").opens(&boards)), (vec![1], vec![]));
    });
}

#[test]
fn upgrade_that_fails_leaves_the_old_version_also_after_a_restart() {
    on(ANY, |rig| {
        with_boards(rig, false).add_plugin("acme.wasm", &acme("1")).start();
        let crashes = grafted(&acme("2"), "(func $f unreachable) (start $f)");
        let ungranted = unruly_as("acme", "2", NEEDS_NODES);
        for (bad, cause) in [
            (&crashes[..], "it crashed"),
            (&ungranted, "not been granted"),
            (&crashes[..5000], "only part"),
        ] {
            rig.add_plugin("acme.wasm", bad);
            for _ in 0..2 {
                let error = runs(rig, "1").unwrap();
                assert!(error.starts_with("version 1 stays") && error.contains(cause), "{error}");
                rig.hostler("run --resource fpga=2 -- true").succeeded();
                rig.crash_and_restart();
            }
        }
        assert_eq!(runs(rig.add_plugin("acme.wasm", &acme("3")), "3"), None);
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
                replaced(UNRULY, "@1.0.0", "@2.0.0"),
                "hostler:plugin 2.0.0, and this daemon has 1.0.0",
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

#[test]
fn file_replaces_a_bundled_plugin_where_that_is_allowed() {
    on(ANY, |rig| {
        rig.configure("plugins.topology.replace-bundled = true")
            .add_plugin("mine.wasm", &unruly_as("topology", "9", ""));
        rig.start().run("--gpus 2 --verbose").hears("they are the lowest");
        assert_eq!(rig.plugins().iter().filter(|plugin| plugin.name == "topology").count(), 1);
        rig.hostler("plugin remove topology").succeeded();
        rig.run("--gpus 2 --verbose").hears("NVLinks");
    });
}

#[test]
fn pins_and_grants_are_followed_without_a_restart() {
    on(ANY, |rig| {
        let open = rig
            .add_plugin("acme.wasm", &unruly_as("acme", "1", NEEDS_NODES))
            .start()
            .config
            .clone();
        refused(rig, "acme.wasm", "[plugins.acme]\n    grant = [\"nodes:/dev/acme*\"]");
        assert_eq!(runs(rig.configure("plugins.acme.grant = ['nodes']").save_config(), "1"), None);
        refused(
            rig.configure("only-pinned-plugins = true").save_config(),
            "acme.wasm",
            "its digest is not pinned",
        );
        let pin =
            format!("plugins.acme.sha256 = '{}'", digest(rig, "plugins/acme.wasm").to_uppercase());
        assert_eq!(runs(rig.configure(&pin).save_config(), "1"), None);
        assert!(
            runs(rig.add_plugin("acme.wasm", &acme("2")), "1")
                .unwrap()
                .contains("its digest is not pinned")
        );

        rig.configure("oops").save_config();
        rig.until("it is reported", |s| {
            s.notes.iter().any(|note| note.contains("the configuration stays as it was"))
        });
        runs(rig, "1");
        rig.config = open + "nvml.library = 'other.so'";
        assert_eq!(runs(rig.save_config(), "2"), None);
        assert!(rig.shown().contains("needs a restart"));
    });
}

#[test]
fn what_others_can_write_to_is_not_loaded() {
    on(ANY, |rig| {
        let open_up = |rig: &Rig, path, mode| {
            fs::set_permissions(rig.path(path), PermissionsExt::from_mode(mode)).unwrap()
        };
        rig.add_plugin("acme.wasm", &acme("1"));
        open_up(rig, "plugins/acme.wasm", 0o666);
        refused(rig.start(), "acme.wasm", "others can write to");
        open_up(rig, "plugins", 0o777);
        rig.until("it is reported", |s| {
            s.notes.iter().any(|note| note.starts_with("plugins stay as they are"))
        });
        rig.stop(Signal::TERM);
        Ran::of(&mut rig.daemon()).failed(1, "others can write to");

        open_up(rig, "plugins", 0o755);
        fs::create_dir(rig.path("cache")).unwrap();
        open_up(rig, "cache", 0o777);
        rig.config = "cache-dir = 'cache'".into();
        Ran::of(&mut rig.daemon()).failed(1, "other users can write to the compile cache");
    });
}

#[test]
fn install_shows_what_is_asked_and_records_it_once_confirmed() {
    on(ANY, |rig| {
        with_boards(rig, true).configure("# Keep this.\nonly-pinned-plugins = true").start();
        fs::write(rig.path("new.wasm"), unruly_as("acme", "1", NEEDS_NODES)).unwrap();
        let (config, digest) =
            (|| fs::read_to_string(rig.path("hostler.toml")).unwrap(), digest(rig, "new.wasm"));
        let answering = |word| {
            Ran::of(
                &mut rig
                    .shell(None, &format!("sh -c 'echo {word} | hostler plugin install new.wasm'")),
            )
        };

        rig.hostler("plugin install new.wasm --yes --sha256 abc")
            .failed(1, &format!("has the digest {digest}, not abc"));
        let declined = answering("n");
        assert!(
            declined.stdout.contains("/dev/acme*") && declined.stdout.contains(&digest),
            "{declined:?}"
        );
        declined.failed(1, "nothing was installed");
        assert!(config() == rig.config && !rig.path("plugins").exists());

        assert!(answering("y").succeeded().stderr.contains("acme is loaded"));
        assert!(
            config().contains("# Keep this.")
                && config().contains("grant = [\"nodes:/dev/acme*\"]")
        );
        rig.until("its boards are there", |status| status.devices.len() == 10);
        let listed = rig.hostler("plugin list").stdout;
        assert!(
            listed.lines().any(|l| l.starts_with("acme ")
                && l.contains("active")
                && l.contains(&digest[..12]))
        );

        let crashes =
            grafted(&unruly_as("acme", "2", NEEDS_NODES), "(func $f unreachable) (start $f)");
        fs::write(rig.path("new.wasm"), crashes).unwrap();
        rig.hostler("plugin install new.wasm --yes").failed(1, "version 1 stays");

        rig.hostler("plugin remove nvidia").failed(1, "nvidia is bundled");
        rig.hostler("plugin remove acme").succeeded();
        assert!(
            !config().contains("grant")
                && config().contains("acme-0")
                && rig.status().devices.len() == 8
        );
        rig.hostler("plugin remove acme").failed(1, "has no plugin named acme");
    });
}

#[test]
fn list_counts_calls_and_their_time() {
    on(ANY, |rig| {
        let placed = |rig: &Rig| {
            let policy =
                rig.plugins().into_iter().find(|plugin| plugin.name == "topology").unwrap();
            policy.calls.into_iter().find(|calls| calls.function == "place")
        };
        assert!(placed(rig.start()).is_none());
        let _jobs = [rig.run("--gpus 1"), rig.run("--gpus 2")];
        let calls = placed(rig).unwrap();
        assert!(
            calls.count == 2 && calls.failures == 0 && (1..=calls.max_us).contains(&calls.mean_us)
        );
    });
}

#[test]
fn upgrade_that_takes_anothers_name_or_fails_beside_a_failing_old_version_is_refused() {
    on(ANY, |rig| {
        with_boards(rig, false).add_plugin("acme.wasm", &acme("1")).add_unruly().start();
        let error = runs(rig.add_plugin("acme.wasm", UNRULY), "1").unwrap();
        assert!(error.contains("unruly.wasm already runs as unruly"), "{error}");

        let sound = rig.config.clone();
        rig.config = sound.replace("discover = 'devices'", "discover = 'fail'");
        rig.save_config()
            .add_plugin("acme.wasm", &grafted(&acme("2"), "(func $f unreachable) (start $f)"));
        assert_eq!(judged(rig, "acme.wasm").version.as_deref(), Some("1"));
        rig.config = sound;
        rig.crash_and_restart();
        runs(rig, "1");

        // A file that has lost its name is still found by the one that it runs under.
        fs::rename(rig.path("plugins/unruly.wasm"), rig.path("plugins/v1.wasm")).unwrap();
        until("it runs again", || {
            rig.plugins().into_iter().find(|p| {
                p.name == "unruly" && p.is_file(&rig.path("plugins/v1.wasm")) && p.digest.is_some()
            })
        });
        rig.add_plugin("v1.wasm", b"").hostler("plugin remove unruly").succeeded();
        assert!(rig.plugins().iter().all(|plugin| plugin.name != "unruly"));
    });
}

#[test]
fn policy_that_was_refused_does_not_take_over_at_a_restart() {
    on(ANY, |rig| {
        rig.configure("plugins.acme.settings.place = 'panic'").add_plugin("acme.wasm", &acme("1"));
        rig.use_fake_nvml().tell_nvml("").start().stop(Signal::TERM);
        let plugin = judged(rig.add_plugin("acme.wasm", &acme("2")).start(), "acme.wasm");
        assert!(plugin.error.unwrap().starts_with("version 1 stays"));
    });
}

#[test]
fn upgrade_that_ranks_wrongly_is_refused() {
    on(ANY, |rig| {
        rig.configure("plugins.acme.settings.order = 'twice'");
        rig.add_plugin("acme.wasm", &acme("1")).start();
        let error = judged(rig.add_plugin("acme.wasm", &acme("2")), "acme.wasm").error.unwrap();
        assert!(
            error.starts_with("version 1 stays") && error.contains("waiter 0 twice"),
            "{error}"
        );
    });
}

#[test]
fn configuration_that_is_gone_or_open_to_others_grants_nothing() {
    on(ANY, |rig| {
        rig.configure("only-pinned-plugins = true").add_plugin("acme.wasm", &acme("1")).start();
        fs::remove_file(rig.path("hostler.toml")).unwrap();
        refused(rig, "acme.wasm", "not pinned");

        fs::write(rig.path("open.toml"), "").unwrap();
        fs::set_permissions(rig.path("open.toml"), PermissionsExt::from_mode(0o666)).unwrap();
        fs::copy(rig.path("open.toml"), rig.path("hostler.toml")).unwrap();
        refused(rig, "acme.wasm", "not pinned");
        assert!(rig.shown().contains("others can write to"));
        rig.hostler("daemon --config open.toml --state-dir other").failed(1, "others can write to");
    });
}
