//! Reads a trace's file, and tells its format from its content.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{bail, ensure};
use hostler_core::and_list;

use super::sheet::Sheet;
use super::trace::Trace;
use super::{alibaba, jobs, sacct};

const MAX_MIB: u64 = 64;

pub fn read(path: &Path) -> anyhow::Result<Trace> {
    let mut bytes = Vec::new();
    File::open(path)?.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_MIB << 20, "it has more than {MAX_MIB} MiB");
    parse(&bytes)
}

fn parse(bytes: &[u8]) -> anyhow::Result<Trace> {
    // A table that was copied from a mail or a web page is padded with no-break spaces.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace('\u{a0}', " ");
    let mut start = text.chars().filter(|it| !it.is_whitespace());
    let problem = match (start.next(), start.next()) {
        (None, _) => bail!("it is empty"),
        // A bracket alone proves nothing, since a copied shell prompt may begin with one.
        (Some('['), Some('{' | ']')) => return jobs::parse(&text),
        (Some('{'), _) => "it is JSON, but not a list of Hostler's jobs",
        _ => {
            let tasks = Sheet::find(&text, &alibaba::REQUIRED);
            let export = Sheet::find(&text, &sacct::TYPICAL);
            match (tasks.count(&alibaba::REQUIRED), export.count(&sacct::TYPICAL)) {
                (0, 0) => "it has no heading that names a trace's columns",
                (found, rival) if found == alibaba::REQUIRED.len() || found >= rival => {
                    return alibaba::parse(&tasks);
                }
                _ => return sacct::parse(export),
            }
        }
    };
    bail!(
        "{problem}\n  help: a trace is a CSV file with the columns {},\n  or the output of `hostler \
         jobs --all --json`,\n  or that of `{}`",
        and_list(alibaba::REQUIRED),
        sacct::COMMAND
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_table_is_read_after_it_was_copied_with_its_prompt() {
        let text = "[ann@login ~]$ sacct\n\
                    JobID     Submit  Elapsed  AllocTRES\n\
                    ----- ---------- -------- ----------\n\
                    8     1777622400 00:10:00 gres/gpu=2\n";
        for text in [text.replace(' ', "\u{a0}"), text.replace('\n', "\r")] {
            assert_eq!(parse(text.as_bytes()).unwrap().tasks[0].runs.as_secs(), 600, "{text}");
        }
    }

    #[test]
    fn trace_with_too_many_users_is_refused() {
        let heading = "user,num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time\n";
        let rows = String::from_iter((0..=50_000).map(|user| format!("u{user},1,1000,0,0,1\n")));
        let error = parse([heading, &rows].concat().as_bytes()).err().unwrap();
        assert_eq!(error.to_string(), "it has more than 50000 users");
    }
}

#[cfg(test)]
mod fuzzing {
    use hostler_core::{Portion, WHOLE};

    use super::super::trace::{GPU, MAX_SECONDS};
    use super::*;

    const TRACES: [&str; 4] = [
        "user,num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time,time_limit\n\
         ann,1,500,10,12,90.5,60\n\"b, b\",8,1000,5,,,\nann,2,1000,7,1.2E+01,\"1,000.5\",NA\n",
        "\u{feff}Week 3\r\nNum GPU;gpu_milli;creation_time;scheduled_time;deletion_time;queue\r\n\
         1;1000;0,5;1;12.537.496,00;a\r\n0;0;1;2;3;b\r\n",
        "JobID|JobName|User|Submit|Elapsed|Timelimit|State|AllocTRES|\n\
         7_1|a|b|ann|2026-05-01T08:00:00|1-02:00:00|UNLIMITED|FAILED|gres/gpu:t4=4,node=2|\n\
         7_1.0|é||1777622400|00:01:00||FAILED|gres/gpu=1|\n",
        "JobID      Submit  Elapsed          AllocTRES \n\
         ----- ----------- -------- ------------------ \n\
         8      1777622400 10-00:00:00  gres/gpu=2,node=1 \n\
         9      1777622401 00:00:09 billing=8,cpu=8,g+ \n",
    ];

    #[test]
    fn trace_accounts_for_every_row_or_is_refused_at_a_line() {
        crate::fuzz::run(&TRACES, |mutant| {
            let trace = match parse(&mutant.bytes) {
                Ok(trace) => trace,
                Err(error) => {
                    let message = error.to_string();
                    assert!(message.len() < 1000 && !message.contains('\x1b'), "{message:?}");
                    if let Some(rest) = message.strip_prefix("line ") {
                        let line = rest.split([':', ' ']).next().unwrap().parse().unwrap();
                        assert!((2..=mutant.last_line()).contains(&line), "{message}");
                    }
                    return false;
                }
            };
            assert_eq!(trace.tasks.len() + trace.skipped.values().sum::<usize>(), trace.rows);
            for task in &trace.tasks {
                assert!(task.kind.request.resources[GPU] > 0);
                if let Some(Portion::Share(share)) = task.kind.request.part {
                    assert!((1..WHOLE.into()).contains(&share.0));
                }
                assert!(task.arrives.max(task.runs).as_secs_f64() <= MAX_SECONDS);
            }
            true
        });
    }
}
