//! `hostler plugin test --scenario`, with plugins that are built already.

use hostler_api::Health;
use hostler_sandbox::BUNDLED;
use serde_json::json;

use crate::health::{device, xid};
use crate::rig::*;

fn play(rig: &Rig, plugin: &str, flags: &str, scenario: &str) -> Ran {
    let bundled = BUNDLED.iter().find(|(name, _)| *name == plugin);
    rig.put("plugin.wasm", bundled.map_or(UNRULY, |(_, bytes)| bytes), 0o644);
    rig.put("tests/s", scenario, 0o644);
    rig.offline(&format!("plugin test plugin.wasm --scenario tests/s {flags}"), "")
}

/// Plays three lines that give the unruly plugin a device and these settings, and then `scenario`.
fn unruly(rig: &Rig, settings: &str, scenario: &str) -> Ran {
    rig.put("node/sys/class/other/file", "", 0o644);
    let settings = format!("discover = 'devices', devices = [{{ id = 'own' }}], {settings}");
    let start =
        format!("# A comment\nnode ../node\nset plugins.unruly.settings = {{ {settings} }}");
    play(rig, "unruly", "", &format!("{start}\n{scenario}"))
}

#[track_caller]
fn fails(ran: Ran, texts: &[&str]) {
    ran.printed(texts).failed(1, "failed 1 of 1 scenario");
}

#[test]
fn scenario_reaches_the_verdicts_that_the_daemon_does() {
    on(ANY, |rig| {
        let mut scenario = "node dgx1-v100\n".to_owned();
        rig.start();
        for (index, code) in [(0, 79), (1, 13), (2, 48), (3, 63), (4, 119)] {
            xid(rig, index, code);
            let gpu = device(rig, index);
            let slot = gpu.pci.unwrap().replace(".0", "");
            scenario += &format!("log NVRM: Xid (PCI:{slot}): {code}, pid=1, name=app, it broke\n");
            scenario += &format!("wait 5s\nexpect device {index} {}", gpu.health);
            scenario.extend(gpu.remedy.map(|remedy| format!(" --remedy {remedy}")));
            scenario.extend(gpu.reason.map(|reason| format!(" --reason {reason:?}")));
            scenario.push('\n');
        }
        assert_eq!([0, 1].map(|at| device(rig, at).health), [Health::Unhealthy, Health::Healthy]);
        play(rig, "nvidia", "", &scenario).succeeded().printed(&["ok tests/s: 5 expectations"]);
    });
}

#[test]
fn unmet_expectation_names_its_line_and_shows_what_happened() {
    on(ANY, |rig| {
        let settings = "check = 'measure', readings.power = 70, steps = true";
        for (line, expected, actual) in [
            ("devices 2", "2 devices", "1: unruly 0"),
            ("device own degraded", "unruly 0 is degraded", "unruly 0 is healthy"),
            ("device own healthy --reason x", "unruly 0 is healthy, with \"x\"", "unruly 0 is"),
            ("reading own power 71", "power 71", "power 70"),
            ("event own fire", "an event with \"fire\"", "no event"),
            ("job a waiting", "job a is waiting", "job a is running: they are the lowest"),
            ("job a running --time 1h", "a time limit of 1h", "no time limit"),
            ("job a running --queue b", "in queue b", "in queue default"),
            ("job a running --variable A=1", "A=1", "no variables"),
            ("step clean-up own", "clean-up of unruly 0", "prepare of unruly 0"),
            ("no-other-steps", "no other steps", "prepare of unruly 0"),
            ("failure boom", "a failure with \"boom\"", "no failure"),
        ] {
            let ran = unruly(rig, settings, &format!("run a --device own\nexpect {line}"));
            let place = format!("FAILED tests/s:5: expect {line}\n");
            fails(ran, &[&place, &format!("expected: {expected}"), &format!("actual: {actual}")]);
        }
    });
}

#[test]
fn failed_call_or_denied_request_fails_a_scenario_that_does_not_expect_it() {
    on(ANY, |rig| {
        let job = "run a --device own\nend a\nexpect step clean-up own";
        let unclean = "expect device own unhealthy --remedy reset --reason 'not cleaned'";
        let ran = unruly(rig, "clean-up = 'panic'", &format!("{job}\n{unclean}"));
        fails(ran, &["tests/s:5: end a\n", "asked to panic in clean-up", "`expect failure TEXT`"]);
        let cleared = "expect failure 'asked to panic'\nclear own\nexpect device own healthy";
        unruly(rig, "clean-up = 'panic'", &format!("{job}\n{unclean}\n{cleared}")).succeeded();

        fails(unruly(rig, "check = 'run'", "expect devices 1"), &["was denied the program sh"]);
        let ran = unruly(rig, "place = 'twice'", "run a --device own\nexpect job a running");
        fails(ran, &["tests/s:4: run a", "plugin unruly failed in place: it chose device 0 twice"]);
    });
}

#[test]
fn jobs_are_placed_ranked_and_ended_on_the_scenarios_clock() {
    on(ANY, |rig| {
        let scenario = "set plugins.unruly.settings.order = 'newest'
            set health.interval = '1h'
            run long --gpus 8 --time 3h
            run older --user bob --gpus 8
            run newer --user carol --gpus 6
            run huge --gpus 9
            expect job huge refused --reason 'has 8'
            wait 2h59m59s
            expect job newer waiting
            wait 1s
            expect job long ended
            expect job newer running --on 0,1,2,3,4,5
            expect job older waiting";
        let report =
            play(rig, "unruly", "--simulate dgx1-v100 --json", scenario).succeeded().json();
        let played = &report["scenarios"][0];
        assert_eq!(json!([report["passed"], played["expectations"]]), json!([true, 5]));
    });
}

#[test]
fn card_is_reset_by_itself_once_its_job_has_ended_and_given_up_if_that_does_not_help() {
    on(ANY, |rig| {
        let scenario = "node hgx-h100
            set health.auto-reset = true
            set health.reset-limit = 1
            set health.interval = '30s'
            run a --device 0
            fault 0 remap
            wait 10m
            expect no-other-steps
            end a
            wait 30s
            expect step reset 0
            expect step program nvidia-smi --gpu-reset -i 0000:11:00.0
            expect device 0 healthy
            fault 0 remap
            wait 10m
            expect no-other-steps
            expect device 0 degraded --remedy repair --reason 'have not cured it'";
        play(rig, "nvidia", "", scenario).succeeded();
    });
}

#[test]
fn card_is_split_and_joined_step_by_step() {
    on(ANY, |rig| {
        let scenario = "node hgx-h100
            partition 0 2x3g.40gb
            expect step set-split gpu:0 true
            expect step create gpu:0 3g.40gb
            expect step create gpu:0 3g.40gb
            expect devices 10
            partition gpu:0 whole
            expect step remove gpu:0 3g.40gb
            expect step set-split gpu:0 false
            expect devices 8";
        play(rig, "nvidia", "", scenario).succeeded();
    });
}

#[test]
fn mistake_in_a_scenario_is_found_at_its_line() {
    on(ANY, |rig| {
        play(rig, "unruly", "", "node mixed\nwait 5s").failed(1, "tests/s expects nothing");
        play(rig, "unruly", "", "\nexpect dvices 1").failed(1, "tests/s:2: unrecognized command");
        fails(play(rig, "unruly", "", "expect devices 1"), &["no node is named"]);
        fails(play(rig, "unruly", "", "node none\nexpect devices 1"), &["tests/s:1\n", "none"]);
        let misspelt = "node mixed\nset health.intervall = '1s'\nexpect devices 1";
        fails(play(rig, "unruly", "", misspelt), &["tests/s, line 2: unknown key"]);
        for line in ["plugins.unrly.settings.a = 1", "queues.q.placement = 'unrly'"] {
            let ran = play(rig, "unruly", "", &format!("node mixed\nset {line}\nexpect devices 1"));
            fails(ran, &["tests/s:2\n", "no plugin unrly, only unruly"]);
        }
        for (line, problem) in [
            ("write /sys/../file x", "it leads out of the simulated /sys"),
            ("reset other", "the node has unruly 0 (own)"),
            ("reset own", "no plugin has a way to reset unruly 0"),
            ("end a", "no `run` line has named a job a"),
            ("write /etc/passwd x", "it is not under /sys or /proc"),
            ("wait 30d", "set health.interval"),
        ] {
            let ran = unruly(rig, "steps = false", &format!("{line}\nexpect devices 1"));
            fails(ran, &["tests/s:4", problem]);
        }
    });
}

#[test]
fn writes_and_ioctls_of_a_step_are_expected_in_their_order() {
    on(ANY, |rig| {
        rig.put("meddler.wasm", include_bytes!("../../plugins/dist/meddler.wasm"), 0o644);
        for (file, text) in [("dev", "240:0"), ("wipe", "")] {
            rig.put(&format!("node/sys/class/meddler/meddler0/{file}"), text, 0o644);
        }
        let expecting = |first: &str, second: &str| {
            let scenario = format!(
                "node node
                run a --device card0 --option 'do=write card0 wipe all;ioctl card0 ask 4'
                expect failure 'failed in prepare'
                expect step {first}
                expect step {second}"
            );
            rig.put("s", scenario, 0o644);
            rig.offline("plugin test meddler.wasm --scenario s", "")
        };
        let write = "write card0 wipe all";
        expecting(write, "ioctl card0 ask 07070707").succeeded();
        fails(expecting(write, "ioctl card0 ask 00"), &["actual: ioctl ask 07070707 on card 0"]);
        fails(expecting("ioctl card0 ask", write), &["s:5: ", "actual: no further step"]);
    });
}

#[test]
fn hardware_changes_at_its_reset_and_a_fault_evicts_a_job() {
    on(ANY, |rig| {
        let scenario = "node hgx-h100
            set health.evict = true
            run a --device 0
            log NVRM: Xid (PCI:0000:11:00): 13, pid=1, name=app, it broke
            expect event 0 'XID 13'
            expect job a running
            log NVRM: Xid (PCI:0000:11:00): 79, GPU has fallen off the bus.
            expect job a ended --reason 'XID 79'
            on-reset write /sys/bus/pci/devices/0000:11:00.0/current_link_width 4
            reset 0
            expect reading 0 pcie-lanes 4";
        play(rig, "nvidia", "", scenario).succeeded();
    });
}

/// Plays a scenario with the mender plugin, which has three cards.
fn mender(rig: &Rig, scenario: &str) -> Ran {
    rig.put("mender.wasm", include_bytes!("../../plugins/dist/mender.wasm"), 0o644);
    rig.put("node/sys/class/other/file", "", 0o644);
    rig.put("s", format!("node node\n{scenario}"), 0o644);
    rig.offline("plugin test mender.wasm --scenario s", "")
}

#[test]
fn option_or_policy_that_the_daemon_would_refuse_is_refused() {
    on(ANY, |rig| {
        let scenario = "node mi300x
            run a --option clock=low
            expect job a refused --reason 'no plugin takes the option clock'
            run b --placement first-fit
            expect job b refused --reason 'cannot choose the placement'
            run c --placement nearest --admin
            expect job c refused --reason 'is loaded'
            run d --placement spread
            expect job d running";
        play(rig, "amd", "", scenario).succeeded();
    });
}

#[test]
fn whole_lease_is_cleaned_in_one_step_whose_failure_withholds_all_its_devices() {
    on(ANY, |rig| {
        let scenario = "set plugins.mender.settings.clean-up = 'fail'
            run a --device 0,1
            end a
            expect step clean-up 0,1
            expect no-other-steps
            expect failure 'asked to fail'
            expect device 0 unhealthy
            expect device 1 unhealthy
            expect device 2 healthy";
        mender(rig, scenario).succeeded();
    });
}

#[test]
fn automatic_reset_keeps_its_companion_from_the_next_job() {
    on(ANY, |rig| {
        let scenario = "set health.auto-reset = true
            set plugins.mender.settings.plan = 'pair'
            run a --device 1
            log mender: card-0 has hung
            wait 1m
            run b --device 1
            end a
            expect job b waiting
            wait 1s
            expect step reset 0,1
            expect job b running";
        mender(rig, scenario).succeeded();
    });
}

#[test]
fn automatic_resets_keep_their_own_times_between_rare_checks() {
    on(ANY, |rig| {
        let scenario = "set health.auto-reset = true
            set health.interval = '1h'
            set discovery.interval = '1h'
            set plugins.mender.settings.reset = 'in-vain'
            log mender: card-0 has hung
            wait 1h10m
            expect step reset 0
            expect step reset 0
            expect step reset 0
            expect no-other-steps
            expect device 0 unhealthy --remedy repair";
        mender(rig, scenario).succeeded();
    });
}
