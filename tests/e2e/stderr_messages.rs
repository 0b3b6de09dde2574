//! A job that the daemon ends is told why, wherever its standard error goes.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chown, fchown};
use std::os::unix::net::UnixStream;

use hostler_core::LeaseId;

use crate::rig::*;

const OUT_OF_TIME: &str =
    "hostler: lease 1 reached its time limit of 1s, so this job is being ended\n";

fn read(rig: &Rig, file: &str) -> String {
    fs::read_to_string(rig.path(file)).unwrap()
}

/// A job of Alice's that has run a line of the shell, with the given redirections.
fn job_after(rig: &Rig, flags: &str, line: &str, redirections: &str) -> Job {
    let ready = rig.put("ready", "", 0o666);
    let run = format!("hostler run {flags} -- sh -c '{line}; echo >ready; sleep 600 & wait'");
    let job = Job::spawn(rig.shell(Some(ALICE), &format!("{run} {redirections}")));
    until("the job is ready", || fs::metadata(&ready).unwrap().len() > 0);
    job
}

#[test]
fn time_limit_is_named_in_a_file_a_pipe_and_a_socket() {
    for kind in ["file", "pipe", "socket"] {
        on(NEW_V2, |rig| {
            let mut run =
                rig.start().shell(Some(ALICE), "hostler run --gpus 1 --time 1s -- sleep 600");
            let (mut socket, theirs) = UnixStream::pair().unwrap();
            match kind {
                "file" => run.stderr(File::create(rig.path("output")).unwrap()),
                "socket" => run.stderr(OwnedFd::from(theirs)),
                _ => &mut run,
            };
            let mut told = Ran::of(&mut run).stderr;
            drop(run);
            match kind {
                "file" => told = read(rig, "output"),
                "socket" => drop(socket.read_to_string(&mut told).unwrap()),
                _ => {}
            }
            assert!(told.contains(OUT_OF_TIME), "{kind}: {told}");
        });
    }
}

#[test]
fn reclaim_is_explained_once() {
    on(NEW_V2, |rig| {
        let idle = "idle = { window = '100ms', action = 'reclaim', grace = '0s' }";
        rig.configure("health.interval = '20ms'").configure(idle).start();
        let told = rig.hostler_as(ALICE, "run --gpus 1 -- sleep 600").stderr;
        assert_eq!(told.matches("lease 1 was reclaimed: it was still idle").count(), 1, "{told}");
    });
}

#[test]
fn line_about_a_release_comes_between_the_jobs_output_and_overwrites_none() {
    on(NEW_V2, |rig| {
        rig.start();
        for (id, redirections) in
            [(1, ">output 2>&1"), (2, ">output 2>output"), (3, ">>output 2>>output")]
        {
            rig.put("output", "", 0o666);
            let line = r#"trap "echo saved >&2; exit" TERM; seq 1000"#;
            let mut job = job_after(rig, "--gpus 1", line, redirections);
            let before = read(rig, "output");
            rig.hostler(&format!("release {id}")).succeeded();
            job.ended();
            let why = "was released: root asked for that, so this job is being ended";
            assert_eq!(read(rig, "output"), format!("{before}hostler: lease {id} {why}\nsaved\n"));
        }
    });
}

#[test]
fn job_is_told_when_the_reservation_or_the_job_around_it_ends() {
    on(NEW_V2, |rig| {
        rig.start().hostler_as(ALICE, "reserve --gpus 1").succeeded();
        let job = rig.run_as(ALICE, "--lease 1");
        rig.hostler_as(ALICE, "release 1").succeeded();
        job.await_stderr("lease 2 was released: lease 1, which it ran within, was released");

        let outer = rig.run_as(ALICE, "--gpus 2");
        rig.put("output", "", 0o666);
        outer.tell("hostler run --gpus 1 -- sh -c 'echo ready >&2; exec sleep 600' 2>output &");
        until("the inner job runs", || read(rig, "output").contains("ready"));
        rig.hostler_as(ALICE, "release 3").succeeded();
        outer.await_stderr("lease 3 was released");
        let output = read(rig, "output");
        assert!(
            output.ends_with("ready\nhostler: lease 3 was released, so this job is being ended\n")
        );
    });
}

#[test]
fn file_that_the_job_opened_for_reading_is_not_written_to() {
    on(NEW_V2, |rig| {
        rig.start().put("roots", "unchanged", 0o644);
        let mut job = job_after(rig, "--gpus 1", "true", "2<roots");
        rig.hostler("release 1").succeeded();
        job.ended();
        assert_eq!(read(rig, "roots"), "unchanged");
    });
}

#[test]
fn file_that_took_the_number_of_a_closed_stderr_is_not_written_to() {
    on(NEW_V2, |rig| {
        // With `$^F`, Perl opens a file as Python, Go and Rust do.
        let script = r#"$^F = 1; close STDERR; open F, ">data"; syswrite F, fileno F; sleep 600"#;
        rig.start().put("job.pl", script, 0o644);
        rig.put("data", "", 0o666);
        let mut job = Job::spawn(rig.shell(Some(ALICE), "hostler run --gpus 1 -- perl job.pl"));
        until("the job has written", || read(rig, "data") == "2");
        rig.hostler("release 1").succeeded();
        job.ended();
        assert_eq!(read(rig, "data"), "2");
    });
}

#[test]
fn job_that_marks_its_stderr_close_on_exec_as_node_js_does_is_told() {
    on(NEW_V2, |rig| {
        let script = r#"use Fcntl; fcntl(STDERR, F_SETFD, 1) or die; warn "marked\n"; sleep 600"#;
        rig.start().put("job.pl", script, 0o644);
        rig.put("output", "", 0o666);
        let run = |line| Job::spawn(rig.shell(Some(ALICE), line));
        let piped = run("hostler run --gpus 1 -- perl job.pl");
        piped.await_stderr("marked");
        rig.hostler("release 1").succeeded();
        piped.await_stderr("lease 1 was released");

        let mut job = run("hostler run --gpus 1 -- perl job.pl 2>output");
        until("the job is ready", || read(rig, "output").contains("marked"));
        rig.hostler("release 2").succeeded();
        job.ended();
        assert!(read(rig, "output").contains("lease 2 was released"));
    });
}

#[test]
fn line_is_written_with_the_users_rights_and_not_with_roots() {
    use std::os::unix::fs::PermissionsExt;
    on(NEW_V2, |rig| {
        let output = rig.start().put("output", "", 0o666);
        let mut job = job_after(rig, "--gpus 1", "true", "2>output");
        // The kernel clears this bit at a write, unless the writer has root's capabilities.
        fs::set_permissions(&output, fs::Permissions::from_mode(0o4666)).unwrap();
        rig.hostler("release 1").succeeded();
        job.ended();
        assert!(read(rig, "output").contains("was released"));
        assert_eq!(fs::metadata(&output).unwrap().permissions().mode() & 0o7777, 0o666);
    });
}

#[test]
fn full_pipe_that_nobody_reads_does_not_keep_a_job_from_ending() {
    on(ANY, |rig| {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let line = "hostler run --gpus 1 --time 1s -- sh -c 'exec yes >&2'";
        let mut job = rig.start().shell(None, line).stderr(writer).spawn().unwrap();
        assert!(rig.outcome(LeaseId(1)).contains("time limit"));
        job.wait().unwrap();
        // This returns only if nobody holds the other end.
        reader.read_to_end(&mut Vec::new()).unwrap();
    });
}

#[test]
fn leftovers_are_named_on_their_stderr_in_events_and_in_the_log() {
    on(ENFORCING, |rig| {
        rig.start().put_link("a\x1b[2Jb", "/bin/sh");
        let child = r#"./a*b -c ': >ready; sleep 600; :' & echo $!"#;
        rig.put("job", format!("{child}\nuntil [ -e ready ]; do sleep 0.01; done\n"), 0o644);
        let ran = rig.hostler("run --gpus 1 -- sh job").succeeded();
        let named = format!(r"{} (a\u{{1b}}[2Jb)", ran.stdout.trim());
        let line = ", so its leftover processes ";
        assert_eq!(ran.stderr.matches(line).count(), 1, "{ran:?}");
        assert!(ran.stderr.contains("hostler: lease 1 (root) "), "{ran:?}");
        assert!(ran.stderr.contains(&named) && ran.stderr.contains(" (sleep)"), "{ran:?}");
        rig.hostler("events").printed(&[&named]);
        rig.logged("so its leftover processes");

        rig.hostler("run --gpus 1 -- sh -c 'true | cat'").succeeded();
        rig.until_idle();
        assert_eq!(rig.hostler("events").stdout.matches("leftover").count(), 1);
    });
}

#[test]
fn leftover_that_writes_elsewhere_is_named_on_the_jobs_terminal() {
    on(NEW_V2, |rig| {
        let (mut master, terminal) = pseudo_terminal();
        fchown(&terminal, Some(ALICE), None).unwrap();
        let line = "hostler run --gpus 1 -- sh -c 'sleep 600 >/dev/null 2>&1 &'";
        let mut run = rig.start().shell(Some(ALICE), line);
        Ran::of(run.stderr(terminal)).succeeded();
        let mut shown = Vec::new();
        until("the terminal is told", || {
            // It fails once there is no more to read.
            let _ = master.read_to_end(&mut shown);
            String::from_utf8_lossy(&shown).contains("so its leftover process ")
        });
    });
}

#[test]
fn leftover_that_writes_elsewhere_is_named_in_the_output_of_the_script_that_ran_the_job() {
    on(NEW_V2, |rig| {
        let script = rig.start().login(Some(ALICE));
        script.tell("hostler run --gpus 1 -- sh -c 'sleep 600 >/dev/null 2>&1 &'");
        script.await_stderr("so its leftover process ");
    });
}

/// What `own/output` holds after a job of Alice's has run `line` and left a silent process behind.
fn output_after_leftover(rig: &Rig, redirection: &str, line: &str) -> String {
    let job = format!("{line}; sleep 600 >/dev/null 2>&1 &");
    rig.hostler_as(ALICE, &format!("run --gpus 1 -- sh -c '{job}' {redirection}")).succeeded();
    rig.until_idle();
    read(rig, "own/output")
}

#[test]
fn leftover_is_named_in_the_jobs_file_only_if_that_is_the_same_and_the_user_may_write_to_it() {
    on(NEW_V2, |rig| {
        fs::create_dir(rig.start().path("own")).unwrap();
        chown(rig.path("own"), Some(ALICE), None).unwrap();
        let output = output_after_leftover(rig, "2>own/output", "echo done >&2");
        assert_eq!(output.matches("so its leftover process ").count(), 1, "{output}");
        assert!(output.contains("done\nhostler: lease 1 "), "{output}");

        for (redirection, line) in [
            ("2>own/output", "mv own/output own/old; : >own/output"),
            ("2<own/output", "true"),
            ("2>own/output", "chmod 444 own/output"),
        ] {
            let output = output_after_leftover(rig, redirection, line);
            assert!(!output.contains("leftover"), "{line} {redirection}: {output}");
        }
    });
}

#[test]
fn process_that_computes_when_its_reservation_ends_is_told() {
    on(NEW_V2, |rig| {
        rig.start().hostler_as(ALICE, "reserve --device 1").succeeded();
        let worker = rig.login(Some(ALICE));
        rig.compute(1, worker.pid(), "");
        rig.hostler_as(ALICE, "release 1").succeeded();
        let why = format!("was released, so its leftover process {} (sh) is being", worker.pid());
        worker.await_stderr(&why);
        rig.hostler("events").printed(&[&why]);
    });
}
