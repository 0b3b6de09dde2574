//! Vendor programs: who may run one, with what, and what is left of it afterwards.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use serde_json::{Value, json};

use crate::rig::*;

const TEST: &str = "plugin test boards.wasm --json";
const ECHO: &str = r#"echo "installed $*""#;

fn prepare<'a>(rig: &'a mut Rig, script: &str) -> &'a mut Rig {
    rig.add_boards(&[]).configure("discovery.root = 'root'").install_boardctl(script)
}

/// The report on a plugin that runs `name` with `values`.
fn run(rig: &Rig, flags: &str, name: &str, values: &str) -> Value {
    let settings = format!("plugins.boards.settings = {{ run = '{name}', values = '{values}' }}");
    rig.offline(&format!("{TEST} --grant {flags}"), &settings).json()
}

/// What the program printed, or the error.
fn answer(report: Value) -> String {
    report["notes"][0].as_str().unwrap_or_else(|| panic!("{report:#}")).into()
}

fn pid_in(rig: &Rig, file: &str) -> i32 {
    fs::read_to_string(rig.path(file)).unwrap().trim().parse().unwrap()
}

#[test]
fn program_runs_only_once_it_is_granted() {
    on(ANY, |rig| {
        prepare(rig, ECHO).configure("plugins.boards.settings.run = 'diagnose'");
        let with = |grant: &str| rig.offline(TEST, &format!("plugins.boards.grant = [{grant}]"));
        with("").failed(1, "plugin boards asks to run /opt/hostler-test/bin/boardctl diagnose and");
        let refusal = with("");
        let (_, advice) = refusal.stderr.split_once("[plugins.boards]\n    grant = [").unwrap();
        let (advice, _) = advice.split_once("]\n").unwrap();
        assert!(
            advice.starts_with("\"run:/opt/hostler-test/bin/boardctl diagnose\", "),
            "{advice}"
        );
        assert!(rig.hostler("plugin inspect boards.wasm").succeeded().stdout.contains(advice));
        with("'run:diagnose'").failed(1, "to run /opt/hostler-test/bin/boardctl flash --board=");
        for grant in [
            advice,
            "'run'",
            "'run:flash', 'run:/opt/hostler-test/bin/boardctl diagnose'",
            "'run:/opt/hostler-test/bin/boardctl'",
        ] {
            assert_eq!(answer(with(grant).succeeded().json()), "installed diagnose");
        }
    });
}

#[test]
fn program_inherits_nothing_but_what_the_operator_configures() {
    on(ANY, |rig| {
        let script = r"echo $(readlink /proc/$$/fd/0) $PWD $(tr '\0' ' ' </proc/$$/environ)";
        prepare(rig, script).configure("plugins.boards.programs.boardctl.environment.SDK = '/x'");
        assert_eq!(
            answer(run(rig, "", "diagnose", "")),
            "/dev/null / LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin SDK=/x"
        );
    });
}

#[test]
fn blanks_take_only_plain_values_and_files_in_the_operators_folder() {
    on(ANY, |rig| {
        let image = prepare(rig, ECHO).put("images/fft.img", "", 0o644);
        rig.put_link("images/out.img", "../boards.wasm");
        let flash = |rig: &Rig, values| run(rig, "", "flash", values);
        let unset = answer(flash(rig, "b0 fft.img"));
        assert!(unset.ends_with("set plugins.boards.programs.boardctl.folders.images"), "{unset}");

        let folder = rig.path("images");
        rig.configure(&format!("plugins.boards.programs.boardctl.folders.images = {folder:?}"));
        let expected = format!("installed flash --board=b0 {}", image.display());
        assert_eq!(answer(flash(rig, "b0 fft.img")), expected);
        assert!(answer(flash(rig, "b0 out.img")).ends_with("it leads out of its folder"));
        assert!(answer(flash(rig, "b0 none.img")).ends_with("none.img: it does not exist"));
        for (values, why) in [
            ("--all fft.img", "\"--all\" is not plain"),
            ("b0;b1 fft.img", "\"b0;b1\" is not plain"),
            ("b0 ../boards.wasm", "\"../boards.wasm\" is not plain"),
            ("b0 fft.img more", "its pattern takes 2 values, and was given 3"),
        ] {
            let denied = flash(rig, values)["denied"][0].as_str().unwrap().to_owned();
            assert!(
                denied.starts_with(&format!("it was denied the program flash: {why}")),
                "{denied}"
            );
        }
    });
}

#[test]
fn unnamed_program_and_any_run_while_a_request_waits_are_denied() {
    on(ANY, |rig| {
        prepare(rig, ECHO);
        let denied = "it was denied the program other: its manifest names no such program";
        assert_eq!(run(rig, "", "other", "")["denied"], json!([denied]));
        let late = "plugins.boards.settings = { run = 'diagnose', mistake = 'late-run' }";
        let denied =
            "it was denied the program diagnose: a call that a request waits for can run nothing";
        assert_eq!(rig.offline(&format!("{TEST} --grant"), late).json()["denied"], json!([denied]));
    });
}

#[test]
fn absent_program_and_misspelt_configuration_name_the_setting() {
    on(ANY, |rig| {
        rig.add_boards(&[]).configure("discovery.root = 'root'");
        assert_eq!(
            answer(run(rig, "", "diagnose", "")),
            "not found: /opt/hostler-test/bin/boardctl; if it is elsewhere, set \
             plugins.boards.programs.boardctl.path"
        );
        for (line, why) in [
            ("bordctl.path = '/x'", "bordctl]: the manifest names no program with this file name"),
            ("boardctl.path = 'x'", "\"x\" must be an absolute path"),
            ("boardctl.folders.image = '/x'", "no file from a folder named \"image\""),
        ] {
            rig.offline(TEST, &format!("plugins.boards.programs.{line}")).failed(1, why);
        }
    });
}

#[test]
fn missing_program_is_reported_with_its_fix_at_install_and_until_it_is_there() {
    on(ANY, |rig| {
        rig.add_boards(&[]).configure("discovery.root = 'root'").flags.clear();
        let program = rig.path("sdk/boardctl");
        rig.configure(&format!("plugins.boards.programs.boardctl.path = {program:?}"));
        let problem = format!("the program {} is missing", program.display());
        let fix = "install it, or if it is elsewhere, set plugins.boards.programs.boardctl.path";
        let install = "plugin install boards.wasm --yes --config hostler.toml --plugin-dir plugins";
        let offline = rig.save_config().hostler(install).succeeded().stderr;
        let online = rig.start().hostler("plugin install boards.wasm --yes").succeeded().stderr;
        assert!(offline.contains("no daemon") && online.contains("boards is loaded"));
        let [list, doctor] = ["plugin list", "doctor --json"].map(|it| rig.hostler(it).stdout);
        for said in [offline, online, list, doctor] {
            assert!(said.matches(&problem).count() == 1 && said.contains(fix), "{said}");
        }

        // Bundled plugins lack their programs too, but this node has none of their hardware.
        let remedies = || {
            let missing = rig.plugins().into_iter().flat_map(|plugin| plugin.missing_programs);
            Vec::from_iter(missing.map(|program| program.remedy))
        };
        rig.put("sdk/boardctl", "#!/bin/sh", 0o644);
        assert_eq!(remedies(), [format!("run `chmod +x {}`", program.display())]);
        rig.put("sdk/boardctl", "#!/bin/sh", 0o755);
        assert_eq!(remedies(), [""; 0]);
    });
}

#[test]
fn program_that_only_a_reset_needs_is_no_warning_unless_resets_are_automatic() {
    for (automatic, level) in [(false, "note"), (true, "warning")] {
        on(ANY, |rig| {
            rig.put("root/sys/class/kfd/kfd/topology/generation_id", "1\n", 0o644);
            let program = rig.path("amd-smi");
            rig.configure(&format!("plugins.amd.programs.amd-smi.path = {program:?}"));
            rig.configure(&format!("discovery.root = 'root'\nhealth.auto-reset = {automatic}"));
            rig.flags.clear();
            let findings = rig.start().hostler("doctor --json").stdout;
            let findings: Vec<Value> = serde_json::from_str(&findings).unwrap();
            let is_about_it = |it: &&Value| it["text"].to_string().contains("amd-smi is missing");
            let levels = Vec::from_iter(findings.iter().filter(is_about_it).map(|it| &it["level"]));
            assert_eq!(levels, [level], "{findings:?}");
        });
    }
}

#[test]
fn program_and_its_children_are_killed_at_the_deadline() {
    on(ANY, |rig| {
        let pid = rig.path("pid");
        prepare(rig, &format!("sleep 600 & echo $! >{pid:?}; wait"));
        let report = run(rig.configure("plugins.boards.limits.wall-ms = 3000"), "", "diagnose", "");
        assert!(report["checks"][0]["problem"].to_string().contains("raise its limits.wall-ms"));
        until("the child is gone", || !is_alive(pid_in(rig, "pid")));
    });
}

#[test]
fn program_that_ends_is_not_outlived_or_held_up_by_its_children() {
    on(ANY, |rig| {
        let pid = rig.path("pid");
        prepare(rig, &format!("sleep 600 & echo $! >{pid:?}; echo too hot >&2; exit 3"));
        assert_eq!(answer(run(rig, "", "diagnose", "")), "diagnose ended with status 3: too hot");
        until("the child is gone", || !is_alive(pid_in(rig, "pid")));
    });
}

#[test]
fn program_that_never_stops_printing_is_killed() {
    on(ANY, |rig| {
        let flooded = answer(run(prepare(rig, "yes"), "", "diagnose", ""));
        assert!(flooded.ends_with("it printed over 1024 KiB, and was killed"), "{flooded}");
    });
}

#[test]
fn root_runs_no_program_that_others_could_replace() {
    if !has_root() {
        return;
    }
    on(ANY, |rig| {
        prepare(rig, ECHO);
        fs::rename(rig.path("sdk/boardctl"), rig.put("real/boardctl", "", 0o755)).unwrap();
        rig.put_link("sdk/boardctl", "../real/boardctl");
        let answer = || answer(run(rig, "", "diagnose", ""));
        assert_eq!(answer(), "installed diagnose");
        for place in ["real/boardctl", "real", "sdk"] {
            fs::set_permissions(rig.path(place), Permissions::from_mode(0o775)).unwrap();
            assert!(answer().contains(&format!("/{place}, so root will not use it")), "{place}");
            fs::set_permissions(rig.path(place), Permissions::from_mode(0o755)).unwrap();
        }
        chown(rig.path("real/boardctl"), Some(ALICE), None).unwrap();
        assert!(answer().contains("others can write to"));
    });
}

#[test]
fn simulated_node_never_runs_the_installed_program() {
    on(ANY, |rig| {
        prepare(rig, ECHO);
        let on = |node: &str| answer(run(rig, &format!("--simulate {node}"), "diagnose", ""));
        let fix = "has no `boardctl diagnose`; simulate a folder that has the program in its bin/";
        assert!(on("mixed").contains(fix));
        assert!(
            on("root --run-programs")
                .ends_with("a simulated node runs only the programs in its own bin/")
        );
        rig.put("root/bin/boardctl", "#!/bin/sh\necho \"simulated $*\"", 0o755);
        assert!(on("root").ends_with("is not run; if you trust it, add --run-programs"));
        assert_eq!(on("root --run-programs"), "simulated diagnose");
    });
}

#[test]
fn manifest_with_a_loose_command_is_refused() {
    on(ANY, |rig| {
        for (command, why) in [
            ("'boardctl'", "must start with an absolute path"),
            ("'/opt/{tool}'", "must start with an absolute path"),
            ("'/opt/tool', '--{option}'", "lets the plugin choose an option"),
            ("'/opt/tool', 'two words'", "must be one short word"),
            ("'/opt/tool', '{a}{b}'", "may have one blank"),
        ] {
            let request = format!("capabilities.run.x = [{command}]");
            rig.put("loose.wasm", unruly_as("loose", "1", &request), 0o644);
            rig.hostler("plugin inspect loose.wasm").failed(1, why);
        }
    });
}
