//! `hostler plugin replay`, on traces whose answers can be worked out on paper.

mod formats;
mod preemption;

use serde_json::{Value, json};

use crate::rig::*;

const HEADING: &str = "user,num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time";

/// On 8 GPUs, ann's first job runs until 600. Then `fifo` starts her second, and bob's at 1200,
/// while `fair-share` starts bob's, and hers at 900. Bob's share runs from 1500 to 2000.
const TASKS: &str = "\
ann,8,1000,0,0,600
ann,8,1000,100,5000,5600
bob,4,1000,200,200,500
bob,1,250,1500,1500,2000
bob,0,0,7,7,9
bob,1,1000,8,,9
bob,9,1000,9,9,10
";

fn replay(rig: &Rig, trace: impl AsRef<[u8]>, flags: &str, config: &str) -> Ran {
    rig.put("trace.csv", trace, 0o644);
    rig.offline(&format!("plugin replay trace.csv --simulate dgx1-v100 {flags}"), config)
}

fn tasks(rig: &Rig, rows: &str, flags: &str, config: &str) -> Ran {
    replay(rig, format!("{HEADING}\n{rows}"), flags, config)
}

/// With one pair of policies, of which only `fifo` has to be compiled.
const PLAIN: &str = "--ordering fifo --placement first-fit --json";

#[track_caller]
fn assert_figures(run: &Value, figures: &[(&str, f64)]) {
    for (path, expected) in figures {
        let found = run.pointer(path).and_then(Value::as_f64);
        assert!(found.is_some_and(|it| (it - expected).abs() < 1e-9), "{path}: {run:#}");
    }
}

#[test]
fn fifo_and_fair_share_give_the_figures_worked_out_on_paper() {
    on(ANY, |rig| {
        let report = tasks(rig, TASKS, "--placement first-fit --json", "").succeeded().json();
        let (fifo, fair) = (&report["runs"][0], &report["runs"][1]);
        for run in [fifo, fair] {
            let (booked, touched) = (4800.0 + 4800.0 + 1200.0 + 125.0, 11_300.0);
            assert_figures(
                run,
                &[("/utilisation", booked / 16_000.0), ("/length_seconds", 2000.0)],
            );
            assert_figures(run, &[("/fragmentation", 375.0 / touched), ("/waits/waited", 0.5)]);
            assert_figures(run, &[("/users/bob/gpu_hours", 1325.0 / 3600.0)]);
        }
        assert_figures(fifo, &[("/waits/mean_seconds", 375.0), ("/waits/longest_seconds", 1000.0)]);
        assert_figures(
            fifo,
            &[("/waits/median_seconds", 0.0), ("/multi_gpu_waits/mean_seconds", 500.0)],
        );
        assert_figures(fifo, &[("/users/ann/slowdown", 17.0 / 12.0)]);
        assert_figures(fifo, &[("/users/bob/slowdown", 8.0 / 3.0), ("/fairness", 2401.0 / 2626.0)]);
        assert_figures(fifo, &[("/utilisation_while_waiting", 1.0)]);
        assert_figures(fair, &[("/waits/mean_seconds", 300.0), ("/waits/p95_seconds", 800.0)]);
        assert_figures(fair, &[("/fairness", 1.0), ("/utilisation_while_waiting", 0.8125)]);
    });
}

#[test]
fn default_comparison_is_side_by_side_and_accounts_for_every_row() {
    on(ANY, |rig| {
        tasks(rig, TASKS, "", "").succeeded().printed(&[
            "4 of 7 tasks, on the 8 GPUs of the simulated node dgx1-v100\n",
            "skipped 1: it asks for no GPU\n",
            "skipped 1: it never ran, so its length is unknown\n",
            "skipped 1: cannot lease 9 GPUs: this node has 8\n",
            "ORDERING fifo fifo fair-share fair-share\n",
            "PLACEMENT topology first-fit topology first-fit\n",
            "fairness 0.914 0.914 1.000 1.000\n",
            "placement failures 0 of 4 0 of 0 0 of 4 0 of 0\n",
            "bob: 2 jobs, 0.4 GPU-hours 8.3 min (2.7) 8.3 min (2.7) 3.3 min (1.7) 3.3 min (1.7)\n",
        ]);
    });
}

#[test]
fn pair_on_one_nvlink_has_half_the_ring_speed_of_a_pair_on_two() {
    on(ANY, |rig| {
        let ran = tasks(rig, "ann,2,1000,0,0,60\n", "--ordering fifo", "").succeeded();
        ran.printed(&["ring speed 100.0% 50.0%\n", "best rings 100.0% of 1 0.0% of 1\n"]);
    });
}

#[test]
fn past_use_counts_until_the_configured_half_life_has_worn_it_away() {
    on(ANY, |rig| {
        // When cy's job ends, ann has had the node long ago, and bob briefly but lately.
        let rows = "ann,8,1000,0,0,1000\nbob,8,1000,9000,0,100\ncy,8,1000,9100,0,100\n\
                    ann,8,1000,9110,0,100\nbob,8,1000,9120,0,100\n";
        for (config, wait) in [("", 190.0), ("scheduling.half-life = '5m'", 90.0)] {
            let ran =
                tasks(rig, rows, "--ordering fair-share --placement first-fit --json", config);
            assert_figures(&ran.succeeded().json(), &[("/runs/0/users/ann/longest_seconds", wait)]);
        }
    });
}

#[test]
fn queues_limit_their_tasks_and_time_limits_end_them_and_let_them_pass() {
    on(ANY, |rig| {
        let trace = format!(
            "{HEADING},queue,time_limit\n\
             ann,4,1000,0,0,5000,,1000\nbob,8,1000,10,0,100\ncy,1,1000,20,0,100,small,200\n\
             cy,1,1000,20,0,100,small,200\ncy,2,1000,30,0,100,small\ncy,1,1000,30,0,100,gone\n"
        );
        let report = replay(rig, trace, PLAIN, "queues.small.maximum.gpu = 1").succeeded().json();
        let waits = [("/users/bob/longest_seconds", 990.0), ("/users/cy/longest_seconds", 100.0)];
        assert_figures(&report["runs"][0], &waits);
        assert_eq!(report["notes"], json!(["tasks that their time limit ends: 1"]));
        let skipped = json!({
            "cannot lease 2 GPUs: queue small allows 1 GPU": 1,
            "there is no queue \"gone\", only small and default": 1,
        });
        assert_eq!(report["skipped"], skipped);
    });
}

#[test]
fn load_can_be_shaped_to_fit_the_node() {
    on(ANY, |rig| {
        let rows = "ann,8,500,1000,0,100\nann,8,500,1040,0,100\nann,8,1000,1050,0,7200\n";
        for (flags, wait) in [("", 0.0), ("--whole", 60.0), ("--whole --stretch 2", 20.0)] {
            let report = tasks(rig, rows, &format!("{PLAIN} --longest 1h {flags}"), "").json();
            assert_figures(&report, &[("/runs/0/waits/longest_seconds", wait), ("/jobs", 2.0)]);
        }
    });
}

#[test]
fn long_queue_of_equal_tasks_keeps_its_order_among_other_users_tasks() {
    on(ANY, |rig| {
        // Each task takes the node for 10 s, so the nth to arrive waits for 10 n seconds.
        let rows = ["ann,8,1000,0,0,10\n".repeat(99), "bob,8,1000,0,0,10\n".into()].concat();
        let report = tasks(rig, &rows.repeat(2), PLAIN, "").succeeded().json();
        let figures = [
            ("/waits/jobs", 200.0),
            ("/waits/median_seconds", 990.0),
            ("/users/bob/mean_seconds", (990.0 + 1990.0) / 2.0),
            ("/users/ann/longest_seconds", 1980.0),
        ];
        assert_figures(&report["runs"][0], &figures);
    });
}

#[test]
fn progress_is_shown_on_a_terminal_and_nowhere_else() {
    on(ANY, |rig| {
        assert_eq!(tasks(rig, TASKS, PLAIN, "").succeeded().stderr, "");
        let replay = format!("plugin replay trace.csv --simulate dgx1-v100 {PLAIN}");
        let line = format!("env TERM=xterm script -qec 'hostler {replay} --config alone.toml' log");
        let shown = Ran::of(&mut rig.shell(None, &line)).succeeded().stdout;
        assert!(shown.contains("replaying ["), "{shown}");
    });
}

#[test]
fn authors_policy_is_run_from_its_file_and_every_fallback_is_counted() {
    on(ANY, |rig| {
        rig.put("unruly.wasm", UNRULY, 0o644);
        let flags = "--ordering unruly.wasm --placement unruly.wasm --json";
        let config = "plugins.unruly.settings = { order = 'newest', place = 'panic' }";
        let ran = tasks(rig, TASKS, flags, config).succeeded();
        let figures = [("/waits/mean_seconds", 300.0), ("/ordering/failures", 0.0)];
        assert_figures(&ran.json()["runs"][0], &figures);
        assert!(ran.stderr.contains("warning: unruly.wasm failed 4 of 4 calls"), "{ran:#?}");
        assert!(ran.stderr.contains("asked to panic in place"), "{ran:#?}");

        let ran = tasks(rig, TASKS, flags, "plugins.unruly.settings.order = 'twice'").succeeded();
        assert_figures(&ran.json()["runs"][0], &[("/waits/mean_seconds", 375.0)]);
        assert!(ran.stderr.contains("the host took the oldest request"), "{ran:#?}");

        tasks(rig, TASKS, "--ordering fare", "").failed(1, "only fifo and fair-share");
        tasks(rig, TASKS, "--placement fifo", "").failed(1, "cannot use fifo for --placement");
    });
}

#[test]
fn policy_is_asked_again_however_often_it_has_failed() {
    on(ANY, |rig| {
        rig.put("unruly.wasm", UNRULY, 0o644);
        // It fails only while more than 100 requests wait.
        let rows = String::from_iter((0..110).map(|at| format!("u{at},8,1000,{at},0,1000\n")));
        let flags = "--ordering unruly.wasm --placement first-fit --json";
        let report = tasks(rig, &rows, flags, "plugins.unruly.settings.order = 'crowd'").json();
        let failures = report["runs"][0]["ordering"]["failures"].as_u64().unwrap();
        assert!((4..50).contains(&failures), "{failures}");
    });
}

#[test]
fn trace_that_a_spreadsheet_has_saved_gives_the_same_figures() {
    on(ANY, |rig| {
        let clean = "qos,num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time\n\
                     LS,8,1000,0,0,12537496\nBE,1,460,427061,427061,12902960\nBE,1,460,9,,10\n";
        let clean = replay(rig, clean, PLAIN, "").succeeded().json();
        assert_eq!(clean["notes"][0], "there is no user column, so each qos is a user");
        let saved = "\u{feff}Jobs, May;;;;;;\r\n\r\n\
                     Note;Deletion Time;QOS;num_gpu;gpu_milli;creation_time;scheduled_time\r\n\
                     \"a; \"\"b\"\"\r\nc\";12.902.960; BE ;1;460,0;427.061;427061\r\n;;;;;;\r\n\
                     ;1,2537496E+07;\"LS\";8;1.000;0;0\r\n;10;BE;1;460;9\r\n";
        let wide = saved.replace(';', "\t");
        let wide = Vec::from_iter(wide.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [saved.as_bytes(), &wide] {
            assert_eq!(replay(rig, bytes, PLAIN, "").succeeded().json(), clean);
        }
    });
}

#[test]
fn doubtful_trace_is_refused_with_its_line_and_value() {
    on(ANY, |rig| {
        for (row, message) in [
            ("a,1,1000,0,0,1.25E+07", "line 4: deletion_time is \"1.25E+07\", which has lost"),
            ("a,1,1000,0,0,\"1,250\"", "line 4: deletion_time is \"1,250\", which could be 1250"),
            ("a,1,1,000,0,0,60", "line 4 has more than the heading's 6 fields"),
            ("a,1,0.46,0,0,60", "gpu_milli is \"0.46\", which is not a whole number from 1 to"),
            ("a,1,1000,0,70,60", "which is before its scheduled_time"),
            ("a,1,1000,0,0,1700000000000", "give times in seconds"),
            ("a,1,1000", "line 4: creation_time is \"\""),
        ] {
            tasks(rig, &format!("a,1,1000,0,0,1\r\n\r\n{row}\r\n"), PLAIN, "").failed(1, message);
        }
        replay(rig, "num_gpu,gpu_milli,creation_time\n", PLAIN, "")
            .failed(1, "its heading lacks scheduled_time and deletion_time");
        replay(rig, format!("{HEADING},User\n"), PLAIN, "").failed(1, "2 columns named user");
        tasks(rig, "a,0,0,0,0,1\n", PLAIN, "")
            .failed(1, "can run\n  skipped 1: it asks for no GPU");
    });
}
