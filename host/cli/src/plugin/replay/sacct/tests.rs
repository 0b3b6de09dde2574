use std::time::Duration;

use super::super::trace::{GPU, NEVER_RAN, NO_END, Task};
use super::record::{PARTS, STEP};
use super::*;

const EXPORT: &str = "\
JobID|JobName|User|Submit|Eligible|Start|End|Elapsed|Timelimit|State|AllocTRES
70|\"tune|ann|2026-05-01T08:00:00|2026-05-01T08:00:00|2026-05-01T08:05:00|2026-05-01T09:05:00|01:00:00|02:00:00|COMPLETED|cpu=8,gres/gpu:t4=2,gres/gpu=2,node=1
70.batch|batch||2026-05-01T08:05:00|2026-05-01T08:05:00|2026-05-01T08:05:00|2026-05-01T09:05:00|01:00:00||COMPLETED|cpu=8,gres/gpu=2,node=1
71_3|a|b|c|bob|2026-05-01T08:00:00|2026-05-01T08:10:00|2026-05-01T08:20:00|2026-05-13T08:20:00|12-00:00:00|UNLIMITED|CANCELLED by 7|gres/gpu=8,node=2
71_[4-9%1]|a|bob|2026-05-01T08:00:00|Unknown|Unknown|Unknown|00:00:00|Partition_Limit|PENDING|
72|x|ann|2026-05-01T08:30:00|2026-05-01T08:30:00|None|2026-05-01T08:31:00|00:00:00|00:10:00|CANCELLED by 7|
73|x|ann|2026-05-01T08:30:00|2026-05-01T08:30:00|2026-05-01T08:31:00|2026-05-01T08:31:00|00:00:00|00:10:00|CANCELLED|
74+0|x|ann|2026-05-01T08:40:00|2026-05-01T08:40:00|2026-05-01T08:40:00|Unknown|03:00:00|1-00:00:00|RUNNING|gres/gpu=1,node=1
74+1|x|ann|2026-05-01T08:40:00|2026-05-01T08:40:00|2026-05-01T08:40:00|Unknown|03:00:00|1-00:00:00|RUNNING|cpu=1,node=1
75|x|ann|2026-05-01T08:50:00|2026-05-01T08:50:00|2026-05-01T08:50:00|2026-05-01T08:51:00|00:01:00|00:10:00|FAILED|gres/shard=2,node=1
";

fn trace(text: &str) -> anyhow::Result<Trace> {
    parse(Sheet::find(text, &TYPICAL))
}

/// Each task's user and GPUs, and in minutes its arrival after the first, its length and its limit.
fn tasks(trace: &Trace) -> Vec<(&str, u32, u64, u64, Option<u64>)> {
    let minutes = |time: Duration| time.as_secs() / 60;
    let tasks = trace.tasks.iter().map(|Task { user, kind, arrives, runs, limit }| {
        let arrives = minutes(*arrives - trace.tasks[0].arrives);
        (&**user, kind.request.resources[GPU], arrives, minutes(*runs), limit.map(minutes))
    });
    tasks.collect()
}

fn skipped(pairs: &[(&str, usize)]) -> super::super::trace::Skipped {
    pairs.iter().map(|&(why, count)| (why.into(), count)).collect()
}

#[test]
fn jobs_that_ran_become_tasks_and_every_other_row_is_counted() {
    let with_last_delimiter = EXPORT.replace('\n', "|\n");
    let copied = format!("[ann@login ~]$ sacct -P\r\n{}", EXPORT.replace('\n', "\r\n"));
    for text in [EXPORT, &with_last_delimiter, &copied] {
        let trace = trace(text).unwrap();
        assert_eq!(tasks(&trace), [("ann", 2, 0, 60, Some(120)), ("bob", 4, 10, 17_280, None)]);
        let reasons = [(STEP, 1), (NEVER_RAN, 3), (NO_END, 1), (NO_GPU, 1), (PARTS, 1)];
        assert_eq!(trace.skipped, skipped(&reasons));
        assert!(trace.tasks[1].kind.caveats[0].contains("several nodes"));
    }
}

#[test]
fn exports_that_overlap_count_a_job_once_and_a_requeued_job_for_each_run() {
    let requeued = EXPORT.replace("2026-05-01T08:05:00", "2026-05-01T08:06:00");
    let trace = trace(&format!("{EXPORT}{requeued}")).unwrap();
    assert_eq!((trace.tasks.len(), trace.skipped[REPEATED], trace.rows), (3, 1, 18));
}

#[test]
fn other_columns_stand_in_for_the_usual_ones() {
    for text in [
        "JobIDRaw|UID|Submit|ElapsedRaw|TimelimitRaw|ReqTRES\n5|7|1777622400|600|30|gres/gpu=2",
        "JobID|Account|Submit|Start|End|Timelimit|AllocGRES|NNodes\n\
         5|7|2026-05-01 08:00:00|2026-05-01T23:55:00|2026-05-02T00:05:00|00:30:00|gpu:4|2",
        "JobID,User,AllocTRES,Submit,Elapsed,Timelimit\n\
         5,7,cpu=1,gres/gpu=2,node=1,1777622400,00:10:00,00:30:00",
        "Job ID,User,AllocTRES,Submit,Elapsed,Timelimit\n\
         5,7,\"cpu=1,gres/gpu=2\",1777622400,0:10:00,0:30:00\n5,,gres/gpu=2,1777622409,0:09:00",
    ] {
        assert_eq!(tasks(&trace(text).unwrap()), [("7", 2, 0, 10, Some(30))], "{text}");
    }
}

#[test]
fn padded_columns_are_read_although_cells_are_cut_or_too_wide() {
    let text = "\
JobID           JobName      User              Submit    Elapsed  Timelimit                AllocTRES 
------------ ---------- --------- ------------------- ---------- ---------- ------------------------ 
12345678_10+ my résum+ annabella 2026-05-01T08:00:00 10-00:00:00 14-00:00:+        gres/gpu=2,node=1 
12345678_10+      batch           2026-05-01T08:00:00 10-00:00:00                   gres/gpu=2,node=1 
12345678_10+      a | b bartholo+ 2026-05-01T08:00:00   00:05:00 365-00:00+        gres/gpu=1,node=1 
81                    x annabella 2026-05-01T08:02:00   00:05:00 Partition+ billing=16,cpu=16,gres/+ 
82                    x annabella 2026-05-01T08:02:00   00:05:00   00:10:00 cpu=8,gres/gpu=8,mem=64+ 
";
    let trace = trace(text).unwrap();
    let expected =
        [("annabella", 2, 0, 14_400, Some(20_160)), ("bartholo+", 1, 0, 5, Some(525_600))];
    assert_eq!(tasks(&trace), expected);
    assert_eq!(trace.skipped, skipped(&[(STEP, 1), (CUT_RESOURCES, 2)]));
    assert!(trace.help.unwrap().contains(COMMAND));
}

#[test]
fn row_whose_columns_are_in_doubt_is_skipped() {
    let text = "JobID|JobName|User|Constraints|Submit|Elapsed|AllocTRES\n\
                1|a|b|ann|v100|1777622400|00:01:00|gres/gpu=1\n\
                2|two\nlines|ann||1777622400|00:01:00|gres/gpu=1\n";
    assert_eq!(trace(text).unwrap().skipped, skipped(&[(AMBIGUOUS, 1), (SHORT, 2)]));
}

#[test]
fn missing_column_or_unreadable_time_is_answered_with_the_command() {
    for (text, problem) in [
        ("JobID|JobName|AllocCPUS|State\n", "its heading lacks Submit, Elapsed and AllocTRES\n"),
        ("JobID|Submit|Elapsed|AllocTRES\n\n1|Ystday 08:00|00:01:00|", "line 3: Submit is \"Ystd"),
        ("JobID;Submit;Elapsed;AllocTRES\n1;46143;00:01:00;", "line 2: Submit is \"46143\""),
        ("JobID;Submit;Elapsed;AllocTRES\n1;1777622400;1:30;", "line 2: Elapsed is \"1:30\""),
    ] {
        let error = trace(text).err().unwrap().to_string();
        assert!(error.starts_with(problem) && error.contains(COMMAND), "{error}");
    }
    let heading = COMMAND.rsplit_once(' ').unwrap().1.replace(',', "|");
    assert_eq!(trace(&heading).unwrap().notes, [""; 0]);
}
