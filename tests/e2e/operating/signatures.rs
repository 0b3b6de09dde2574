//! Signing plugins, and what runs once a key is trusted.

use std::os::unix::fs::PermissionsExt;

use super::*;

/// Makes a key, and returns the line that trusts it for `acme`.
fn new_key(rig: &Rig, name: &str) -> String {
    let printed = rig.hostler(&format!("plugin keygen {name}")).succeeded().stdout;
    let table: toml::Table = printed.parse().unwrap();
    let key = &table["trusted-keys"][name]["key"];
    format!("trusted-keys.{name} = {{ key = {key}, plugins = ['acme'] }}")
}

fn signed(rig: &Rig, key: &str, plugin: &[u8]) -> Vec<u8> {
    let file = rig.put("signed.wasm", plugin, 0o644);
    rig.hostler(&format!("plugin sign signed.wasm --key {key}.key")).succeeded();
    fs::read(file).unwrap()
}

#[test]
fn only_a_file_that_the_trusted_key_has_signed_replaces_the_running_version() {
    on(ANY, |rig| {
        let (trust, _) = (new_key(rig, "vendor"), new_key(rig, "stranger"));
        let [one, two] = ["1", "2"].map(|version| signed(rig, "vendor", &acme(version)));
        rig.configure(&trust).add_plugin("acme.wasm", &one).start();
        assert_eq!(runs(rig, "1"), None);
        assert_eq!(judged(rig, "acme.wasm").signed_by, ["vendor"]);
        rig.hostler("plugin list").printed(&["SIGNER", " vendor "]);
        assert!(rig.hostler("doctor").stdout.contains("acme is signed by vendor"));
        rig.hostler("plugin inspect plugins/acme.wasm").printed(&["by vendor, verified"]);

        let config = fs::read(rig.path("hostler.toml")).unwrap();
        for (file, cause) in [
            (acme("2"), "it is not signed"),
            (replaced(&two, "version = '2'", "version = '3'"), "changed since it was signed"),
            (with_module(&two, ""), "changed since it was signed"),
            (signed(rig, "stranger", &acme("2")), "no valid signature by a trusted key"),
        ] {
            rig.put("new.wasm", &file, 0o644);
            rig.hostler("plugin install new.wasm --yes").failed(1, cause);
            rig.hostler("plugin inspect new.wasm --key vendor.pub").failed(1, cause);
            assert_ne!(fs::read(rig.path("plugins/acme.wasm")).unwrap(), file);
            assert!(runs(rig.add_plugin("acme.wasm", &file), "1").unwrap().contains(cause));
        }
        assert_eq!(fs::read(rig.path("hostler.toml")).unwrap(), config);
        rig.crash_and_restart();
        assert!(runs(rig, "1").is_some());

        rig.put("new.wasm", two, 0o644);
        rig.hostler("plugin install new.wasm --yes").printed(&["by vendor, verified"]);
        assert_eq!(runs(rig, "2"), None);
    });
}

#[test]
fn naming_a_key_stops_an_unsigned_plugin_and_every_copy_of_it() {
    on(ANY, |rig| {
        let trust = new_key(rig, "vendor");
        rig.start().put("new.wasm", acme("1"), 0o644);
        rig.hostler("plugin install new.wasm --yes").succeeded();
        // The daemon's copy and the compile cache both hold version 1 now.
        refused(rig.configure(&trust).save_config(), "acme.wasm", "it is not signed");
        rig.crash_and_restart();
        refused(rig, "acme.wasm", "must be signed by a key in [trusted-keys.vendor]");
        refused(rig.add_plugin("acme.wasm", b"junk"), "acme.wasm", "not a WebAssembly component");

        rig.put("new.wasm", signed(rig, "vendor", &acme("2")), 0o644);
        rig.hostler("plugin install new.wasm --yes").succeeded();
        rig.hostler("plugin rollback acme --yes").failed(1, "to version 1: it is not signed");
        assert_eq!(runs(rig, "2"), None);

        rig.stop(Signal::KILL);
        let copy = rig.path("state/plugins/acme.wasm");
        fs::write(&copy, replaced(&fs::read(&copy).unwrap(), "= '2'", "= '3'")).unwrap();
        refused(rig.add_plugin("acme.wasm", b"junk").start(), "acme.wasm", "not a WebAssembly");
    });
}

#[test]
fn changing_the_key_stops_the_plugin_unless_the_new_key_has_signed_it_too() {
    on(ANY, |rig| {
        let [old, new, other] = ["old", "new", "other"].map(|name| new_key(rig, name));
        let file = signed(rig, "new", &signed(rig, "old", &acme("1")));
        rig.configure(&old).add_plugin("acme.wasm", &file).start();
        assert_eq!(judged(rig, "acme.wasm").signed_by, ["old"]);
        assert_eq!(
            judged(rig.reconfigure(&old, &new).save_config(), "acme.wasm").signed_by,
            ["new"]
        );
        // Not even the running version stays, although the daemon has no copy to check again.
        fs::remove_file(rig.path("state/plugins/acme.wasm")).unwrap();
        refused(rig.reconfigure(&new, &other).save_config(), "acme.wasm", "no valid signature");
        assert_eq!(runs(rig.reconfigure(&other, "").save_config(), "1"), None);
        assert!(judged(rig, "acme.wasm").signed_by.is_empty());
    });
}

#[test]
fn signature_stands_in_for_no_grant_or_pin() {
    on(ANY, |rig| {
        let trust = new_key(rig, "vendor");
        let file = signed(rig, "vendor", &unruly_as("acme", "1", NEEDS_NODES));
        rig.configure(&trust).add_plugin("acme.wasm", &file).start();
        refused(rig, "acme.wasm", "has not been granted");
        rig.configure("plugins.acme.grant = ['nodes']\nonly-pinned-plugins = true").save_config();
        refused(rig, "acme.wasm", "not pinned");
    });
}

#[test]
fn private_key_is_kept_private_and_never_replaced() {
    on(ANY, |rig| {
        let trust = new_key(rig, "vendor");
        let key = fs::read(rig.path("vendor.key")).unwrap();
        assert_eq!(rig.path("vendor.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        rig.put("new.wasm", acme("1"), 0o644);
        rig.hostler("plugin keygen vendor").failed(1, "vendor.key exists");
        rig.hostler("plugin sign new.wasm --key vendor.key -o vendor.key").failed(1, "it stays");
        rig.hostler("plugin sign new.wasm --key vendor.pub").failed(1, "it is a public key");
        assert_eq!(fs::read(rig.path("vendor.key")).unwrap(), key);
        assert_eq!(fs::read(rig.path("new.wasm")).unwrap(), acme("1"));

        let secret = Ran::of(&mut rig.shell(None, "base64 -w0 vendor.key")).stdout;
        for (config, problem) in [
            (format!("trusted-keys.a = {{ key = '{secret}', plugins = ['a'] }}"), "a private key"),
            (trust.replace("'acme'", "'Acme'"), "is not a plugin's name"),
            (trust.replace("'acme'", ""), "it is empty"),
            (trust.replace(", plugins = ['acme']", ""), "missing field `plugins`"),
        ] {
            rig.put("draft.toml", config, 0o644);
            let checked = rig.hostler("config check draft.toml");
            assert!(!checked.stderr.contains(&secret[..20]));
            checked.failed(1, problem);
        }
    });
}
