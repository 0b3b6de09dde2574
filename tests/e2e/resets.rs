//! `hostler reset`, with a plugin whose cards fail and heal on request.

mod automatic;
mod clean_up;
mod misbehaving;
mod neighbours;
mod stuck;

use std::fs;

use hostler_api::{DeviceState, Health, Obstacle, Reset, ResetStage};
use rustix::process::Signal;

use crate::health::{becomes, check_often, device, events};
use crate::rig::*;

const MENDER: &[u8] = include_bytes!("../plugins/dist/mender.wasm");
/// While it exists, the plugin's reset goes on. A restart replaces it with the node's own.
const HOLD: &str = "state/sim/sys/class/mender/hold";

/// A node with nothing but the plugin's three cards.
pub fn add_mender<'a>(rig: &'a mut Rig, settings: &str) -> &'a mut Rig {
    rig.put("node/sys/class/mender/version", "1", 0o644);
    check_often(rig).simulate("node").add_plugin("mender.wasm", MENDER);
    rig.configure("plugins.mender.grant = ['nodes', 'kernel-log']");
    rig.configure(&format!("plugins.mender.settings = {{ {settings} }}"))
}

fn until_usable(rig: &Rig) {
    rig.until("every card is usable", |status| {
        status.devices.len() == 3
            && status.devices.iter().all(|it| it.state == Some(DeviceState::Usable))
    });
}

fn start_mender<'a>(rig: &'a mut Rig, settings: &str) -> &'a mut Rig {
    until_usable(add_mender(rig, settings).start());
    rig
}

fn hang(rig: &Rig, card: usize) {
    rig.hostler(&format!("sim log 'mender: card-{card} has hung'")).succeeded();
}

/// The daemon's children whose command line has this word.
fn workers(rig: &Rig, word: &str) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{}/task", rig.daemon_pid())).unwrap().flatten();
    let children = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    let children = Vec::from_iter(children).join(" ");
    let has_word = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.contains(word))
    };
    children.split_whitespace().map(|pid| pid.parse().unwrap()).filter(has_word).collect()
}

/// How many steps the plugin has begun.
fn steps(rig: &Rig) -> usize {
    rig.log().matches("resets card-").count()
}

#[track_caller]
fn reset_when(rig: &Rig, wanted: impl Fn(&Reset) -> bool) -> Reset {
    until("the reset is as expected", || {
        let resets: Vec<Reset> =
            serde_json::from_value(rig.http("GET", "/v1/resets", "").1).ok()?;
        resets.into_iter().find(&wanted)
    })
}

#[track_caller]
fn waits_for(rig: &Rig, text: &str) {
    reset_when(rig, |it| it.waits_for.as_ref().is_some_and(|what| what.contains(text)));
}

#[track_caller]
fn reaches(rig: &Rig, stage: ResetStage) -> Reset {
    reset_when(rig, |it| it.stage == Some(stage))
}

#[test]
fn reset_ends_the_fault_of_that_card_alone() {
    on(ANY, |rig| {
        start_mender(rig, "");
        [0, 2].into_iter().for_each(|card| hang(rig, card));
        rig.until("a plugin can reset it", |s| s.devices[0].resetter.as_deref() == Some("mender"));
        assert_eq!(device(rig, 0).advice().unwrap(), "reset it: hostler reset card-0");

        let ran = rig.hostler("reset 0 --json").succeeded();
        assert_eq!(ran.json()["stage"], "done");
        assert!(ran.stderr.contains("card 0 is healthy"), "{ran:?}");
        rig.logged("resets card-0 gently");
        rig.hostler("run --device 0 --no-wait -- true").succeeded();
        assert_eq!(device(rig, 2).health, Health::Unhealthy);
        let told = Vec::from_iter(events(rig, "--device 0").into_iter().map(|it| it.text));
        let told = told.join("\n");
        assert!(told.contains("being reset\ncard 0 is healthy\ncard 0 has been reset"), "{told}");
        rig.scrape().has(&[("device_resets_total trigger=operator outcome=done", 1.0)]);
    });
}

#[test]
fn step_that_succeeds_in_vain_ends_no_fault() {
    on(ANY, |rig| {
        hang(start_mender(rig, "reset = 'in-vain'"), 0);
        rig.hostler("reset 0").failed(1, "it still has a fault: it hung");
        assert_eq!(device(rig, 0).state, Some(DeviceState::Unhealthy));
    });
}

#[test]
fn reset_waits_for_a_companions_lease_and_goes_before_the_queue() {
    on(ANY, |rig| {
        let mut holder = start_mender(rig, "plan = 'pair'").run("--device 1");
        let earlier = rig.submit("--device 1");
        let mut command = Job::spawn(rig.shell(None, "hostler reset 0"));
        command.await_stderr("will reset card 0 and card 1");
        command.await_stderr("waiting for lease 1 (");
        let later = rig.submit("--device 0");
        let lease = rig.lease_when(&later, |it| it.obstacle == Some(Obstacle::Reset));
        assert!(lease.reason.contains("card 0 is about to be reset"));
        assert!(rig.status_text().contains("about to be reset, which waits for lease 1"));
        rig.hostler("run --device 2 --no-wait -- true").succeeded();
        assert_eq!(steps(rig), 0);

        rig.put(HOLD, "", 0o644);
        holder.kill();
        rig.logged("resets card-0+card-1");
        assert!(rig.lease_of(&earlier).devices.is_empty());
        rig.hostler("reset --cancel 1").failed(1, "cannot be stopped");
        fs::remove_file(rig.path(HOLD)).unwrap();
        assert!(command.ended().success());
        drop([earlier.started(), later.started()]);
    });
}

#[test]
fn card_that_becomes_a_companion_during_the_wait_is_shown_and_waited_for() {
    on(ANY, |rig| {
        start_mender(rig, "plan = 'alone'");
        let [mut first, mut second] = [0, 1].map(|card| rig.run(&format!("--device {card}")));
        rig.hostler("reset 0 --no-wait").succeeded();
        rig.reconfigure("'alone'", "'pair'").crash_and_restart();
        first.kill();
        waits_for(rig, "lease 2");
        assert_eq!((reaches(rig, ResetStage::Waiting).companions.len(), steps(rig)), (1, 0));
        second.kill();
        reaches(rig, ResetStage::Done);
        rig.logged("resets card-0+card-1");
    });
}

#[test]
fn card_is_not_judged_in_its_reset_nor_by_what_that_logs_and_the_others_are() {
    on(ANY, |rig| {
        start_mender(rig, "").put(HOLD, "", 0o644);
        rig.hostler("reset 0 --no-wait").succeeded();
        until("the step has begun", || steps(rig) == 1);
        rig.put(HOLD, "card-0", 0o644);
        [0, 1].into_iter().for_each(|card| hang(rig, card));
        becomes(rig, 1, Health::Unhealthy);
        assert_eq!(device(rig, 0).state, Some(DeviceState::Resetting));

        fs::remove_file(rig.path(HOLD)).unwrap();
        reaches(rig, ResetStage::Done);
        assert_eq!(device(rig, 0).health, Health::Healthy);
        hang(rig, 0);
        becomes(rig, 0, Health::Unhealthy);
    });
}

#[test]
fn crash_in_the_middle_leaves_the_cards_out_of_use_and_the_next_daemon_finishes() {
    on(ANY, |rig| {
        rig.put("node/sys/class/mender/hold", "", 0o644);
        hang(start_mender(rig, "plan = 'pair'"), 0);
        let mut command = Job::spawn(rig.shell(None, "hostler reset 0"));
        command.await_stderr("resetting card 0");
        until("the step has begun", || steps(rig) == 1);
        rig.crash_and_restart();
        assert_eq!(device(rig, 1).state, Some(DeviceState::Resetting));
        until("the step is repeated", || steps(rig) == 2);
        fs::remove_file(rig.path(HOLD)).unwrap();
        assert!(command.ended().success());
        until_usable(rig);
    });
}

#[test]
fn reset_that_a_reboot_interrupted_is_not_repeated() {
    on(V2, |rig| {
        rig.put("node/sys/class/mender/hold", "", 0o644);
        start_mender(rig, "").hostler("reset 0 --no-wait").succeeded();
        until("the step has begun", || steps(rig) == 1);
        rig.stop(Signal::KILL);
        until_usable(rig.reboot().start());
        assert!(reaches(rig, ResetStage::Failed).error.unwrap().contains("rebooted"));
        assert_eq!(steps(rig), 1);
    });
}

#[test]
fn reset_is_refused_with_a_reason() {
    on(ANY, |rig| {
        start_mender(rig, "plan = 'none'");
        rig.hostler("reset 7").failed(1, "7");
        rig.hostler("reset 0").failed(1, "no plugin has a way to; reset it yourself");
        rig.hostler("maintenance begin").succeeded();
        rig.hostler("reset 0").failed(1, "end the maintenance first");
    });
}

#[test]
fn only_an_admin_orders_or_cancels_a_reset() {
    on(V2, |rig| {
        let _job = start_mender(rig, "").run("--device 0");
        rig.hostler_as(ALICE, "reset 0").failed(1, "only root or the admin group");
        rig.hostler("reset 0 --no-wait").succeeded();
        rig.hostler_as(ALICE, "reset --cancel 0").failed(1, "only root or the admin group");
    });
}
