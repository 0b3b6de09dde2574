//! What `hostler plugin install` asks at an upgrade, and `hostler plugin rollback`.

use super::*;

const NEEDS_MORE: &str = "capabilities = { nodes = ['/dev/acme*', '/dev/zeta*'], judge = true }";

fn install(rig: &Rig, plugin: &[u8], flags: &str) -> Ran {
    rig.put("new.wasm", plugin, 0o644);
    rig.hostler(&format!("plugin install new.wasm {flags}"))
}

fn crashing(name: &str, version: &str, rest: &str) -> Vec<u8> {
    with_module(&unruly_as(name, version, rest), "(func $f unreachable) (start $f)")
}

fn config(rig: &Rig) -> String {
    fs::read_to_string(rig.path("hostler.toml")).unwrap()
}

/// Unlike the rig's own restart, this keeps what the commands have written to the configuration.
fn restart(rig: &mut Rig) {
    rig.config = config(rig);
    rig.crash_and_restart();
}

#[test]
fn upgrade_asks_for_what_is_new_and_rollback_restores_the_grant_and_the_pin() {
    on(ANY, |rig| {
        rig.configure("only-pinned-plugins = true # Keep this.").start();
        let one =
            unruly_as("acme", "1", "capabilities = { nodes = ['/dev/acme*'], vpd = ['ACME'] }");
        install(rig, &one, "--yes").succeeded();
        rig.hostler("plugin rollback acme").failed(1, "no earlier version");
        let (two, first) = (unruly_as("acme", "2", NEEDS_MORE), config(rig));

        let declined = install(rig, &two, "< /dev/null");
        let new =
            "are new:\n  + judge\n  + nodes:/dev/zeta*\nIt no longer asks for:\n  - vpd:ACME\n";
        assert!(declined.stdout.contains(new), "{declined:?}");
        declined.failed(1, "Allow these requests, and install it?");
        install(rig, &two, "--yes --no-new-requests").failed(1, "acme 2 has new requests");
        assert_eq!(config(rig), first);

        install(rig, &two, "--yes").succeeded();
        assert!(runs(rig, "2").is_none() && !config(rig).contains("vpd"));
        restart(rig);
        rig.hostler("plugin rollback acme < /dev/null").failed(1, "nothing was changed");
        let said = rig.hostler("plugin rollback acme --yes").succeeded().stderr;
        assert_eq!((runs(rig, "1"), config(rig)), (None, first));
        assert_eq!(fs::read(said.trim_end().rsplit(' ').next().unwrap()).unwrap(), two);
        rig.hostler("plugin rollback acme").failed(1, "no earlier version");
    });
}

#[test]
fn request_under_a_broad_grant_is_shown_by_install_and_logged_for_a_copied_file() {
    on(ANY, |rig| {
        rig.configure("plugins.acme.grant = ['nodes', 'judge']");
        runs(rig.add_plugin("acme.wasm", &unruly_as("acme", "1", NEEDS_NODES)).start(), "1");
        let two = unruly_as("acme", "2", NEEDS_MORE);
        let refused = install(rig, &two, "--yes --no-new-requests");
        for text in ["+ nodes:/dev/zeta*  (the grant covers it already)", "under \"nodes\"."] {
            assert!(refused.stdout.contains(text), "{refused:?}");
        }
        refused.failed(1, "has new requests");
        runs(rig.add_plugin("acme.wasm", &two), "2");
        rig.logged("version 2 gains nodes:/dev/zeta*");
    });
}

#[test]
fn unattended_upgrade_takes_no_file_of_another_name() {
    on(ANY, |rig| {
        let before = config(rig.configure("plugins.acme.grant = ['nodes:/dev/acme*']").start());
        let unattended = |name| install(rig, &unruly_as(name, "9", ""), "--yes --no-new-requests");
        unattended("other").failed(1, "other is new to this node");
        for name in ["topology", "accel"] {
            let plugin = hostler_sandbox::bundled(name).unwrap();
            let refused = install(rig, plugin, "--yes --no-new-requests");
            assert!(refused.stdout.contains("+ to run in place of the bundled"), "{refused:?}");
            refused.failed(1, "has new requests");
        }
        assert!(config(rig) == before && rig.plugins().iter().all(|it| it.file.is_none()));
        unattended("acme").succeeded();
    });
}

#[test]
fn rollback_skips_the_versions_that_the_daemon_refused() {
    on(ANY, |rig| {
        install(rig.start(), &unruly_as("acme", "1", NEEDS_NODES), "--yes").succeeded();
        let first = config(rig);
        for version in ["2", "3"] {
            let bad = crashing("acme", version, NEEDS_MORE);
            install(rig, &bad, "--yes").failed(1, "`hostler plugin rollback acme` undoes");
        }
        restart(rig);
        rig.hostler("plugin rollback acme").succeeded();
        assert_eq!((runs(rig, "1"), config(rig)), (None, first.clone()));

        install(rig, &crashing("acme", "2", NEEDS_MORE), "--yes").failed(1, "version 1 stays");
        install(rig, &unruly_as("acme", "4", NEEDS_NODES), "--yes").succeeded();
        install(rig, &unruly_as("acme", "5", NEEDS_NODES), "--yes").succeeded();
        for version in ["4", "1"] {
            rig.hostler("plugin rollback acme").succeeded();
            assert_eq!((runs(rig, version), config(rig)), (None, first.clone()));
        }
    });
}

#[test]
fn rollback_undoes_what_was_copied_into_the_folder() {
    on(ANY, |rig| {
        runs(rig.add_plugin("acme.wasm", &acme("1")).start(), "1");
        assert!(runs(rig.add_plugin("acme.wasm", b"junk"), "1").is_some());
        rig.hostler("plugin rollback acme").succeeded();
        assert_eq!(runs(rig, "1"), None);

        install(rig, &acme("2"), "--yes").succeeded();
        runs(rig.add_plugin("acme.wasm", &acme("3")), "3");
        rig.hostler("plugin rollback acme").succeeded();
        assert_eq!(runs(rig, "2"), None);

        rig.hostler("plugin remove acme").succeeded();
        rig.hostler("plugin rollback acme").failed(1, "has no plugin named acme");
        rig.hostler("plugin rollback ../plugins").failed(1, "has no plugin named");
    });
}

#[test]
fn rollback_returns_to_the_bundled_plugin() {
    on(ANY, |rig| {
        let before = config(rig.configure("listen-details = false").start());
        rig.hostler("plugin rollback topology").failed(1, "no file has replaced it");
        for (file, code) in [
            (unruly_as("topology", "9", NEEDS_NODES), 0),
            (crashing("topology", "9", NEEDS_NODES), 1),
        ] {
            assert_eq!(install(rig, &file, "--yes").code, Some(code));
            let said = rig.hostler("plugin rollback topology").succeeded().stderr;
            assert!(said.contains("back at the bundled version"), "{said}");
            assert!(config(rig) == before && !rig.path("plugins/topology.wasm").exists());
            rig.run("--gpus 2 --verbose").await_stderr("NVLinks");
        }
    });
}

#[test]
fn rollback_that_fails_leaves_everything_as_it_was() {
    on(ANY, |rig| {
        // With nothing to replace, even a version that crashes is loaded.
        install(rig.start(), &crashing("acme", "1", NEEDS_NODES), "--yes").succeeded();
        let copy = format!("plugins/.versions/acme/{}.wasm", rig.digest("new.wasm"));
        install(rig, &acme("2"), "--yes").succeeded();
        let before = config(rig);
        rig.hostler("plugin rollback acme --yes").failed(1, "acme stays as it was");
        assert_eq!((runs(rig, "2"), config(rig)), (None, before.clone()));

        rig.put(&copy, acme("1"), 0o644);
        rig.hostler("plugin rollback acme --yes").failed(1, "is damaged");
        assert_eq!((runs(rig, "2"), config(rig)), (None, before));
    });
}

#[test]
fn interrupted_rollback_is_finished_by_the_next_and_goes_no_further() {
    on(ANY, |rig| {
        rig.start();
        for version in ["1", "2"] {
            install(rig, &acme(version), "--yes").succeeded();
        }
        let second = config(rig);
        install(rig, &unruly_as("acme", "3", NEEDS_NODES), "--yes").succeeded();
        let mut command = Job::spawn(rig.shell(None, "hostler plugin rollback acme"));
        // The daemon takes two scans to act, so the command is still waiting for it.
        until("the file is replaced", || {
            fs::read(rig.path("plugins/acme.wasm")).unwrap() == acme("2")
        });
        command.kill();
        // On a stalled machine the command may have finished, and then there is nothing to repeat.
        if !command.ended().success() && config(rig) != second {
            rig.stop(Signal::TERM);
            rig.hostler("plugin rollback acme --config hostler.toml --plugin-dir plugins")
                .succeeded();
            rig.config = config(rig);
            rig.start();
        }
        assert!(runs(rig, "2").is_none() && !config(rig).contains("grant"));
    });
}

#[test]
fn grant_in_a_drop_in_file_is_never_edited() {
    on(ANY, |rig| {
        let grant = "[plugins.acme]\ngrant = ['nodes:/dev/acme*']\n";
        let drop_in = rig.put("conf.d/acme.toml", grant, 0o644);
        let before = config(rig.start());
        for version in ["1", "2"] {
            install(rig, &unruly_as("acme", version, NEEDS_NODES), "--yes").succeeded();
        }
        let advice = "conf.d/acme.toml, line 2, write: grant = [\"nodes:/dev/acme*\", \"judge\"";
        install(rig, &unruly_as("acme", "3", NEEDS_MORE), "--yes").failed(1, advice);
        rig.hostler("plugin rollback acme").succeeded();
        assert_eq!(runs(rig, "1"), None);
        let said = rig.hostler("plugin remove acme").succeeded().stderr;
        assert!(
            said.contains("grant stays as set in") && !said.contains("with its grant"),
            "{said}"
        );
        assert_eq!((fs::read_to_string(drop_in).unwrap(), config(rig)), (grant.into(), before));
    });
}
