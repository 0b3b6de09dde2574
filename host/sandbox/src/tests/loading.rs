//! What is accepted as a plugin, and with which grant.

use super::*;
use crate::{Interface, LoadError};

fn refusal(bytes: &[u8]) -> String {
    dropped_in(bytes).unwrap_err().to_string()
}

#[test]
fn bundled_plugins_have_their_names_and_export_only_their_own_interface() {
    use Interface::{Discovery, Health, Partitioning, Recovery};
    for (name, interfaces) in [
        ("nvidia", &[Discovery, Health, Recovery, Partitioning][..]),
        ("pcie", &[Health, Recovery]),
        ("fifo", &[Interface::Ordering]),
        ("fair-share", &[Interface::Ordering]),
        ("spread", &[Interface::Placement]),
        ("topology", &[Interface::Placement]),
    ] {
        let plugin = bundled(name);
        assert_eq!(plugin.manifest().name, name);
        let exports: Vec<_> = Interface::ALL.into_iter().filter(|&i| plugin.exports(i)).collect();
        assert_eq!(exports, interfaces);
    }
    assert!(bundled("nvidia").policy().is_none() && bundled("nvidia").orderer().is_none());
    assert!(bundled("topology").environment().is_none());
}

#[test]
fn files_that_are_no_plugin_are_refused_with_what_they_are() {
    assert!(refusal(b"").contains("not a WebAssembly component"));
    assert!(refusal(b"\0asm\x01\0\0\0").contains("core WebAssembly module"));
    assert!(refusal(&UNRULY[..UNRULY.len() / 2]).contains("only part of one"));
    let empty = b"\0asm\x0d\0\x01\0";
    assert!(refusal(empty).contains("has no manifest"));
    assert!(refusal(&with_section(empty, "name = 'a'\nversion = '1'")).contains("exports none"));
    assert!(refusal(&with_section(UNRULY, "name = 'a'\nversion = '1'")).contains("more than one"));
}

#[test]
fn a_huge_file_and_a_pipe_are_refused_without_being_read() {
    let machine = Machine::new();
    fs::File::create(machine.path("huge")).unwrap().set_len(1 << 36).unwrap();
    let huge = Source::read(&machine.path("huge")).unwrap_err();
    assert!(matches!(huge, LoadError::TooLarge { limit_mib: 64, .. }));
    rustix::fs::mkfifoat(rustix::fs::CWD, machine.path("pipe"), 0o600.into()).unwrap();
    let pipe = Source::read(&machine.path("pipe")).unwrap_err();
    assert!(pipe.to_string().ends_with("pipe: it is not a regular file"));
}

#[test]
fn another_major_version_is_refused_with_both_named() {
    let refusal = refusal(&replaced(UNRULY, "discovery@1.1.0", "discovery@2.1.0"));
    assert!(refusal.contains("hostler:plugin 2.1.0, and this daemon has 1.1.0"), "{refusal}");
}

#[test]
fn a_bad_manifest_is_refused_with_its_cause() {
    for (lines, cause) in [
        ("name = '../x'", "name \"../x\" must be"),
        ("name = 'a'\noptions = ['a b']", "\"a b\" in options must be"),
        ("name = 'a'\nauthor = 'me'", "unknown field `author`"),
        ("name = 'a'\ncapabilities.programs = ['sh']", "unknown field `programs`"),
        ("name = 'a'\ncapabilities.read = ['/etc']", "a path under /sys or /proc"),
        ("name = 'a'\ncapabilities.read = ['/sys/../etc']", "a path under /sys or /proc"),
        ("name = 'a'\ncapabilities.nodes = ['/etc/*']", "a path under /dev"),
        ("name = 'a'\ncapabilities.variables = ['HOSTLER_*']", "not HOSTLER_"),
        ("name = 'a'\ndescription = \"\\u001b[2J\"", "one short line"),
        ("name = 'a'\ncapabilities.write.x = [1]", "(line 3: capabilities.write.x = [1])"),
        ("name = 'a'\n[capabilities.ioctl]\nx = {}", "missing field `node` (line 4: x = {})"),
    ] {
        let refusal = refusal(&with_manifest(&format!("version = '1'\n{lines}")));
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_request_that_is_not_granted_refuses_the_load_with_the_lines_to_add() {
    let machine = Machine::new();
    let sandbox = Sandbox::new(&machine.path("cache"), Compiler::InProcess).unwrap();
    let refusal = |config: &str| {
        let source = dropped_in(BUNDLED[0].1).unwrap();
        sandbox.load(source, &toml::from_str(config).unwrap()).unwrap_err().to_string()
    };
    let help = refusal("grant = ['variables', 'mounts', 'driver-files', 'nodes', 'mig', 'run']");
    assert_eq!(
        help,
        "plugin nvidia asks for nvml, kernel-log:SXid (PCI: and kernel-log:NVRM: loading NVIDIA, \
         which it has not been granted\n  \
         help: add to hostler.toml:\n    [plugins.nvidia]\n    \
         grant = [\"variables\", \"mounts\", \"driver-files\", \"nodes\", \"mig\", \"run\", \
         \"nvml\", \"kernel-log:SXid (PCI:\", \"kernel-log:NVRM: loading NVIDIA\"]"
    );
    assert!(
        refusal(
            "grant = ['nvml', 'mig', 'variables', 'mounts', 'driver-files', 'nodes:/dev/acme*']"
        )
        .contains("asks for nodes:/dev/nvidia*, ")
    );
    assert!(refusal("grant = ['nvlm']").contains("\"nvlm\", which is no capability"));
    let granted = load(dropped_in(BUNDLED[0].1).unwrap(), help.lines().last().unwrap());
    assert_eq!(granted.digest(), bundled("nvidia").digest());
}
