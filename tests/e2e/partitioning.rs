//! Layouts and parts on demand, with the bundled plugins on simulated nodes.

mod mishaps;

use std::fs;

use hostler_api::{Card, CardState, Obstacle};

use crate::kubernetes::{healthy, kubelet};
use crate::rig::*;

const SMALL: &str = "--resource nvidia.com/mig-1g.10gb=1";

pub fn card(rig: &Rig, name: &str) -> Card {
    let (code, card) = rig.http("GET", &format!("/v1/devices/{name}/layout"), "");
    assert_eq!(code, 200, "{card}");
    serde_json::from_value(card).unwrap()
}

/// Like `3g.40gb@4`, for each part.
pub fn sites(card: &Card) -> Vec<String> {
    card.parts.iter().map(|part| format!("{}@{}", part.profile, part.start)).collect()
}

#[track_caller]
pub fn until_card(rig: &Rig, name: &str, reached: impl Fn(&Card) -> bool) -> Card {
    until("the card is as wanted", || Some(card(rig, name)).filter(&reached))
}

#[test]
fn layout_is_made_and_its_parts_are_leased_and_guarded() {
    on(ENFORCING, |rig| {
        rig.simulate("hgx-h100").configure("containers.spec-dir = 'cdi'").start();
        let neighbour = rig.run("--device 1");
        rig.hostler("partition").succeeded().printed(&["whole - ready", "3g.40gb"]);
        rig.hostler_as(ALICE, "partition 0 7g.80gb").failed(1, "only root or the admin group");
        rig.hostler("partition 0 3g.40gb,2x1g.10gb")
            .succeeded()
            .printed(&["3g.40gb,2x1g.10gb ready"]);

        let job = rig.run("--resource nvidia.com/mig-3g.40gb=1");
        let parts = rig.status().devices.into_iter().filter(|it| it.parent.is_some());
        let own = |it: hostler_api::Device| (it.id, it.nodes.last().unwrap().path.clone());
        let (ids, nodes): (Vec<_>, Vec<_>) = parts.map(own).unzip();
        let leased = ids.iter().position(|id| rig.lease_of(&job).devices.contains(id)).unwrap();
        assert_eq!((job.opens(&nodes), neighbour.opens(&nodes)), (vec![leased], vec![]));
        assert_eq!(ids.len(), 3);
        until("the CDI specs have the parts", || {
            let files = fs::read_dir(rig.path("cdi")).unwrap().flatten();
            let specs: String = files.filter_map(|it| fs::read_to_string(it.path()).ok()).collect();
            ids.iter().all(|id| specs.contains(id.as_str()))
        });

        rig.hostler("drain 0").succeeded();
        rig.hostler(&format!("run {SMALL} -- true")).failed(125, "drained");
    });
}

#[test]
fn layout_that_cannot_be_had_is_refused_and_changes_nothing() {
    on(ANY, |rig| {
        rig.simulate("hgx-h100").configure("devices.exclude = [1]").start();
        for (arguments, why) in [
            ("0 4g.40gb,2x2g.20gb", "do not fit together, because 4g.40gb takes 4 from slot 0"),
            ("0 9g", "it has no profile 9g, only"),
            ("0 0x1g.10gb", "the count in \"0x1g.10gb\" is not 1 to 64"),
            ("1 7g.80gb", "[devices] in the configuration leaves it out"),
            ("99 whole", "no device has the id"),
        ] {
            rig.hostler(&format!("partition {arguments}")).failed(1, why);
        }
        let cards = rig.hostler("partition --json").json();
        assert!(
            cards
                .as_array()
                .unwrap()
                .iter()
                .all(|it| it["split"] == false && it["layout"].is_null())
        );
    });
}

#[test]
fn new_layout_keeps_matching_parts_and_waits_for_the_job_in_its_way() {
    on(ANY, |rig| {
        rig.simulate("hgx-h100").start().hostler("partition 0 3g.40gb,1g.10gb").succeeded();
        let stays = rig.run("--resource nvidia.com/mig-3g.40gb=1");
        let mut goes = rig.run(SMALL);
        let before = card(rig, "0");

        rig.hostler("partition 0 3g.40gb,2g.20gb --no-wait").succeeded();
        let waiting = until_card(rig, "0", |it| it.state == CardState::Waiting);
        let lease = rig.lease_of(&goes);
        assert_eq!(
            waiting.reason.unwrap(),
            format!("lease {} ({}) must end first", lease.id, lease.user)
        );
        assert_eq!(sites(&card(rig, "0")), sites(&before));
        // The old part goes to nobody else in between.
        let next = rig.submit(SMALL);
        goes.kill();
        let after = until_card(rig, "0", |it| it.state == CardState::Ready);
        assert!(rig.lease_of(&next).devices.is_empty());
        let large = after.parts.iter().find(|it| it.profile == "3g.40gb").unwrap();
        assert_eq!((after.parts.len(), &large.leases[..]), (2, &[rig.lease_of(&stays).id][..]));
    });
}

#[test]
fn layout_comes_back_after_a_reboot_and_a_reset_until_it_is_forgotten() {
    on(ENFORCING, |rig| {
        rig.simulate("hgx-h100").start().hostler("partition 0 2x3g.40gb").succeeded();
        let made = |rig: &Rig| rig.log().matches("is repartitioned: make 3g.40gb").count();
        rig.reboot().crash_and_restart();
        until("the parts are made again", || made(rig) == 4);
        until_card(rig, "0", |it| it.state == CardState::Ready && it.parts.len() == 2);
        rig.hostler("reset 0").succeeded();
        until("the parts are made once more", || made(rig) == 6);

        rig.hostler("partition 0 --forget").succeeded().printed(&["3g.40gb,3g.40gb -"]);
        rig.boot_as("0b5e55ed-0000-4000-8000-000000000003").crash_and_restart();
        assert_eq!((card(rig, "0").layout, sites(&card(rig, "0"))), (None, vec![]));
    });
}

#[test]
fn amd_card_changes_its_mode_and_keeps_its_drain() {
    on(ANY, |rig| {
        rig.simulate("mi300x").configure("partitioning.on-demand = ['gpu']").start();
        assert!(!card(rig, "0").on_demand);
        let (whole, count) = (card(rig, "0"), rig.status().devices.len());
        let (id, pci) = (whole.id.as_str(), whole.pci.as_deref().unwrap());
        let drained = || rig.status().devices.iter().filter(|it| it.drain.is_some()).count();
        rig.hostler(&format!("drain {id}")).succeeded();
        rig.hostler(&format!("partition {id} cpx")).succeeded();
        assert_eq!((rig.status().devices.len(), drained()), (count + 7, 8));
        rig.hostler(&format!("undrain {pci}")).succeeded();
        rig.hostler(&format!("partition {pci} dpx")).succeeded();
        assert_eq!((rig.status().devices.len(), drained()), (count + 1, 0));
        rig.hostler(&format!("drain {pci}")).succeeded();
        rig.hostler(&format!("partition {id} whole")).succeeded();
        assert_eq!((rig.status().devices.len(), drained()), (count, 1));
    });
}

#[test]
fn card_is_split_for_requests_and_joined_when_it_is_wanted_whole() {
    on(ANY, |rig| {
        rig.simulate("hgx-h100").start();
        rig.hostler(&format!("run {SMALL} -- true")).failed(125, "has no nvidia.com/mig-1g.10gb");
        rig.configure("partitioning.on-demand = [0]").crash_and_restart();

        let mut jobs = [rig.run(SMALL), rig.run("--gpu-memory 30G")];
        until_card(rig, "0", |it| sites(it) == ["3g.40gb@0", "1g.10gb@6"]);
        let mut whole = rig.submit("--gpus 8 --linked");
        let waiting = rig.lease_of(&whole);
        assert!(waiting.reason.ends_with("a card has to be repartitioned for it"), "{waiting:?}");
        let later = rig.submit(SMALL);
        rig.crash_and_restart();
        jobs.iter_mut().for_each(Job::kill);
        rig.lease_when(&whole, |it| it.devices.len() == 8);
        assert_eq!(rig.lease_of(&later).obstacle, Some(Obstacle::Leases));
        whole.kill();
        rig.lease_when(&later, |it| it.devices.len() == 1);
        until_card(rig, "0", |it| sites(it) == ["1g.10gb@6"]);
    });
}

#[test]
fn cluster_managers_card_and_a_drained_one_are_not_split_for_requests() {
    on(ANY, |rig| {
        rig.simulate("hgx-h100")
            .configure("partitioning.on-demand = [0, 1, 2]\nyarn.devices = [0]");
        rig.start().hostler("drain 1").succeeded();
        let _job = rig.run(SMALL);
        until("only card 2 is split", || {
            ["0", "1", "2"].map(|it| card(rig, it).split) == [false, false, true]
        });
    });
}

#[test]
fn kubelet_is_offered_the_parts_of_a_layout_in_place_of_their_card() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "");
        rig.simulate("hgx-h100").start();
        healthy(&kubelet, "nvidia.com/gpu", 8);
        rig.hostler("partition 0 2x3g.40gb").succeeded();
        healthy(&kubelet, "nvidia.com/gpu", 7);
        let parts = healthy(&kubelet, "nvidia.com/mig-3g.40gb", 2);
        kubelet.allocate("nvidia.com/mig-3g.40gb", &parts[..1]).unwrap();
        rig.hostler("partition 0 whole --no-wait").succeeded();
        until_card(rig, "0", |card| card.state == CardState::Waiting);
    });
}

#[test]
fn submitted_jobs_get_parts_on_demand() {
    on(ANY, |rig| {
        rig.simulate("hgx-h100").configure("partitioning.on-demand = [0]").share_folders().start();
        let array = rig.batch("--gpu-memory 15G --array 0-5 -- true");
        rig.hostler(&format!("wait {array}")).succeeded();
        let card = until_card(rig, "0", |it| it.state == CardState::Ready);
        assert!(card.split && card.parts.iter().all(|it| it.profile == "1g.20gb"), "{card:?}");
    });
}

#[test]
fn parts_count_towards_a_limit_on_gpus_even_after_a_restart() {
    on(ANY, |rig| {
        let lines = "partitioning.on-demand = [0, 1]\nqueues.default.per-user.gpu = 1";
        rig.simulate("hgx-h100").configure(lines).start();
        rig.hostler("run --gpus 2 --gpu-memory 70G -- true").failed(125, "allows each user 1 GPU");
        let _job = rig.run("--gpu-memory 70G");
        rig.crash_and_restart();
        let more = rig.submit(SMALL);
        rig.lease_when(&more, |it| it.reason.contains("allows each user 1 GPU"));
    });
}

#[test]
fn part_that_is_removed_is_not_taken_for_one_that_has_failed() {
    on(ANY, |rig| {
        rig.simulate("hgx-h100").configure("health.interval = '20ms'").start();
        for layout in ["7x1g.10gb", "7g.80gb", "7x1g.10gb", "whole"] {
            rig.hostler(&format!("partition 0 {layout} --no-wait")).succeeded();
            until_card(rig, "0", |it| it.state == CardState::Ready);
        }
        assert!(!rig.log().contains("is unhealthy"), "{}", rig.log());
    });
}

#[test]
fn fence_keeps_a_new_part_for_its_user() {
    on(NEW_V2, |rig| {
        rig.own_root().simulate("hgx-h100").configure("partitioning.on-demand = [0]").start();
        let (alice, bob) = (rig.login(Some(ALICE)), rig.login(Some(BOB)));
        let jobs = [ALICE, BOB].map(|user| rig.run_as(user, SMALL).started());
        let nodes = jobs.each_ref().map(|job| {
            let ids = rig.lease_of(job).devices;
            let part = rig.status().devices.into_iter().find(|it| ids.contains(&it.id)).unwrap();
            part.nodes.last().unwrap().path.clone()
        });
        assert_eq!([alice.opens(&nodes), bob.opens(&nodes)], [[0], [1]]);
        assert_eq!(jobs.each_ref().map(|job| job.opens(&nodes)), [[0], [1]]);
    });
}
