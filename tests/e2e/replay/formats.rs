//! Traces other than a CSV file: Slurm's export, and the node's own jobs.

use serde_json::json;

use super::{PLAIN, assert_figures, replay};
use crate::rig::*;

#[test]
fn sacct_export_is_replayed_in_the_queues_that_its_partitions_name() {
    on(ANY, |rig| {
        let export = "\
JobID|User|Partition|Submit|Elapsed|State|AllocTRES
1|ann|gpu|2026-05-01T08:00:00|01:00:00|COMPLETED|gres/gpu:t4=8,gres/gpu=8,node=1
1.0|||2026-05-01T08:00:00|01:00:00|COMPLETED|gres/gpu:t4=8,gres/gpu=8,node=1
2|bob|gpu|2026-05-01T08:50:00|00:30:00|FAILED|gres/gpu=8,node=2
3|bob|small|2026-05-01T08:55:00|00:30:00|FAILED|gres/gpu=2,node=1
";
        let report = replay(rig, export, PLAIN, "queues.small.maximum.gpu = 1").succeeded().json();
        assert_figures(
            &report["runs"][0]["users"],
            &[("/ann/gpu_hours", 8.0), ("/bob/gpu_hours", 2.0)],
        );
        assert_figures(&report, &[("/runs/0/users/bob/longest_seconds", 600.0), ("/rows", 4.0)]);
        let skipped = json!({
            "cannot lease 2 GPUs: queue small allows 1 GPU": 1,
            "it is a step of a job": 1,
        });
        assert_eq!(report["skipped"], skipped);
        let several = "tasks that ran on several nodes, of which one node's part is replayed: 1";
        assert_eq!(report["notes"], json!([several, "tasks whose GPU model is ignored: 1"]));

        let cut = "JobID|Submit|Elapsed|AllocTRES\n1|2026-05-01T08:00:00|01:00:00|billing=3+\n";
        replay(rig, cut, PLAIN, "").failed(1, "resources short\n  help: export the jobs with `TZ=");
        replay(rig, "{\"jobs\": []}", PLAIN, "").failed(1, "or that of `TZ=UTC sacct");
    });
}

#[test]
fn jobs_with_a_priority_use_all_the_turns_of_their_users_long_queue() {
    on(ANY, |rig| {
        // Ann's first job runs, and her urgent ones use the nine turns that she has before bob's.
        let owners = [vec![("ann", 0); 10], vec![("bob", 0)], vec![("ann", 1); 10]].concat();
        let (start, end) = ("2026-05-01T08:00:00Z", "2026-05-01T08:00:10Z");
        let jobs = Vec::from_iter(owners.into_iter().enumerate().map(|(id, (user, priority))| {
            json!({
                "id": id, "name": "train", "user": user, "uid": 0, "state": "succeeded",
                "reason": "", "batch": false, "attempts": 1, "priority": priority,
                "queue": "default", "request": {"resources": {"gpu": 8}, "devices": []},
                "devices": [], "created": start, "started": start, "ended": end,
                "estimated_start": null,
            })
        }));
        let report = replay(rig, json!(jobs).to_string(), PLAIN, "").succeeded().json();
        assert_figures(&report, &[("/runs/0/users/bob/mean_seconds", 100.0)]);
    });
}

#[test]
fn history_is_the_same_from_the_daemon_and_from_a_saved_list_and_counts_no_gpu_twice() {
    on(ANY, |rig| {
        rig.configure("sharing.allow = true").start();
        for flags in ["--gpus 2 -- hostler run --gpus 1", "--gpus 0.25", "--device 3", "--gpus 0"] {
            rig.hostler(&format!("run {flags} -- true")).succeeded();
        }
        rig.until_idle();
        let _holder = rig.run("--gpus 8");
        let _waiter = rig.submit("--gpus 1");

        let command = format!("plugin replay --history --simulate dgx1-v100 {PLAIN}");
        let report = rig.offline(&command, "").succeeded().json();
        let skipped = json!({
            "it asks for no GPU": 1,
            "it has no end, so its length is unknown": 1,
            "it never ran, so its length is unknown": 1,
            "it ran inside another job or on a reservation": 1,
        });
        assert_eq!((&report["jobs"], &report["skipped"]), (&json!(3), &skipped));
        assert_eq!(report["notes"], json!(["tasks that book a share of a GPU: 1"]));
        assert_figures(&report, &[("/runs/0/multi_gpu_waits/jobs", 1.0)]);

        let saved = rig.hostler("jobs --all --json").succeeded().stdout;
        assert_eq!(replay(rig, saved, PLAIN, "").succeeded().json(), report);
        rig.offline(&format!("{command} --since 0"), "")
            .failed(1, "history: it has no task that can run");
    });
}
