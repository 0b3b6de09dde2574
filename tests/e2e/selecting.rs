//! Selectors, labels, placement policies and `hostler place`.

use hostler_api::Placement;
use hostler_core::LeaseState;

use crate::rig::*;

/// The indexes that a request would get.
fn placed(rig: &Rig, flags: &str) -> Vec<u32> {
    let json = rig.hostler(&format!("place --json {flags}")).succeeded().stdout;
    let Placement { devices: ids, .. } = serde_json::from_str(&json).unwrap();
    rig.status().devices.iter().filter(|it| ids.contains(&it.id)).map(|it| it.index).collect()
}

#[test]
fn place_shows_the_choice_that_run_then_makes() {
    on(ANY, |rig| {
        let _holder = rig.start().run("--device 0,6");
        let shown = rig.hostler("place --gpus 2").succeeded().stdout;
        assert_eq!(rig.status().leases.len(), 1);
        let lease = rig.lease_of(&rig.run("--gpus 2"));
        assert!(lease.devices.iter().all(|id| shown.contains(id.as_str())), "{shown}");
        assert!(shown.ends_with(&format!("{}\n", lease.reason)), "{shown}");
        assert_eq!(placed(rig, "--gpus 2 --among 0,1,2"), [1, 2]);
        rig.hostler("place --gpus 8").failed(1, "too few are free");
    });
}

#[test]
fn model_and_memory_select_gpus_and_leave_the_nic_alone() {
    on(ANY, |rig| {
        rig.simulate("mixed").start();
        let models = |flags: &str| {
            let ids = rig.lease_of(&rig.run(flags)).devices;
            let all = rig.status().devices.into_iter();
            Vec::from_iter(
                all.filter(|it| ids.contains(&it.id) && it.class == "gpu").map(|it| it.model),
            )
        };
        assert_eq!(models("--gpus 1 --model t4 --resource nic=1"), ["Tesla T4"]);
        assert_eq!(models("--gpus 1 --model l40s,h200"), ["NVIDIA L40S"]);
        assert_eq!(models("--resource nvidia.com/gpu=1 --min-memory 46GiB"), ["NVIDIA RTX A6000"]);
        rig.hostler("run --gpus 1 --model a100 -- true").failed(125, "of model Tesla T4");
        rig.hostler("run --gpus 1 --min-memory 40 -- true").failed(2, "a size with its unit");
    });
}

#[test]
fn hard_requirement_waits_for_a_set_that_meets_it_whatever_the_policy() {
    on(ANY, |rig| {
        rig.configure("scheduling.placement = 'first-fit'").start();
        assert_eq!(placed(rig, "--gpus 2 --linked --among 0,5,6"), [5, 6]);
        assert_eq!(placed(rig, "--gpus 2 --same-numa --placement spread --among 0,4,7"), [4, 7]);
        rig.hostler("run --gpus 5 --nvlink -- true").failed(125, "a direct link between every two");

        let (one, _other) = (rig.run("--device 5"), rig.run("--device 1"));
        let job = rig.submit("--gpus 4 --linked");
        job.await_stderr("waits for 4 GPUs (all linked)");
        drop(one);
        let ids = Vec::from_iter(rig.status().devices[4..].iter().map(|it| it.id.to_string()));
        assert_eq!(job.ask("echo $HOSTLER_DEVICES"), ids.join(","));
    });
}

#[test]
fn attribute_selects_gpus_and_a_refusal_says_what_the_node_has() {
    on(ANY, |rig| {
        rig.simulate("mixed").start();
        let old = "--gpus 1 --attribute 'compute-capability<8'";
        assert_eq!(placed(rig, old), placed(rig, "--gpus 1 --model t4"));
        rig.hostler("run --gpus 1 --attribute 'compute-capability>=10.0' -- true")
            .failed(125, "1 with compute-capability=7.5");
        rig.hostler("run --gpus 1 --attribute memory -- true")
            .failed(2, "a shell needs the quotes");
    });
}

#[test]
fn connected_request_waits_for_such_a_set_across_a_restart() {
    on(ANY, |rig| {
        rig.configure("scheduling.placement = 'first-fit'").start();
        assert_eq!(placed(rig, "--gpus 5 --connected-by nvlink").len(), 5);
        rig.hostler("run --gpus 2 --connected-by xgmi -- true").failed(125, "has no xgmi links");

        let (one, _others) = (rig.run("--device 6"), rig.run("--device 1,2,3,4,7"));
        let job = rig.submit("--gpus 2 --connected-by nvlink --attribute 'memory>1G'");
        job.await_stderr("waits for 2 GPUs (with memory>1G, connected by nvlink)");
        rig.crash_and_restart();
        assert_eq!(rig.lease_of(&job).state, LeaseState::Waiting);
        drop(one);
        let ids = Vec::from_iter(rig.status().devices[5..7].iter().map(|it| it.id.to_string()));
        assert_eq!(job.ask("echo $HOSTLER_DEVICES"), ids.join(","));
    });
}

#[test]
fn placement_is_the_queues_unless_the_request_chooses_one_that_it_may() {
    on(NEW_V2, |rig| {
        rig.configure("queues.wide.placement = 'spread'").start();
        let sockets = |prefix: &str, flags: &str| {
            let line =
                format!("env {prefix} hostler run --gpus 2 {flags} -- printenv HOSTLER_DEVICES");
            let ids = Ran::of(&mut rig.shell(Some(ALICE), &line)).succeeded().stdout;
            rig.until_idle();
            let devices =
                rig.status().devices.into_iter().filter(|it| ids.contains(it.id.as_str()));
            std::collections::BTreeSet::from_iter(devices.map(|it| it.numa_node)).len()
        };
        assert_eq!([sockets("", ""), sockets("", "--queue wide")], [1, 2]);
        assert_eq!(sockets("NVIDIA_TOPO_POLICY=SPREAD", ""), 2);
        assert_eq!(sockets("NVIDIA_TOPO_POLICY=PACK", "--queue wide"), 1);
        assert_eq!(sockets("NVIDIA_TOPO_POLICY=PACK", "--placement spread"), 2);
        rig.hostler("run --gpus 1 --option NVIDIA_TOPO_POLICY=WIDE -- true")
            .failed(125, "PACK or SPREAD");
        rig.hostler_as(ALICE, "run --gpus 1 --placement first-fit -- true")
            .failed(125, "only spread and topology");
        rig.hostler("run --gpus 1 --placement sprad -- true").failed(125, "no placement policy");
    });
}

#[test]
fn plugin_that_lists_no_options_takes_an_image_for_a_device_that_it_prepares() {
    on(ANY, |rig| {
        rig.add_unruly_device("steps = true").start();
        rig.hostler("run --device own --image fft -- true").succeeded();
    });
}

#[test]
fn option_is_refused_unless_a_plugin_of_these_devices_may_take_it() {
    on(ANY, |rig| {
        // Its manifest lists no options, like those of plugins for the first release.
        rig.add_unruly_device("").start();
        rig.hostler("run --device own --option any=1 -- true").succeeded();
        let gpus = "--resource nvidia.com/gpu=1";
        rig.hostler(&format!("run {gpus} --image pytorch/pytorch:latest -- true"))
            .failed(125, "starts no container");
        for flags in ["--device own", &format!("{gpus} --placement unruly")] {
            rig.hostler(&format!("run {flags} --image pytorch/pytorch:latest -- true"))
                .failed(125, "starts no container");
        }
        rig.hostler("run --gpus 0 --option any=1 -- true").failed(125, "takes the option any");
        for command in ["reserve", "place"] {
            let ran = rig.hostler(&format!("{command} {gpus} --option any=1"));
            assert!(ran.code != Some(0) && ran.stderr.contains("takes the option any"), "{ran:?}");
        }
        let body = r#"{"resources": {"nvidia.com/gpu": 1}, "options": {"any": "1"}}"#;
        assert_eq!(rig.http("POST", "/v1/leases", body).1["code"], "invalid");
    });
}

#[test]
fn linked_pair_is_granted_on_a_node_with_billions_of_linked_sets() {
    on(ANY, |rig| {
        let cell = |a: u32, b: u32| match (a == b, a / 2 == b / 2) {
            (true, _) => "\t X ",
            (_, true) => "\tSYS",
            _ => "\tNV1",
        };
        let head = String::from_iter((0..64).map(|at| format!("\tGPU{at}")));
        let row = |a| format!("GPU{a}{}\n", String::from_iter((0..64).map(|b| cell(a, b))));
        rig.put("matrix.txt", format!("{head}\n{}", String::from_iter((0..64).map(row))), 0o644);
        rig.simulate("matrix.txt").start();
        rig.hostler("run --device 1 --device 3 --linked -- true").succeeded();
        assert_eq!(placed(rig, "--gpus 3 --linked --among 0,1,33,63").len(), 3);
        rig.hostler("run --device 2,3 --linked -- true").failed(125, "a direct link between");
    });
}

#[test]
fn label_that_is_removed_is_gone_from_selectors_the_api_and_the_metrics() {
    on(ANY, |rig| {
        let base = rig.start().config.clone();
        rig.configure("labels = { rack = 7, tier = 'plain' }\ndevice-labels.3 = { tier = 'fast' }");
        let status = rig.save_config().until("the node is labelled", |it| !it.labels.is_empty());
        let tiers = Vec::from_iter(status.devices[2..4].iter().map(|it| &*it.labels["tier"]));
        assert_eq!(tiers, ["plain", "fast"]);
        assert_eq!(placed(rig, "--gpus 1 --label tier=fast --label rack=7"), [3]);
        rig.scrape().has(&[
            ("node_label label=rack value=7", 1.0),
            ("device_label label=tier value=plain", 7.0),
            ("device_label label=tier value=fast index=3", 1.0),
        ]);
        let holder = rig.run("--gpus 1 --label tier=fast");
        let waiter = rig.submit("--gpus 1 --label tier=fast");

        rig.config = base;
        rig.save_config();
        waiter.await_stderr("cannot provide for now: this node has 8 without the label tier");
        rig.hostler("run --gpus 1 --label rack=7 -- true").failed(125, "without the label rack");
        assert!(!rig.http("GET", "/v1/devices", "").1.to_string().contains("tier"));
        assert!(rig.status().labels.is_empty());
        rig.scrape().lacks(&["node_label", "device_label"]);
        assert_eq!(rig.lease_of(&holder).state, LeaseState::Active);
    });
}

#[test]
fn job_is_bound_to_the_cpus_near_its_gpus_and_gains_none() {
    on(ANY, |rig| {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let cpus = Vec::from_iter((0..1024).filter(|&cpu| allowed.is_set(cpu)));
        let [one, other, ..] = cpus[..] else { return skip("it needs two CPUs") };
        let matrix =
            format!("\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tSYS\t{one}\nGPU1\tSYS\t X \t{other}\n");
        std::fs::write(rig.path("topo.txt"), matrix).unwrap();
        rig.simulate("topo.txt").start();
        let bound = |prefix: &str, flags: &str| {
            let line =
                format!("{prefix} hostler run {flags} -- grep Cpus_allowed_list /proc/self/status");
            let ran = Ran::of(&mut rig.shell(None, &line)).succeeded();
            (
                ran.stdout.split_whitespace().nth(1).unwrap().parse().ok(),
                ran.stderr.contains("not bound"),
            )
        };
        assert_eq!(bound("", "--device 1"), (None, false));
        assert_eq!(bound("", "--device 1 --bind-cpus"), (Some(other), false));
        assert_eq!(
            bound(&format!("taskset -c {one}"), "--device 1 --bind-cpus"),
            (Some(one), true)
        );
    });
}
