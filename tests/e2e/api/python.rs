//! `examples/python`, in a process that outlives its errors as a notebook's kernel does.

use std::process::Command;

use hostler_core::LeaseState;
use rustix::process::Signal;

use crate::rig::*;

const KERNEL: &str = r#"
import os, signal, sys
from datetime import timedelta
from hostler_lease import lease_gpus

def opens(path):
    try:
        open(path).close()
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True

signal.signal(signal.SIGINT, signal.default_int_handler)
for cell in sys.stdin:
    try:
        print("out:", eval(cell), file=sys.stderr)
    except BaseException as error:
        print("out:", getattr(error, "code", type(error).__name__), error, file=sys.stderr)
"#;

fn with_python(kernels: &[Kernel], test: impl Fn(&mut Rig) + Sync) {
    if Command::new("python3").arg("--version").output().is_err() {
        return skip("it needs python3");
    }
    on(kernels, |rig| {
        let module = include_str!("../../../examples/python/hostler_lease.py");
        rig.put("hostler_lease.py", module, 0o644);
        rig.put("kernel.py", KERNEL, 0o644);
        test(rig);
    });
}

fn kernel(rig: &Rig, launcher: &str) -> Job {
    Job::spawn(rig.shell(None, &format!("{launcher} python3 kernel.py")))
}

#[track_caller]
fn output(kernel: &Job) -> String {
    kernel.await_stderr("out: ")["out: ".len()..].trim().into()
}

#[track_caller]
fn cell(kernel: &Job, code: &str) -> String {
    kernel.tell(code);
    output(kernel)
}

#[test]
fn process_is_confined_to_its_gpus_until_a_release_ends_it() {
    with_python(NEW_V2, |rig| {
        let _holder = rig.start().run("--device 0,1,2,3,4,5");
        let mut kernel = kernel(rig, "");
        let lease = "lease_gpus(2, name='tuning', time=timedelta(hours=2))['id']";
        assert_eq!([cell(&kernel, lease), cell(&kernel, lease)], ["2", "2"]);
        assert_eq!(cell(&kernel, "os.environ['CUDA_VISIBLE_DEVICES']"), "0,1");
        let opened = format!("[at for at, path in enumerate({:?}) if opens(path)]", rig.nodes());
        assert_eq!(cell(&kernel, &opened), "[6, 7]");
        assert_eq!(rig.lease_of(&kernel).time_ms, Some(7_200_000));
        assert_eq!(rig.http("GET", "/v1/leases/2", "").1["job_name"], "tuning");
        assert!(cell(&kernel, "lease_gpus(3)").starts_with("conflict this process is in lease 2"));

        rig.hostler("release 2").succeeded();
        assert!(!kernel.ended().success());
    });
}

#[test]
fn wait_can_be_interrupted_and_outlasts_a_restart_of_the_daemon() {
    with_python(ANY, |rig| {
        let holder = rig.start().run("--gpus 8");
        let mut kernel = kernel(rig, "");
        kernel.tell("lease_gpus()");
        kernel.await_stderr("lease 2 waits");
        signal(kernel.pid(), Signal::INT);
        assert_eq!(output(&kernel), "KeyboardInterrupt");
        rig.until("the request is withdrawn", |status| status.leases.len() == 1);

        kernel.tell("lease_gpus()['id']");
        kernel.await_stderr("lease 3 waits");
        rig.crash_and_restart();
        drop(holder);
        assert_eq!(output(&kernel), "3");
        assert_eq!(rig.lease_of(&kernel).state, LeaseState::Active);
        kernel.tell("os._exit(0)");
        assert!(kernel.ended().success());
        rig.until_idle();
    });
}

#[test]
fn refusal_is_an_exception_that_leaves_no_lease() {
    with_python(ANY, |rig| {
        let kernel = kernel(rig, "env HOSTLER_LEASE=77");
        assert!(cell(&kernel, "lease_gpus()").starts_with("unreachable cannot reach"));
        let _holder = rig.start().run("--gpus 8");
        for (code, error) in [
            ("lease_gpus(9)", "impossible cannot lease 9 GPUs"),
            ("lease_gpus(wait=timedelta(0))", "busy "),
            ("lease_gpus(wait=timedelta(milliseconds=50))", "timed-out "),
            ("open('nvidia-uvm', 'w'), lease_gpus()", "conflict this process has already chosen"),
        ] {
            let printed = cell(&kernel, code);
            assert!(printed.starts_with(error), "{code}: {printed}");
        }
        assert_eq!(rig.status().leases.len(), 1);
    });
}

#[test]
fn process_that_run_has_started_keeps_that_lease() {
    with_python(ANY, |rig| {
        let kernel = kernel(rig.start(), "hostler run --gpus 8 --");
        assert_eq!(cell(&kernel, "lease_gpus()['id']"), "1");
    });
}
