//! Caps on the memory of a share, with a fake driver that keeps limits as the real one does.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hostler_api::MemoryCap;
use hostler_core::JobState;
use rustix::process::Signal;

use crate::containers::runtime::{Container, new_id};
use crate::rig::*;
use crate::selftest::{UUIDS, with_gpus};

const GIB: u64 = 1 << 30;
const CARD: &str = "memory 16384\nutilisation 0";

/// One GPU of 16 GiB, whose driver has limits, and a login's scope.
fn node(rig: &mut Rig, more: &str) -> Cgroup {
    let scope = rig.offer_misc("session-1.scope");
    let lines = format!("{CARD}\n{}\n{more}", rig.driver_limits());
    with_gpus(rig, &[gpu(UUIDS[0], 1, 0).with(&lines)]).configure(super::ALLOW);
    rig.configure("health.interval = '100ms'").start();
    scope
}

/// A command that prints whether CUDA gives it this much.
fn allocation(rig: &Rig, bytes: u64) -> String {
    let (folder, id) = (rig.path(""), UUIDS[0]);
    let folder = folder.display();
    format!(
        "env FAKE_NVML={folder}fake-nvml FAKE_ROOT={folder}root LD_LIBRARY_PATH={folder}lib \
         FAKE_FAULT=unlisted hostler selftest-worker cuda-allocation GPU-{id} {bytes}"
    )
}

#[track_caller]
fn gets(rig: &Rig, job: &Job, bytes: u64) -> bool {
    let answer = job.ask(&allocation(rig, bytes));
    serde_json::from_str::<Result<bool, ()>>(&answer).expect(&answer).unwrap()
}

#[track_caller]
fn run_in(rig: &Rig, cgroup: &Cgroup, share: &str) -> Job {
    rig.start_shell_in(cgroup, Some(ALICE), &format!("hostler run --gpus {share} -- sh"))
}

fn cap_of(rig: &Rig, job: &Job) -> MemoryCap {
    rig.lease_of(job).memory_caps.into_values().next().unwrap()
}

fn enforced(limit: u64) -> MemoryCap {
    MemoryCap { enforced: true, limit: Some(limit), reason: None }
}

fn says(cap: &MemoryCap, words: &str) -> bool {
    !cap.enforced && cap.reason.as_ref().is_some_and(|why| why.contains(words))
}

fn cgroup_of(job: &Job) -> String {
    let table = fs::read_to_string(format!("/proc/{}/cgroup", job.pid())).unwrap();
    table.lines().find_map(|line| line.strip_prefix("0::")).unwrap().into()
}

/// The hard limits in the driver's table.
fn limits(rig: &Rig) -> Vec<u64> {
    let entries = fs::read_dir(rig.path("limits")).unwrap();
    let entries = entries.map(|it| fs::read_to_string(it.unwrap().path()).unwrap());
    entries.filter_map(|it| it.split_whitespace().nth(1)?.parse().ok()).collect()
}

fn entry_of(rig: &Rig, cgroup: &Path) -> std::path::PathBuf {
    rig.path(&format!("limits/{}", cgroup.metadata().unwrap().ino()))
}

#[test]
fn share_is_capped_before_its_command_starts_and_the_login_is_left_as_it_was() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "slow nvmlDeviceSetMemoryLimits_v1 0.5");
        let login = rig.start_shell_in(&scope, Some(ALICE), "sh");
        let at_once = format!("hostler run --gpus 0.25 -- {}", allocation(rig, 5 * GIB));
        assert_eq!(login.ask(&at_once), r#"{"Ok":false}"#);
        until("the login is back", || scope.children().is_empty());

        let (first, second) = (run_in(rig, &scope, "0.25"), run_in(rig, &scope, "0.5"));
        assert_eq!([&first, &second].map(|it| cap_of(rig, it)), [4 * GIB, 8 * GIB].map(enforced));
        assert!(gets(rig, &first, 3 * GIB) && !gets(rig, &first, 5 * GIB));
        assert!(gets(rig, &second, 5 * GIB) && !gets(rig, &second, 9 * GIB));
        assert!(rig.lease_of(&first).warnings.is_empty());
        rig.hostler("status").printed(&["0.25 to lease 2 (61001, enforced)"]);
        rig.hostler("leases").printed(&["gpu 0 (0.5, enforced)"]);
        // The login's next job is beside the others, and not below where the login waits.
        assert!(cgroup_of(&login).ends_with("session-1.scope/hostler-0"));
        let place = login.ask("hostler run --gpus 0.25 -- grep ^0:: /proc/self/cgroup");
        assert!(place.contains("session-1.scope/hostler-") && !place.contains("hostler-0/"));

        drop((first, second));
        until("the login is back", || scope.children().is_empty());
        assert!(cgroup_of(&login).ends_with("session-1.scope"));
        assert_eq!(limits(rig), [u64::MAX; 4]);
    });
}

#[test]
fn waiter_is_capped_at_its_grant_or_goes_back_to_its_login() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        let holder = run_in(rig, &scope, "0.75");
        let login = rig.start_shell_in(&scope, Some(ALICE), "sh");
        let refused = login.ask("hostler run --gpus 0.5 --wait 200ms -- true; echo $?");
        assert!(refused.ends_with("\n75"), "{refused}");
        let line = "hostler run --gpus 0.5 --wait 1h -- sh";
        let waiter = Job::spawn(rig.shell_in(&scope, Some(ALICE), line));
        waiter.await_stderr("waits for");
        drop(holder);
        let waiter = waiter.started();
        assert!(gets(rig, &waiter, 7 * GIB) && !gets(rig, &waiter, 9 * GIB));
    });
}

#[test]
fn cap_outlasts_the_daemon_and_is_set_again_if_the_driver_forgets_it() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        let mut job = run_in(rig, &scope, "0.25");
        rig.stop(Signal::KILL);
        assert!(!gets(rig, &job, 5 * GIB));
        rig.start();
        until("the cap is found", || cap_of(rig, &job) == enforced(4 * GIB));

        let own = scope.path.join(Path::new(&cgroup_of(&job)).file_name().unwrap());
        fs::remove_file(entry_of(rig, &own)).unwrap();
        let is_late = |cap: MemoryCap| says(&cap, "has run without") && cap.limit == Some(4 * GIB);
        until("the gap is admitted", || is_late(cap_of(rig, &job)));
        assert!(!gets(rig, &job, 5 * GIB));
        rig.crash_and_restart();
        until("the gap is still admitted", || is_late(cap_of(rig, &job)));

        rig.stop(Signal::KILL);
        job.kill();
        job.ended();
        rig.start();
        until("nothing is left", || scope.children().is_empty());
        assert_eq!(limits(rig), [u64::MAX]);
    });
}

#[test]
fn job_stays_capped_while_it_is_being_ended() {
    on(NEW_V2, |rig| {
        let scope = node(rig.configure("leases.kill-after = '1h'"), "");
        let job = run_in(rig, &scope, "0.25");
        job.ask("trap '' TERM");
        rig.http("DELETE", "/v1/leases/1", "");
        rig.lease_when(&job, |lease| !lease.blockers.is_empty());
        assert!(!gets(rig, &job, 5 * GIB));
    });
}

#[test]
fn cap_never_replaces_a_limit_above_the_job() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        fs::write(entry_of(rig, &scope.path), format!("0 {}", 6 * GIB)).unwrap();
        let (larger, smaller) = (run_in(rig, &scope, "0.5"), run_in(rig, &scope, "0.25"));
        assert_eq!(cap_of(rig, &larger), enforced(6 * GIB));
        assert!(!gets(rig, &larger, 7 * GIB));
        assert!(says(&cap_of(rig, &smaller), "under a larger cap"));
        drop((larger, smaller));
        until("nothing is left", || scope.children().is_empty());
        assert_eq!(limits(rig), [6 * GIB]);
    });
}

#[test]
fn inner_lease_stays_under_the_cap_of_its_job() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        let job = run_in(rig, &scope, "0.5");
        let inner = job.ask(&format!("hostler run --gpus 0.25 -- {}", allocation(rig, 9 * GIB)));
        assert!(inner.contains("under a larger cap") && inner.ends_with("false}"), "{inner}");
        assert_eq!(limits(rig), [8 * GIB]);
    });
}

#[test]
fn submitted_job_is_capped() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        let line =
            format!("hostler submit --gpus 0.25 --output out -- {}", allocation(rig, 5 * GIB));
        let id = Ran::of(&mut rig.share_folders().shell_in(&scope, None, &line)).succeeded().stdout;
        rig.job_in(id.trim().parse().unwrap(), JobState::Succeeded);
        let printed = fs::read_to_string(rig.path("out")).unwrap();
        assert!(printed.contains(r#"{"Ok":false}"#), "{printed}");
    });
}

#[test]
fn container_is_capped_in_its_own_cgroup_and_a_reservation_is_not() {
    on(NEW_V2, |rig| {
        node(rig.configure("containers.spec-dir = 'cdi'"), "");
        let (slice, id) = (rig.offer_misc("machine.slice"), new_id());
        rig.hostler("reserve --gpus 0.25").succeeded();
        let reserved = rig.status().leases.remove(0).memory_caps;
        assert!(says(reserved.values().next().unwrap(), "has no cgroup"));
        let shell =
            rig.start_shell_in(&slice.child(&format!("libpod-{id}.scope")), Some(ALICE), "sh");
        let container = Container::around(shell, &id, None).start(rig, &["--lease 1"]);
        assert!(gets(rig, &container.shell, 3 * GIB) && !gets(rig, &container.shell, 5 * GIB));
        assert_eq!(cap_of(rig, &container.shell), enforced(4 * GIB));
    });
}

#[test]
fn cap_that_its_user_could_lift_is_set_but_not_called_enforced() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        scope.delegate(ALICE);
        let job = run_in(rig, &scope, "0.25");
        job.await_stderr("this share is capped at 4.0 GiB, but not enforced");
        assert!(says(&cap_of(rig, &job), "delegated") && !gets(rig, &job, 5 * GIB));
    });
}

#[test]
fn service_is_left_alone_and_its_job_is_only_watched() {
    on(NEW_V2, |rig| {
        node(rig, "");
        let service = rig.offer_misc("cron.service");
        let other = rig.start_shell_in(&service, Some(ALICE), "sh");
        let job = run_in(rig, &service, "0.25");
        job.await_stderr("keep this job to 4.0 GiB: its share is only watched, because");
        assert!(says(&cap_of(rig, &job), "no process could then join cron.service"));
        assert!(cgroup_of(&other).ends_with("cron.service") && gets(rig, &job, 5 * GIB));
        assert!(rig.status_text().contains(", watched)"));
        assert_eq!(limits(rig), [0; 0]);
    });
}

#[test]
fn job_starts_when_the_driver_cannot_cap_it_and_says_why() {
    for (line, words) in [
        ("gpu-fail nvmlDeviceGetMemoryLimits_v1 13", "only from R615 on"),
        ("gpu-fail nvmlDeviceSetMemoryLimits_v1 3", "does not cap this GPU"),
        ("gpu-fail nvmlDeviceSetMemoryLimits_v1 4", "NVML cannot set the cap"),
        ("slow nvmlDeviceGetMemoryLimits_v1 600", "has not answered within"),
    ] {
        on(NEW_V2, |rig| {
            let scope = node(rig, line);
            let job = run_in(rig, &scope, "0.25");
            job.await_stderr(words);
            assert_eq!(cap_of(rig, &job).limit, None);
        });
    }
}

#[test]
fn share_is_not_called_enforced_once_its_job_has_left_the_cgroup() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        let job = run_in(rig, &scope, "0.25");
        assert_eq!(cap_of(rig, &job), enforced(4 * GIB));
        rig.offer_misc("session-2.scope").write("cgroup.procs", job.pid());
        until("the gap is admitted", || says(&cap_of(rig, &job), "has left the cgroup"));
    });
}

#[test]
fn login_moves_back_although_the_daemon_died_after_removing_the_jobs_cgroup() {
    on(NEW_V2, |rig| {
        let scope = node(rig, "");
        let login = rig.start_shell_in(&scope, Some(ALICE), "sh");
        let mut job = run_in(rig, &scope, "0.25");
        let own = scope.path.join(Path::new(&cgroup_of(&job)).file_name().unwrap());
        rig.stop(Signal::KILL);
        job.kill();
        job.ended();
        until("the job's cgroup is removed", || fs::remove_dir(&own).is_ok());
        rig.start();
        until("the login is back", || cgroup_of(&login).ends_with("session-1.scope"));
    });
}
