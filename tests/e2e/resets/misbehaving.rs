//! A plugin that goes wrong in a plan, a reset or a clean-up costs only the cards of that call.

use super::*;

const LIMITS: &str = "plugins.mender.limits = { wall-ms = 2000, step-ms = 2000 }";
const MISCHIEF: [(&str, &str); 5] = [
    ("panic", "it crashed"),
    ("spin", "did not answer within"),
    ("fail", "asked to fail"),
    ("huge", "plugin mender failed"),
    ("pry", "/etc/hostname"),
];

/// Starts the daemon again, with other settings for the plugin.
fn set(rig: &mut Rig, old: &mut String, new: String) {
    rig.reconfigure(old, &new).crash_and_restart();
    *old = new;
    rig.until("the plugin's cards are checked", |status| {
        let is_usable = |it: &hostler_api::Device| it.state == Some(DeviceState::Usable);
        status.devices.iter().any(|it| it.label == "card 2" && is_usable(it))
    });
}

#[test]
fn bad_plan_is_refused_and_takes_no_card_out_of_use() {
    on(ANY, |rig| {
        let mut settings = "plan = 'well'".to_owned();
        // The simulated GPUs belong to another plugin.
        add_mender(rig.configure(LIMITS), &settings).simulate("dgx1-v100").start();
        let stranger = rig.until("all are found", |s| s.devices.len() == 11).devices.remove(0).id;
        let lies = [
            (format!("plan = 'stranger', stranger = '{stranger}'"), "not among the other devices"),
            ("plan = 'stranger', stranger = 'card-0'".into(), "not among the other devices"),
            ("plan = 'crowd'".into(), "10000 companions"),
            (format!("services = '{}'", "x ".repeat(17)), "17 services"),
        ];
        let mischief = MISCHIEF.map(|(word, error)| (format!("plan = '{word}'"), error));
        for (new, error) in lies.into_iter().chain(mischief) {
            set(rig, &mut settings, new);
            rig.hostler("reset card-0").failed(1, error);
        }
        assert!(rig.status().devices.iter().all(|device| device.reset.is_none()));
        assert_eq!(steps(rig), 0);
    });
}

#[test]
fn bad_step_leaves_the_fault_standing() {
    on(ANY, |rig| {
        let mut settings = "reset = 'well'".to_owned();
        hang(start_mender(rig.configure(LIMITS), &settings), 0);
        for (word, error) in MISCHIEF {
            set(rig, &mut settings, format!("reset = '{word}'"));
            let ran = rig.hostler("reset 0");
            assert!(!ran.stderr.contains('\x1b') && ran.stderr.len() < 4096);
            ran.failed(1, error);
            assert_eq!(device(rig, 0).state, Some(DeviceState::Unhealthy), "{word}");
        }
        rig.hostler("run --device 1 -- true").succeeded();
    });
}

#[test]
fn bad_clean_up_withholds_the_leases_cards() {
    on(ANY, |rig| {
        let mut settings = "clean-up = 'well'".to_owned();
        start_mender(rig.configure(LIMITS), &settings);
        for (word, error) in MISCHIEF {
            set(rig, &mut settings, format!("clean-up = '{word}'"));
            rig.hostler("run --device 0 -- true").succeeded();
            let reason = becomes(rig, 0, Health::Unhealthy).reason.unwrap();
            assert!(reason.contains(error), "{reason}");
            rig.hostler("clear 0").succeeded();
        }
    });
}

#[test]
fn plugin_test_checks_the_plans_and_runs_no_step() {
    on(ANY, |rig| {
        add_mender(rig, "plan = 'pair', clean-up = 'well'");
        let test = "plugin test plugins/mender.wasm --simulate node";
        let ran = rig.offline(test, "").succeeded().printed(&["plan answers", "not tried reset"]);
        assert!(!ran.stdout.contains("resets card-") && !ran.stdout.contains("cleans "));
        rig.reconfigure("'pair'", "'crowd'")
            .offline(test, "")
            .failed(1, r#"failed "plan answers""#);
        let inspected = rig.hostler("plugin inspect plugins/mender.wasm").succeeded();
        inspected.printed(&["recovery", "lease-clean-up"]);
    });
}
