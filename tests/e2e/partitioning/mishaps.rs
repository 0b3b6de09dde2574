//! Crashes in the middle of a change, parts that others made, and a plugin that misbehaves.

use std::fs;

use hostler_api::{CardState, Obstacle};
use rustix::process::Signal;

use super::{card, sites, until_card};
use crate::rig::*;

const SLICER: &[u8] = include_bytes!("../../plugins/dist/slicer.wasm");

/// The card is a folder with a file for its mode and for each part. At the point that `stop-at`
/// names, the program waits to be cut short.
const SLICECTL: &str = r#"
point() {
    [ "$(cat ../stop-at 2>/dev/null)" = "$1" ] || return 0
    mv ../stop-at ../stopped
    while [ -e ../stopped ]; do sleep 0.05; done
    exit 1
}
if [ "$1" = show ]; then
    for file in *; do
        if [ "$file" = split ]; then echo split; elif [ -e "$file" ]; then echo "$file $(cat "$file")"; fi
    done
    exit 0
fi
echo "$1 $2" >> ../steps
[ ! -e ../refuse ] || { echo "the card refuses" >&2; exit 1; }
[ ! -e "../refuse-$1" ] || { echo "the card refuses" >&2; exit 1; }
point "before $1"
case $1 in
    split) touch split ;;
    join) rm -f split ;;
    create) echo begun > "$2"; point "amid create"; echo made > "$2" ;;
    remove) echo begun > "$2"; point "amid remove"; rm -f "$2" ;;
esac
point "after $1"
"#;

fn install(rig: &mut Rig) -> &mut Rig {
    rig.put("root/sys/class/other/file", "", 0o644);
    rig.put("root/dev/kmsg", "", 0o644);
    fs::create_dir(rig.path("card")).unwrap();
    let script = format!("#!/bin/sh\ncd {:?} || exit 1{SLICECTL}", rig.path("card"));
    let program = rig.put("sdk/slicectl", script, 0o755);
    rig.flags.clear();
    rig.add_plugin("slicer.wasm", SLICER).configure(&format!(
        "discovery.root = 'root'\nplugins.slicer.grant = ['run']\n\
         plugins.slicer.programs.slicectl.path = {program:?}"
    ))
}

fn start(rig: &mut Rig) {
    rig.start().until("the card is found", |status| !status.devices.is_empty());
}

/// The files of the card, each with what it holds.
fn hardware(rig: &Rig) -> String {
    let entry = |it: std::io::Result<fs::DirEntry>| {
        let it = it.unwrap();
        format!(
            "{} {}",
            it.file_name().display(),
            fs::read_to_string(it.path()).unwrap_or_default()
        )
    };
    let mut files = Vec::from_iter(fs::read_dir(rig.path("card")).unwrap().map(entry));
    files.sort();
    Vec::from_iter(files.iter().map(|it| it.trim())).join(", ")
}

fn kill_once_stopped(rig: &mut Rig) {
    until("the step is reached", || rig.path("stopped").exists());
    rig.stop(Signal::KILL);
    fs::remove_file(rig.path("stopped")).unwrap();
}

#[test]
fn layout_is_finished_wherever_the_daemon_dies() {
    on(ANY, |rig| {
        start(install(rig));
        for (there, back) in [
            ("before split", "before remove"),
            ("after split", "amid remove"),
            ("before create", "after remove"),
            ("amid create", "before join"),
            ("after create", "after join"),
        ] {
            let halves = "half-0 made, half-2 made, split";
            for (point, layout, result) in [(there, "2xhalf", halves), (back, "whole", "")] {
                rig.put("stop-at", point, 0o644);
                rig.hostler(&format!("partition card {layout} --no-wait")).succeeded();
                kill_once_stopped(rig);
                start(rig);
                until(point, || hardware(rig) == result);
                let card = until_card(rig, "card", |it| it.state == CardState::Ready);
                assert!(card.parts.iter().all(|part| part.own), "{point}: {card:?}");
            }
        }
    });
}

#[test]
fn waiter_gets_one_part_wherever_the_daemon_dies() {
    on(ANY, |rig| {
        start(install(rig).configure("partitioning.on-demand = ['card']"));
        for point in ["after split", "before create", "amid create", "after create"] {
            rig.put("stop-at", point, 0o644);
            let job = rig.submit("--resource example.com/half=1");
            kill_once_stopped(rig);
            start(rig);
            let lease = rig.lease_when(&job, |it| !it.devices.is_empty());
            assert_eq!(hardware(rig), format!("{} made, split", lease.devices[0]), "{point}");
            drop(job);
            rig.hostler("run --resource card=1 -- true").succeeded();
            assert_eq!(hardware(rig), "", "{point}");
        }
    });
}

#[test]
fn half_made_part_of_a_waiter_that_has_gone_is_cleared_away() {
    on(ANY, |rig| {
        start(install(rig).configure("partitioning.on-demand = ['card']"));
        rig.put("stop-at", "amid create", 0o644);
        let mut job = rig.submit("--resource example.com/half=1");
        kill_once_stopped(rig);
        job.kill();
        job.ended();
        assert_eq!(hardware(rig), "half-2 begun, split");
        start(rig);
        until("the card is whole", || hardware(rig).is_empty());
    });
}

#[test]
fn part_that_somebody_else_made_is_left_alone() {
    on(ANY, |rig| {
        install(rig).configure("partitioning.on-demand = ['card']");
        rig.put("card/split", "", 0o644);
        rig.put("card/quarter-3", "made", 0o644);
        start(rig);
        rig.hostler("run --resource example.com/half=1 -- true").succeeded();
        rig.hostler("run --resource card=1 -- true").failed(125, "it is split");
        rig.hostler("partition card whole").failed(1, "Hostler did not make quarter at slot 3");
        rig.hostler("partition card 2xquarter").succeeded();
        assert_eq!(hardware(rig), "quarter-2 made, quarter-3 made, split");
        assert_eq!(Vec::from_iter(card(rig, "card").parts.iter().map(|it| it.own)), [true, false]);
    });
}

#[test]
fn card_that_refuses_a_change_serves_others_and_is_tried_again() {
    on(ANY, |rig| {
        start(install(rig).configure("partitioning.on-demand = ['card']"));
        rig.put("refuse", "", 0o644);
        let job = rig.submit("--resource example.com/half=1");
        let lease = rig.lease_when(&job, |it| it.reason.contains("the card refuses"));
        assert_eq!(lease.obstacle, Some(Obstacle::Partitioning));
        rig.hostler("run --resource card=1 -- true").succeeded();
        fs::remove_file(rig.path("refuse")).unwrap();
        rig.lease_when(&job, |it| !it.devices.is_empty());
    });
}

#[test]
fn card_that_is_split_but_makes_no_part_is_joined_for_a_later_request() {
    on(ANY, |rig| {
        start(install(rig).configure("partitioning.on-demand = ['card']"));
        rig.put("refuse-create", "", 0o644);
        let job = rig.submit("--resource example.com/half=1");
        rig.lease_when(&job, |it| it.reason.contains("the card refuses"));
        assert_eq!(hardware(rig), "split");
        rig.hostler("run --resource card=1 --wait 20s -- true").succeeded();
    });
}

#[test]
fn part_that_somebody_begins_while_a_layout_waits_is_not_taken_over() {
    on(ANY, |rig| {
        start(install(rig).configure("discovery.interval = '1h'"));
        rig.hostler("partition card half").succeeded();
        let mut job = rig.run("--resource example.com/half=1");
        rig.hostler("partition card 4xquarter --no-wait").succeeded();
        rig.until_noted("must end first");
        rig.put("card/quarter-3", "begun", 0o644);
        job.kill();
        rig.until_noted("Hostler did not make quarter at slot 3");
        assert_eq!(hardware(rig), "half-0 made, quarter-3 begun, split");
    });
}

#[test]
fn step_that_misbehaves_fails_the_layout_and_leaves_the_card_in_use() {
    for (how, why) in [
        ("nothing", "its plugin reports success, but the card does not show it"),
        ("panic", "asked to panic in step"),
        ("spin", "cannot split the card: plugin slicer"),
        ("write", "reset"),
    ] {
        on(ANY, |rig| {
            install(rig).configure(&format!("plugins.slicer.settings.step = '{how}'"));
            start(rig.configure("plugins.slicer.limits.step-ms = 2000"));
            rig.hostler("partition card half").failed(1, why);
            rig.until_noted("card 0 does not have its layout half yet");
            rig.hostler("partition card --forget").succeeded();
            rig.hostler("run --resource card=1 -- true").succeeded();
            assert_eq!(sites(&card(rig, "card")), [""; 0]);
        });
    }
}

#[test]
fn plugin_test_finds_a_false_description_and_changes_no_card() {
    on(ANY, |rig| {
        install(rig);
        let test = |how: &str| {
            let lines = format!(
                "plugins.slicer.settings.describe = '{how}'\nplugins.slicer.limits.wall-ms = 3000"
            );
            rig.offline("plugin test plugins/slicer.wasm", &lines)
        };
        test("").succeeded().printed(&["describe answers", "this check changes no card"]);
        for (how, flaw) in [
            ("slots", "it has 65 slots"),
            ("many", "65 profiles"),
            ("beyond", "the profile half does not fit the slots"),
            ("name", "is not a profile's name"),
            ("overlap", "quarter at slot 1 overlaps another part"),
            ("misplaced", "its profiles do not allow half at slot 1"),
            ("itself", "has a device whose id is invalid or taken"),
            ("phantom", "only `describe` has a"),
            ("panic", "asked to panic in describe"),
            ("spin", "describe"),
        ] {
            let ran = test(how).printed(&[flaw]);
            assert!(ran.code == Some(1) && !ran.stdout.contains('\x1b'), "{how}: {ran:?}");
        }
        assert!(!rig.path("steps").exists());
    });
}
