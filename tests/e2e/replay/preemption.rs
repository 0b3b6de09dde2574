//! Replays in which jobs are preempted. By default a job first runs for 60 s, and has 30 s of grace.

use serde_json::{Value, json};

use super::{HEADING, PLAIN, assert_figures, replay};
use crate::rig::*;

/// Ann's job would run from 0 to 1000, and bob's arrives at 100.
const PAIR: &str = "ann,8,1000,0,0,1000,BE\nbob,4,1000,100,0,200,LS\n";
const SPOT: &str = "--preemptible BE --priority BE=-1";

fn classes(rig: &Rig, rows: &str, flags: &str, config: &str) -> Ran {
    replay(rig, format!("{HEADING},qos\n{rows}"), flags, config)
}

fn run(rig: &Rig, rows: &str, flags: &str, config: &str) -> Value {
    classes(rig, rows, &format!("{PLAIN} {flags}"), config).succeeded().json()["runs"][0].take()
}

#[test]
fn preempted_job_keeps_its_gpus_for_its_grace_time_and_then_starts_over() {
    on(ANY, |rig| {
        // Ann is preempted at 100 and gone at 130. Bob runs until 330, and she until 1330.
        assert_figures(
            &run(rig, PAIR, SPOT, ""),
            &[
                ("/length_seconds", 1330.0),
                ("/classes/LS/mean_seconds", 30.0),
                ("/classes/BE/mean_seconds", 200.0),
                ("/classes/BE/mean_delay_seconds", 330.0),
                ("/classes/BE/slowdown", 1.33),
                ("/classes/BE/gpu_hours", 8000.0 / 3600.0),
                ("/preemption/preemptions", 1.0),
                ("/preemption/lost_gpu_hours", 1040.0 / 3600.0),
                ("/utilisation", 9840.0 / 10_640.0),
                ("/preemption/useful_utilisation", 8800.0 / 10_640.0),
                ("/utilisation_while_waiting", 1040.0 / 1840.0),
                ("/preemption/useful_utilisation_while_waiting", 800.0 / 1840.0),
            ],
        );
        classes(rig, PAIR, &format!("--ordering fifo --placement first-fit {SPOT}"), "").printed(
            &[
                "tasks that are preemptible: 1\n",
                "and later starts over\n",
                "GPU-hours lost 0.3\n",
                "BE: 1 jobs, 2.2 GPU-hours 3.3 min (5.5 min)\n",
            ],
        );
    });
}

#[test]
fn job_that_checkpoints_loses_only_its_grace_times() {
    on(ANY, |rig| {
        // Ann works from 0 to 100, from 330 to 500, and from 630.
        let rows = format!("{PAIR}bob,4,1000,500,0,100,LS\n");
        assert_figures(
            &run(rig, &rows, &format!("{SPOT} --checkpoint"), ""),
            &[
                ("/length_seconds", 1360.0),
                ("/classes/BE/mean_seconds", 300.0),
                ("/preemption/lost_gpu_hours", 480.0 / 3600.0),
                ("/preemption/preempted_jobs", 1.0),
                ("/preemption/most_of_one_job", 2.0),
            ],
        );
    });
}

#[test]
fn configured_queues_and_rules_decide_when_a_job_is_preempted() {
    on(ANY, |rig| {
        let config = "queues.spot = { users = ['ann'], priority = -1, preemptible = true }\n\
                      preemption = { min-run-time = '5m', grace = '10s' }";
        let figures = [("/classes/LS/mean_seconds", 210.0), ("/length_seconds", 1510.0)];
        assert_figures(&run(rig, PAIR, "", config), &figures);
    });
}

#[test]
fn preempted_job_goes_before_those_that_came_after_it() {
    on(ANY, |rig| {
        let run = run(rig, &format!("{PAIR}cy,8,1000,50,0,100,BE\n"), SPOT, "");
        assert_figures(
            &run,
            &[("/users/ann/mean_seconds", 200.0), ("/users/cy/mean_seconds", 1280.0)],
        );
    });
}

#[test]
fn without_a_priority_a_preemptible_job_gives_back_only_what_it_borrowed() {
    on(ANY, |rig| {
        // Cy borrows the GPUs that are held back for bob, until ann's job ends.
        let rows = "ann,4,1000,0,0,500,LS\nbob,8,1000,10,0,100,LS\ncy,4,1000,20,0,900,BE\n";
        let figures = [("/users/bob/mean_seconds", 520.0), ("/users/cy/mean_seconds", 100.0)];
        assert_figures(&run(rig, rows, "--preemptible BE", ""), &figures);

        let report = classes(rig, PAIR, &format!("{PLAIN} --preemptible BE"), "").json();
        assert_figures(&report, &[("/runs/0/preemption/preemptions", 0.0)]);
        assert!(report["notes"].to_string().contains("see --priority"), "{report:#}");
    });
}

#[test]
fn job_is_not_preempted_unless_it_is_preemptible() {
    on(ANY, |rig| {
        let figures = [("/classes/LS/mean_seconds", 900.0), ("/preemption/preemptions", 0.0)];
        assert_figures(&run(rig, PAIR, "--priority LS=5", ""), &figures);
        let plain = run(rig, PAIR, "", "");
        assert_eq!((plain.get("preemption"), plain.get("classes")), (None, None));
    });
}

#[test]
fn class_of_a_slurm_job_is_its_qos_or_else_its_partition() {
    on(ANY, |rig| {
        let export = "JobID|Partition|QOS|Submit|ElapsedRaw|AllocTRES\n\
                      1|spare|low|1777622400|1000|gres/gpu=8\n2|gpu|normal|1777622500|200|gres/gpu=4\n";
        for (export, class) in [(export.into(), "low"), (export.replace("QOS", "Note"), "spare")] {
            let flags = format!("{PLAIN} --preemptible {class} --priority {class}=-1");
            let report = replay(rig, export, &flags, "").succeeded().json();
            assert_figures(&report["runs"][0]["classes"][class], &[("/mean_seconds", 200.0)]);
        }
    });
}

#[test]
fn nodes_own_jobs_keep_their_priorities_and_stay_preemptible() {
    on(ANY, |rig| {
        rig.start();
        for flags in ["--preemptible", "--priority 1"] {
            rig.hostler(&format!("run --gpus 8 {flags} -- true")).succeeded();
        }
        rig.until_idle();
        let mut jobs = rig.hostler("jobs --all --json").succeeded().json();
        for job in jobs.as_array_mut().unwrap() {
            let start =
                if job["id"] == 1 { "2026-05-01T08:00:00Z" } else { "2026-05-01T08:10:00Z" };
            (job["created"], job["started"]) = (json!(start), json!(start));
            job["ended"] = json!("2026-05-01T09:00:00Z");
        }
        let report = replay(rig, jobs.to_string(), PLAIN, "").succeeded().json();
        assert_figures(&report["runs"][0]["preemption"], &[("/lost_gpu_hours", 1.4)]);
    });
}

#[test]
fn flag_that_would_change_nothing_is_refused() {
    on(ANY, |rig| {
        for (flags, code, message) in [
            ("--preemptible be", 1, "it has no class \"be\", only BE and LS"),
            ("--priority LS=1,Gold=2", 1, "it has no class \"Gold\""),
            ("--priority LS=1,LS=2", 1, "--priority names \"LS\" twice"),
            ("--priority LS", 2, "like BE=-1"),
            ("--checkpoint", 1, "none of its tasks is preemptible"),
        ] {
            classes(rig, PAIR, &format!("{PLAIN} {flags}"), "").failed(code, message);
        }
        replay(rig, format!("{HEADING}\nann,1,1000,0,0,9\n"), SPOT, "").failed(1, "nor any other");
    });
}
